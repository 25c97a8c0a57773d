"""Lists of arrays as bare bytes, one after another, which a device can read where they lie.

Orbax copies and compresses what it saves, which for a state per step takes longer than the step.
"""

import itertools
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metagrad._store.arrays import as_bytes

_ALIGNMENT = 64  # at which XLA uses a host's array without a copy


def size(types: Sequence[Any], alignment: int = _ALIGNMENT) -> int:
    """The bytes in a record of arrays of these types."""
    return sum(-(-_bytes(like) // alignment) * alignment for like in types)


def write(path: Path, arrays: list[np.ndarray]) -> None:
    """Write a record, such that a kill leaves all of it or none."""
    draft = path.with_name(f"{path.name}.draft")
    try:
        with draft.open("wb") as file:
            for array in arrays:
                file.writelines([as_bytes(array), bytes(-array.nbytes % _ALIGNMENT)])
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def mapped(path: Path, types: Sequence[Any]) -> list[np.ndarray]:
    """The arrays of a record, which the system starts to read in the background."""
    if not size(types) or sys.platform == "win32":  # which cannot delete a file that is mapped
        return list(_views(np.fromfile(path, np.uint8), types, _ALIGNMENT))
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content.madvise(mmap.MADV_WILLNEED)
    return list(_views(np.frombuffer(content, np.uint8), types, _ALIGNMENT))


def as_row(arrays: list[np.ndarray]) -> bytes:
    """A record without gaps, for a file of many."""
    return b"".join(map(as_bytes, arrays))


def read_row(path: Path, index: int, types: Sequence[Any]) -> list[np.ndarray]:
    """One of the rows in a file."""
    content = np.fromfile(path, np.uint8, size(types, 1), offset=index * size(types, 1))
    return [view.copy() for view in _views(content, types, 1)]


def _views(content: np.ndarray, types: Sequence[Any], alignment: int) -> Iterator[np.ndarray]:
    starts = itertools.accumulate((size([like], alignment) for like in types), initial=0)
    for start, like in zip(starts, types, strict=False):
        yield content[start : start + _bytes(like)].view(like.dtype).reshape(like.shape)


def _bytes(like: Any) -> int:
    return math.prod(like.shape) * like.dtype.itemsize
