"""Move a library's arrays to and from plain nested dicts."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree, path_name

PARAMS, STATE = "params", "model_state"

Name: TypeAlias = tuple[str, ...]  # PARAMS or STATE, then the path in that tree


def spell(path: jax.tree_util.KeyPath) -> Name:
    """One string per level of a leaf's path."""
    return tuple(path_name((key,)) for key in path)


class Layout:
    """A library's own pytree, with a name for each leaf that is a parameter or state."""

    def __init__(self, tree: PyTree, names: Iterable[Name | None]) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._leaves = list(zip(names, leaves, strict=True))

    def initial(self) -> tuple[PyTree, PyTree]:
        """The `params` and the `model_state` that the tree held, which are then let go."""
        named = nested({name: leaf for name, leaf in self._leaves if name})
        self._leaves = [(name, None if name else leaf) for name, leaf in self._leaves]
        return named.get(PARAMS, {}), named.get(STATE)

    def fill(self, params: PyTree, model_state: PyTree) -> PyTree:
        """A new tree with these values."""
        named = {PARAMS: params, STATE: model_state}
        leaves = [
            functools.reduce(operator.getitem, name, named) if name else leaf
            for name, leaf in self._leaves
        ]
        return jax.tree.unflatten(self._structure, leaves)

    def read_state(self, found: Mapping[Name | None, Any]) -> PyTree:
        """The `model_state` among the leaves after a call, without any that the call added."""
        names = [name for name, _ in self._leaves if name and name[0] == STATE]
        return nested({name: found[name] for name in names}).get(STATE)


def flattened(tree: PyTree) -> dict[Name, Any]:
    """The leaves of nested dicts, by their paths."""
    return {spell(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def nested(leaves: Mapping[Name, Any]) -> dict[str, Any]:
    """Undo `flattened`."""
    tree: dict[str, Any] = {}
    for (*folders, last), leaf in leaves.items():
        folder = functools.reduce(lambda node, key: node.setdefault(key, {}), folders, tree)
        folder[last] = jnp.asarray(leaf)
    return tree
