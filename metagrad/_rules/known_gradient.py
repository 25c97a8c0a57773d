"""Give a value a gradient that was computed by other means, and refuse to go further."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.primitives import define
from metagrad._jaxpr.slopes import Sparse
from metagrad._rules.custom_rule import OwnRule, with_rule


def with_gradient(value: jax.Array, point: jax.Array, gradient: jax.Array) -> jax.Array:
    """Return `value`, adding `gradient` to its derivative by the vector `point`, row by row."""
    return with_rule(lambda inputs: inputs[:1], OwnRule(_rule), [value, point, gradient])[0]


def _rule(inputs: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
    value, point, gradient = inputs
    slope = tangents.get(0, jnp.zeros_like(value))
    if 1 in tangents:
        along = jnp.expand_dims(tangents[1], range(1, gradient.ndim))
        slope += (_final_p.bind(gradient, point) * along).sum(0).astype(value.dtype)
    return [with_gradient(*inputs)], {0: slope}


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "Online forward mode carries first derivatives only, so its gradient cannot be "
        "differentiated again. For higher orders, differentiate the whole `unroll`."
    )


# The identity on a gradient. It takes the point too, since to JAX the gradient is a constant.
_final_p = define("final_gradient", lambda gradient, _: gradient, lambda gradient, _: gradient)
ad.primitive_jvps[_final_p] = _refuse
batching.primitive_batchers[_final_p] = lambda args, axes: (_final_p.bind(*args), axes[0])
