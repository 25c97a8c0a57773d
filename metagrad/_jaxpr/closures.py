"""A jit that takes large closed-over arrays as arguments, where JAX's compiles them in."""

import weakref
from collections.abc import Callable
from typing import Any

import jax

from metagrad._checks import PyTree
from metagrad._jaxpr.program import Code, Program, hoisted

_LARGE_BYTES = 2**16


def jit_with_closure(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jax.jit(fn)`, which is also all it costs if the first call closes over little."""
    plain, traced = jax.jit(fn), jax.make_jaxpr(fn, return_shape=True)
    with_closure = jax.jit(lambda program, args: program(*args))
    codes: weakref.WeakKeyDictionary[Any, Code] = weakref.WeakKeyDictionary()
    is_plain = False

    def call(*args: PyTree) -> PyTree:
        nonlocal is_plain
        if not is_plain:
            closed, outputs = traced(*args)
            # JAX passes the closure itself if any of it is traced.
            is_traced = any(isinstance(x, jax.core.Tracer) for x in closed.consts)
            is_plain = is_traced or sum(map(_bytes, closed.consts)) < _LARGE_BYTES
        if is_plain:
            return plain(*args)
        if closed.jaxpr not in codes:
            codes[closed.jaxpr] = Code(hoisted(closed.jaxpr), outputs)
        return with_closure(Program(list(closed.consts), codes[closed.jaxpr]), args)

    return call


def _bytes(constant: Any) -> int:
    kind = jax.typeof(constant)
    return kind.size * kind.dtype.itemsize
