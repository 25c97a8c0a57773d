"""Call the host once if any flag is set, from inside jit and vmap."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir


def call_host_if_any(callback: Callable[..., None]) -> Callable[..., None]:
    """Return `report(flags, *values)`. A plain callback under vmap would run once per row."""

    def deliver(flags: jax.Array, *values: jax.Array) -> tuple[()]:
        if np.any(flags):
            callback(np.asarray(flags), *map(np.asarray, values))
        return ()

    @jax.custom_batching.custom_vmap
    def report(flags: jax.Array, *values: jax.Array) -> None:
        lax.cond(flags.any(), lambda: _call_host(deliver, flags, *values), lambda: None)

    @report.def_vmap
    def report_rows(size: int, batched: list[bool], *arrays: jax.Array) -> tuple[None, None]:
        pairs = zip(arrays, batched, strict=True)
        report(*(x if rows else jnp.broadcast_to(x, (size, *x.shape)) for x, rows in pairs))
        return None, None

    return report


def _call_host(callback: Callable[..., Any], *arrays: jax.Array) -> None:
    if _has_cpu():
        jax.debug.callback(callback, *arrays)
    else:
        _host_call_p.bind(*arrays, callback=callback)


def _has_cpu() -> bool:
    """JAX's own callbacks need a CPU device, which `JAX_PLATFORMS=cuda` leaves out."""
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu")


def _lowering(ctx: Any, *arrays: Any, callback: Callable[..., Any]) -> Any:
    types = ctx.avals_in, ctx.avals_out
    return mlir.emit_python_callback(ctx, callback, None, arrays, *types, has_side_effect=True)[0]


def _typed(*_: Any, callback: Callable[..., Any]) -> tuple[list[Any], Any]:
    return [], jax.make_jaxpr(lambda: jax.debug.callback(callback))().effects


_host_call_p = Primitive("host_call")
_host_call_p.multiple_results = True
_host_call_p.def_impl(lambda *arrays, callback: callback(*arrays))
_host_call_p.def_effectful_abstract_eval(_typed)
mlir.register_lowering(_host_call_p, _lowering)
ad.primitive_jvps[_host_call_p] = lambda xs, _, **params: (_host_call_p.bind(*xs, **params), [])
