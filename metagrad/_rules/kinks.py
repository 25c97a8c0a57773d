"""Second derivatives of smooth functions that JAX spells through a kink at zero.

At such a kink JAX picks a slope and gives it the derivative 0, so `abs(z)**2` seems flat there. An
even power of a complex magnitude is spelled anew. Any other use of such a function keeps its value
and its slope, and has the second derivative NaN at zero.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, no_effects
from jax.interpreters import ad, batching

from metagrad._jaxpr.equations import calling, is_call_of
from metagrad._jaxpr.primitives import define

_kink_p = define("kink_at_zero", lambda x: x, lambda x: x)
_slope_p = define("slope_of_kink", jnp.ones_like, lambda x: x)
ad.defjvp(_kink_p, lambda tangent, x: tangent * _slope_p.bind(x))
ad.defjvp(_slope_p, lambda tangent, x: tangent * jnp.where(x == 0, jnp.nan, jnp.zeros_like(x)))
batching.defvectorized(_kink_p)
batching.defvectorized(_slope_p)


def without_kink(equation: JaxprEqn, around: Jaxpr) -> Sequence[JaxprEqn] | None:
    """The equations that stand for one, or None to keep it."""
    if _is_magnitude(equation) or is_call_of(equation, jnp.hypot):
        return _marked_after(equation)
    if equation.primitive in (lax.bessel_i0e_p, lax.bessel_i1e_p) or is_call_of(equation, jnp.i0):
        return _marked_before(equation)
    power = _even_power(equation)
    if power is None or not any(map(_is_magnitude, around.eqns)):
        return None
    magnitudes = {e.outvars[0]: e.invars[0] for e in around.eqns if _is_magnitude(e)}
    factors = equation.invars if equation.primitive is lax.mul_p else equation.invars[:1]
    z, *others = (None if isinstance(x, Literal) else magnitudes.get(x) for x in factors)
    if z is None or any(other is not z for other in others):
        return None
    squared = equation.replace([z])
    return [calling(squared, lambda z: [(z.real * z.real + z.imag * z.imag) ** (power // 2)])]


def _is_magnitude(equation: JaxprEqn) -> bool:
    operand: Any = equation.primitive is lax.abs_p and equation.invars[0].aval
    return bool(operand) and jnp.issubdtype(operand.dtype, jnp.complexfloating)


def _even_power(equation: JaxprEqn) -> int | None:
    """The exponent, if this may be a positive even power of its first operand."""
    power: Any = None
    if equation.primitive in (lax.square_p, lax.mul_p):
        power = 2
    elif equation.primitive is lax.integer_pow_p:
        power = equation.params["y"]
    elif equation.primitive is lax.pow_p and isinstance(equation.invars[1], Literal):
        power = np.asarray(equation.invars[1].val)
    is_even = power is not None and np.ndim(power) == 0 and np.isrealobj(power) and power % 2 == 0
    return int(power) if is_even and power > 0 else None


def _mark(like: JaxprEqn, source: Any, target: Any) -> JaxprEqn:
    return like.replace([source], [target], _kink_p, {}, no_effects)


def _marked_after(equation: JaxprEqn) -> list[JaxprEqn]:
    (result,), unmarked = equation.outvars, Var(equation.outvars[0].aval)
    return [equation.replace(outvars=[unmarked]), _mark(equation, unmarked, result)]


def _marked_before(equation: JaxprEqn) -> list[JaxprEqn]:
    (operand,), marked = equation.invars, Var(equation.invars[0].aval)
    return [_mark(equation, operand, marked), equation.replace([marked])]
