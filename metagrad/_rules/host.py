"""Call the host from a program, with NumPy arrays.

`jax.debug.callback` asks a checkpoint to repeat it, and under `vmap` runs once for each row. This
has the same effect, runs once, and gets all rows together.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metagrad._jaxpr.arrays import mapped_first


def call_host(receiver: Callable[..., object], *arrays: jax.Array, if_any: bool = False) -> None:
    """`receiver(*arrays)`, with a leading axis for each `vmap`. `if_any` asks the first array."""
    _host_call_p.bind(*arrays, receiver=receiver, if_any=if_any)


def _deliver(*arrays: Any, receiver: Callable[..., None], if_any: bool) -> list[Any]:
    if not if_any or np.any(arrays[0]):
        receiver(*map(np.array, arrays))
    return []


def _lowering(ctx: Any, *arrays: Any, receiver: Callable[..., None], if_any: bool) -> Any:
    deliver: Any = functools.partial(_deliver, receiver=receiver, if_any=if_any)

    def call(*arrays: jax.Array) -> list[Any]:
        if if_any:
            lax.cond(arrays[0].any(), lambda: call_host(deliver, *arrays), lambda: None)
        else:
            jax.debug.callback(deliver, *arrays)
        return []

    if if_any or _has_cpu():
        return mlir.lower_fun(call)(ctx, *arrays)
    types = ctx.avals_in, ctx.avals_out
    return mlir.emit_python_callback(ctx, deliver, None, arrays, *types, has_side_effect=True)[0]


def _has_cpu() -> bool:
    """JAX's own callbacks need a CPU device, which `JAX_PLATFORMS=cuda` leaves out."""
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu")


@functools.cache
def _effects() -> Any:
    # JAX has no public way to let a new effect into loops and checkpoints.
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _batched(args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    return _host_call_p.bind(*mapped_first(args, dims), **params), []


_host_call_p = Primitive("host_call")
_host_call_p.multiple_results = True
_host_call_p.def_impl(_deliver)
_host_call_p.def_effectful_abstract_eval(lambda *args, **_: ([], _effects()))
# On a TPU each callback needs a channel of its own, which a cached lowering would share.
mlir.register_lowering(_host_call_p, _lowering, cacheable=False)
ad.primitive_jvps[_host_call_p] = lambda args, _, **params: (_host_call_p.bind(*args, **params), [])
batching.primitive_batchers[_host_call_p] = _batched
