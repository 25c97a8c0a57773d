"""Let a caller stand in for the `unroll`s that a user's function makes."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from metagrad._checks import PyTree
from metagrad._core.loop.feeds import Feed, Stream, each, require_like_first
from metagrad._jaxpr.arrays import trace_level

# From `step`, `state`, `feed` and `until`, what `unroll` returns, or None to let it run.
Handler: TypeAlias = Callable[[Any, PyTree, Feed, Any], tuple[PyTree, PyTree] | None]

_active: contextvars.ContextVar[tuple[Handler, Any] | None] = contextvars.ContextVar(
    "unroll handler", default=None
)
_streams: contextvars.ContextVar[tuple[list[Feed], Iterator[int]] | None] = contextvars.ContextVar(
    "streams that were read", default=None
)


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Offer `handler` each `unroll` made within, unless a transformation lies between."""
    token = _active.set((handler, trace_level()))
    try:
        yield
    finally:
        _active.reset(token)


def intercepted(step: Any, state: PyTree, feed: Feed, until: Any) -> tuple[PyTree, PyTree] | None:
    """What a handler gives in place of this `unroll`, if anything."""
    if (active := _active.get()) is None or active[1] != trace_level():
        return None
    return active[0](step, state, feed, until)


@contextlib.contextmanager
def reading_streams(read: list[Feed]) -> Iterator[None]:
    """Let `unroll` take streams. Each goes into `read` once, and is then known by its order."""
    token = _streams.set((read, itertools.count()))
    try:
        yield
    finally:
        _streams.reset(token)


def stored(feed: Feed) -> Feed:
    """The batches of a stream as a feed, if streams are being read. Any other feed stays."""
    if not isinstance(feed, Stream) or (active := _streams.get()) is None:
        return feed
    read, number = active[0], next(active[1])
    if number == len(read):
        with jax.core.eval_context():  # a loader may write its next batch into the same memory
            batches = [jax.tree.map(np.array, batch) for batch in feed.batches()]
        for index, batch in enumerate(batches):
            require_like_first(batches[0], batch, index)
        read.append(each(jax.tree.map(lambda *rows: np.stack(rows)[: len(feed)], *batches)))
    return read[number]
