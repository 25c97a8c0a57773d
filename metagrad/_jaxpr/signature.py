"""Tell whether two traces are the same program, so that one compilation can serve both."""

import inspect
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

_tokens: dict[int, object] = {}


def identity(fn: Any) -> Hashable:
    """A token for this very function or method, which does not keep its closure alive."""
    if inspect.ismethod(fn):
        return identity(fn.__func__), identity(fn.__self__)
    if id(fn) not in _tokens:
        try:
            weakref.finalize(fn, _tokens.pop, id(fn), None)
        except TypeError:  # it cannot be referred to weakly
            return object()
        _tokens[id(fn)] = object()
    return _tokens[id(fn)]


def signature(jaxpr: Jaxpr, origin: Hashable) -> Hashable:
    """A value that is equal for jaxprs with the same operations.

    Custom derivative rules are Python functions made anew in each trace. They count as the same if
    the traces have one `origin`.
    """
    numbers = {var: number for number, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def spell(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    equations = tuple(
        (
            equation.primitive,
            tuple((name, _param(equation, x, origin)) for name, x in equation.params.items()),
            equation.ctx,
            tuple(map(spell, (*equation.invars, *equation.outvars))),
        )
        for equation in jaxpr.eqns
    )
    return equations, tuple(map(spell, (*jaxpr.invars, *jaxpr.outvars)))


def _param(equation: JaxprEqn, value: Any, origin: Hashable) -> Hashable:
    if equation.primitive is primitives.jit_p:
        return value  # JAX hands back the same jaxpr for the same jitted function
    if type(value) is tuple:
        return tuple(_param(equation, item, origin) for item in value)
    if isinstance(value, Jaxpr | ClosedJaxpr):
        inner: Any = getattr(value, "jaxpr", value)
        return value if getattr(value, "consts", None) else signature(inner, origin)
    is_rule = callable(value) or hasattr(value, "call_wrapped")
    return origin if is_rule and "call_jaxpr" in equation.params else value
