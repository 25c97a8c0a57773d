"""Where a replay keeps what is not on the device: in the host's memory, or in a directory."""

import contextlib
import dataclasses
import errno
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from metagrad._jaxpr.arrays import Arrays
from metagrad._training import records, storage
from metagrad._training.arrays import on_host, spans_hosts
from metagrad._training.hosts import Hosts
from metagrad._training.manifest import Manifest, damaged

BATCHES, DIGESTS = "batches.bin", "digests.bin"
_OURS = re.compile(r"((state|latest|cotangent-\d+|gradient)-\d+|batches|digests)\.bin(\.draft)?")


@dataclasses.dataclass(frozen=True)
class ReplayManifest(Manifest):
    """`files` leaves the states out, since they are checked by their digests as they are loaded."""

    NAME, FORMAT, WRITER = "replay.json", 1, "replay"

    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    feed: list[int] = dataclasses.field(default_factory=list)  # checksums of the batches so far
    batches: int = 0  # how many of those there are
    stored: list[int] = dataclasses.field(default_factory=list)  # steps with a `state-N.bin`
    latest: int | None = None  # the step with a `latest-N.bin`
    group: int = 0  # measurements in each
    remaining: list[int] = dataclasses.field(default_factory=list)  # states for each group to pass


class InMemory:
    """Named lists of arrays, and logs of equal rows."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self._records: dict[str, list[np.ndarray]] = {}
        self._logs: dict[str, list[list[np.ndarray]]] = {BATCHES: [], DIGESTS: []}

    def put(self, name: str, leaves: Arrays) -> None:
        """Keep a record. On a CPU that copies nothing, so `leaves` must not be donated."""
        self._records[name] = _fetched(leaves)

    def get(self, name: str, types: list[Any]) -> list[np.ndarray]:
        """What was `put`, which had these types."""
        return self._records[name]

    def drop(self, name: str) -> None:
        """Forget a record, if it is there."""
        self._records.pop(name, None)

    def append(self, log: str, leaves: list[np.ndarray]) -> None:
        """Add a row to a log."""
        self._logs[log].append(leaves)

    def row(self, log: str, index: int, types: list[Any]) -> list[np.ndarray]:
        """A row of a log."""
        return self._logs[log][index]


class OnDisk:
    """The same in files, which the first process writes. A kill leaves all that a save needs."""

    def __init__(self, path: Path, hosts: Hosts) -> None:
        self.path, self.hosts = path, hosts
        self.saved = ReplayManifest()
        self._durable: set[str] = set()  # the files that the next manifest lists

    def open(self) -> ReplayManifest | None:
        """What was saved, if anything. Nothing is changed."""
        with self.hosts.jointly():
            if ReplayManifest.is_in(self.path):
                self.saved = ReplayManifest.read(self.path)
                self._durable = set(self.saved.files)
            elif found := self._files():
                raise damaged(self.path, f"it has {found[0].name} but no {ReplayManifest.NAME}")
        self.hosts.require_same(bool(self.saved.identity), "directories")
        return self.saved if self.saved.identity else None

    def has(self, name: str) -> bool:
        """Whether a record is there."""
        return (self.path / name).exists()

    def used_bytes(self) -> int:
        """The room that the run takes now."""
        return sum(path.stat().st_size for path in self._files())

    def tidy(self, states: list[str]) -> None:
        """Remove all but these `states` and what the manifest lists."""
        with self._writing():
            for path in self._files() if self.hosts.leads else ():
                if path.name in self.saved.files:
                    storage.cut(path, self.saved.files[path.name][0])
                elif path.name not in states:
                    path.unlink()

    def put(self, name: str, leaves: Arrays) -> None:
        """Write a record."""
        arrays = _fetched(leaves)
        with self._writing():
            if self.hosts.leads:
                records.write(self.path / name, arrays)
        if not name.startswith(("state", "latest")):
            self._durable.add(name)

    def get(self, name: str, types: list[Any]) -> list[np.ndarray]:
        """What was `put`, which had these types."""
        if (self.path / name).stat().st_size != records.size(types):
            raise self.bad_state(name)
        return records.mapped(self.path / name, types)

    def bad_state(self, name: str) -> ValueError:
        """The error for a state that is not as it was written."""
        return ValueError(
            f"The run in {self.path} is damaged: {name} is cut short or altered. Delete that file "
            "and make the same call, which will compute it again. Nothing else was lost."
        )

    def drop(self, name: str) -> None:
        """Delete a record, or leave that to `commit` if the manifest still needs it."""
        self._durable.discard(name)
        if name not in self.saved.files:
            self.hosts.gather(0)  # all have done with it
            if self.hosts.leads:
                (self.path / name).unlink(missing_ok=True)

    def append(self, log: str, leaves: list[np.ndarray]) -> None:
        """Add a row to a log."""
        with self._writing():
            if self.hosts.leads:
                storage.append(self.path / log, records.as_row(leaves))
        self._durable.add(log)

    def row(self, log: str, index: int, types: list[Any]) -> list[np.ndarray]:
        """A row of a log."""
        return records.read_row(self.path / log, index, types)

    def commit(self, manifest: ReplayManifest) -> None:
        """Make `manifest` the point from which the same call resumes."""
        files, before = {}, self.saved.files
        with self._writing():
            for name in sorted(self._durable) if self.hosts.leads else ():
                storage.flush(self.path / name)
                files[name] = storage.measure(
                    self.path / name, known=before.get(name, storage.EMPTY)
                )
            if self.hosts.leads:
                dataclasses.replace(manifest, files=files).write(self.path)
                for name in before.keys() - files.keys():
                    (self.path / name).unlink()
        listed = {name: files.get(name, storage.EMPTY) for name in self._durable}
        self.saved = dataclasses.replace(manifest, files=listed)
        self.hosts.require_shared(self.path / manifest.NAME)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self.hosts.jointly():
                yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                error.errno,
                f"The disk that holds {self.path} is full. Free some space or lower `checkpoints`, "
                "and make the same call: it resumes from the last save",
            ) from error

    def _files(self) -> list[Path]:
        return [path for path in self.path.iterdir() if _OURS.fullmatch(path.name)]


def _fetched(leaves: Arrays) -> list[np.ndarray]:
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not spans_hosts(leaf):
            leaf.copy_to_host_async()
    return list(map(on_host, leaves))
