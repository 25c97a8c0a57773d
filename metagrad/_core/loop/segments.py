"""Call the `reset` and `segment` functions that describe a run in pieces, and check the results."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from metagrad._checks import PyTree, first_difference, real_scalar, strongly_typed

SegmentFn: TypeAlias = Callable[..., tuple[PyTree, jax.typing.ArrayLike]]


def call_reset(reset: Callable[..., PyTree], meta: PyTree, *args: Any) -> PyTree:
    """Return the first inner state."""
    return strongly_typed(reset(meta, *args), "inner")


def call_segment(
    segment: SegmentFn, meta: PyTree, inner: PyTree, *args: Any
) -> tuple[PyTree, jax.Array]:
    """Return the next inner state and the segment's loss."""
    result = segment(meta, inner, *args)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"`segment` returned {jax.tree.structure(result)}, but it must return a pair. "
            "Return `(inner, scalar)`."
        )
    following = strongly_typed(result[0], "inner")
    if difference := first_difference(inner, following, "inner"):
        raise TypeError(
            f"In `segment`, {difference}. Make `reset` return a state with the structure, shapes "
            "and dtypes of the one that `segment` returns."
        )
    return following, real_scalar(result[1], "segment")
