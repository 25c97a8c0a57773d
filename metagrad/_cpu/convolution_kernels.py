"""The three products of a convolution, in the forms that XLA runs fastest on a CPU.

Inside a loop, XLA uses its fast convolution only on channels-last operands, and otherwise a naive
one that is 30 to 60 times slower. So everything here is channels-last: images are
`[batch, *space, channels]` and filters are `[*taps, channels in a group, features]`.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._cpu.windows import MOST_TAPS, Shape, Windows

Array = jax.Array

_NARROW = 8  # fewer channels than this leave a vector register mostly empty
_PATCH_BYTES = 3 * 2**20  # larger patches leave the cache before they are used


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Per spatial axis: input i meets output o at tap t if
    `i * input_stride + before == o * stride + t * dilation`."""

    inputs: Shape
    outputs: Shape
    taps: Shape
    input_stride: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    groups: int

    def swapped(self) -> Self:
        """The same relation with inputs and outputs exchanged, for a mirrored filter."""
        axes = zip(self.taps, self.dilation, self.before, strict=True)
        return dataclasses.replace(
            self,
            inputs=self.outputs,
            outputs=self.inputs,
            input_stride=self.stride,
            stride=self.input_stride,
            before=tuple((taps - 1) * step - before for taps, step, before in axes),
        )

    def windows(self, batch: int, channels: int) -> Windows:
        """The windows over an image whose input stride has been spelled out with zeros."""
        return Windows(
            size=(1, *self.taps, 1),
            count=(batch, *self.outputs, channels),
            stride=(1, *self.stride, 1),
            dilation=(1, *self.dilation, 1),
            before=(0, *self.before, 0),
        )


def output(x: Array, filters: Array, geometry: Geometry, *, mapped: bool) -> Array:
    """The convolution itself. `mapped` says that the caller will vmap it over filters."""
    # The filter's gradient makes the same patches, and XLA then builds them once.
    shares_patches = _fitting_images(x, geometry) >= len(x)
    return _convolve(x, filters, geometry, by_patches=mapped or shares_patches)


