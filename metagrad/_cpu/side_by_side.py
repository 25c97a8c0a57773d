"""Run a program on several arguments side by side, as independent operations in shared loops.

XLA's CPU backend gains little from threads within one small operation, but it runs independent
operations on different cores. `vmap` would merge them into one, and separate loops would run in
turn because they reuse each other's buffers.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from metagrad._checks import PyTree
from metagrad._jaxpr.equations import called, checkpoint_of, scan_operands
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import Program

PerTask: TypeAlias = tuple[Any, ...]  # a value per task, or a single one that all tasks share


def side_by_side(program: Program, arguments: Sequence[PyTree]) -> list[PyTree]:
    """Return `[program(argument) for argument in arguments]`."""
    per_leaf = zip(*map(jax.tree.leaves, arguments), strict=True)
    inputs = [*((value,) for value in program.closure), *per_leaf]
    with noted("tasks side by side", "rewrite"):
        results = _evaluate(program.code.jaxpr, inputs)
    return [program.result(_of_task(results, i)) for i in range(len(arguments))]


def _of_task(values: Sequence[PerTask], index: int) -> list[Any]:
    return [value[index % len(value)] for value in values]


def _evaluate(jaxpr: Any, inputs: Sequence[PerTask]) -> list[PerTask]:
    return interpret(_apply, lambda value: (value,), jaxpr, inputs)


def _apply(equation: JaxprEqn, inputs: list[PerTask]) -> list[PerTask]:
    width = max(map(len, inputs), default=1)
    body, checkpoint = called(equation), checkpoint_of(equation)
    if width > 1 and body is not None and checkpoint is None:
        return _evaluate(body, inputs)
    if width > 1 and checkpoint and not (checkpoint.is_recomputation and checkpoint.prevent_cse):
        return checkpoint.wrap(lambda inputs: _evaluate(body, inputs))(inputs)
    if width > 1 and equation.primitive is primitives.scan_p:
        return _scan(equation, inputs, width)
    results = [bind(equation, _of_task(inputs, index)) for index in range(width)]
    return list(zip(*results, strict=True))


def _scan(equation: JaxprEqn, inputs: list[PerTask], width: int) -> list[PerTask]:
    body, params = equation.params["jaxpr"], equation.params
    constants, carry, xs = scan_operands(equation, inputs)
    carried = len(carry)

    def widen(values: Sequence[PerTask]) -> list[PerTask]:
        return [value * (width // len(value)) for value in values]

    def step(carry: list[PerTask], x: list[PerTask]) -> tuple[list[PerTask], list[PerTask]]:
        results = _evaluate(body, [*constants, *carry, *x])
        return widen(results[:carried]), results[carried:]

    carry, ys = lax.scan(
        step, widen(carry), xs, params["length"], params["reverse"], params["unroll"]
    )
    return [*carry, *ys]
