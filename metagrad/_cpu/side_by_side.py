"""Run a program on several arguments side by side, as independent operations in shared loops.

XLA's CPU backend gains little from threads within one small operation, but it runs independent
operations on different cores. `vmap` would merge them into one, and separate loops would run in
turn because they reuse each other's buffers.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn, primitives

from metagrad._checks import PyTree
from metagrad._jaxpr.equations import checkpoint_of
from metagrad._jaxpr.interpreter import bind, enter, interpret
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
    return interpret(_apply, jaxpr, inputs, lambda value: (value,))


def _apply(equation: JaxprEqn, inputs: list[PerTask]) -> list[PerTask]:
    width, checkpoint = max(map(len, inputs), default=1), checkpoint_of(equation)
    # Each task takes its own branch, and a recomputation must stay behind its barrier.
    is_barrier = checkpoint and checkpoint.is_recomputation and checkpoint.prevent_cse
    if width > 1 and not is_barrier and equation.primitive is not primitives.cond_p:
        results = enter(_evaluate, equation, inputs, lambda value: value * (width // len(value)))
        if results is not None:
            return results
    return list(zip(*(bind(equation, _of_task(inputs, i)) for i in range(width)), strict=True))
