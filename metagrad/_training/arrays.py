"""Move arrays, PRNG keys included, between JAX and plain bytes."""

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


def canonical(leaf: Any) -> np.ndarray:
    """A leaf as a step sees it, whether it was given as a NumPy or a JAX array."""
    array = np.asarray(plain(leaf))
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def as_bytes(array: np.ndarray) -> memoryview:
    """An array's bytes in C order. Those of a contiguous array are its own, not a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
