"""Where an array's axes are: for batching rules, and on a mesh."""

from collections.abc import Sequence
from typing import Any

import jax


def mapped_first(args: Sequence[Any], axes: Sequence[int | None]) -> list[jax.Array]:
    """All `args` with the mapped axis in front, and sharded alike. One must have it already."""
    return jax.vmap(lambda *rows: list(rows), tuple(axes))(*args)


def is_sharded(*arrays: jax.Array) -> bool:
    """Whether the type of any array splits it along an explicit axis of a mesh."""
    return any(axis is not None for x in arrays for axis in jax.typeof(x).sharding.spec)
