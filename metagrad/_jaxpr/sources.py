"""Point at the place in a user's code that an equation came from."""

import itertools
import linecache
import os
import sysconfig
from types import CodeType
from typing import Any

import jax
from jax.extend.core import JaxprEqn, primitives

from metagrad._jaxpr.equations import opened

_OURS_AND_JAX = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), jax.__file__)
)
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))


def source_of(equation: JaxprEqn) -> str | None:
    """The operation and its line, as in "`jnp.log(x)` at train.py:12". None if that is unknown."""
    traceback = equation.source_info.traceback
    frames: Any = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    others = [
        frame for frame in frames if not frame[0].co_filename.startswith((*_OURS_AND_JAX, "<froz"))
    ]
    # A user's code may be installed too, so a library's line is better than none.
    own = [frame for frame in others if not frame[0].co_filename.startswith(_INSTALLED)]
    if not others:
        return None
    code, offset = (own or others)[0]
    line, text = _expression(code, offset)
    is_call = equation.primitive is primitives.jit_p
    name = equation.params["name"] if is_call else equation.primitive.name
    return f"`{text or name}` at {code.co_filename}:{line}"


def is_jax_function(equation: JaxprEqn) -> bool:
    """Whether it calls one of JAX's own, which is traced once and so recalls only one caller."""
    if equation.primitive is not primitives.jit_p:
        return False
    path = opened(equation.params["jaxpr"]).debug_info.func_filename or ""
    return path.startswith(_OURS_AND_JAX[1])


def _expression(code: CodeType, offset: int) -> tuple[int | None, str]:
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    line = linecache.getline(code.co_filename, first or 0).encode()
    return first, line[start : end if first == last else None].decode().strip()
