"""Which parameters an optimizer updates, and which it never sees."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from metagrad._checks import PyTree, describe, named_leaves, path_name
from metagrad._trees import is_function, is_inexact, partition

Trainable: TypeAlias = PyTree | Callable[[str], bool] | None


def partition_trainable(params: PyTree, trainable: Trainable) -> tuple[PyTree, PyTree]:
    """`partition` into the trainable and the frozen leaves."""
    return partition(params, _resolve(params, trainable))


def require_differentiable(active: PyTree) -> None:
    """Reject a trainable leaf that has no gradient."""
    for name, leaf in named_leaves(active, "params"):
        if not is_inexact(leaf):
            raise TypeError(
                f"{name} is {describe(leaf)}, which has no gradient: an integer, bool or key leaf "
                "cannot be trained. Freeze it with `Learner(..., trainable=...)`, or make it a "
                "float."
            )


def _resolve(params: PyTree, trainable: Trainable) -> PyTree:
    """One Python bool per leaf."""
    if trainable is None:
        return jax.tree.map(lambda _: True, params)
    if is_function(trainable):
        return jax.tree.map_with_path(
            lambda path, _: _as_bool(trainable(path_name(path)), path), params
        )
    flags = jax.tree.map_with_path(lambda path, flag: _as_bool(flag, path), trainable)
    try:
        return jax.tree.map(lambda flag, group: jax.tree.map(lambda _: flag, group), flags, params)
    except ValueError as error:
        raise ValueError(
            f"`trainable` is not a prefix tree of params: it is {jax.tree.structure(trainable)} "
            f"and they are {jax.tree.structure(params)}. Give one bool per leaf or per subtree, "
            "or a function of a leaf's path."
        ) from error


def _as_bool(flag: object, path: jax.tree_util.KeyPath) -> bool:
    if isinstance(flag, bool | np.bool_):
        return bool(flag)
    raise TypeError(
        f"`trainable` gives {flag!r} for {path_name(path) or 'params'}, but it must give a Python "
        "bool, known while tracing. To learn which entries move, use `optim.scale_by_rates`."
    )
