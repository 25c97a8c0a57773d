"""Arrays and their types: rows of a stack, mapped axes, and the axes of a mesh."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend.core import get_opaque_trace_state
from jax.interpreters import ad

from metagrad._checks import PyTree

Arrays: TypeAlias = Sequence[jax.Array]


def row_shapes(stacked: PyTree) -> PyTree:
    """The shapes of one row of every leaf, even if there are no rows."""
    found = []

    def note(row: PyTree) -> None:
        found.append(jax.eval_shape(lambda: row))

    jax.eval_shape(jax.vmap(note, axis_size=None if jax.tree.leaves(stacked) else 1), stacked)
    return found[0]


def row_at(stacked: PyTree, index: jax.typing.ArrayLike) -> PyTree:
    """One row of every leaf, at an index that may be traced."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False),
        stacked,
    )


def zeros_of(types: PyTree) -> PyTree:
    """Zeros of these shapes and dtypes, spread over the devices as the types say."""
    return jax.tree.map(lambda like: ad.zeros_like_aval(jax.typeof(like)), types)


def mapped_first(args: Sequence[Any], axes: Sequence[int | None]) -> list[jax.Array]:
    """All `args` with the mapped axis in front, and sharded alike. One must have it already."""
    return jax.vmap(lambda *rows: list(rows), tuple(axes))(*args)


def is_sharded(*arrays: jax.Array) -> bool:
    """Whether the type of any array splits it along an explicit axis of a mesh."""
    return any(axis is not None for x in arrays for axis in jax.typeof(x).sharding.spec)


def varying_like(leaf: jax.Array, like: Any) -> jax.Array:
    """`leaf`, typed to differ between the devices of a `shard_map` wherever `like` does."""
    own, wanted = (jax.typeof(x).manual_axis_type.varying for x in (leaf, like))
    return lax.pcast(leaf, tuple(sorted(wanted - own)), to="varying") if wanted - own else leaf


def is_staging() -> bool:
    """Whether an enclosing jit or scan will compile this call."""
    return isinstance(lax.iota("int32", 1), jax.core.Tracer)


def is_stepping() -> bool:
    """Whether jit is disabled and nothing is being staged, so that values are real."""
    return jax.config.jax_disable_jit and not is_staging()  # type: ignore[attr-defined]


def trace_level() -> object:
    """A value that is equal for two calls under the very same transformation."""
    return get_opaque_trace_state()
