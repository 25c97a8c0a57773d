"""A JSON file that says which run a directory holds, and which bytes of its files are good."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any, ClassVar, Self

from metagrad._training import storage


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A save exists once its manifest does. Each kind of run adds its own fields."""

    NAME: ClassVar[str]
    FORMAT: ClassVar[int]
    WRITER: ClassVar[str]

    files: dict[str, storage.Extent] = dataclasses.field(default_factory=dict)
    environment: str | None = None

    def write(self, folder: Path) -> None:
        """Replace the manifest in one go."""
        fields = {"format": self.FORMAT, **vars(self)}
        text = json.dumps(fields | {"checksum": _checksum(fields)}, indent=1)
        storage.replace(folder / self.NAME, text)

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        """Whether `folder` holds a run of this kind. One of another kind is refused."""
        for other in Manifest.__subclasses__():
            if other is not cls and (folder / other.NAME).exists():
                raise ValueError(
                    f"{folder} holds a run of `{other.WRITER}`, so `{cls.WRITER}` cannot use it. "
                    "Choose another directory. It was left untouched."
                )
        return (folder / cls.NAME).exists()

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The manifest of `folder`, once every file that it lists has been checked."""
        try:
            fields = json.loads((folder / cls.NAME).read_bytes())
        except ValueError as error:
            raise damaged(folder, f"{cls.NAME} is not JSON") from error
        version = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > cls.FORMAT:
            raise ValueError(
                f"{folder} has format {version}, but this release of metagrad reads formats up to "
                f"{cls.FORMAT}. Upgrade metagrad. The directory was left untouched."
            )
        if not isinstance(version, int) or fields.pop("checksum", None) != _checksum(fields):
            raise damaged(folder, f"{cls.NAME} is not as `{cls.WRITER}` wrote it")
        del fields["format"]
        files = {name: tuple(extent) for name, extent in fields.pop("files").items()}
        for name, extent in files.items():
            if not (folder / name).is_file():
                raise damaged(folder, f"{name} is missing")
            if storage.measure(folder / name, extent[0]) != extent:
                raise damaged(folder, f"{name} is cut short or altered")
        return cls(**fields, files=files)


@dataclasses.dataclass(frozen=True)
class FitManifest(Manifest):
    """With no arguments, a run that has saved nothing."""

    NAME, FORMAT, WRITER = "run.json", 2, "fit"

    step: int = 0
    seconds: float = 0.0
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: list[list[str]] = dataclasses.field(default_factory=list)  # each leaf's path and type
    outputs: list[list[str]] = dataclasses.field(default_factory=list)
    fingerprint: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Format 1 has none of the following.
    programs: dict[str, Any] = dataclasses.field(default_factory=dict)
    best: dict[str, Any] = dataclasses.field(default_factory=dict)  # `name`, `step` and `value`
    is_stopped: bool = False


def state_name(step: int) -> str:
    """The folder in which `fit` keeps the state after so many steps."""
    return f"state-{step}"


@dataclasses.dataclass(frozen=True)
class CheckManifest(Manifest):
    """All that `attribution.check` keeps."""

    NAME, FORMAT, WRITER = "check.json", 1, "check"

    types: list[list[str]] = dataclasses.field(default_factory=list)
    programs: dict[str, Any] = dataclasses.field(default_factory=dict)
    # By the size and the checksum of the subset that was dropped.
    measured: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class TuneManifest(Manifest):
    """Which search `tune` keeps, and how far it has come."""

    NAME, FORMAT, WRITER = "tune.json", 1, "tune"

    types: list[list[str]] = dataclasses.field(default_factory=list)
    space: int = 0  # a checksum of the first guesses and the bounds
    programs: dict[str, Any] = dataclasses.field(default_factory=dict)
    runs: int = 0


def damaged(folder: Path, fault: str) -> ValueError:
    """The error for a directory that cannot be resumed."""
    return ValueError(
        f"The run in {folder} is damaged: {fault}. Restore it from a copy, or choose another "
        "directory to start afresh. It was left untouched."
    )


def another_run(folder: Path, difference: str) -> ValueError:
    """The error for a directory that belongs to another run."""
    return ValueError(
        f"{folder} holds a run of another model or with other settings: {difference}. "
        "Choose another directory, or resume with the initial state, data and settings that "
        "started it. It was left untouched."
    )


def _checksum(fields: dict[str, Any]) -> int:
    # The environment is the one field that a user may edit.
    return zlib.crc32(json.dumps(fields | {"environment": None}, sort_keys=True).encode())
