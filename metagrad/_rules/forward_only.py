"""An identity that explains why reverse mode cannot pass it, should that be asked for."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

forward_only_p = Primitive("forward_mode_only")


def forward_only(x: jax.Array, reason: str) -> jax.Array:
    """Return `x`. A cotangent that reaches it raises `ValueError(reason)`."""
    return forward_only_p.bind(x, reason=reason)


def _refuse_transpose(cotangent: Any, x: Any, *, reason: str) -> list[None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise ValueError(reason)


forward_only_p.def_impl(lambda x, reason: x)
forward_only_p.def_abstract_eval(lambda x, reason: x)
mlir.register_lowering(forward_only_p, lambda ctx, x, reason: [x])
batching.defvectorized(forward_only_p)
ad.deflinear2(forward_only_p, _refuse_transpose)
