"""Call the host once if any flag is set, from inside jit and vmap."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def call_host_if_any(callback: Callable[..., None]) -> Callable[[jax.Array, jax.Array], None]:
    """Return `report(flags, values)`. A plain callback under vmap would run once per row."""

    def deliver(flags: jax.Array, values: jax.Array) -> None:
        if np.any(flags):
            callback(np.asarray(flags), np.asarray(values))

    @jax.custom_batching.custom_vmap
    def report(flags: jax.Array, values: jax.Array) -> None:
        lax.cond(flags.any(), lambda: jax.debug.callback(deliver, flags, values), lambda: None)

    @report.def_vmap
    def report_rows(size: int, batched: list[bool], *arrays: jax.Array) -> tuple[None, None]:
        pairs = zip(arrays, batched, strict=True)
        report(*(x if rows else jnp.broadcast_to(x, (size, *x.shape)) for x, rows in pairs))
        return None, None

    return report
