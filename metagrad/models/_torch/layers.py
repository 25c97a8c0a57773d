"""ATen's products, convolutions, pools and norms."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.scipy import ndimage

from metagrad.models._torch.elementwise import Table


def _linear(x: jax.Array, weight: jax.Array, bias: Any = None) -> jax.Array:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = jnp.tensordot(rows, weight, (1, weight.ndim - 1)).reshape(*x.shape[:-1], *weight.shape[:-1])
    return y if bias is None else y + jnp.broadcast_to(bias, y.shape)


def _addmm(bias: Any, x: Any, y: Any, beta: float = 1, alpha: float = 1) -> jax.Array:
    return x @ y + bias if (beta, alpha) == (1, 1) else alpha * (x @ y) + beta * bias


def _per_axis(value: Any, count: int) -> list[int]:
    return np.broadcast_to(value, count).tolist()


def _convolution(x: jax.Array, kernel: jax.Array, bias: Any, *options: Any) -> jax.Array:
    stride, padding, dilation, transposed, extra, groups = options
    count = x.ndim - 2
    stride, padding, dilation, extra = (
        _per_axis(value, count) for value in (stride, padding, dilation, extra)
    )
    ones, widths = [1] * count, [(n, n) for n in padding]
    if transposed:
        window = kernel.shape[2:]
        grouped = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = jnp.flip(lax.collapse(grouped, 0, 2), range(2, x.ndim))
        reach = [d * (k - 1) - p for d, k, p in zip(dilation, window, padding, strict=True)]
        widths = [(n, n + more) for n, more in zip(reach, extra, strict=True)]
    strides = (ones, stride) if transposed else (stride, ones)
    y = lax.conv_general_dilated(
        x, kernel, strides[0], widths, strides[1], dilation, feature_group_count=groups
    )
    return y if bias is None else y + bias.reshape(-1, *ones)


def _windows(x: Any, fill: Any, beyond: Any, *geometry: Any, ceil_mode: bool) -> jax.Array:
    """The entries of each window, along a new first axis. `beyond` fills what `ceil_mode` adds."""
    axes = list(zip(x.shape[-len(geometry[0]) :], *geometry, strict=True))
    lead, spans, widths, spare = x.ndim - len(axes), [], [], []
    for length, size, stride, padding, dilation in axes:
        room = length + 2 * padding - dilation * (size - 1) - 1
        steps = -(-room // stride) if ceil_mode else room // stride
        steps -= steps * stride >= length + padding
        spans.append(
            [slice(i * dilation, i * dilation + steps * stride + 1, stride) for i in range(size)]
        )
        widths.append((padding, padding))
        spare.append((0, max(0, steps * stride - room)))
    x = jnp.pad(x, [(0, 0)] * lead + widths, constant_values=fill)
    x = jnp.pad(x, [(0, 0)] * lead + spare, constant_values=beyond)
    return jnp.stack([x[..., *parts] for parts in itertools.product(*spans)])


def _geometry(count: int, size: Any, stride: Any, padding: Any, dilation: Any) -> list[list[int]]:
    return [_per_axis(value, count) for value in (size, stride or size, padding, dilation)]


def _max_pool(
    count: int,
    x: jax.Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[jax.Array, jax.Array]:
    geometry = _geometry(count, size, stride, padding, dilation)
    values = _windows(x, -jnp.inf, -jnp.inf, *geometry, ceil_mode=ceil_mode)
    numbers = jnp.arange(math.prod(x.shape[-count:])).reshape(x.shape[-count:])
    places = _windows(jnp.broadcast_to(numbers, x.shape), 0, 0, *geometry, ceil_mode=ceil_mode)
    is_first = lax.broadcasted_iota(int, values.shape, 0) == values.argmax(0)
    return jnp.where(is_first, values, 0).sum(0), jnp.where(is_first, places, 0).sum(0)


def _mean_pool(
    count: int,
    x: jax.Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> jax.Array:
    geometry = _geometry(count, size, stride, padding, 1)
    ones = jnp.ones(x.shape[-count:], x.dtype)
    counts = _windows(ones, counts_padding, 0, *geometry, ceil_mode=ceil_mode).sum(0)
    return _windows(x, 0, 0, *geometry, ceil_mode=ceil_mode).sum(0) / (divisor or counts)


def _adaptive_mean_pool(x: jax.Array, sizes: list[int]) -> jax.Array:
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        length, bins = x.shape[axis], np.arange(size)[:, None]
        entries = np.arange(length)
        inside = (entries >= bins * length // size) & (entries < -(-(bins + 1) * length // size))
        x = _mixed(x, inside / inside.sum(1, keepdims=True), axis)
    return x


def _adaptive_max_pool(x: jax.Array, sizes: list[int]) -> tuple[jax.Array, jax.Array]:
    lead = x.ndim - len(sizes)
    numbers = np.arange(math.prod(x.shape[lead:])).reshape(x.shape[lead:])
    bins = [
        [slice(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        for length, size in zip(x.shape[lead:], sizes, strict=True)
    ]
    windows = [numbers[parts].ravel() for parts in itertools.product(*bins)]
    widest = max(map(len, windows))
    table = jnp.asarray(np.stack([np.pad(w, (0, widest - len(w)), "edge") for w in windows]))
    flat = lax.collapse(x, lead)
    places = table[jnp.arange(len(table)), flat[..., table].argmax(-1)]
    shape = (*x.shape[:lead], *sizes)
    return jnp.take_along_axis(flat, places, -1).reshape(shape), places.reshape(shape)


def _mixed(x: jax.Array, shares: np.ndarray, axis: int) -> jax.Array:
    return jnp.moveaxis(jnp.tensordot(jnp.asarray(shares, x.dtype), x, (1, axis)), 0, axis)


def _resizing(mode: str) -> Callable[..., jax.Array]:
    """Resizing is linear along each axis, so PyTorch's own result on an identity is its matrix."""

    def resize(x: jax.Array, sizes: Any, *options: Any) -> jax.Array:
        *corners, factors = options
        for n, axis in enumerate(range(2, x.ndim)):
            identity = torch.eye(x.shape[axis], dtype=torch.float64)[None, :, :, None]
            size, factor = sizes and (sizes[n], 1), factors and (factors[n], 1)
            shares = torch.nn.functional.interpolate(identity, size, factor, mode, *corners)
            x = _mixed(x, shares[0, :, :, 0].numpy().T, axis)
        return x

    return resize


