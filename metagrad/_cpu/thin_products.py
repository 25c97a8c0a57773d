"""Keep the mapped axis in front when `vmap` meets a thin product, such as a low-rank adapter's.

JAX folds that axis into a product's columns. XLA then transposes the wide arrays around it, in
loops that take longer than all the products.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Jaxpr, JaxprEqn

from metagrad._cpu import product_kernels
from metagrad._jaxpr.equations import calling
from metagrad._jaxpr.primitives import original_of
from metagrad._jaxpr.rewrite import Rewriter

_THIN = 4  # a thin operand is at least this many times smaller than the other one or the result


def _stacking(equation: JaxprEqn, _: Jaxpr) -> Sequence[JaxprEqn] | None:
    product: Any = original_of(equation)
    if product.primitive is not lax.dot_general_p:
        return None
    left, right, result = (atom.aval for atom in (*product.invars, *product.outvars))
    if _THIN * min(left.size, right.size) > max(left.size, right.size, result.size):
        return None
    sums_last_axis = product.params["dimension_numbers"][0][0] == (left.ndim - 1,)
    native = functools.partial(product_kernels.native, **product.params)

    def mapped(count: int, is_mapped: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        shared = (left, right)[is_mapped[0]]
        is_natural = is_mapped[0] and sums_last_axis
        if not is_natural and _THIN * shared.size <= max(left.size, right.size, result.size):
            pairs = zip(operands, is_mapped, strict=True)
            operands = tuple(x if own else lax.broadcast(x, (count,)) for x, own in pairs)
            is_mapped = [True, True]
        return jax.vmap(native, tuple(0 if own else None for own in is_mapped))(*operands), True

    stacking = custom_vmap(native)
    stacking.def_vmap(mapped)
    return [calling(equation, lambda *operands: [stacking(*operands)])]


with_thin_products_stacked = Rewriter(_stacking)
