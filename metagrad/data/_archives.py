"""List the files in a folder, a zip or a tar archive alike. Nothing is unpacked onto disk."""

import contextlib
import functools
import gzip
import lzma
import os
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias

Opener: TypeAlias = Callable[[], IO[bytes]]
_Entry: TypeAlias = tuple[str, int, Opener]  # a name, the unpacked size, and how to read it

MOST_ARCHIVE_BYTES = 16 * 2**30
MOST_FILES = 2_000_000
_UTF8_FLAG = 0x800


@contextlib.contextmanager
def members(source: Path, remedy: str) -> Iterator[dict[PurePosixPath, Opener]]:
    """The files in `source` that are not hidden, in the order that is fastest to read."""
    found: dict[PurePosixPath, Opener] = {}
    with contextlib.ExitStack() as stack:
        total = 0
        try:
            for count, (raw, size, opener) in enumerate(_entries(source, stack), start=1):
                total += size
                if total > MOST_ARCHIVE_BYTES or count > MOST_FILES:
                    raise ValueError(
                        f"{source} is past the limit of {MOST_FILES:,} files, or for an archive "
                        f"{MOST_ARCHIVE_BYTES / 2**30:g} GiB unpacked, at {raw}. Use a part of it."
                    )
                # macOS stores an accented letter as two characters, and other systems as one.
                name = PurePosixPath(unicodedata.normalize("NFC", raw.replace("\\", "/")))
                if any(map(_is_hidden, name.parts)):
                    continue
                if name in found:
                    raise ValueError(f"{source} holds {name} twice. Rename or remove one of them.")
                found[name] = opener
        except (
            zipfile.BadZipFile,
            tarfile.TarError,
            gzip.BadGzipFile,
            zlib.error,
            lzma.LZMAError,
            EOFError,
        ) as error:
            raise ValueError(
                f"{source} is not a whole zip archive or tar archive ({error}). {remedy}"
            ) from error
        yield found


def read(opener: Opener, most_bytes: int) -> bytes:
    """A file's content, gunzipped if need be."""
    with opener() as stream:
        is_gzipped = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        content = (gzip.GzipFile(fileobj=stream) if is_gzipped else stream).read(most_bytes + 1)
    if len(content) > most_bytes:
        raise ValueError(f"it is past the limit of {most_bytes / 2**20:g} MiB")
    return content


def _is_hidden(part: str) -> bool:
    return part.startswith(".") or part in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def _entries(source: Path, stack: contextlib.ExitStack) -> Iterator[_Entry]:
    if source.is_dir():
        yield from _in_folder(source, "", ())
    elif _is_zip(source):
        archive = stack.enter_context(zipfile.ZipFile(source))
        for info in archive.infolist():
            if not info.filename.endswith(("/", "\\")):
                yield _zip_name(info), info.file_size, functools.partial(archive.open, info)
    else:
        tar: Any = stack.enter_context(tarfile.open(source))  # noqa: SIM115
        for member in tar:
            if not member.isdir():
                yield member.name, member.size, functools.partial(tar.extractfile, member)
        # tarfile takes a cut between two files for the end, which a whole archive marks.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it stops short")


def _is_zip(source: Path) -> bool:
    """A zip is known by its end, which may also be that of a tar's last file."""
    if source.suffix.lower() == ".zip":
        return True
    return zipfile.is_zipfile(source) and not tarfile.is_tarfile(source)


def _in_folder(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[_Entry]:
    if (real := folder.resolve()) in ancestors:
        return  # a link to a folder that it is in
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if not _is_hidden(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _in_folder(Path(entry), f"{prefix}{entry.name}/", (*ancestors, real))
        elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is read
            yield prefix + entry.name, 0, _on_disk(Path(entry))


def _on_disk(path: Path) -> Opener:
    return lambda: path.open("rb")


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Many tools write UTF-8 names without saying so."""
    if not info.flag_bits & _UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename
