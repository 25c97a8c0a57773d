"""Transpose a loop's weights once, before the loop.

XLA repacks the matrix in each `x @ w.T`, which for a few rows takes five times as long as the
product. A recurrent cell's backward pass has such a product at every step.
"""

from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from metagrad._jaxpr.equations import called, calling, opened, scan_operands
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.rewrite import Rewriter

_FEW_ROWS = 32
_BY_ROWS, _BY_COLUMNS = (((1,), (1,)), ((), ())), (((1,), (0,)), ((), ()))


def _slowly_read(jaxpr: Jaxpr) -> set[int]:
    """The inputs that are the transposed matrix in a product of few rows."""
    matrices: list[Any] = []
    for equation in jaxpr.eqns:
        if _is_slow(equation):
            matrices.append(equation.invars[1])
        elif equation.primitive.name == "jit":
            matrices += [equation.invars[i] for i in _slowly_read(opened(called(equation)))]
    return {i for i, var in enumerate(jaxpr.invars) if any(var is x for x in matrices)}


def _is_slow(equation: JaxprEqn) -> bool:
    if equation.primitive is not lax.dot_general_p:
        return False
    left, right = (atom.aval.shape for atom in equation.invars)  # type: ignore[attr-defined]
    is_plain = equation.params["dimension_numbers"] == _BY_ROWS and len(left) == len(right) == 2
    return is_plain and isinstance(left[0], int) and left[0] <= _FEW_ROWS


def _hoist(scan: JaxprEqn, _: Jaxpr) -> Sequence[JaxprEqn] | None:
    if scan.primitive is not lax.scan_p or scan.effects:
        return None
    body, count = scan.params["jaxpr"], len(scan_operands(scan, scan.invars)[0])
    if not (chosen := [i for i in _slowly_read(opened(body)) if i < count]):
        return None

    def run(*operands: Any) -> list[Any]:
        shared, start, xs = scan_operands(scan, operands)
        with noted("hoisted transposes", "rewrite"):
            transposed = {id(shared[i]): shared[i].T for i in chosen}

        def apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if _is_slow(equation) and id(operands[1]) in transposed:
                operands = [operands[0], transposed[id(operands[1])]]
                return bind(equation, operands, dimension_numbers=_BY_COLUMNS)
            if equation.primitive.name == "jit" and any(id(x) in transposed for x in operands):
                return interpret(apply, lambda constant: constant, called(equation), operands)
            return bind(equation, operands)

        def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
            results = interpret(apply, lambda constant: constant, body, [*shared, *carry, *x])
            return results[: len(start)], results[len(start) :]

        options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
        carry, outputs = lax.scan(step, start, xs, **options)
        return [*carry, *outputs]

    return [calling(scan, run)]


with_hoisted_transposes = Rewriter(_hoist)
