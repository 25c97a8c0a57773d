"""An identity that explains why reverse mode cannot pass it, should that be asked for."""

from typing import Any

import jax
from jax.interpreters import ad, batching

from metagrad._jaxpr.primitives import define

forward_only_p = define("forward_mode_only", lambda x, reason: x, lambda x, reason: x)


def forward_only(x: jax.Array, reason: str) -> jax.Array:
    """Return `x`. A cotangent that reaches it raises `ValueError(reason)`."""
    return forward_only_p.bind(x, reason=reason)


def _refuse_transpose(cotangent: Any, x: Any, *, reason: str) -> list[None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise ValueError(reason)


batching.defvectorized(forward_only_p)
ad.deflinear2(forward_only_p, _refuse_transpose)
