"""Move arrays, PRNG keys included, between JAX and plain bytes."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree


def plain(tree: PyTree) -> PyTree:
    """Replace each PRNG key by its integers, which NumPy can hold."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def typed(array: jax.Array, like: Any) -> jax.Array:
    """Undo `plain` for one leaf."""
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def is_key(leaf: Any) -> bool:
    """Whether a leaf, or the type of one, is a typed PRNG key."""
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and jnp.issubdtype(
        leaf.dtype, jax.dtypes.prng_key
    )


def spans_hosts(leaf: Any) -> bool:
    """Whether a leaf lies on the devices of other processes too."""
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable


def on_host(leaf: Any) -> np.ndarray:
    """A whole leaf in NumPy. If it is split among processes, all of them must ask."""
    if not spans_hosts(leaf) or leaf.is_fully_replicated:
        return np.asarray(leaf)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(leaf, tiled=True)


def placed_like(array: np.ndarray, like: jax.Array) -> jax.Array:
    """Undo `plain` and `on_host` for one leaf."""
    if not like.committed:
        return typed(jax.device_put(array), like)
    sharding = plain(like).sharding
    return typed(jax.make_array_from_callback(array.shape, sharding, array.__getitem__), like)


def checksum(leaves: list[Any]) -> int:
    """One CRC-32 of the leaves that this process holds by itself."""
    total = 0
    for leaf in leaves:
        total = total if spans_hosts(leaf) else zlib.crc32(as_bytes(canonical(leaf)), total)
    return total


def canonical(leaf: Any) -> np.ndarray:
    """A leaf as a step sees it, whether it was given as a NumPy or a JAX array."""
    array = on_host(plain(leaf))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def as_bytes(array: np.ndarray) -> memoryview:
    """An array's bytes in C order. Those of a contiguous array are its own, not a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
