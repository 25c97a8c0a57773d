"""Evaluate a jaxpr with other values than arrays, or other rules than its own."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, primitives

from metagrad._jaxpr.equations import called, checkpoint_of, opened, scan_operands
from metagrad._jaxpr.recompute import recomputed

Run: TypeAlias = Callable[[Any, list[Any]], list[Any]]  # a jaxpr's outputs, from its inputs


def interpret(
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    jaxpr: Any,
    inputs: Sequence[Any],
    lift: Callable[[Any], Any] = lambda constant: constant,
) -> list[Any]:
    """Run an open or closed jaxpr by `apply(equation, operands)`. `lift` wraps its constants."""
    constants = map(lift, getattr(jaxpr, "consts", ()))
    jaxpr = opened(jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return lift(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        with located(equation):
            results = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


@contextlib.contextmanager
def located(equation: JaxprEqn) -> Iterator[None]:
    """Give what is traced within the source, the names and the settings of an equation."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    source = source_info_util.user_context(equation.source_info.traceback, name_stack=names)
    with source, equation.ctx.manager:
        yield


def enter(
    run: Run,
    equation: JaxprEqn,
    operands: list[Any],
    settle: Callable[[Any], Any] = lambda value: value,
    *,
    written_out: bool = False,
) -> list[Any] | None:
    """The results of a jit, checkpoint, cond or scan whose bodies `run` evaluates. Else None.

    `settle` makes a value a tree of arrays, in a form that every step or branch can give it. What
    is `written_out` has no loop and no checkpoint, and so may carry a value in any form.
    """

    def settled(jaxpr: Any, inputs: list[Any]) -> list[Any]:
        return list(map(settle, run(jaxpr, inputs)))

    if (checkpoint := checkpoint_of(equation)) and not written_out:
        options = {"prevent_cse": checkpoint.prevent_cse, "policy": checkpoint.policy}
        return recomputed(lambda: settled(checkpoint.jaxpr, operands), **options)()
    if (body := called(equation)) is not None:
        return run(body, operands)
    if equation.primitive is primitives.cond_p and not equation.params.get("branches_platforms"):
        branches = [lambda b=b: settled(b, operands[1:]) for b in equation.params["branches"]]
        return lax.switch(jax.tree.leaves(operands[0])[0], branches)
    if equation.primitive is not primitives.scan_p:
        return None
    shared, carry, rows = scan_operands(equation, operands)
    length, reverse, unroll = (equation.params[name] for name in ("length", "reverse", "unroll"))

    def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        results = run(equation.params["jaxpr"], [*shared, *carry, *row])
        outputs = list(map(settle, results[len(carry) :]))
        return [x if written_out else settle(x) for x in results[: len(carry)]], outputs

    if not written_out:
        carry, stacked = lax.scan(step, list(map(settle, carry)), rows, length, reverse, unroll)
        return [*carry, *stacked]
    outputs: list[Any] = [None] * length
    for index in range(length)[:: -1 if reverse else 1]:
        carry, outputs[index] = step(carry, [settle(x)[index] for x in rows])
    return [*carry, *map(jnp.stack, zip(*outputs, strict=True))]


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
