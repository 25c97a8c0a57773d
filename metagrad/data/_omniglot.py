"""Omniglot: 1,623 handwritten characters, each drawn 20 times."""

import collections
import io
import os
from pathlib import Path, PurePosixPath

import jax
import numpy as np

from metagrad._checks import whole_number
from metagrad.data._archives import Opener, members
from metagrad.data._classes import Splits
from metagrad.data._files import REMEDY, data_folder, locate

_URL = "https://github.com/brendenlake/omniglot/raw/master/python"
_CHARACTERS = {"images_background": 964, "images_evaluation": 659}
_MD5 = {
    "images_background": "68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation": "6b91aef0f799c5bb55b94e3f2daec811",
}
_NON_TEST_CHARACTERS = 1200
_DRAWINGS = 20
_SIDE = 105
_MOST_FILE_BYTES = 2**20  # a drawing takes under 1 kB


def omniglot(
    folder: str | os.PathLike[str] | None = None, *, size: int = 28, validation: int = 100
) -> Splits:
    """Load Omniglot (Lake, Salakhutdinov and Tenenbaum 2015), downloading what is missing.

    Each split is a float32 array `[characters, 20, size, size, 1]` in which ink is 1 and paper 0.
    One fixed shuffle sets 423 characters aside for the test and leaves 1,200, as in Finn et al.
    (2017). For their rotations, pass `rotate=True` to `episodes`.

    Args:
        folder: Holds `images_background` and `images_evaluation`, zipped or unpacked, directly or
            in `omniglot/`. The default is `$METAGRAD_DATA`, or else the user's cache. Only a
            download writes to it.
        size: The side of the images, which are scaled down from 105 pixels.
        validation: How many of the 1,200 characters to hold out. The test split stays the same.

    >>> omniglot().train.shape  # doctest: +SKIP
    (1100, 20, 28, 28, 1)
    """
    if whole_number(size, "size", least=1) > _SIDE:
        raise ValueError(f"`size` is {size}, but the drawings have {_SIDE} pixels. Lower it.")
    training = _NON_TEST_CHARACTERS - whole_number(validation, "validation")
    if training < 1:
        raise ValueError(
            f"`validation` is {validation}, which leaves none of the {_NON_TEST_CHARACTERS} "
            "characters for training. Lower it."
        )
    forms = {name: [f"{name}.zip", name] for name in _MD5}  # a zip cannot be half unpacked
    sources = locate(data_folder(folder), "omniglot", _URL, forms, _MD5)
    scaling = _scaling_matrix(size)
    characters = [image for name in sources for image in _read(name, sources[name], scaling)]
    # NumPy promises never to change RandomState's stream, so neither does the split.
    order = np.random.RandomState(0).permutation(len(characters))
    images = np.stack([characters[index] for index in order])[..., None]
    return Splits(*jax.device_put(np.split(images, [training, _NON_TEST_CHARACTERS])))


def _read(name: str, source: Path, scaling: np.ndarray) -> list[np.ndarray]:
    """The scaled drawings of each character, in an order that does not depend on the packing."""
    with members(source, REMEDY) as found:
        files = {file: opener for file, opener in found.items() if file.suffix.lower() == ".png"}
        characters = collections.defaultdict(list)
        for file in sorted(files, key=lambda file: file.parts):
            characters[file.parent].append(file)
        if len(characters) != _CHARACTERS[name]:
            raise ValueError(
                f"{source} holds {len(characters)} characters, but Omniglot's {name} has "
                f"{_CHARACTERS[name]}. {REMEDY}"
            )
        scaled = []
        for character, drawings in characters.items():
            if len(drawings) != _DRAWINGS:
                raise ValueError(
                    f"In {source}, {character} has {len(drawings)} drawings, but every character "
                    f"has {_DRAWINGS}. {REMEDY}"
                )
            ink = np.stack([_ink(source, file, files[file]) for file in drawings])
            scaled.append((scaling @ ink.astype(np.float32) @ scaling.T).clip(0, 1))
        return scaled


def _ink(source: Path, file: PurePosixPath, opener: Opener) -> np.ndarray:
    """One drawing, True where the pen went."""
    from PIL import Image

    try:
        with opener() as stream:
            encoded = io.BytesIO(stream.read(_MOST_FILE_BYTES))
        image = Image.open(encoded, formats=["PNG"])
        if image.size != (_SIDE, _SIDE):
            raise ValueError(f"it has {image.width}x{image.height} pixels, not {_SIDE}x{_SIDE}")
        ink = np.asarray(image.convert("L")) < 128
        if not 0 < np.count_nonzero(ink) < ink.size / 2:
            raise ValueError("it does not show dark strokes on white")
    except Exception as error:  # zipfile, zlib and Pillow each have errors of their own
        raise ValueError(
            f"{source} is damaged: {file} is not an Omniglot drawing ({error}). {REMEDY}"
        ) from error
    return ink


def _scaling_matrix(size: int) -> np.ndarray:
    """Pillow's Lanczos filter as a matrix, which scales many images in one product."""
    from PIL import Image

    identity = Image.fromarray(np.eye(_SIDE, dtype=np.float32))
    return np.asarray(identity.resize((_SIDE, size), Image.Resampling.LANCZOS))
