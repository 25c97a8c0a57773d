"""Keep the steps that a task takes on a dense kernel as a low-rank term beside that kernel.

A kernel's gradient on n examples is `inputs.T @ cotangents`, of rank n, and SGD only scales and
adds those. So no task needs a kernel of its own, and under vmap all share each product with it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.equations import called, opened, walk
from metagrad._jaxpr.interpreter import bind, enter, interpret
from metagrad._jaxpr.low_rank import LowRank, on_factors
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.primitives import original_of
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.traits import Change

_MOST_STEPS = 10  # which are written out, since the rank grows with each
_LEAST_ENTRIES = 2**12  # a smaller kernel is copied within the cache
_SCALINGS = {"mul": (0, 1), "safe_mul": (0, 1), "div": (0,), "safe_div": (0,), "neg": (0,)}


class _NeedsKernel(Exception):
    """The program does something to a kernel that its factors cannot stand for."""


def with_low_rank_steps(program: Program, rows: Any) -> Program | None:
    """A task's program with no kernel of its own, or None where that would not pay."""
    largest = max(_gradient_bytes(program.code.jaxpr, 1), default=0)
    if not largest or not program.allows(Change.FACTOR_STEPS):
        return None
    kinds = {original_of(equation).primitive for equation, _ in walk(program.code.jaxpr)}
    if lax.conv_general_dilated_p in kinds or measure(program).largest_bytes > largest:
        return None

    def run(row: Any) -> Any:
        with noted("low-rank steps", "rewrite"):
            return program.result(
                list(map(_dense, _run(1, program.code.jaxpr, program.inputs(row))))
            )

    try:
        return trace(run, rows)
    except _NeedsKernel:
        return None


def _gradient_bytes(jaxpr: Jaxpr, steps: int) -> Iterator[int]:
    """The sizes of the products that are worth keeping as factors."""
    for equation in jaxpr.eqns:
        if (body := called(equation)) is not None:
            yield from _gradient_bytes(opened(body), steps)
        elif equation.primitive is lax.scan_p:
            if (repeats := steps * equation.params["length"]) <= _MOST_STEPS:
                yield from _gradient_bytes(opened(equation.params["jaxpr"]), repeats)
        elif _is_thin(equation, steps):
            result: Any = equation.outvars[0].aval
            yield result.size * result.dtype.itemsize


def _is_thin(equation: JaxprEqn, steps: int) -> bool:
    if not _is_product(equation):
        return False
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    left, right, result = avals
    summed = equation.params["dimension_numbers"][0][0]
    # In a narrower float, rounding the kernel is part of the run.
    is_wide = {aval.dtype.name for aval in avals} in ({"float32"}, {"float64"})
    if not is_wide or not left.ndim == right.ndim == len(summed) + 1 > 1:
        return False
    is_known = all(isinstance(aval.size, int) for aval in avals)
    return is_known and 0 < 2 * steps * (left.size + right.size) <= result.size >= _LEAST_ENTRIES


def _is_product(equation: JaxprEqn) -> bool:
    is_product = original_of(equation).primitive is lax.dot_general_p
    return is_product and not equation.params["dimension_numbers"][1][0]


def _run(steps: int, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    return interpret(functools.partial(_apply, steps), jaxpr, inputs)


def _dense(value: Any) -> Any:
    if isinstance(value, LowRank):
        raise _NeedsKernel
    return value


def _apply(steps: int, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    factored = [side for side, x in enumerate(operands) if isinstance(x, LowRank)]
    is_scan, results = equation.primitive is lax.scan_p, None
    if (body := equation.params["jaxpr"] if is_scan else called(equation)) is not None:
        steps *= equation.params["length"] if is_scan else 1
        if 0 < steps <= _MOST_STEPS and (factored or any(_gradient_bytes(opened(body), steps))):
            # With no checkpoint, since what it stores is small now.
            run = functools.partial(_run, steps)
            results = enter(run, equation, operands, _dense, written_out=True)
    elif factored:
        results = _on_kernel(equation, operands, factored[0])
    elif _is_thin(equation, steps):
        pairs = zip(operands, equation.params["dimension_numbers"][0], strict=True)
        rows, columns = (lax.collapse(jnp.moveaxis(x, a, range(len(a))), 0, -1) for x, a in pairs)
        results = [LowRank(None, rows, columns, (0, 1))]
    return results or bind(equation, map(_dense, operands))


def _on_kernel(equation: JaxprEqn, operands: list[Any], side: int) -> list[Any] | None:
    name, kernel = equation.primitive.name, operands[side]
    others = operands[:side] + operands[side + 1 :]

    def on(part: jax.Array) -> jax.Array:
        return bind(equation, [*operands[:side], part, *operands[side + 1 :]])[0]

    if name in ("add", "add_any", "sub"):
        return [_sum(equation, *operands)]
    if side in _SCALINGS.get(name, ()) and not any(jnp.ndim(_dense(x)) for x in others):
        return [_scaled(kernel, on)]
    if name == "stop_gradient":
        return [dataclasses.replace(_scaled(kernel, on), first=on(kernel.first))]
    if name == "convert_element_type":  # rounding a kernel is part of the run
        return [kernel] if equation.params["new_dtype"] == kernel.first.dtype else None
    is_thin = _is_product(equation) and len(equation.params["dimension_numbers"][0][0]) == 1
    return on_factors(equation, operands) if is_thin or name == "transpose" else None


def _scaled(kernel: LowRank, scale: Any) -> LowRank:
    base = None if kernel.base is None else scale(kernel.base)
    return dataclasses.replace(kernel, base=base, last=scale(kernel.last))


def _sum(equation: JaxprEqn, left: Any, right: Any) -> LowRank:
    if len({getattr(atom.aval, "shape", None) for atom in equation.invars}) > 1:
        raise _NeedsKernel
    if equation.primitive is lax.sub_p:
        right = _scaled(right, jnp.negative) if isinstance(right, LowRank) else -right
    bases: list[Any] = [x.base if isinstance(x, LowRank) else x for x in (left, right)]
    pairs = [
        [(x.first, x.last)[i] for i in x.axes] for x in (left, right) if isinstance(x, LowRank)
    ]
    rows, columns = map(jnp.concatenate, zip(*pairs, strict=True))
    if rows.size + columns.size > rows.shape[1] * columns.shape[1]:  # as momentum soon makes them
        raise _NeedsKernel
    bases = [base for base in bases if base is not None]
    return LowRank(sum(bases[1:], bases[0]) if bases else None, rows, columns, (0, 1))
