"""Trees of arrays, treated as the real vectors that a scalar is differentiated by."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree


def dot(left: PyTree, right: PyTree) -> jax.Array:
    """The inner product of two real trees. `jnp.vdot` refuses explicitly sharded leaves."""
    products = jax.tree.map(lambda a, b: jnp.sum(a * b), left, right)
    return jnp.asarray(sum(jax.tree.leaves(products)))


def largest(tree: PyTree) -> jax.Array:
    """The greatest magnitude of any entry, in float32 or better. NaN if any entry is NaN."""
    leaves = jax.tree.leaves(tree)
    peaks = jnp.stack([jnp.float32(0), *(jnp.abs(leaf).max(initial=0) for leaf in leaves)])
    # A compiled maximum may skip a NaN.
    has_nan = jnp.array([jnp.isnan(leaf).any() for leaf in leaves]).any()
    return jnp.where(has_nan, jnp.nan, peaks.max())


def norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm, with no square that overflows or underflows."""
    peak = largest(tree)
    unit = _divisor(peak)
    squares = sum(jnp.square(jnp.abs(leaf) / unit).sum() for leaf in jax.tree.leaves(tree))
    length = jnp.minimum(unit * jnp.sqrt(squares), jnp.finfo(peak.dtype).max)
    return jnp.where(jnp.isfinite(peak), length, peak)


def at_unit_scale(linear: Callable[[PyTree], PyTree], vector: PyTree) -> PyTree:
    """`linear(vector)`, computed on entries near 1 so that no dot product leaves the float range.

    Zero gives zero and NaN gives NaN, whatever `linear` makes of them.
    """
    peak = largest(vector)
    unit = _divisor(peak)
    result = linear(jax.tree.map(lambda leaf: (leaf / unit).astype(leaf.dtype), vector))
    return jax.tree.map(
        lambda leaf, like: jnp.where(peak == 0, 0, leaf * unit).astype(like.dtype), result, vector
    )


def _divisor(peak: jax.Array) -> jax.Array:
    """`peak`, kept where its reciprocal is an ordinary number. NaN unless it is finite."""
    tiny = jnp.finfo(peak.dtype).tiny
    return jnp.where(jnp.isfinite(peak), jnp.clip(peak, 4 * tiny, 1 / (4 * tiny)), jnp.nan)


def scattered(like: PyTree, seed: int = 0) -> PyTree:
    """Fixed numbers between -1 and 1 with no pattern, which compile far faster than random ones."""

    def fill(number: int, leaf: jax.Array) -> jax.Array:
        bits = jnp.arange(leaf.size, dtype=jnp.uint32) + np.uint32(hash((seed, number)) % 2**32)
        for _ in range(2):
            bits = (bits ^ (bits >> 15)) * np.uint32(0x9E3779B1)
        return jnp.zeros_like(leaf) + (bits / 2.0**31 - 1).astype(leaf.dtype).reshape(leaf.shape)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, [fill(*pair) for pair in enumerate(leaves)])
