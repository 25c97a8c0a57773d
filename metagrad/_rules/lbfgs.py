"""optax's L-BFGS stops the gradient of its first step's scale, which hides a true derivative."""

from collections.abc import Sequence

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, primitives

from metagrad._jaxpr.rewrite import Rewriter

_FIRST_SCALE = [lax.sqrt_p, lax.div_p, lax.min_p]  # the end of `min(1, 1 / norm(stopped))`


def _let_through(stop: JaxprEqn, around: Jaxpr) -> Sequence[JaxprEqn] | None:
    """Any other stop is a user's own, and is meant."""
    if stop.primitive is not primitives.stop_gradient_p:
        return None
    followed, path = set(stop.outvars), []
    for equation in around.eqns:
        if all(isinstance(atom, Literal) or atom not in followed for atom in equation.invars):
            continue
        followed.update(equation.outvars)
        if equation.primitive not in (lax.convert_element_type_p, lax.copy_p):
            path.append(equation.primitive)
        if equation.primitive in (lax.min_p, primitives.stop_gradient_p):
            break
    return [stop.replace(primitive=lax.copy_p)] if path[-3:] == _FIRST_SCALE else None


with_first_scale_differentiated = Rewriter(_let_through)
