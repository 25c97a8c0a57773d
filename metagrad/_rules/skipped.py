"""Derivatives through a gradient that is not finite, and that an optimizer throws away.

What is thrown away has the cotangent zero, which JAX would multiply by NaN. Here a zero tangent or
cotangent stays zero through every operation. Any other that meets a NaN still becomes NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, primitives

from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.equations import has_derivative
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.primitives import original_of
from metagrad._jaxpr.program import trace
from metagrad._jaxpr.rewrite import Rewriter, is_control_flow
from metagrad._jaxpr.slopes import Function, Sparse
from metagrad._rules.custom_rule import custom_rule_p, under_rule
from metagrad._rules.exact import own_rule_made_exact
from metagrad._rules.safe import over, safe_arithmetic, times

_PRODUCTS = lax.dot_general_p, lax.conv_general_dilated_p
# Their derivatives multiply by a value. Those of all others only move, add or select entries.
_NONLINEAR = frozenset(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cholesky
    conv_general_dilated cos cosh cumlogsumexp cumprod custom_linear_solve digamma dot_general eig
    eigh erf erf_inv erfc exp2 expm1 igamma igammac lgamma logistic lu polygamma pow qr reduce_max
    reduce_min reduce_prod rem rsqrt sin sinh sqrt svd tan tanh triangular_solve""".split()  # noqa: SIM905
)


def _keep_zeros(equation: JaxprEqn, around: Jaxpr) -> Sequence[JaxprEqn] | None:
    if equation.primitive is custom_rule_p and equation.params["rule"] is own_rule_made_exact:
        return [equation.replace(params=equation.params | {"rule": _rule})]
    is_magnitude = equation.primitive is lax.abs_p and jnp.iscomplexobj(equation.invars[0].aval)
    if original_of(equation).primitive.name in _NONLINEAR or is_magnitude:
        return [under_rule(equation, _rule)] if any(map(has_derivative, equation.outvars)) else None
    return safe_arithmetic(equation)


with_zeros_kept = Rewriter(_keep_zeros)


def _rule(function: Function, inputs: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
    program = trace(lambda tangents: own_rule_made_exact(function, inputs, tangents), tangents)
    operands = [(x, i >= len(program.closure)) for i, x in enumerate(program.inputs(tangents))]
    results, pushed = program.result([x for x, _ in _run(program.code.jaxpr, operands)])
    # The cleaning below is right only for a cotangent of zero, so make sure of that.
    spoiled = {i: jnp.where(jnp.isfinite(results[i]), 1, jnp.nan) for i in pushed}
    return results, {i: times(t, spoiled[i].astype(t.dtype)) for i, t in pushed.items()}


def _run(jaxpr: Any, operands: Sequence[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
    """Evaluate a derivative. Each value comes with whether it is a tangent."""
    return interpret(_apply, jaxpr, operands, lambda constant: (constant, False))


def _apply(equation: JaxprEqn, operands: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
    values, is_linear = [x for x, _ in operands], any(flag for _, flag in operands)
    if is_linear and equation.primitive is primitives.jit_p:
        return _run(equation.params["jaxpr"], operands)
    if not is_linear:
        results = with_zeros_kept(trace(lambda: bind(equation, values)))()
    elif equation.primitive is lax.mul_p and equation.params.get("out_dtype") is None:
        results = [times(*values)]
    elif equation.primitive is lax.div_p:
        results = [over(*values)]
    elif is_control_flow(equation):  # it may branch on the values, so they must stay
        results = bind(equation, values)
    else:
        is_product = original_of(equation).primitive in _PRODUCTS
        results = bind(equation, [x if flag else _cleaned(x, is_product) for x, flag in operands])
    return [(result, is_linear) for result in results]


def _cleaned(factor: jax.Array, of_infinities: bool) -> jax.Array:
    """An infinity spoils all that a product makes of it. Elsewhere it may be a mask."""
    if not jnp.issubdtype(jax.typeof(factor).dtype, jnp.inexact):
        return factor
    is_bad = ~jnp.isfinite(factor) if of_infinities else jnp.isnan(factor)
    return jnp.where(is_bad, jnp.ones_like(factor), factor)
