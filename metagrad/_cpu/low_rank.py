"""Keep the steps that a task takes on a dense kernel as a low-rank term beside that kernel.

A kernel's gradient on n examples is `inputs.T @ cotangents`, of rank n, and SGD only scales and
adds those. So no task needs a kernel of its own, and under vmap all share each product with it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.equations import called, opened, scan_operands, walk
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.primitives import original_of
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.traits import Change

_MOST_STEPS = 10  # which are written out, since the rank grows with each
_LEAST_ENTRIES = 2**12  # a smaller kernel is copied within the cache
_SCALINGS = {"mul": (0, 1), "safe_mul": (0, 1), "div": (0,), "safe_div": (0,), "neg": (0,)}


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """`base + factors[0].T @ factors[1]`."""

    base: jax.Array | None
    factors: tuple[jax.Array, ...]

    def mapped(self, change: Callable[[Any], Any], sides: Sequence[int] = (1,)) -> "_Kernel":
        factors = (change(x) if side in sides else x for side, x in enumerate(self.factors))
        return _Kernel(None if self.base is None else change(self.base), tuple(factors))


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
            return program.result(_dense(_run(program.code.jaxpr, program.inputs(row), 1)))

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


def _run(jaxpr: Any, inputs: Sequence[Any], steps: int) -> list[Any]:
    return interpret(functools.partial(_apply, steps), lambda constant: constant, jaxpr, inputs)


def _dense(values: Sequence[Any]) -> list[Any]:
    if any(isinstance(value, _Kernel) for value in values):
        raise _NeedsKernel
    return list(values)


def _apply(steps: int, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    factored = [side for side, x in enumerate(operands) if isinstance(x, _Kernel)]
    alone = opened(equation.params["jaxpr"]) if equation.primitive is lax.scan_p else None
    if (body := called(equation)) is not None:
        if factored or any(_gradient_bytes(opened(body), steps)):
            return _run(body, operands, steps)  # with no checkpoint: what it stores is small now
    elif alone and 0 < (repeats := steps * equation.params["length"]) <= _MOST_STEPS:
        if factored or any(_gradient_bytes(alone, repeats)):
            return _written_out(equation, operands, repeats)
    elif factored:
        return [_on_kernel(equation, operands, factored[0])]
    elif _is_thin(equation, steps):
        pairs = zip(operands, equation.params["dimension_numbers"][0], strict=True)
        stacks = (jnp.moveaxis(x, axes, range(len(axes))) for x, axes in pairs)
        return [_Kernel(None, tuple(lax.collapse(x, 0, -1) for x in stacks))]
    return bind(equation, _dense(operands))


def _written_out(scan: JaxprEqn, operands: list[Any], steps: int) -> list[Any]:
    shared, carry, xs = scan_operands(scan, operands)
    order, outputs = -1 if scan.params["reverse"] else 1, []
    for step in range(scan.params["length"])[::order]:
        row = [x[step] for x in _dense(xs)]
        results = _run(scan.params["jaxpr"], [*shared, *carry, *row], steps)
        carry = results[: len(carry)]
        outputs.append(_dense(results[len(carry) :]))
    return [*carry, *map(jnp.stack, zip(*outputs[::order], strict=True))]


def _on_kernel(equation: JaxprEqn, operands: list[Any], side: int) -> Any:
    name, kernel = equation.primitive.name, operands[side]
    others = operands[:side] + operands[side + 1 :]

    def on(part: jax.Array) -> jax.Array:
        return bind(equation, [*operands[:side], part, *operands[side + 1 :]])[0]

    if name in ("add", "add_any", "sub"):
        return _sum(equation, *operands)
    if side in _SCALINGS.get(name, ()) and not any(map(jnp.ndim, _dense(others))):
        return kernel.mapped(on)
    if name == "stop_gradient":
        return kernel.mapped(on, (0, 1))
    if name == "transpose" and equation.params["permutation"] == (1, 0):
        return _Kernel(None if kernel.base is None else kernel.base.T, kernel.factors[::-1])
    if name == "convert_element_type" and equation.params["new_dtype"] == kernel.factors[0].dtype:
        return kernel
    if not _is_product(equation) or len(equation.params["dimension_numbers"][0][0]) != 1:
        raise _NeedsKernel
    (x,), summed = _dense(others), equation.params["dimension_numbers"][0]
    (axis,), precision = summed[side], equation.params["precision"]
    thin = jnp.tensordot(x, kernel.factors[axis], (summed[1 - side], [1]), precision=precision)
    term = jnp.tensordot(thin, kernel.factors[1 - axis], 1, precision=precision)
    result: Any = equation.outvars[0].aval
    term = (term if side else jnp.moveaxis(term, -1, 0)).astype(result.dtype)
    return term if kernel.base is None else on(kernel.base) + term


def _sum(equation: JaxprEqn, left: Any, right: Any) -> _Kernel:
    if len({getattr(atom.aval, "shape", None) for atom in equation.invars}) > 1:
        raise _NeedsKernel
    terms = [x if isinstance(x, _Kernel) else _Kernel(x, ()) for x in (left, right)]
    if equation.primitive is lax.sub_p:
        terms[1] = terms[1].mapped(jnp.negative)
    bases = [term.base for term in terms if term.base is not None]
    rows, columns = map(jnp.concatenate, zip(*(x.factors for x in terms if x.factors), strict=True))
    if rows.size + columns.size > rows.shape[1] * columns.shape[1]:  # as momentum soon makes them
        raise _NeedsKernel
    return _Kernel(functools.reduce(jnp.add, bases) if bases else None, (rows, columns))
