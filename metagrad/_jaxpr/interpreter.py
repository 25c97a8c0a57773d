"""Evaluate a jaxpr with other values than arrays, or other rules than its own."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from metagrad._jaxpr.equations import opened


def interpret(
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    lift: Callable[[Any], Any],
    jaxpr: Any,
    inputs: Sequence[Any],
) -> list[Any]:
    """Run an open or closed jaxpr by `apply(equation, operands)`. `lift` wraps its constants."""
    constants = map(lift, getattr(jaxpr, "consts", ()))
    jaxpr = opened(jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return lift(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        names = source_info_util.current_name_stack() + equation.source_info.name_stack
        source = source_info_util.user_context(equation.source_info.traceback, name_stack=names)
        with source, equation.ctx.manager:
            results = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def bind(equation: JaxprEqn, operands: Iterable[Any], **changes: Any) -> list[Any]:
    """The results of an equation on other operands, with some parameters changed."""
    primitive = equation.primitive
    result = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return result if primitive.multiple_results else [result]


def retyped(value: Any, change: Callable[[Any], Any], run: Callable[[Any, Any], Any]) -> Any:
    """An equation's parameter with `change` applied to its parts. `run` traces a jaxpr anew."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        avals = [change(var.aval) for var in getattr(value, "jaxpr", value).invars]
        closed = jax.make_jaxpr(lambda *args: run(value, args))(*avals)
        return closed if isinstance(value, ClosedJaxpr) else closed.jaxpr
    if isinstance(value, tuple):
        items = [retyped(item, change, run) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("metagrad."):
        fields = {name: retyped(field, change, run) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)  # type: ignore[type-var]
    return change(value)
