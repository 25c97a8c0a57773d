"""Keep the processes of `jax.distributed` in step. With one process, all of this is free."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np


class Hosts:
    """The processes that take part in a run: all of them if it is `shared`, or else this one."""

    def __init__(self, *, shared: bool) -> None:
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
            raise RuntimeError(f"`fit` failed in process {failed[0]}. Its output has the cause.")

    def require_same(self, checksum: int, what: str) -> None:
        """JAX takes a host's own array to be a copy of every other host's, and does not check."""
        checksums = self.gather(checksum)[:, 0]
        if others := np.flatnonzero(checksums != checksums[0]).tolist():
            raise ValueError(
                f"Processes 0 and {others[0]} gave `fit` different {what}. Give all the same, with "
                "one seed. To give each process its own part of an array, build it with "
                "`jax.make_array_from_process_local_data`."
            )
