"""`run.json`: which run a directory holds, and which bytes of its files are good."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any

from metagrad._training import storage

FORMAT = 1
NAME = "run.json"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A save exists once its manifest does. With no arguments, a run that has saved nothing."""

    step: int = 0
    seconds: float = 0.0
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: list[list[str]] = dataclasses.field(default_factory=list)  # each leaf's path and type
    outputs: list[list[str]] = dataclasses.field(default_factory=list)
    files: dict[str, storage.Extent] = dataclasses.field(default_factory=dict)
    fingerprint: dict[str, Any] = dataclasses.field(default_factory=dict)
    environment: str | None = None


def write(folder: Path, manifest: Manifest) -> None:
    """Replace the manifest in one go."""
    fields = {"format": FORMAT, **dataclasses.asdict(manifest)}
    storage.replace(folder / NAME, json.dumps(fields | {"checksum": _checksum(fields)}, indent=1))


def read(folder: Path) -> Manifest:
    """The manifest of `folder`, once every file that it lists has been checked."""
    try:
        fields = json.loads((folder / NAME).read_bytes())
    except ValueError as error:
        raise damaged(folder, f"{NAME} is not JSON") from error
    version = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"{folder} has format {version}, but this release of metagrad reads formats up to "
            f"{FORMAT}. Upgrade metagrad. The directory was left untouched."
        )
    if version != FORMAT or fields.pop("checksum", None) != _checksum(fields):
        raise damaged(folder, f"{NAME} is not as `fit` wrote it")
    del fields["format"]
    files = {name: tuple(extent) for name, extent in fields.pop("files").items()}
    for name, extent in files.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        if storage.measure(folder / name, extent[0]) != extent:
            raise damaged(folder, f"{name} is cut short or altered")
    return Manifest(**fields, files=files)


def damaged(folder: Path, fault: str) -> ValueError:
    """The error for a directory that cannot be resumed."""
    return ValueError(
        f"The run in {folder} is damaged: {fault}. Restore it from a copy, or choose another "
        "directory to start afresh. It was left untouched."
    )


def _checksum(fields: dict[str, Any]) -> int:
    # The environment is the one field that a user may edit.
    return zlib.crc32(json.dumps(fields | {"environment": None}, sort_keys=True).encode())