def _fitting_images(x: Array, geometry: Geometry) -> int:
    """How many images have patches that stay in cache."""
    patch_entries = math.prod((*geometry.taps, *geometry.outputs, x.shape[-1]))
    return max(1, _PATCH_BYTES // (patch_entries * x.dtype.itemsize))


def _convolve(x: Array, filters: Array, geometry: Geometry, *, by_patches: bool) -> Array:
    windows = geometry.windows(len(x), x.shape[-1])
    depth, features = filters.shape[-2], filters.shape[-1] // geometry.groups
    # Reading windows would multiply by the zeros between inputs, or fill few lanes.
    is_wasteful = max(geometry.input_stride) > 1 or features < min(_NARROW, depth)
    if is_wasteful and windows.taps <= MOST_TAPS and max(geometry.stride) == 1:
        return _scatter_products(x, filters, geometry)
    x = _spread(x, geometry)
    suits_library = geometry.groups == 1 and not by_patches and x.dtype == jnp.float32
    if suits_library or windows.taps > MOST_TAPS:
        padding = windows.padding(x.shape)[1:-1]
        return _library(x, filters, geometry.stride, padding, geometry.dilation, geometry.groups)
    if geometry.groups == 1:
        return windows.patches(x) @ lax.collapse(filters, 0, -1)
    filters = filters.reshape(windows.taps, depth, geometry.groups, features)
    taps = [_grouped(tap, geometry) for tap in windows.read(x)]
    if depth == 1:  # depthwise: nothing to contract but the taps
        result = sum(tap * row for tap, row in zip(taps, filters, strict=True))
    else:
        result = jnp.einsum("ngtc,tcgk->ngk", jnp.stack(taps, 2), filters)
    return jnp.reshape(result, (len(x), *geometry.outputs, -1))


def input_gradient(cotangent: Array, filters: Array, geometry: Geometry, *, mapped: bool) -> Array:
    """The product with the image left out: a convolution with the mirrored filter."""
    filters, geometry = _mirror(filters, geometry), geometry.swapped()
    is_plain = (
        geometry.groups == 1 == max(geometry.stride) and math.prod(geometry.taps) <= MOST_TAPS
    )
    # A small product uses every core, where the library's convolution may use only one.
    if is_plain and _fitting_images(cotangent, geometry) >= len(cotangent):
        return _scatter_products(cotangent, filters, geometry)
    return _convolve(cotangent, filters, geometry, by_patches=mapped)


def filter_gradient(x: Array, cotangent: Array, geometry: Geometry) -> Array:
    """The product with the filter left out."""
    if max(geometry.input_stride) > 1 and max(geometry.stride) == 1:
        return _mirror(filter_gradient(cotangent, x, geometry.swapped()), geometry)
    x = _spread(x, geometry)
    windows = geometry.windows(len(x), x.shape[-1])
    if windows.taps > MOST_TAPS:
        # The cotangent acts as the filter, and batch and channels trade places.
        result = _library(
            x.swapaxes(0, -1),
            jnp.moveaxis(cotangent, 0, -2),
            geometry.dilation,
            windows.padding(x.shape)[1:-1],
            geometry.stride,
            batch_groups=geometry.groups,
        )
        return jnp.moveaxis(result, 0, -2)
    # Patches are many times the image, so they are made for a few images at a time.
    fitting = _fitting_images(x, geometry)
    if fitting >= len(x):
        return _patch_gradient(x, cotangent, geometry)
    size = next(n for n in range(fitting, 0, -1) if len(x) % n == 0)
    chunks = [a.reshape(-1, size, *a.shape[1:]) for a in (x, cotangent)]
    shape = (*geometry.taps, x.shape[-1] // geometry.groups, cotangent.shape[-1])

    def add(total: Array, chunk: list[Array]) -> tuple[Array, None]:
        return total + _patch_gradient(chunk[0], chunk[1], geometry), None

    return lax.scan(add, jnp.zeros_like(x, shape=shape), chunks)[0]


def _patch_gradient(x: Array, cotangent: Array, geometry: Geometry) -> Array:
    windows, depth = geometry.windows(len(x), x.shape[-1]), x.shape[-1] // geometry.groups
    if geometry.groups == 1:
        patches, rows = (lax.collapse(a, 0, -1) for a in (windows.patches(x), cotangent))
        # XLA copies a transposed left operand, so that should be the smaller one.
        if patches.size <= rows.size:
            return (patches.T @ rows).reshape(*geometry.taps, depth, -1)
        return jnp.moveaxis((rows.T @ patches).reshape(-1, *geometry.taps, depth), 0, -1)
    taps, rows = [_grouped(tap, geometry) for tap in windows.read(x)], _grouped(cotangent, geometry)
    if depth == 1:
        result = jnp.stack([(tap * rows).sum(0) for tap in taps])
    else:
        result = jnp.einsum("ngtc,ngk->tcgk", jnp.stack(taps, 2), rows)
    return result.reshape(*geometry.taps, depth, -1)


def _library(
    x: Array,
    filters: Array,
    stride: Shape,
    padding: list[tuple[int, int]],
    dilation: Shape,
    groups: int = 1,
    batch_groups: int = 1,
) -> Array:
    last, space = x.ndim - 1, tuple(range(x.ndim - 2))
    image = (0, last, *(axis + 1 for axis in space))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *space), image)
    # The library has no negative padding, so crop first.
    crop = [(min(before, 0), min(after, 0), 0) for before, after in [(0, 0), *padding, (0, 0)]]
    if any(map(any, crop)):
        grow = [(max(before, 0), max(after, 0), 0) for before, after in [(0, 0), *padding, (0, 0)]]
        zero = jnp.zeros((), x.dtype)
        x, padding = lax.pad(lax.pad(x, zero, grow), zero, crop), [(0, 0)] * len(padding)
    return lax.conv_general_dilated(
        x, filters, stride, padding, None, dilation, layout, groups, batch_groups
    )


def _scatter_products(x: Array, filters: Array, geometry: Geometry) -> Array:
    """Multiply every input by every tap, and add each product where it belongs."""
    windows = geometry.swapped().windows(len(x), filters.shape[-1])
    filters = filters.reshape(windows.taps, filters.shape[-2], geometry.groups, -1)[::-1]
    if geometry.groups == 1:
        products = x @ lax.collapse(filters.swapaxes(0, 1), 1)
    else:
        products = jnp.einsum("ngc,tcgk->ntgk", _grouped(x, geometry), filters)
    taps = jnp.split(products.reshape(*x.shape[:-1], -1), windows.taps, -1)
    return windows.add_back(taps, (len(x), *geometry.outputs, windows.count[-1]))


def _mirror(filters: Array, geometry: Geometry) -> Array:
    """Reverse the taps, and exchange channels and features within each group."""
    grouped = filters.reshape(*filters.shape[:-1], geometry.groups, -1).swapaxes(-1, -3)
    return lax.rev(grouped.reshape(*grouped.shape[:-2], -1), range(len(geometry.taps)))


def _grouped(image: Array, geometry: Geometry) -> Array:
    """An image as `[pixels, groups, channels in a group]`."""
    return image.reshape(-1, geometry.groups, image.shape[-1] // geometry.groups)


def _spread(x: Array, geometry: Geometry) -> Array:
    gaps = [(0, 0, stride - 1) for stride in (1, *geometry.input_stride, 1)]
    return lax.pad(x, jnp.zeros((), x.dtype), gaps) if any(map(any, gaps)) else x
