"""Files that survive a kill: checksummed, flushed to disk, and locked against a second writer."""

import contextlib
import errno
import os
import re
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import filelock
import jax
import numpy as np

Extent: TypeAlias = tuple[int, int]  # a count of leading bytes, and their CRC-32

EMPTY: Extent = (0, 0)
_CHUNK_BYTES = 2**24


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a run's folder, and keep other runs out of it. The lock dies with the process."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file, but a run needs a directory. Choose another.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            with unless_read_only():
                stack.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
        except filelock.Timeout:
            raise ValueError(
                f"Another run is using {folder}. Wait for it to end, or choose another directory."
            ) from None
        yield


@contextlib.contextmanager
def unless_read_only() -> Iterator[None]:
    """For a write that a finished run can do without, so that it opens from an archive."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise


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
    """Add to the end of a file, which need not exist. On a full disk, it gets none of it."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError:
        with contextlib.suppress(OSError):
            cut(path, size)
        raise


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
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # a file system that cannot
            raise
    finally:
        os.close(descriptor)


def write_arrays(folder: Path, arrays: list[np.ndarray]) -> None:
    """Save arrays with Orbax, under their positions. It takes no empty array, and no empty list."""
    if tree := {str(index): array for index, array in enumerate(arrays) if array.size}:
        with _checkpointer() as checkpointer, _plainly_named(folder) as path:
            checkpointer.save(path, tree)


def read_arrays(folder: Path, like: list[Any]) -> list[np.ndarray]:
    """Load what `write_arrays` saved of arrays shaped `like` these."""
    tree = {}
    if any(array.size for array in like):
        with _checkpointer() as checkpointer, _plainly_named(folder) as path:
            tree = checkpointer.restore(path)
    return [tree[str(i)] if x.size else np.empty(x.shape, x.dtype) for i, x in enumerate(like)]


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Orbax takes brackets in a path for a pattern, and `/gs/` for a URL. It gets a link."""
    if not re.search(r"[\[\]*?|%#]|^/(gs|s3|az)/", folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "run")).symlink_to(folder.parent, target_is_directory=True)
        yield link / folder.name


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
