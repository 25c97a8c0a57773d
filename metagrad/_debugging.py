"""Keep JAX's ways of debugging useful: short tracebacks, and real values under `disable_jit`."""

import contextlib
import functools
import io
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax

from metagrad._checks import PyTree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FOLDERS = os.path.dirname(__file__), os.path.join(os.path.dirname(jax.__file__), "_src")
_HIDDEN = (*(folder + os.sep for folder in _FOLDERS), contextlib.__file__)


def filtered(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, whose errors show none of our frames or JAX's, unless JAX is told to show its own."""

    @functools.wraps(fn)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            if jax.config.values["jax_traceback_filtering"] != "off":
                _shorten(error)
            raise

    return call


def _shorten(error: BaseException | None) -> None:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        kept = None
        for frame, line, offset in reversed(list(_frames(error.__traceback__))):
            kept = types.TracebackType(kept, frame, offset, line)
        error.__traceback__ = kept
        error = error.__cause__ or error.__context__


def _frames(entry: types.TracebackType | None) -> Iterator[tuple[types.FrameType, int, int]]:
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith(_HIDDEN):
            yield entry.tb_frame, entry.tb_lineno, entry.tb_lasti
        entry = entry.tb_next


def is_transformed(tree: PyTree) -> bool:
    """Whether a derivative or a `vmap` follows any of these values."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For a trace of code that the user is stepping through: no output, and no breakpoint."""
    usual, sys.breakpointhook = sys.breakpointhook, lambda *_, **__: None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.breakpointhook = usual


def if_traceable(trace: Callable[[], Result]) -> Result | None:
    """A quiet trace. None for code that needs real values, as `if loss > 9:` does."""
    with contextlib.suppress(Exception), quietly():  # any real fault shows in the real call
        return trace()
    return None
