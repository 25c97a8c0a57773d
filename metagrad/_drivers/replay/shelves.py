"""Where a replay keeps what is not on the device: in the host's memory, or in a directory."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from metagrad._jaxpr.arrays import Arrays
from metagrad._store import records
from metagrad._store.arrays import on_host, spans_hosts
from metagrad._store.hosts import Hosts
from metagrad._store.store import Store

BATCHES, DIGESTS, SKETCHES = "batches.bin", "digests.bin", "sketches.bin"


class InMemory:
    """Named lists of arrays, and logs of equal rows."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self._records: dict[str, list[np.ndarray]] = {}
        self._logs: dict[str, list[list[np.ndarray]]] = {}

    def put(self, name: str, leaves: Arrays) -> None:
        """Keep a record. On a CPU that copies nothing, so `leaves` must not be donated."""
        self._records[name] = _fetched(leaves)

    def get(self, name: str, types: list[Any], spare: Sequence[Any] = ()) -> list[np.ndarray]:
        """What was `put`, which had these types, and perhaps then the `spare` ones."""
        return self._records[name]

    def drop(self, name: str) -> None:
        """Forget a record or a log, if it is there."""
        self._records.pop(name, None)
        self._logs.pop(name, None)

    def append(self, log: str, leaves: list[np.ndarray]) -> None:
        """Add a row to a log."""
        self._logs.setdefault(log, []).append(leaves)

    def row(self, log: str, index: int, types: list[Any]) -> list[np.ndarray]:
        """A row of a log."""
        return self._logs[log][index]


class OnDisk:
    """The same in files, which the first process writes. A kill leaves all that a save needs."""

    def __init__(self, store: Store) -> None:
        self.store, self.path, self.hosts = store, store.path, store.hosts
        # What the next save lists. States are left out, and checked by their digests on loading.
        self.durable = set(store.files)

    def put(self, name: str, leaves: Arrays) -> None:
        """Write a record."""
        arrays = _fetched(leaves)
        with self.store.writing() as is_mine:
            if is_mine:
                records.write(self.path / name, arrays)
        if not name.startswith(("state", "latest")):
            self.durable.add(name)

    def get(self, name: str, types: list[Any], spare: Sequence[Any] = ()) -> list[np.ndarray]:
        """What was `put`, which had these types, and perhaps then the `spare` ones."""
        size, whole = (self.path / name).stat().st_size, [*types, *spare]
        if size < records.size(types):
            raise self.bad_state(name)
        return records.mapped(self.path / name, whole if size == records.size(whole) else types)

    def bad_state(self, name: str) -> ValueError:
        """The error for a state that is not as it was written."""
        return ValueError(
            f"The run in {self.path} is damaged: {name} is cut short or altered. Delete that file "
            "and make the same call, which will compute it again. Nothing else was lost."
        )

    def drop(self, name: str) -> None:
        """Delete a record, or leave that to the next save if the manifest still needs it."""
        self.durable.discard(name)
        if name not in self.store.files:
            self.hosts.gather(0)  # all have done with it
            if self.hosts.leads:
                (self.path / name).unlink(missing_ok=True)

    def append(self, log: str, leaves: list[np.ndarray]) -> None:
        """Add a row to a log."""
        self.store.append(log, records.as_row(leaves))
        self.durable.add(log)

    def row(self, log: str, index: int, types: list[Any]) -> list[np.ndarray]:
        """A row of a log."""
        return records.read_row(self.path / log, index, types)


def _fetched(leaves: Arrays) -> list[np.ndarray]:
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not spans_hosts(leaf):
            leaf.copy_to_host_async()
    return list(map(on_host, leaves))
