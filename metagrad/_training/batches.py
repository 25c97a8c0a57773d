"""Where `fit` gets its batches: from arrays on the device, or from an iterator on the host."""

import functools
import zlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, first_difference, require_arrays
from metagrad._core.loop.feeds import Feed, Stream, each, require_feed
from metagrad._training.arrays import as_bytes, canonical, is_key, on_host, typed

_BUFFER_BYTES = 2**22  # sent whole with every block
_Leaves: TypeAlias = list[np.ndarray]
_END = object()


def _carry_on(checksums: list[int], leaves: list[Any]) -> list[int]:
    pairs = zip(leaves, checksums, strict=True)
    return [zlib.crc32(as_bytes(canonical(leaf)), previous) for leaf, previous in pairs]


class Stored:
    """The batches of `repeat` or `each`."""

    repeatable = True

    def __init__(self, feed: Feed) -> None:
        require_feed(feed)
        self.template, self.capacity = feed, len(feed)
        self._hashed_steps = 0
        self._checksums = [0] * len(jax.tree.leaves((feed.shared, feed.xs)))

    def fetch(self, start: int, count: int) -> None:
        """All are at hand."""

    def fetched(self) -> list[np.ndarray]:
        """The arrays that `fetch` read."""
        return []

    def rows(self, start: int, count: int) -> tuple[PyTree, int]:
        """Stacked batches, and the row of batch `start` in them."""
        return self._xs, start

    @functools.cached_property
    def _xs(self) -> PyTree:
        return jax.tree.map(jnp.asarray, self.template.xs)

    def checksums(self, steps: int) -> list[int]:
        """Per leaf, the CRC-32 of the first `steps` batches. `steps` never goes back."""
        if self.template.xs is not None:
            unseen = [x[self._hashed_steps : steps] for x in jax.tree.leaves(self.template.xs)]
            self._checksums = _carry_on(self._checksums, unseen)
        elif not self._hashed_steps:
            self._checksums = _carry_on(self._checksums, jax.tree.leaves(self.template.shared))
        self._hashed_steps = steps
        return self._checksums


class Streamed:
    """The batches of `stream`. Only the first one and the latest block are kept."""

    def __init__(self, feed: Stream) -> None:
        self.repeatable = feed.replay
        self._feed, self._iterator = feed, iter(feed.source)
        self._example = self._next(0)
        self._first = self._leaves(self._example, 0)
        self._is_first_used = False
        batch_bytes = sum(leaf.nbytes for leaf in self._first)
        self.capacity = max(1, min(len(feed), _BUFFER_BYTES // max(batch_bytes, 1)))
        self.template = each(self._stack([self._first]))
        self._start = 0
        self._block: list[_Leaves] = []
        self._checksums = [0] * len(self._first)

    def fetch(self, start: int, count: int) -> None:
        """Read the next `count` batches. If that fails, the earlier block stays."""
        block = [] if self._is_first_used else [self._first]
        self._is_first_used = True
        block += [self._leaves(self._next(i), i) for i in range(start + len(block), start + count)]
        if self.repeatable:
            self._checksums = functools.reduce(_carry_on, block, self._checksums)
        self._start, self._block = start, block

    def fetched(self) -> list[np.ndarray]:
        """The arrays that `fetch` read."""
        return [leaf for batch in self._block for leaf in batch]

    def rows(self, start: int, count: int) -> tuple[PyTree, int]:
        """Stacked batches, and the row of batch `start` in them."""
        is_kept = self._start <= start < self._start + len(self._block)
        return self._stack(self._block[start - self._start :] if is_kept else [self._first]), 0

    def checksums(self, steps: int) -> list[int]:
        """Per leaf, the CRC-32 of the first `steps` batches, skipping ahead on a resume."""
        if not self.repeatable:
            return []
        for index in range(self._start + len(self._block), steps):
            self.fetch(index, 1)
        return self._checksums

    def _next(self, index: int) -> PyTree:
        batch = next(self._iterator, _END)
        if batch is _END:
            self._iterator = iter(self._feed.source)
            batch = next(self._iterator, _END)
        if batch is _END:
            raise ValueError(
                f"The stream ran out after {index} batches, but {len(self._feed)} steps are asked "
                "for. Ask for fewer, or pass a longer one. A generator is empty once it is used."
            )
        # A copy, since a loader may write its next batch into the same memory.
        batch = jax.tree.map(lambda x: x if is_key(x) else on_host(x).copy(), batch)
        require_arrays(batch, f"batch {index}")
        return batch

    def _leaves(self, batch: PyTree, index: int) -> _Leaves:
        if difference := first_difference(self._example, batch, "batch"):
            raise ValueError(
                f"From the stream's first batch to batch {index}, {difference}. Make all batches "
                "alike: drop a short last one (`drop_last=True`), or pad it."
            )
        return list(map(canonical, jax.tree.leaves(batch)))

    def _stack(self, block: list[_Leaves]) -> PyTree:
        buffers = [np.zeros((self.capacity, *leaf.shape), leaf.dtype) for leaf in self._first]
        for row, leaves in enumerate(block):
            for buffer, leaf in zip(buffers, leaves, strict=True):
                buffer[row] = leaf
        examples, structure = jax.tree.flatten(self._example)
        return jax.tree.unflatten(structure, map(typed, jax.device_put(buffers), examples))
