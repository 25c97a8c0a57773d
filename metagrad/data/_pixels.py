"""Turn image files into square arrays from 0 to 1."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from metagrad.data._archives import Opener, read

MOST_FILE_BYTES = 64 * 2**20
MOST_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "AVIF", "TGA")
_FULL = 2**16 - 1
_NEARLY_WHITE = 240


def decoded(
    source: Any,
    files: Mapping[Any, Opener],
    order: Sequence[Any],
    fit: Callable[[Any], np.ndarray],
    shape: tuple[int, ...],
    top: int | None = None,
) -> tuple[np.ndarray, int | None]:
    """A row for each file in `order`, and `top`: the value for white in those of over 8 bits.

    `fit` makes a row of this `shape` from an upright picture.
    Sensors keep 10 or 12 bits in a 16-bit file, so by default `top` follows from the largest value.
    """
    rows = {file: row for row, file in enumerate(order)}
    pixels, peaks = np.empty((len(rows), *shape), np.float32), {}
    for file, opener in files.items():
        with _explained(source, file):
            image, values = _opened(opener)
            image = _opaque(image) if values is None else None
        if values is None:
            pixels[rows[file]] = fit(image)  # whose faults are not the file's
        else:
            peaks[file] = _peak(values)
    if peaks and top is None:
        bits = max(8, max(peaks.values()).bit_length())
        top = 2 ** (bits + bits % 2) - 1
    for file in peaks:
        with _explained(source, file):
            image = _opaque(_narrowed(*_opened(files[file]), top))
        pixels[rows[file]] = fit(image)
    return pixels, top


def is_picture(source: Any, file: Any, opener: Opener) -> bool:
    """Whether a file begins as an image does, whatever its name."""
    from PIL import Image

    with _explained(source, file), opener() as stream:
        try:
            Image.open(stream, "r", _FORMATS[:-1])  # TGA has no signature
        except Image.UnidentifiedImageError:
            return False
    return True


def _peak(values: np.ndarray) -> int:
    """The largest value that two neighbours reach, which a sensor's hot pixel does not."""
    flat = values.reshape(-1, *values.shape[2:])
    return int((np.minimum(flat[1:], flat[:-1]) if len(flat) > 1 else flat).max())


@contextlib.contextmanager
def _explained(source: Any, file: Any) -> Iterator[None]:
    from PIL import Image, PngImagePlugin

    # Pillow takes a large colour profile for an attack.
    usual, PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_CHUNK, MOST_FILE_BYTES
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    except Exception as error:  # zipfile, zlib and Pillow each have errors of their own
        reason = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(
            f"In {source}, {file} cannot be loaded: {reason}. Replace, shrink or remove it."
        ) from error
    finally:
        PngImagePlugin.MAX_TEXT_CHUNK = usual


def _opened(opener: Opener) -> tuple[Any, np.ndarray | None]:
    """The upright image, and its values if they are whole numbers of more than 8 bits."""
    from PIL import Image, ImageOps

    content = read(opener, MOST_FILE_BYTES)
    image: Any = Image.open(io.BytesIO(content), "r", _FORMATS)
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(
            f"it has {image.width}x{image.height} pixels, past the limit of {MOST_PIXELS:,}"
        )
    is_deep_colour = image.mode in ("RGB", "RGBA") and "16" in _raw_mode(image)[-3:]
    bands = [1, 1, 1] if _raw_mode(image).startswith("LA") else [0, 1, 2]
    image = ImageOps.exif_transpose(image)
    if is_deep_colour:
        low = ImageOps.exif_transpose(_low_bytes(Image.open(io.BytesIO(content), "r", _FORMATS)))
        return image, np.asarray(image, np.int32)[..., :3] << 8 | np.asarray(low)[..., bands]
    if not image.mode.startswith(("I", "F")):
        return image, None
    values = np.asarray(image)  # Pillow would clip these to 8 bits, not scale them
    if not 0 <= values.min() <= values.max() <= (1 if image.mode == "F" else np.inf):
        raise ValueError("its values are neither whole numbers from 0 up, nor from 0 to 1")
    return (_narrowed(image, values, 1), None) if image.mode == "F" else (image, values)


def _raw_mode(image: Any) -> str:
    """How a PNG's or a TIFF's bytes are read, such as `RGB;16B`."""
    if image.format not in ("PNG", "TIFF"):
        return ""
    arguments = image.tile[0][3]
    return arguments if isinstance(arguments, str) else arguments[0]


def _low_bytes(image: Any) -> Any:
    """Of 16-bit colour, Pillow keeps the high bytes. In the other byte order, it keeps the low."""
    mode = _raw_mode(image)
    other = mode[:-1] + ("L" if mode.endswith("B") else "B")
    if mode.startswith("LA"):  # grey with alpha has no such mode, but its four bytes make one
        other = "RGBA"
    image.tile = [
        tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
        for tile in image.tile
    ]
    return image


def _narrowed(image: Any, values: Any, top: Any) -> Any:
    """The image in 8 bits."""
    from PIL import Image

    if values.ndim == 3 and top == _FULL:
        return image
    narrow = Image.fromarray((255 * (values / top).clip(0, 1)).round().astype(np.uint8))
    if image.mode == "RGBA":
        narrow.putalpha(image.getchannel("A"))
    return narrow


def _opaque(image: Any) -> Any:
    from PIL import Image

    if image.has_transparency_data:
        rgba = np.asarray(image := image.convert("RGBA"))
        ink = rgba[rgba[..., 3] > 0, :3]
        paper = "black" if ink.size and ink.min() >= _NEARLY_WHITE else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, paper), image)
    return image if image.mode == "L" else image.convert("RGB")


def square(size: int, channels: int, image: Any) -> np.ndarray:
    """A picture's central square, scaled, from 0 to 1."""
    from PIL import Image, ImageOps

    image = image.convert("RGB" if channels == 3 else "L")
    image = ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS)
    return np.asarray(image, np.float32).reshape(size, size, channels) / 255
