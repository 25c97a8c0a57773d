"""Load a folder or archive with a sub-folder of images per class."""

import collections
import functools
import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import jax.numpy as jnp
import numpy as np

from metagrad._checks import local_path, whole_number
from metagrad._drivers import console
from metagrad._phases import tell
from metagrad.data._archives import Opener, members
from metagrad.data._backbone import Backbone
from metagrad.data._classes import Classes
from metagrad.data._pixels import decoded, is_picture, square

MOST_LOADED_BYTES = 8 * 2**30
_SUFFIXES = ".png .jpg .jpeg .jpe .jfif .gif .bmp .tif .tiff .webp .avif .tga .ppm .pgm .pbm .pnm"
# These are images too, so skipping them would lose data.
_UNREADABLE = ".heic .heif .jxl .jp2 .svg .psd .dng .cr2 .cr3 .nef .arw .dcm"
_ARCHIVES = ".zip .tar .tgz .7z .rar"


def images(
    source: str | os.PathLike[str],
    *,
    size: int = 28,
    channels: int = 3,
    depth: int | None = None,
    backbone: Backbone | None = None,
    progress: bool = False,
) -> Classes:
    """Load `source/<class>/<image>` as float32 `[images, size, size, channels]` from 0 to 1.

    Each image is turned upright, laid on white if it is transparent (on black if it is drawn in
    white), cropped to its central square and scaled. Hidden files, and folders that merely wrap all
    the classes, are ignored. Other files that are no images are named in a logged line. Images of
    more than 8 bits share one scale: that of the fewest of 8, 10, 12, 14, 16 and so on bits that
    hold their largest value, apart from lone hot pixels.

    Args:
        source: A folder, or a zip or tar archive of one.
        size: The side of the result, in pixels.
        channels: 3 for RGB, or 1 for grey.
        depth: How many levels of folders name a class. It is needed only if there are several:
            for `birds/owl/1.png`, 1 makes the class `birds` and 2 makes it `birds/owl`.
        backbone: Load each image's features, `[images, width]`. The backbone then crops and scales
            in its own way, in place of `size` and `channels`.
        progress: Show a bar on standard error.

    >>> images("photos.zip", size=32).names  # doctest: +SKIP
    ('cats', 'dogs', 'owls')
    """
    whole_number(size, "size", least=1)
    if whole_number(channels, "channels") not in (1, 3):
        raise ValueError(f"`channels` is {channels}. Pass 3 for RGB, or 1 for grey.")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"`source` is {source!r}, but it must be a path. For arrays, use `group`.")
    path = local_path(source, "source")
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Pass a folder with a sub-folder per class."
        )
    with members(path, "Replace it with a whole copy, or pass a folder.") as found:
        files = [file for file, opener in found.items() if _is_image(path, file, opener)]
        if others := sorted(found.keys() - files):
            listed = ", ".join(map(str, others[:5])) + ", ..." * (len(others) > 5)
            tell(f"In {path}, left out as no images: {listed} ({len(others):,} in all).")
        labels = _labels(path, files, depth)
        fit, shape = _fitting(size, channels, backbone)
        if (needed := 4 * len(files) * math.prod(shape)) > MOST_LOADED_BYTES:
            raise ValueError(
                f"The {len(files):,} images in {path} would take {needed / 2**30:.1f} GiB, past "
                f"the limit of {MOST_LOADED_BYTES / 2**30:g} GiB. Lower `size`, or use fewer."
            )
        order = sorted(files, key=lambda file: (labels[file], _bare(file).with_suffix(""), file))
        with console.bar(0, len(files), unit="image", disable=not progress) as bar:

            def counted(picture: Any) -> np.ndarray:
                bar.update()
                return fit(picture)

            pixels, top = decoded(path, {x: found[x] for x in files}, order, counted, shape)
    counts = collections.Counter(labels[file] for file in order)
    return Classes(jnp.asarray(pixels), tuple(counts), tuple(counts.values()), top)


def image(
    path: str | os.PathLike[str], like: Classes, *, backbone: Backbone | None = None
) -> np.ndarray:
    """Load one file as `images` loaded those of `like`: to their size, channels and scale.

    If they are features, pass the same `backbone`.

    >>> image("new.jpg", images("photos.zip", size=32)).shape  # doctest: +SKIP
    (32, 32, 3)
    """
    file, (size, channels) = local_path(path, "path"), like.examples.shape[-2:]
    if (like.examples.ndim == 2) != (backbone is not None):
        raise ValueError("Pass the `backbone` that `like` was loaded with, or none for pixels.")
    if not file.is_file():
        raise FileNotFoundError(f"{path} is not a file. Pass an image, such as photo.jpg.")
    files = {file.name: lambda: file.open("rb")}
    return decoded(
        file.parent, files, [file.name], *_fitting(size, channels, backbone), like.white
    )[0][0]


def _fitting(
    size: int, channels: int, backbone: Backbone | None
) -> tuple[Callable[[Any], np.ndarray], tuple[int, ...]]:
    if backbone is None:
        return functools.partial(square, size, channels), (size, size, channels)
    if not isinstance(backbone, Backbone):
        raise TypeError(f"`backbone` is {backbone!r}. Pass `data.Backbone(name)`.")
    return lambda picture: backbone(picture.convert("RGB")), (backbone.width,)


def _bare(file: PurePosixPath) -> PurePosixPath:
    return file.with_suffix("") if file.suffix.lower() == ".gz" else file


def _is_image(source: Path, file: PurePosixPath, opener: Opener) -> bool:
    suffix = _bare(file).suffix.lower()
    if suffix in _UNREADABLE.split():
        raise ValueError(f"In {source}, {file} cannot be read. Convert it to PNG or JPEG.")
    if suffix in _ARCHIVES.split():
        raise ValueError(f"In {source}, {file} is an archive. Unpack it there, or remove it.")
    return suffix in _SUFFIXES.split() or is_picture(source, file, opener)


def _labels(
    source: Path, files: list[PurePosixPath], depth: int | None
) -> dict[PurePosixPath, str]:
    if not files:
        raise ValueError(f"{source} holds no image ({_SUFFIXES}). Pass the folder of the classes.")
    folders = {file: file.parent.parts for file in files}
    levels = zip(*folders.values(), strict=False)
    wrappers = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    folders = {file: parts[wrappers:] for file, parts in folders.items()}
    levels_wanted = 1 if depth is None else whole_number(depth, "depth", least=1)
    if loose := [file for file in files if len(folders[file]) < levels_wanted]:
        raise ValueError(
            f"In {source}, {min(loose)} is not in a class's folder. Give each of at least two "
            f"classes a sub-folder, {levels_wanted} deep, and move or remove other images."
        )
    if depth is None and (deep := [file for file in files if len(folders[file]) > 1]):
        parts = folders[min(deep)]
        raise ValueError(
            f"In {source}, {min(deep)} is in several folders, so its class is unclear. Set `depth` "
            f"to 1 for {parts[0]!r} or {len(parts)} for {'/'.join(parts)!r}, or pass a sub-folder."
        )
    labels = {file: "/".join(parts[:levels_wanted]) for file, parts in folders.items()}
    spellings: dict[str, str] = {}
    for label in sorted(set(labels.values())):
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"In {source}, the classes {other!r} and {label!r} differ only in letter case. "
                "Join the two folders, or give them clearer names."
            )
    return labels
