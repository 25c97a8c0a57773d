"""Where `fit` gets its batches: from arrays on the device, or from an iterator on the host."""

import dataclasses
import functools
import zlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metagrad._checks import PyTree, require_arrays
from metagrad._core.loop.feeds import Feed, Stream, require_feed, require_like_first
from metagrad._store.arrays import (
    as_bytes,
    canonical,
    copied,
    is_key,
    on_host,
    plain,
    spans_hosts,
    typed,
)

_BUFFER_BYTES = 2**22  # sent whole with every block
_Leaves: TypeAlias = list[Any]  # NumPy arrays, or JAX arrays that stay on their device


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

    def read_ahead(self, start: int, count: int) -> None:
        """There is nothing to read."""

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


@dataclasses.dataclass(frozen=True)
class _Block:
    """Some batches in a row, and the same stacked on the device."""

    start: int
    batches: list[_Leaves]
    stacked: PyTree = None


class Streamed:
    """The batches of `stream`. Only the first one and two blocks are kept.

    With a `state`, arrays that a step on it can read stay on their device.
    """

    def __init__(self, feed: Stream, state: PyTree = None, *, is_saved: bool = True) -> None:
        self.repeatable, self._is_hashed = feed.replay, feed.replay and is_saved
        self._iterator = feed.batches()
        self._devices = None if state is None else _committed_devices(state)
        self._example = self._next(0)
        self._first = self._leaves(self._example, 0)
        self._is_first_used = False
        batch_bytes = sum(leaf.nbytes for leaf in self._first)
        self.capacity = max(1, min(len(feed), _BUFFER_BYTES // max(batch_bytes, 1)))
        self.template = Feed(self._stack([self._first]), None, None, self.capacity)
        self._block = _Block(0, [])
        self._ahead: _Block | Exception | None = None
        self._checksums = [0] * len(self._first)

    def fetch(self, start: int, count: int) -> None:
        """Read the next `count` batches. If that fails, the earlier block stays."""
        block, self._ahead = self._ahead or _Block(start, self._read(start, count)), None
        if isinstance(block, Exception):
            raise block
        if self._is_hashed:
            self._checksums = functools.reduce(_carry_on, block.batches, self._checksums)
        self._block = block

    def read_ahead(self, start: int, count: int) -> None:
        """Send the device what the next `fetch` is for, which also raises any failure."""
        if count:
            try:
                batches = self._read(start, count)
                self._ahead = _Block(start, batches, self._stack(batches))
            except Exception as error:
                self._ahead = error

    def fetched(self) -> list[np.ndarray]:
        """The arrays that `fetch` read."""
        return [leaf for batch in self._block.batches for leaf in batch]

    def rows(self, start: int, count: int) -> tuple[PyTree, int]:
        """Stacked batches, and the row of batch `start` in them."""
        block = self._block
        if not 0 <= (row := start - block.start) < len(block.batches):
            return self.template.xs, 0
        return self._stack(block.batches) if block.stacked is None else block.stacked, row

    def checksums(self, steps: int) -> list[int]:
        """Per leaf, the CRC-32 of the first `steps` batches, skipping ahead on a resume."""
        if not self.repeatable:
            return []
        for index in range(self._block.start + len(self._block.batches), steps):
            self.fetch(index, 1)
        return self._checksums

    def _read(self, start: int, count: int) -> list[_Leaves]:
        block = [] if self._is_first_used else [self._first]
        self._is_first_used = True
        indices = range(start + len(block), start + count)
        return block + [self._leaves(self._next(index), index) for index in indices]

    def _stays(self, leaf: Any) -> bool:
        if self._devices is None or not _is_concrete(leaf) or spans_hosts(leaf):
            return False
        return not leaf.committed or leaf.sharding.device_set == self._devices

    def _next(self, index: int) -> PyTree:
        batch = jax.tree.map(self._copy, next(self._iterator))
        require_arrays(batch, f"batch {index}")
        return batch

    def _copy(self, leaf: Any) -> Any:
        """A loader may write its next batch into the same memory."""
        if self._stays(leaf):
            return copied(leaf)
        return leaf if is_key(leaf) else on_host(leaf).copy()

    def _leaves(self, batch: PyTree, index: int) -> _Leaves:
        require_like_first(self._example, batch, index)
        return [plain(x) if self._stays(x) else canonical(x) for x in jax.tree.leaves(batch)]

    def _stack(self, block: list[_Leaves]) -> PyTree:
        buffers = [_stacked(rows, self.capacity) for rows in zip(*block, strict=True)]
        examples, structure = jax.tree.flatten(self._example)
        return jax.tree.unflatten(structure, map(typed, buffers, examples))


def _stacked(rows: tuple[Any, ...], capacity: int) -> jax.Array:
    """The rows on the device, filled up to `capacity`."""
    if isinstance(rows[0], jax.Array):
        buffer = lax.broadcast(rows[0].astype(rows[0].dtype), (capacity,))
        for index, row in enumerate(rows[1:], start=1):
            buffer = _with_row(buffer, row, index)
        return buffer
    padded = np.zeros((capacity, *rows[0].shape), rows[0].dtype)
    padded[: len(rows)] = rows
    return jax.device_put(padded)


@functools.partial(jax.jit, donate_argnums=0)
def _with_row(buffer: jax.Array, row: jax.Array, index: int) -> jax.Array:
    return lax.dynamic_update_index_in_dim(buffer, row, index, 0)


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _committed_devices(tree: PyTree) -> set[Any]:
    placed = (x for x in jax.tree.leaves(tree) if _is_concrete(x) and x.committed)
    return set().union(*(leaf.sharding.device_set for leaf in placed))
