"""Give a replay the row of its feed for any step, in any order. A stream is read once."""

from typing import Any

import jax
import numpy as np

from metagrad._checks import PyTree
from metagrad._core.loop.feeds import Feed, Stream
from metagrad._drivers.batches import Stored, Streamed
from metagrad._drivers.replay.shelves import BATCHES, InMemory, OnDisk
from metagrad._jaxpr.arrays import row_at
from metagrad._store.arrays import plain, typed

_row_on_device = jax.jit(row_at)


class Rows:
    """The rows of a feed."""

    def __init__(self, feed: Feed) -> None:
        self._stream = Streamed(feed) if isinstance(feed, Stream) else None
        self._batches = self._stream or Stored(feed)
        self.template, self.steps = self._batches.template, len(feed)
        self.count = 0 if self._stream else self.steps  # of the rows that are at hand
        self.has_failed = False  # whether reading the stream has
        self.example = self._of_template(0) if self.steps else None
        self._types: list[Any] = jax.tree.leaves(plain(self.example))
        self.stream_bytes = self.steps * sum(x.nbytes for x in self._types) if self._stream else 0

    def checksums(self) -> list[int]:
        """Per leaf, the CRC-32 of the first `count` rows. A stream skips ahead to there."""
        return self._batches.checksums(self.count)

    def read_through(self, step: int, shelf: InMemory | OnDisk) -> list[np.ndarray]:
        """Have the rows up to `step` at hand, and return the arrays that this read."""
        if self._stream is None or self.count > min(step, self.steps - 1):
            return []
        self.has_failed = True
        with shelf.hosts.jointly():
            self._stream.fetch(self.count, 1)
        self.has_failed = False
        shelf.append(BATCHES, self._stream.fetched())
        self.count += 1
        return self._stream.fetched()

    def at(self, step: int, shelf: InMemory | OnDisk) -> PyTree:
        """The row for a step."""
        if self._stream is None:
            return self._of_template(step)
        examples, layout = jax.tree.flatten(self.example)
        pairs = zip(shelf.row(BATCHES, step, self._types), examples, strict=True)
        return jax.tree.unflatten(layout, [typed(x, like) for x, like in pairs])

    def _of_template(self, step: int) -> PyTree:
        # A NumPy feed stays on the host.
        return jax.tree.map(
            lambda x: _row_on_device(x, step) if isinstance(x, jax.Array) else np.asarray(x[step]),
            self.template.xs,
        )
