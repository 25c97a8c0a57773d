"""ATen's operations along axes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from metagrad.models._torch.elementwise import Table


def _reducing(reduce: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def run(x: jax.Array, dim: Any = None, keepdim: bool = False, **options: Any) -> jax.Array:
        axes = None if dim in ([], None) or not x.ndim else dim
        return reduce(x, axis=axes, keepdims=keepdim, **options)

    return run


def _variance(x: jax.Array, correction: float | None = None, **options: Any) -> jax.Array:
    return jnp.var(x, ddof=1 if correction is None else correction, **options)  # type: ignore[arg-type]


def _spread(x: jax.Array, dim: Any = None, *options: Any, **named: Any) -> jax.Array:
    """As in PyTorch, its slope is zero where all entries are equal."""
    if isinstance(dim, bool):
        dim, options = None, (dim,)
    named |= dict(zip(("correction", "keepdim"), options, strict=False))
    variance = _reducing(_variance)(x, dim, **named)
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def _distances(x: jax.Array, y: jax.Array, order: float = 2, *_: Any) -> jax.Array:
    return _norm(x[..., None, :] - y[..., None, :, :], order, [-1])


def _norm(x: jax.Array, order: float = 2, dim: Any = None, keepdim: bool = False) -> jax.Array:
    """As in PyTorch, its slope at a vector of zeros is zero."""
    axes = dim and tuple(dim)
    filled = jnp.where(_reducing(jnp.any)(x, axes, True), x, 1)
    norm = _reducing(jnp.linalg.vector_norm)(filled, axes, keepdim, ord=order)
    return jnp.where(_reducing(jnp.any)(x, axes, keepdim), norm, 0)


def _extreme(of_all: Callable[..., Any], find: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: jax.Array, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return of_all(x)
        index = find(x, dim, keepdims=True)
        pair = jnp.take_along_axis(x, index, dim), index
        return pair if keepdim else [part.squeeze(dim) for part in pair]

    return run


def _sort(x: jax.Array, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top(x: jax.Array, count: int, dim: int = -1, largest: bool = True, *_: bool) -> Any:
    return [lax.slice_in_dim(part, 0, count, axis=dim % x.ndim) for part in _sort(x, dim, largest)]


OF_RESULT_TYPE: Table = {
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "cumprod": jnp.cumprod,
    "cumsum": jnp.cumsum,
    "mean": _reducing(jnp.mean),
    "prod": _reducing(jnp.prod),
    "std": _spread,
    "sum": _reducing(jnp.sum),
    "var": _reducing(_variance),
    "var_mean": lambda x, dim=None, correction=None, keepdim=False: (
        _reducing(_variance)(x, dim, keepdim, correction=correction),
        _reducing(jnp.mean)(x, dim, keepdim),
    ),
}
OPERATIONS: Table = {
    **dict.fromkeys(("_cdist_forward", "cdist"), _distances),
    "all": _reducing(jnp.all),
    "amax": _reducing(jnp.max),
    "amin": _reducing(jnp.min),
    "any": _reducing(jnp.any),
    "argmax": _reducing(jnp.argmax),
    "argmin": _reducing(jnp.argmin),
    "linalg_vector_norm": _norm,
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "sort": _sort,
    "topk": _top,
}