def _grid_sample(x: jax.Array, grid: jax.Array, method: int, edges: int, corners: bool) -> Any:
    if method > 1:
        raise NotImplementedError("bicubic interpolation")
    sizes = jnp.array(x.shape[2:], grid.dtype)
    places = (grid[..., ::-1] + 1) * (sizes - corners) / 2 - (0 if corners else 0.5)
    mode = ("constant", "nearest", "mirror" if corners else "reflect")[edges]
    sample = functools.partial(ndimage.map_coordinates, order=1 - method, mode=mode)
    return jax.vmap(jax.vmap(sample, (0, None)))(x, list(jnp.moveaxis(places, -1, 0)))


def _standardised(x: jax.Array, axes: Any, eps: float) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = x.mean(axes, keepdims=True)
    variance = jnp.square(x - mean).mean(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(variance + eps), mean, variance


def _affine(x: jax.Array, scale: Any, shift: Any, shape: Any) -> jax.Array:
    x = x if scale is None else x * scale.reshape(shape)
    return x if shift is None else x + shift.reshape(shape)


def _channels(x: jax.Array) -> tuple[int, ...]:
    return (-1, *[1] * (x.ndim - 2))


def _layer_norm(x: jax.Array, shape: list[int], scale: Any, shift: Any, eps: float) -> Any:
    y, _, _ = _standardised(x, range(x.ndim - len(shape), x.ndim), eps)
    return _affine(y, scale, shift, shape), None, None


def _group_norm(x: jax.Array, scale: Any, shift: Any, *options: Any) -> Any:
    *_, groups, eps = options
    y, _, _ = _standardised(x.reshape(len(x), groups, -1), -1, eps)
    return _affine(y.reshape(x.shape), scale, shift, _channels(x)), None, None


def _batch_norm(x: jax.Array, scale: Any, shift: Any, *options: Any) -> Any:
    *running, training, momentum, eps = options
    if not training:
        mean, variance = (statistic.reshape(_channels(x)) for statistic in running)
        y = (x - mean) * lax.rsqrt(variance + eps)
    else:
        y, mean, variance = _standardised(x, (0, *range(2, x.ndim)), eps)
        count = x.size // x.shape[1]
        pairs = zip(running, (mean, variance * count / max(1, count - 1)), strict=False)
        running = [old + momentum * (new.ravel() - old) for old, new in pairs]
    return _affine(y, scale, shift, _channels(x)), None, None, *running


OPERATIONS: Table = {
    "_adaptive_avg_pool2d": _adaptive_mean_pool,
    "_adaptive_avg_pool3d": _adaptive_mean_pool,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda *a: _batch_norm(*a[:5], False, *a[5:])[:3],
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _adaptive_max_pool),
    "addmm": _addmm,
    "addmv": _addmm,
    "avg_pool2d": functools.partial(_mean_pool, 2),
    "avg_pool3d": functools.partial(_mean_pool, 3),
    "bmm": jnp.matmul,
    "convolution": _convolution,
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    "linear": _linear,
    "max_pool2d_with_indices": functools.partial(_max_pool, 2),
    "max_pool3d_with_indices": functools.partial(_max_pool, 3),
    "mm": jnp.matmul,
    "native_group_norm": _group_norm,
    "native_layer_norm": _layer_norm,
    **{f"upsample_nearest{n}d": _resizing("nearest") for n in (1, 2, 3)},
    **{
        f"upsample_{kind}d": _resizing("bilinear")
        for kind in ("linear1", "bilinear2", "trilinear3")
    },
    "upsample_bicubic2d": _resizing("bicubic"),
}
