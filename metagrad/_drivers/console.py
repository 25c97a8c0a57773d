"""What a long run shows its user, and how it takes Ctrl-C."""

import contextlib
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_interrupt(interrupted: threading.Event) -> Iterator[None]:
    """Make the first Ctrl-C only set a flag. A second one interrupts at once."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def defer(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupted.set()

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def bar(done: int, total: int | None, **options: Any) -> Any:
    """A progress bar on standard error, with the time left."""
    with warnings.catch_warnings():
        # Without ipywidgets a notebook gets the text bar, which is nothing to warn about.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm

    options = {"unit": "step", "miniters": 1, "dynamic_ncols": True} | options
    return tqdm(initial=done, total=total, **options)
