"""Keep XLA's CPU backend from fusing across a point.

It copies a cheap operation into every loop that reads its result. Where that shifts or strides, the
work is repeated for each reader, and the loops stop being vectorised.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata


def unfused(fn: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`fn(*arrays)`, as a call whose operands and result lie in memory. Equal calls are merged."""
    unnamed: Any = functools.partial(fn)
    unnamed.__name__ = ""  # which a profile would show
    # XLA in JAX 0.10 drops an `optimization_barrier` before it fuses.
    return set_xla_metadata(jax.jit(unnamed)(*arrays), inlineable="false")
