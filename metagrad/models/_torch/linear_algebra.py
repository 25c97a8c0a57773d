"""ATen's solves, Fourier transforms and complex numbers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from metagrad.models._torch.elementwise import Table


def _solve(a: jax.Array, b: jax.Array, *, left: bool = True, check_errors: bool = False) -> Any:
    if not left:
        return _solve(a.mT, b.mT)[0].mT, None, None, None
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = jnp.linalg.solve(a, b[..., None])[..., 0] if is_vector else jnp.linalg.solve(a, b)
    return x, None, None, None


def _normalised(y: jax.Array, sizes: list[int], normalization: int) -> jax.Array:
    return y / math.prod(sizes) ** (normalization / 2)


def _fft(x: jax.Array, dims: list[int], normalization: int, forward: bool) -> jax.Array:
    y = jnp.fft.fftn(x, axes=dims) if forward else jnp.fft.ifftn(x, axes=dims, norm="forward")
    return _normalised(y, [x.shape[dim] for dim in dims], normalization)


def _real_fft(x: jax.Array, dims: list[int], normalization: int, onesided: bool) -> jax.Array:
    y = (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dims)
    return _normalised(y, [x.shape[dim] for dim in dims], normalization)


def _inverse_real_fft(x: jax.Array, dims: list[int], normalization: int, last: int) -> jax.Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last]
    return _normalised(jnp.fft.irfftn(x, sizes, dims, "forward"), sizes, normalization)


OPERATIONS: Table = {
    **dict.fromkeys(("_conj", "conj_physical"), jnp.conj),
    "_fft_c2c": _fft,
    "_fft_c2r": _inverse_real_fft,
    "_fft_r2c": _real_fft,
    "_linalg_solve_ex": _solve,
    "complex": lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary)),
    "imag": jnp.imag,
    "linalg_cholesky_ex": lambda x, upper=False, **_: (jnp.linalg.cholesky(x, upper=upper), None),
    "linalg_inv_ex": lambda x, **_: (jnp.linalg.inv(x), None),
    "real": jnp.real,
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
}
