"""Spell `[a, b, k] @ [k, n]` as a product of two matrices.

The gradient of the first form sums over two axes, for which XLA's CPU backend makes a transposed
copy of each operand. It reads the transpose of a matrix in place.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from metagrad._jaxpr.rewrite import Rewriter


def _flatten(equation: JaxprEqn) -> Sequence[JaxprEqn] | None:
    if equation.primitive is not lax.dot_general_p or jax.default_backend() != "cpu":
        return None
    (left_axes, right_axes), (batch_axes, _) = equation.params["dimension_numbers"]
    avals: Any = [var.aval for var in (*equation.invars, *equation.outvars)]
    if batch_axes or len(left_axes) != 1 or not all(aval.sharding.mesh.empty for aval in avals):
        return None
    axes = *left_axes, *right_axes
    stacked = [2 < aval.ndim == axis + 1 for aval, axis in zip(avals, axes, strict=False)]
    if not any(stacked):
        return None
    left, right = ((1 if flag else axis,) for flag, axis in zip(stacked, axes, strict=True))
    params = equation.params | {"dimension_numbers": ((left, right), ((), ()))}
    settings = tuple(stacked), tuple(params.items()), avals[-1].shape
    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(lambda *operands: _flat_product(*settings, *operands))(
            *avals[:2]
        ).eqns
    return [equation.replace(primitive=call.primitive, params=call.params)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _flat_product(stacked: Any, params: Any, shape: Any, *operands: jax.Array) -> jax.Array:
    pairs = zip(operands, stacked, strict=True)
    matrices = [lax.collapse(x, 0, -1) if flag else x for x, flag in pairs]
    return lax.dot_general_p.bind(*matrices, **dict(params)).reshape(shape)


with_flat_products = Rewriter(_flatten)
