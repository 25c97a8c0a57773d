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
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.program import Program

Lanes: TypeAlias = tuple[Any, ...]  # a value per lane, or a single one that all lanes share


def side_by_side(program: Program, arguments: Sequence[PyTree]) -> list[PyTree]:
    """Return `[program(argument) for argument in arguments]`."""
    per_leaf = zip(*map(jax.tree.leaves, arguments), strict=True)
    inputs = [*((value,) for value in program.closure), *per_leaf]
    results = _evaluate(program.code.jaxpr, inputs)
    structure = jax.tree.structure(program.outputs)
    return [jax.tree.unflatten(structure, _lane(results, i)) for i in range(len(arguments))]


def _lane(values: Sequence[Lanes], index: int) -> list[Any]:
    return [lanes[index % len(lanes)] for lanes in values]


def _evaluate(jaxpr: Any, inputs: Sequence[Lanes]) -> list[Lanes]:
    return interpret(_apply, lambda value: (value,), jaxpr, inputs)


def _apply(equation: JaxprEqn, inputs: list[Lanes]) -> list[Lanes]:
    primitive, params = equation.primitive, equation.params
    width = max(map(len, inputs), default=1)
    if width > 1 and primitive is primitives.jit_p:
        return _evaluate(params["jaxpr"], inputs)
    if width > 1 and primitive is primitives.remat_p and not _is_a_barrier(params):
        return jax.checkpoint(
            lambda inputs: _evaluate(params["jaxpr"], inputs),
            prevent_cse=params["prevent_cse"] is not False,
            policy=params["policy"],
        )(inputs)
    if width > 1 and primitive is primitives.scan_p:
        return _scan(equation, inputs, width)
    results = [bind(equation, _lane(inputs, index)) for index in range(width)]
    return list(zip(*results, strict=True))


def _is_a_barrier(checkpoint: dict[str, Any]) -> bool:
    return checkpoint["differentiated"] and checkpoint["prevent_cse"] is not False


def _scan(equation: JaxprEqn, inputs: list[Lanes], width: int) -> list[Lanes]:
    body, params = equation.params["jaxpr"], equation.params

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(var.aval.shape == aval.shape for var, aval in zip(outer, inner, strict=True))

    # The inputs are constants, carries and stacked values; JAX versions differ in how they say so.
    carried, stacked = (
        unstacked(equation.outvars, body.out_avals),
        unstacked(equation.invars, body.in_avals),
    )
    constants, carry, xs = (
        inputs[: stacked - carried],
        inputs[stacked - carried : stacked],
        inputs[stacked:],
    )

    def widen(values: Sequence[Lanes]) -> list[Lanes]:
        return [lanes * (width // len(lanes)) for lanes in values]

    def step(carry: list[Lanes], x: list[Lanes]) -> tuple[list[Lanes], list[Lanes]]:
        results = _evaluate(body, [*constants, *carry, *x])
        return widen(results[:carried]), results[carried:]

    carry, ys = lax.scan(
        step, widen(carry), xs, params["length"], params["reverse"], params["unroll"]
    )
    return [*carry, *ys]
