"""Files that survive a kill: checksummed, flushed to disk, and locked against a second writer."""

import contextlib
import os
import sys
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

Extent: TypeAlias = tuple[int, int]  # a count of leading bytes, and their CRC-32

EMPTY: Extent = (0, 0)
_CHUNK_BYTES = 2**24


def local_path(directory: Any) -> Path:
    """Check the argument `directory`."""
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"`directory` is {directory!r}, but it must be a path. Pass a str or Path.")
    if "://" in os.fspath(directory):
        raise ValueError(f"`directory` is the URL {directory}. Pass a local or a mounted path.")
    return Path(directory).expanduser().absolute()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The lock leaves no file, and dies with the process."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _descriptor(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"Another run is using {folder}. Wait for it to end, or choose another directory."
            ) from None
        except OSError:
            pass  # some network file systems have no locks
        yield


def measure(path: Path, size: int | None = None, known: Extent = EMPTY) -> Extent:
    """The extent of a file's first `size` bytes, or of all. It reads on from what is `known`."""
    done, checksum = known
    size = path.stat().st_size if size is None else size
    with path.open("rb") as file:
        file.seek(done)
        while chunk := file.read(min(_CHUNK_BYTES, size - done)):
            done, checksum = done + len(chunk), zlib.crc32(chunk, checksum)
    return done, checksum


def append(path: Path, content: bytes | memoryview) -> None:
    """Add to the end of a file, which need not exist."""
    with path.open("ab") as file:
        file.write(content)


def cut(path: Path, size: int) -> None:
    """Drop what follows a file's first `size` bytes."""
    if path.stat().st_size > size:  # so that a finished run opens without write access
        os.truncate(path, size)


def replace(path: Path, text: str) -> None:
    """Write a file such that a kill leaves either the old content or the new."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)


def write_arrays(folder: Path, arrays: list[np.ndarray]) -> None:
    """Save arrays with Orbax, under their positions. It takes no empty array, and no empty list."""
    if tree := {str(index): array for index, array in enumerate(arrays) if array.size}:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder, tree)


def read_arrays(folder: Path, like: list[Any]) -> list[np.ndarray]:
    """Load what `write_arrays` saved of arrays shaped `like` these."""
    tree = {}
    if any(array.size for array in like):
        with _checkpointer() as checkpointer:
            tree = checkpointer.restore(folder)
    return [tree[str(i)] if x.size else np.empty(x.shape, x.dtype) for i, x in enumerate(like)]


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    with warnings.catch_warnings():
        # Orbax lags behind JAX's deprecations, and where warnings are errors that loses a save.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"orbax\.")
        import orbax.checkpoint as ocp

        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer


@contextlib.contextmanager
def _descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
