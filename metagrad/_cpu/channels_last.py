"""Keep a channels-first network's images channels-last from one convolution to the next.

The CPU's convolutions need channels last. Transposing around each one costs copies, and XLA fuses
those into their neighbours, which then stop being vectorised. So an image stays transposed through
the operations known here, and is put back only for any other.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from metagrad._cpu.elementwise import ELEMENTWISE, is_elementwise_rule, is_relu, relu
from metagrad._jaxpr.equations import through_jits
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import Program

_REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min"})
_POOLS = frozenset({"reduce_window_sum", "reduce_window_max", "reduce_window_min"})
_RESHAPES = frozenset({"reshape", "squeeze", "broadcast_in_dim"})


@dataclasses.dataclass(frozen=True)
class _Moved:
    """An array held with one axis moved to the end. `axis` is negative, as leading axes vary."""

    held: jax.Array
    axis: int


def with_channels_last(program: Program) -> Program:
    """An equal program, or the very same one if there is nothing to do."""
    jaxpr = program.code.jaxpr
    if not any(map(_is_channels_first, through_jits(jaxpr))):
        return program

    def moved(*inputs: Any) -> list[Any]:
        with noted("channels last", "rewrite"):
            return list(map(_restore, _evaluate(jaxpr, inputs)))

    return program.respelled(moved)


def _is_channels_first(equation: JaxprEqn) -> bool:
    if equation.primitive is not lax.conv_general_dilated_p:
        return False
    image, _, output = equation.params["dimension_numbers"]
    return len(image) > 2 and tuple(image) == tuple(output) == tuple(range(len(image)))


def _restore(value: Any) -> Any:
    return jnp.moveaxis(value.held, -1, value.axis) if isinstance(value, _Moved) else value


def _move(value: Any, axis: int) -> Any:
    if isinstance(value, _Moved) and value.axis == axis:
        return value.held
    value = _restore(value)
    return jnp.moveaxis(value, axis, -1) if jnp.ndim(value) else value


def _reorder(per_axis: Sequence[Any], axis: int) -> tuple[Any, ...]:
    return (*per_axis[:axis], *per_axis[axis:][1:], per_axis[axis])


def _evaluate(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    def apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        results = _apply_moved(equation, operands)
        return bind(equation, map(_restore, operands)) if results is None else results

    return interpret(apply, jaxpr, inputs)


def _apply_moved(equation: JaxprEqn, operands: list[Any]) -> list[Any] | None:
    """The results of `equation`, or None if it needs its operands as they were."""
    name, params = equation.primitive.name, equation.params
    if equation.primitive is primitives.jit_p:
        return _evaluate(params["jaxpr"], operands)
    if params.get("out_sharding") is not None:
        return None
    if _is_channels_first(equation):
        rank = len(params["dimension_numbers"].lhs_spec)
        last, axis = (0, rank - 1, *range(1, rank - 1)), 1 - rank
        layout = params["dimension_numbers"]._replace(lhs_spec=last, out_spec=last)
        arrays = _move(operands[0], axis), _restore(operands[1])
        return [_Moved(bind(equation, arrays, dimension_numbers=layout)[0], axis)]
    first = next((value for value in operands if isinstance(value, _Moved)), None)
    if first is None or len(equation.outvars) != 1:
        return None
    held, axis = first.held, first.axis
    before: Any = equation.invars[0].aval
    after: Any = equation.outvars[0].aval
    if name in ELEMENTWISE:
        (result,) = bind(equation, [_move(value, axis) for value in operands])
    elif name in _POOLS:
        (result,) = bind(equation, [held], **{k: _reorder(v, axis) for k, v in params.items()})
    elif name in _REDUCTIONS:
        order = _reorder(range(held.ndim), axis)
        (result,) = bind(equation, [held], axes=tuple(sorted(map(order.index, params["axes"]))))
        kept = [index for index in order if index not in params["axes"]]
        return [result.transpose([kept.index(index) for index in sorted(kept)])]
    elif name in _RESHAPES and _regroups_leading_axes(equation, axis):
        result = held.reshape(_reorder(after.shape, axis))
    elif is_relu(equation):
        result = relu(held)  # a reshape would stop vectorisation
    elif is_elementwise_rule(equation):
        # Its rule was traced for one shape, but takes the entries in any order.
        result = bind(equation, [held.reshape(before.shape)])[0].reshape(held.shape)
    else:
        return None
    return [_Moved(result, axis)]


def _regroups_leading_axes(equation: JaxprEqn, axis: int) -> bool:
    avals: Any = [var.aval for var in (*equation.invars, *equation.outvars)]
    order = equation.params.get("broadcast_dimensions", ())
    if len(avals) != 2 or list(order) != sorted(order):
        return False
    if equation.primitive is lax.reshape_p and equation.params["dimensions"]:
        return False
    return avals[0].size == avals[1].size and avals[0].shape[axis:] == avals[1].shape[axis:]
