"""Tell the user what is going on: which slow phase has begun, and what was left out."""

import contextlib
import contextvars
import logging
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


def tell(message: str) -> None:
    """Log a line, which Python prints on standard error unless logging is set up otherwise."""
    logging.getLogger("metagrad").warning(message)
