"""Move arrays, PRNG keys included, between JAX and plain bytes."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import is_sharded

_SCATTER = np.uint32(0x9E3779B1)  # odd, so that multiplying by it loses no bit


def plain(tree: PyTree) -> PyTree:
    """Replace each PRNG key by its integers, which NumPy can hold."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def typed(array: Any, like: Any) -> jax.Array:
    """Undo `plain` for one leaf."""
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array


def is_key(leaf: Any) -> bool:
    """Whether a leaf, or the type of one, is a typed PRNG key."""
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and jnp.issubdtype(
        leaf.dtype, jax.dtypes.prng_key
    )


def spans_hosts(leaf: Any) -> bool:
    """Whether a leaf, or the type of one, lies on the devices of other processes too."""
    sharding = getattr(leaf, "sharding", None)
    return sharding is not None and not sharding.is_fully_addressable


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


def copied(tree: PyTree) -> PyTree:
    """Arrays in memory of their own, on the same devices."""
    # JAX needs a sharding across hosts. Elsewhere one would commit an uncommitted leaf.
    shardings = jax.tree.map(lambda leaf: leaf.sharding if spans_hosts(leaf) else None, tree)
    return jax.device_put(tree, shardings, may_alias=False)


def placed(arrays: list[np.ndarray], types: list[Any], *, own: bool = False) -> list[jax.Array]:
    """Arrays on the devices that their types name. Unless `own`, a CPU may read them in place."""
    if not any(map(spans_hosts, types)):
        leaves = jax.device_put(arrays, [like.sharding for like in types])
    else:
        pairs = zip(arrays, types, strict=True)
        leaves = [
            jax.make_array_from_callback(x.shape, t.sharding, x.__getitem__) for x, t in pairs
        ]
    return copied(leaves) if own else leaves


def digest(leaves: list[jax.Array]) -> jax.Array:
    """32 bits that depend on every bit of `leaves`. It is stored, so it is part of a format."""
    total = jnp.uint32(0)
    for leaf in leaves:
        for part in (leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,):
            if jnp.issubdtype(part.dtype, jnp.floating) or part.dtype.itemsize == 8:
                part = lax.bitcast_convert_type(
                    part, f"uint{min(32, jax.dtypes.itemsize_bits(part.dtype))}"
                )
            words, place = part.astype(jnp.uint32), jnp.uint32(0)
            for axis in range(words.ndim):
                place = place * _SCATTER + lax.broadcasted_iota(jnp.uint32, words.shape, axis)
            # The shift keeps two changes of sign from cancelling.
            mixed = (words ^ (words >> 15)) * (2 * place * _SCATTER + 1)
            total = total * _SCATTER + _sum(mixed)
    return total


def _sum(words: jax.Array) -> jax.Array:
    if words.ndim < 2 or is_sharded(words):
        return words.sum(dtype=jnp.uint32)
    # XLA fuses a sum of pairs with its operands. A plain sum stores them, and is six times slower.
    zero = np.uint32(0)
    halves = words >> 16, words & 0xFFFF
    high, low = lax.reduce(
        halves, (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), [words.ndim - 1]
    )
    return ((high << 16) + low).sum(dtype=jnp.uint32)


def checksum(tree: PyTree, *, is_local: bool = False) -> int:
    """One CRC-32 of all leaves, or of those that this process holds by itself."""
    leaves = (x for x in jax.tree.leaves(tree) if not (is_local and spans_hosts(x)))
    return functools.reduce(lambda total, x: zlib.crc32(as_bytes(canonical(x)), total), leaves, 0)


def canonical(leaf: Any) -> np.ndarray:
    """A leaf as a step sees it, whether it was given as a NumPy or a JAX array."""
    array = on_host(plain(leaf))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def as_bytes(array: np.ndarray) -> memoryview:
    """An array's bytes in C order. Those of a contiguous array are its own, not a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
