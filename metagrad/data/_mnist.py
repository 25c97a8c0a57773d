"""MNIST: 70,000 handwritten digits."""

import math
import os
import struct
from pathlib import Path

import jax
import numpy as np

from metagrad._checks import whole_number
from metagrad.data._archives import members, read
from metagrad.data._classes import Splits
from metagrad.data._files import REMEDY, data_folder, locate

_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
_MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
_COUNTS = {"train": 60_000, "t10k": 10_000}
_MOST_FILE_BYTES = 64 * 2**20


def mnist(folder: str | os.PathLike[str] | None = None, *, validation: int = 0) -> Splits:
    """Load MNIST (LeCun, Cortes and Burges), downloading what is missing.

    Each split is `(images, labels)`: float32 `[digits, 28, 28, 1]` in which ink is 1, and int32.

    Args:
        folder: Holds the four official files, packed or not, directly or in `mnist/`. The default
            is `$METAGRAD_DATA`, or else the user's cache.
        validation: How many digits to hold out from the end of the 60,000 for training.

    >>> mnist().test[0].shape  # doctest: +SKIP
    (10000, 28, 28, 1)
    """
    training = _COUNTS["train"] - whole_number(validation, "validation")
    if training < 1:
        raise ValueError(
            f"`validation` is {validation}, which leaves nothing to train on. Lower it."
        )
    forms = {name: _spellings(name) for name in _MD5}
    sources = locate(data_folder(folder), "mnist", _URL, forms, _MD5)

    def load(part: str) -> tuple[np.ndarray, np.ndarray]:
        pixels = _read(sources[f"{part}-images-idx3-ubyte"], (_COUNTS[part], 28, 28), 255)
        labels = _read(sources[f"{part}-labels-idx1-ubyte"], (_COUNTS[part],), 9)
        return pixels[..., None] / np.float32(255), labels.astype(np.int32)

    (x, y), test = load("train"), load("t10k")
    return jax.device_put(Splits((x[:training], y[:training]), (x[training:], y[training:]), test))


def _spellings(name: str) -> list[str]:
    """Unpacking on Windows gives the name with a dot, sometimes in a folder of the other."""
    stems = name, name.replace("-idx", ".idx")
    return [stem + suffix for suffix in (".gz", "", ".zip", ".GZ", ".ZIP") for stem in stems]


def _read(source: Path, shape: tuple[int, ...], largest: int) -> np.ndarray:
    header = struct.pack(f">2xBB{len(shape)}I", 8, len(shape), *shape)
    try:
        if source.is_dir() or source.suffix.lower() == ".zip":
            with members(source, "") as files:
                if len(files) != 1:
                    raise ValueError(f"it holds {len(files)} files, not one")
                content = read(files.popitem()[1], _MOST_FILE_BYTES)
        else:
            content = read(lambda: source.open("rb"), _MOST_FILE_BYTES)
        if not content.startswith(header) or len(content) != len(header) + math.prod(shape):
            raise ValueError(f"it does not hold an array of shape {shape}")
        values = np.frombuffer(content, np.uint8, offset=len(header)).reshape(shape)
        if values.max() > largest:
            raise ValueError(f"it holds a value above {largest}")
    except Exception as error:  # zipfile, gzip and zlib each have errors of their own
        raise ValueError(f"{source} is not MNIST's file: {error}. {REMEDY}") from error
    return values
