"""Give a value a gradient that was computed by other means, and refuse to go further."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metagrad._rules.custom_rule import Tangents, with_rule
from metagrad._rules.linear_map import Arrays


def with_gradient(value: jax.Array, point: jax.Array, gradient: jax.Array) -> jax.Array:
    """Return `value`, adding `gradient` to its derivative with respect to the vector `point`."""
    return with_rule(lambda inputs: inputs[:1], _rule)([value, point, gradient])[0]


def _rule(inputs: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
    value, point, gradient = inputs
    slope = tangents.get(0, jnp.zeros_like(value))
    if 1 in tangents:
        slope += (_final_p.bind(gradient, point) * tangents[1]).sum().astype(value.dtype)
    return [with_gradient(*inputs)], {0: slope}


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "Online forward mode carries first derivatives only, so its gradient cannot be "
        "differentiated again. For higher orders, differentiate the whole `unroll`."
    )


# The identity on a gradient. It takes the point too, since to JAX the gradient is a constant.
_final_p = Primitive("final_gradient")
_final_p.def_impl(lambda gradient, point: gradient)
_final_p.def_abstract_eval(lambda gradient, point: gradient)
mlir.register_lowering(_final_p, lambda ctx, gradient, point: [gradient])
ad.primitive_jvps[_final_p] = _refuse
batching.primitive_batchers[_final_p] = lambda args, axes: (_final_p.bind(*args), axes[0])
