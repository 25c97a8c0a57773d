"""Say which slow phase has begun, while a caller has asked for progress."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator

_is_asked = contextvars.ContextVar("phases are announced", default=False)


@contextlib.contextmanager
def announcing(enabled: bool) -> Iterator[None]:
    """Print the phases that begin within."""
    token = _is_asked.set(enabled)
    try:
        yield
    finally:
        _is_asked.reset(token)


def announce(phase: str) -> None:
    """A line on standard error, if it is asked for."""
    if _is_asked.get():
        print(f"{phase}.", file=sys.stderr, flush=True)
