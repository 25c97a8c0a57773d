"""Trees of arrays, treated as the real vectors that a scalar is differentiated by."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, describe, named_leaves, require_arrays


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf has a derivative."""
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)


def split_inexact(tree: PyTree) -> tuple[PyTree, PyTree]:
    """The leaves with and without a derivative, each as `tree` with None for the others."""
    return (
        jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, tree),
        jax.tree.map(lambda leaf: None if is_inexact(leaf) else leaf, tree),
    )


def split_real(tree: PyTree, root: str) -> tuple[PyTree, PyTree]:
    """`split_inexact` for an argument that must hold real numbers to differentiate by."""
    require_arrays(tree, root)
    real, rest = split_inexact(jax.tree.map(jnp.asarray, tree))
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


def real_scalar(value: Any, source: str) -> jax.Array:
    """What the function named `source` returned, as a floating-point scalar."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(
            f"`{source}` gave a {type(value).__name__} where it must give a scalar. "
            "Return the number alone, such as `info.loss`."
        )
    if jnp.shape(value) != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"`{source}` gave {describe(value)} where it must give a real scalar. "
            "Reduce it, for example with `.mean()`."
        )
    return jnp.asarray(value) if is_inexact(value) else jnp.asarray(value, float)
