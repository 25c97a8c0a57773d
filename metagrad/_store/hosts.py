"""Keep the processes of `jax.distributed` in step. With one process, all of this is free."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from metagrad._checks import PyTree
from metagrad._store.arrays import checksum


class Hosts:
    """The processes that take part in a run: all of them if it is `shared`, or else this one."""

    def __init__(self, caller: str, *, shared: bool) -> None:
        self._caller = caller
        self.are_several = shared and jax.process_count() > 1
        self.leads = not self.are_several or jax.process_index() == 0

    def gather(self, *numbers: int) -> np.ndarray:
        """A row of these unsigned numbers from each process."""
        row = np.array(numbers, np.uint32)
        if not self.are_several:
            return row[None]
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(row)

    @contextlib.contextmanager
    def jointly(self) -> Iterator[None]:
        """Wait for all processes, and fail in all if one does: the others would wait for ever."""
        try:
            yield
        except BaseException:
            self.gather(True)
            raise
        if failed := np.flatnonzero(self.gather(False)).tolist():
            raise RuntimeError(
                f"`{self._caller}` failed in process {failed[0]}. Its output has the cause."
            )

    def require_same(self, tree: PyTree, what: str) -> None:
        """JAX takes a host's own array to be a copy of every other host's, and does not check."""
        if not self.are_several:
            return
        checksums = self.gather(checksum(tree, is_local=True))[:, 0]
        if others := np.flatnonzero(checksums != checksums[0]).tolist():
            raise ValueError(
                f"Processes 0 and {others[0]} gave `{self._caller}` different {what}. Give all "
                "the same, with one seed. To give each process its own part of an array, build it "
                "with `jax.make_array_from_process_local_data`."
            )

    def require_shared(self, path: Path) -> None:
        """Check that every process sees what the first one has written."""
        with self.jointly():
            if not path.exists():
                raise ValueError(
                    f"Process {jax.process_index()} cannot see {path}, which process 0 wrote. "
                    "Choose a directory on a file system that all hosts share."
                )
