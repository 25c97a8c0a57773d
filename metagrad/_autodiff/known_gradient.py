"""Give a value a gradient that was computed by other means, and refuse to go further."""

from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metagrad._checks import PyTree


@jax.custom_jvp
def with_gradient(value: jax.Array, point: jax.Array, gradient: jax.Array) -> jax.Array:
    """Return `value`, adding `gradient` to its derivative with respect to the vector `point`."""
    return value


@with_gradient.defjvp
def _with_gradient_jvp(args: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
    value, point, gradient = args
    slope = (_final_p.bind(gradient, point) * tangents[1]).sum()
    return with_gradient(*args), tangents[0] + slope.astype(value.dtype)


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
