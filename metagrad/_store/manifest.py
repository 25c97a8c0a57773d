"""The JSON file that says which run a directory holds, and which bytes of its files are good."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from metagrad._checks import local_path
from metagrad._store import files, migrations


class Kind(NamedTuple):
    """What one function keeps in a directory."""

    writer: str
    manifest: str
    format: int
    entries: str  # a pattern for the names of its other files


FIT = Kind("fit", "run.json", 3, r"state-\d+(\.orbax.*)?|outputs-\d+\.bin|history\.jsonl")
_NUMBERED = r"(state|latest|cotangent-\d+|gradient)-\d+|answer-[0-9a-f]+"
_RECORDS = rf"({_NUMBERED}|batches|digests|sketches|model)\.bin(\.draft)?"
REPLAY = Kind("replay", "replay.json", 2, _RECORDS)
CHECK = Kind("check", "check.json", 2, "")
POOL = Kind("candidates", "pool.json", 1, r"scores\.bin")
TUNE = Kind("tune", "tune.json", 2, r"runs\.bin")


def kind_in(folder: Path) -> Kind | None:
    """The kind of run that a folder holds."""
    kinds = FIT, REPLAY, CHECK, POOL, TUNE
    return next((x for x in kinds if (folder / x.manifest).exists()), None)


def write(folder: Path, kind: Kind, fields: dict[str, Any]) -> None:
    """Replace the manifest in one go. A save exists once its manifest does."""
    fields = {"format": kind.format, **fields}
    text = json.dumps(fields | {"checksum": _checksum(fields)}, indent=1)
    files.replace(folder / kind.manifest, text)


def read(folder: Path, kind: Kind) -> dict[str, Any]:
    """The manifest's fields in today's format. Its `identity` is None if nothing is saved yet."""
    try:
        fields = json.loads((folder / kind.manifest).read_bytes())
    except ValueError as error:
        raise damaged(folder, f"{kind.manifest} is not JSON") from error
    version = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > kind.format:
        raise ValueError(
            f"{folder} has format {version}, but this release of metagrad reads formats up to "
            f"{kind.format}. Upgrade metagrad. The directory was left untouched."
        )
    stated = fields.pop("checksum", None) if isinstance(version, int) else None
    is_old = stated is not None and version != kind.format
    if stated is None or stated != _checksum(migrations.as_summed(fields) if is_old else fields):
        raise damaged(folder, f"{kind.manifest} is not as `{kind.writer}` wrote it")
    del fields["format"]
    return migrations.migrated(kind.writer, fields) if is_old else fields


def require_whole(folder: Path, listed: dict[str, files.Extent]) -> None:
    """Check every file that a manifest lists."""
    for name, (size, checksum) in listed.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        if files.measure(folder / name, size) != (size, checksum):
            raise damaged(folder, f"{name} is cut short or altered")


def settings_of(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """The `settings` that were saved with the run in `directory`. Empty if it holds none.

    >>> import tempfile, metagrad as mg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run = lambda total, x: (total + x, None), 0, mg.repeat(2, 5)
    ...     _ = mg.fit(*run, directory=folder, settings={"rate": 0.1}, progress=False)
    ...     settings_of(folder)
    {'rate': 0.1}
    """
    kind = kind_in(folder := local_path(directory, "directory"))
    return read(folder, kind).get("settings", {}) if kind else {}


def damaged(folder: Path, fault: str) -> ValueError:
    """The error for a directory that cannot be resumed."""
    return ValueError(
        f"The run in {folder} is damaged: {fault}. Restore it from a copy, or choose another "
        "directory to start afresh. It was left untouched."
    )


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
