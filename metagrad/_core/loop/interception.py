"""Let a caller stand in for the `unroll`s that a user's function makes."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from metagrad._checks import PyTree
from metagrad._core.loop.feeds import Feed
from metagrad._jaxpr.arrays import trace_level

# From `step`, `state`, `feed` and `until`, what `unroll` returns, or None to let it run.
Handler: TypeAlias = Callable[[Any, PyTree, Feed, Any], tuple[PyTree, PyTree] | None]

_active: contextvars.ContextVar[tuple[Handler, Any] | None] = contextvars.ContextVar(
    "unroll handler", default=None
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
