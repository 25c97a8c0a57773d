"""Run a function on padded rows as if it had been given the real ones alone.

Batch norm mixes rows, so a mask on the loss is not enough. The function is traced at two sizes.
What differs between the traces shows which axes hold rows, and which numbers count them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, primitives

from metagrad._checks import PyTree
from metagrad._jaxpr.equations import body_of, has_derivative, inner_jaxprs, opened, scan_operands
from metagrad._jaxpr.interpreter import bind, enter, interpret
from metagrad._jaxpr.program import trace

_REMEDY = "Pass tasks of one size, with no `Mask`"
_NEUTRAL = {"reduce_sum": 0, "reduce_prod": 1, "reduce_or": 0, "reduce_and": 1}
_ON_LAST_AXES = {"fft": 1, "top_k": 1, "approx_top_k": 1} | dict.fromkeys(
    ("cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve"), 2
)


def on_first_rows(fn: Callable[[PyTree], PyTree], rows: PyTree, count: jax.Array) -> PyTree:
    """`fn` of the first `count` rows. Results with a row for each have more, of no meaning."""
    size, count = len(jax.tree.leaves(rows)[0]), jnp.maximum(count, 1)
    program = trace(fn, rows)
    if size == 1:
        return program(rows)
    try:
        doubled = jax.eval_shape(lambda: jax.tree.map(lambda x: jnp.concatenate([x, x]), rows))
        twin = trace(fn, doubled).code.jaxpr
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"To skip the padding, the model must take any number of rows, but it fails on "
            f"{2 * size}. {_REMEDY}, or let it read that number from its input."
        ) from error
    return program.result(_Padded(size, count).run(program.code.jaxpr, twin, program.inputs(rows)))


class _Padded:
    """Runs a jaxpr of `size` rows, beside its twin of twice as many."""

    def __init__(self, size: int, count: jax.Array) -> None:
        self._size, self._count, self._line = size, count, ""

    def run(self, jaxpr: Any, twin: Any, inputs: Sequence[Any]) -> list[Any]:
        twins = iter(opened(twin).eqns)
        _require_alike(jaxpr, twin)
        return interpret(lambda own, xs: self._apply(own, next(twins), xs), jaxpr, inputs)

    def _apply(self, equation: JaxprEqn, twin: JaxprEqn, operands: list[Any]) -> list[Any]:
        if not _needs_care(equation, twin):
            return bind(equation, operands)
        # Within JAX's own jitted functions there is no line of the user's.
        self._line = source_info_util.summarize(equation.source_info) or self._line
        if _mixes_by_position(equation, twin):
            self._refuse(equation, "mixes the rows by their position")
        operands = [
            self._counted(equation, own, other) if _differs(own, other) else x
            for x, own, other in zip(operands, equation.invars, twin.invars, strict=True)
        ]
        twins = dict(zip(map(id, inner_jaxprs(equation)), inner_jaxprs(twin), strict=True))
        if twins:
            results = enter(
                lambda jaxpr, xs: self.run(jaxpr, twins[id(opened(jaxpr))], xs), equation, operands
            )
            return results or self._refuse(
                equation, "mixes or counts the rows in a way that is hidden"
            )
        for position, axes in enumerate(_reduced_rows(equation, twin)):
            for axis in axes:
                operands[position] = self._masked(equation, operands[position], axis)
        return bind(equation, operands)

    def _masked(self, equation: JaxprEqn, x: jax.Array, axis: int) -> jax.Array:
        name = equation.primitive.name
        if x.shape[axis] != self._size:
            self._refuse(
                equation, "reduces an axis in which the rows are merged with something else"
            )
        is_real = lax.broadcasted_iota(self._count.dtype, x.shape, axis) < self._count
        if name in ("reduce_max", "reduce_min", "argmax", "argmin"):
            return jnp.where(is_real, x, _extreme(x, is_least="max" in name))
        return jnp.where(is_real, x, jnp.asarray(_NEUTRAL.get(name, 0), x.dtype))

    def _counted(self, equation: JaxprEqn, literal: Any, doubled: Any) -> jax.Array:
        """A constant that depends on the number of rows, at the real number."""
        own, other, dtype = float(literal.val), float(doubled.val), literal.aval.dtype
        slope, offset = (other - own) / self._size, 2 * own - other
        count = self._count.astype(jnp.promote_types(dtype, jnp.float32))
        if slope.is_integer() and offset in (-1, 0, 1):
            return (slope * count + offset).astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact) and own in (2 * other, other / 2):
            share = count / self._size
            return (own * share if own == other / 2 else own / share).astype(dtype)
        return self._refuse(
            equation, "takes a number that Python worked out from the count of rows"
        )

    def _refuse(self, equation: JaxprEqn, fault: str) -> NoReturn:
        raise ValueError(
            f"`{equation.primitive.name}` at {self._line} {fault}, so a task's padding would "
            f"change the result. {_REMEDY}, or mix the rows only by sums, means, maxima and "
            "matrix products over their own axis."
        )


def _extreme(x: jax.Array, *, is_least: bool) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.asarray(jnp.iinfo(x.dtype).min if is_least else jnp.iinfo(x.dtype).max, x.dtype)
    return jnp.asarray(-jnp.inf if is_least else jnp.inf, x.dtype)


def _row_axes(own: Any, other: Any) -> set[int]:
    pairs = zip(getattr(own.aval, "shape", ()), getattr(other.aval, "shape", ()), strict=True)
    return {axis for axis, (size, doubled) in enumerate(pairs) if size != doubled}


def _differs(own: Any, other: Any) -> bool:
    is_number = isinstance(own, Literal) and isinstance(other, Literal) and not np.ndim(own.val)
    return is_number and not np.array_equal(own.val, other.val, equal_nan=has_derivative(own))


def _needs_care(equation: JaxprEqn, twin: JaxprEqn) -> bool:
    """Whether the padding would change its real results, at any depth."""
    if any(map(_differs, equation.invars, twin.invars)) or _mixes_by_position(equation, twin):
        return True
    bodies = [inner_jaxprs(x) or list(filter(None, [body_of(x)])) for x in (equation, twin)]
    for own, other in zip(*bodies, strict=True):
        _require_alike(own, other)
        if any(map(_needs_care, opened(own).eqns, opened(other).eqns)):
            return True
    return any(_reduced_rows(equation, twin))


def _reduced_rows(equation: JaxprEqn, twin: JaxprEqn) -> list[set[int]]:
    """For each operand, the axes of rows that are reduced."""
    rows, name = list(map(_row_axes, equation.invars, twin.invars)), equation.primitive.name
    if name == "dot_general":
        contracted = equation.params["dimension_numbers"][0]
        return [own & set(axes) for own, axes in zip(rows, contracted, strict=True)]
    if name in (*_NEUTRAL, "reduce_max", "reduce_min", "argmax", "argmin"):
        return [rows[0] & set(equation.params["axes"])]
    return []


def _mixes_by_position(equation: JaxprEqn, twin: JaxprEqn) -> bool:
    """Whether it reads across rows in a way that no mask can mend."""
    rows, params = list(map(_row_axes, equation.invars, twin.invars)), equation.params
    name, first = equation.primitive.name, next(iter(rows), set[int]())
    if equation.primitive is primitives.scan_p:
        has_carry = bool(scan_operands(equation, equation.invars)[1])
        return has_carry and params["length"] != twin.params["length"]
    if not any(rows) or any(_reduced_rows(equation, twin)) or inner_jaxprs(equation):
        return False
    if not any(map(_row_axes, equation.outvars, twin.outvars)):
        return bool(equation.outvars)
    if name == "conv_general_dilated":
        return bool(rows[1] or first - {params["dimension_numbers"].lhs_spec[0]})
    along: Any = ()
    if name in ("sort", "concatenate"):
        along = [params["dimension"]]
    elif name == "rev":
        along = params["dimensions"]
    elif name == "split" or (name.startswith("cum") and params["reverse"]):
        along = [params["axis"]]
    elif name == "slice":
        along = [axis for axis, start in enumerate(params["start_indices"]) if start]
    elif name == "pad":
        along = [axis for axis, ends in enumerate(params["padding_config"]) if any(ends)]
    elif "window_dimensions" in params:
        along = [axis for axis, width in enumerate(params["window_dimensions"]) if width > 1]
    elif name in _ON_LAST_AXES:
        along = range(getattr(equation.invars[0].aval, "ndim", 0))[-_ON_LAST_AXES[name] :]
    return bool(functools.reduce(set.union, rows).intersection(along))


def _require_alike(jaxpr: Any, twin: Any) -> None:
    own, other = ([x.primitive for x in opened(each).eqns] for each in (jaxpr, twin))
    if own != other:
        raise ValueError(
            "The model runs other operations for another number of rows, so the padding cannot be "
            f"kept out of them. {_REMEDY}, or use `jax.vmap` in place of a loop over the rows."
        )
