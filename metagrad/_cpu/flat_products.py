"""On a CPU, spell `[a, b, k] @ [k, n]` and its derivatives as products of two matrices.

The gradient of the first form sums over two axes, for which XLA's CPU backend makes a transposed
copy of each operand. It reads the transpose of a matrix in place.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import ad, batching

from metagrad._jaxpr.primitives import policies_see_stand_ins, stand_in
from metagrad._jaxpr.program import trace
from metagrad._jaxpr.rewrite import Rewriter


def _merged_axes(rank: int, side: int, dimension_numbers: Any) -> list[int]:
    """For each axis of one operand, its number once all neighbours that can be are merged."""
    summed, batch = dimension_numbers
    partner = dict(zip(summed[side], summed[1 - side], strict=True))

    def joins_previous(axis: int) -> bool:
        pair = {axis - 1, axis}
        if pair <= partner.keys():
            return partner[axis] == partner[axis - 1] + 1
        return pair.isdisjoint([*partner, *batch[side]])

    starts = (axis == 0 or not joins_previous(axis) for axis in range(rank))
    return [count - 1 for count in itertools.accumulate(map(int, starts))]


def _on_cpu(*operands: jax.Array, dimension_numbers: Any, **params: Any) -> jax.Array:
    merged = [_merged_axes(x.ndim, side, dimension_numbers) for side, x in enumerate(operands)]

    def flat(x: jax.Array, numbers: list[int]) -> jax.Array:
        groups = itertools.groupby(range(x.ndim), numbers.__getitem__)
        return x.reshape([math.prod(x.shape[axis] for axis in axes) for _, axes in groups])

    renumbered = tuple(
        tuple(
            tuple(dict.fromkeys(new[a] for a in old)) for new, old in zip(merged, axes, strict=True)
        )
        for axes in dimension_numbers
    )
    result = _native(*map(flat, operands, merged), dimension_numbers=renumbered, **params)
    types = map(jax.typeof, operands)
    return result.reshape(_typed(*types, dimension_numbers=dimension_numbers, **params).shape)


def _native(*operands: jax.Array, **params: Any) -> jax.Array:
    return lax.dot_general_p.bind(*operands, **params)


def _typed(*avals: Any, **params: Any) -> Any:
    return lax.dot_general_p.abstract_eval(*avals, **params)[0]


def _transpose(cotangent: Any, left: Any, right: Any, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    is_left = ad.is_undefined_primal(left)

    def linear(x: jax.Array) -> jax.Array:
        return _native(*((x, right) if is_left else (left, x)), **params)

    transposed = jax.linear_transpose(linear, (left if is_left else right).aval)
    (result,) = with_flat_products(trace(transposed, cotangent))(cotangent)
    return [result, None] if is_left else [None, result]


def _batched(axis: Any, operands: Any, dims: Any, **params: Any) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return _product_p.bind(*operands, **params), None
    rule, result_dims = batching.fancy_primitive_batchers[lax.dot_general_p], []

    def native() -> jax.Array:
        result, dim = rule(axis, operands, dims, **params)
        result_dims.append(dim)
        return result

    return with_flat_products(trace(native))(), result_dims[0]


_product_p = stand_in("flat_product", lax.dot_general_p, _native, _on_cpu, _typed, "flat products")
ad.defjvp(
    _product_p,
    lambda tangent, left, right, **params: _product_p.bind(tangent, right, **params),
    lambda tangent, left, right, **params: _product_p.bind(left, tangent, **params),
)
ad.primitive_transposes[_product_p] = _transpose
batching.fancy_primitive_batchers[_product_p] = _batched


def tuned_product(equation: JaxprEqn, _: Jaxpr) -> Sequence[JaxprEqn] | None:
    """The equations that stand for a native product, or None to keep it."""
    if equation.primitive is not lax.dot_general_p or not policies_see_stand_ins():
        return None
    avals: Any = [atom.aval for atom in equation.invars]
    numbers = equation.params["dimension_numbers"]
    merged = (_merged_axes(aval.ndim, side, numbers) for side, aval in enumerate(avals))
    if all(len(set(axes)) == len(axes) for axes in merged):
        return None
    is_plain = all(aval.sharding.mesh.empty for aval in avals)
    return [equation.replace(primitive=_product_p)] if is_plain else None


with_flat_products = Rewriter(tuned_product)
