"""ATen's operations that move, pick and place entries. An index out of range gives NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metagrad.config import is_measuring
from metagrad.models._torch.elementwise import Table
from metagrad.models._torch.export import STOP_GRADIENT_STEP


def _at(x: jax.Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


def _slice(x: jax.Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    if step == STOP_GRADIENT_STEP:
        return lax.stop_gradient(x)
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, min(start, end), end, step, dim % x.ndim)


def _slice_scatter(
    x: jax.Array, source: jax.Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> jax.Array:
    if x.shape == source.shape:
        return source
    where = slice(*slice(start, end, step).indices(x.shape[dim]))
    return x.at[_at(x, dim, where)].set(source.astype(x.dtype))


def _squeeze(x: jax.Array, dims: Any = None) -> jax.Array:
    dims = range(x.ndim) if dims is None else np.ravel(dims).tolist()
    return x.squeeze([dim for dim in dims if x.ndim and x.shape[dim] == 1])


def _expand(x: jax.Array, sizes: list[int], implicit: bool = False) -> jax.Array:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [was if n == -1 else n for was, n in zip(own, sizes, strict=True)])


def _cat(arrays: list[jax.Array], dim: int = 0) -> jax.Array:
    return jnp.concatenate([x for x in arrays if x.shape != (0,)] or arrays[:1], dim)


def _pad(x: jax.Array, sizes: list[int], value: float = 0) -> jax.Array:
    widths = [(low, high, 0) for low, high in zip(sizes[-2::-2], sizes[::-2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(widths)) + widths)


def _unfold(x: jax.Array, dim: int, size: int, step: int) -> jax.Array:
    places = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, places, dim), dim % x.ndim + 1, -1)


def _embedding(
    table: jax.Array, ids: jax.Array, padding: int = -1, by_frequency: bool = False, *_: bool
) -> jax.Array:
    if by_frequency:
        raise NotImplementedError("`scale_grad_by_freq`")
    rows = jnp.take(table, ids, axis=0)
    if padding < 0 or is_measuring():
        return rows
    return jnp.where((ids == padding)[..., None], _untrained(rows), rows)


@jax.custom_jvp
def _untrained(x: jax.Array) -> jax.Array:
    """`x`, with no gradient. It may still change, as a tied row does, and the run depends on it."""
    return x


_untrained.defjvp(lambda primals, tangents: (primals[0], 0 * tangents[0]))


def _embedding_bag(
    table: jax.Array,
    ids: jax.Array,
    offsets: jax.Array,
    by_frequency: bool = False,
    mode: int = 0,
    _: bool = False,
    weights: Any = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    count = len(offsets) - has_last_offset
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), "right") - 1
    bags = jnp.where((ids == padding) & (padding >= 0), count, bags)  # which is dropped
    rows = _embedding(table, ids, -1, by_frequency)
    rows = rows if weights is None else rows * weights[:, None]
    sizes = jax.ops.segment_sum(jnp.ones((len(ids), 1), rows.dtype), bags, count)
    if mode == 2:
        return jnp.where(sizes > 0, jax.ops.segment_max(rows, bags, count), 0), None, None, None
    total = jax.ops.segment_sum(rows, bags, count)
    return total / jnp.maximum(sizes, 1) if mode else total, None, None, None


def _masked_scatter(x: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    places = jnp.maximum(0, mask.cumsum() - 1).reshape(x.shape)
    return jnp.where(mask, jnp.take(source.ravel(), places), x)


def _places(index: jax.Array, dim: int) -> tuple[jax.Array, ...]:
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _gather(x: jax.Array, dim: int, index: jax.Array, sparse_grad: bool = False) -> jax.Array:
    sizes = list(index.shape)
    sizes[dim] = x.shape[dim]
    return jnp.take_along_axis(_corner(x, sizes), index, dim)


def _corner(source: Any, shape: Any) -> Any:
    return lax.slice(source, [0] * len(shape), shape) if jnp.ndim(source) else source


def _scatter(x: jax.Array, dim: int, index: jax.Array, source: Any, reduce: Any = None) -> Any:
    update = getattr(x.at[_places(index, dim)], reduce or "set")
    return update(jnp.asarray(_corner(source, index.shape), x.dtype))


def _scatter_reduce(*args: Any, include_self: bool = True) -> jax.Array:
    *operands, kind = args
    known = {"sum": "add", "amax": "max", "amin": "min"}
    if kind not in known or not include_self:
        raise NotImplementedError(f"`reduce={kind!r}` and `include_self={include_self}`")
    return _scatter(*operands, reduce=known[kind])  # type: ignore[misc]


def _indices(indices: list[Any]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == bool for index in indices):
        raise NotImplementedError("a mask for an index")
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: jax.Array, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    if len(indices) == 1 and indices[0].dtype == bool and values.size == 1:
        mask = jnp.expand_dims(indices[0], range(indices[0].ndim, x.ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    place = x.at[_indices(indices)]
    return (place.add if accumulate else place.set)(values.astype(x.dtype))


def as_strided(own: Any, x: jax.Array, sizes: Any, strides: Any, offset: int | None = None) -> Any:
    """A view of the memory of `x`, which is laid out as the tensor `own` is."""
    order = np.argsort(own.stride())[::-1].tolist()
    if own.storage_offset() or not own.permute(order).is_contiguous():
        raise NotImplementedError("an operand that is a part of another")
    places = sum((i * n for i, n in zip(np.indices(sizes), strides, strict=True)), offset or 0)
    return x.transpose(order).ravel()[places]


OPERATIONS: Table = {
    **dict.fromkeys(("_to_copy", "alias", "clone", "lift_fresh_copy"), lambda x: x),
    **dict.fromkeys(("_unsafe_view", "view"), jnp.reshape),
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag),
    "cat": _cat,
    "constant_pad_nd": _pad,
    "copy": lambda x, source, *_: jnp.broadcast_to(source, x.shape),
    "detach": lax.stop_gradient,
    "diagonal": lambda x, offset=0, first=0, second=1: jnp.diagonal(x, offset, first, second),
    "embedding": _embedding,
    "expand": _expand,
    "flip": jnp.flip,
    "gather": _gather,
    "index": lambda x, indices: x.at[_indices(indices)].get(mode="fill"),
    "index_put": _index_put,
    "index_select": lambda x, dim, index: jnp.take(x, jnp.atleast_1d(index), dim),
    "masked_scatter": _masked_scatter,
    "permute": jnp.transpose,
    "repeat": jnp.tile,
    "scatter": _scatter,
    "scatter_add": lambda *args: _scatter(*args, reduce="add"),  # type: ignore[misc]
    "scatter_reduce": _scatter_reduce,
    "select": lambda x, dim, index: x[_at(x, dim, index)],
    "select_scatter": lambda x, source, dim, index: x.at[_at(x, dim, index)].set(source),
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "split_with_sizes": lambda x, sizes, dim=0: lax.split(x, sizes, dim),
    "squeeze": _squeeze,
    "unfold": _unfold,
    "unsqueeze": jnp.expand_dims,
}
