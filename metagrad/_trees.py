"""The one way to split a tree, and to merge it again."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree, describe, named_leaves, require_arrays


def partition(tree: PyTree, chosen: PyTree | Callable[[Any], bool]) -> tuple[PyTree, PyTree]:
    """The chosen leaves and the rest, each as `tree` with None in place of the others.

    `chosen` is a function of a leaf, or a tree with a bool for each.
    """
    mask = jax.tree.map(chosen, tree) if is_function(chosen) else chosen
    return (
        jax.tree.map(lambda keep, leaf: leaf if keep else None, mask, tree),
        jax.tree.map(lambda keep, leaf: None if keep else leaf, mask, tree),
    )


def combine(first: PyTree, second: PyTree) -> PyTree:
    """Undo `partition`: `first`, with each None taken from `second`."""
    return jax.tree.map(
        lambda a, b: b if a is None else a, first, second, is_leaf=lambda leaf: leaf is None
    )


def is_function(value: Any) -> bool:
    """Whether `value` is a function, and not a tree. A module is both, and counts as a tree."""
    return callable(value) and jax.tree_util.all_leaves([value])


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf has a derivative."""
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def partition_real(tree: PyTree, root: str) -> tuple[PyTree, PyTree]:
    """The leaves with and without a derivative, of an argument that must hold real numbers."""
    require_arrays(tree, root)
    real, rest = partition(jax.tree.map(jnp.asarray, tree), is_inexact)
    for name, leaf in named_leaves(real, root):
        if jnp.iscomplexobj(leaf):
            raise TypeError(
                f"{name} is {describe(leaf)}, but `{root}` must be real. "
                "Pass its real and imaginary parts as two leaves."
            )
    if not any(leaf.size for leaf in jax.tree.leaves(real)):
        raise ValueError(
            f"`{root}` holds no floating-point value, so there is nothing to differentiate by. "
            "Pass floats, as in 1.0 rather than 1."
        )
    return real, rest
