"""Tell whether a state has come again, on a device that adds in any order and so rounds anew.

Making a GPU repeat itself would turn each scatter, as for an embedding, into a serial loop.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._jaxpr.arrays import Arrays
from metagrad._trees import is_inexact
from metagrad._vectors import dot, norm, scattered

_DIRECTIONS = 4
_SHARE_OF_A_STEP, _ROUNDING = 0.03, 16
SKETCH = [jax.ShapeDtypeStruct((1 + _DIRECTIONS,), np.float32)]


def repeats_exactly(device: Any) -> bool:
    """Whether the same program gives the same bits each time."""
    return device.platform == "cpu"


@jax.jit
def sketch(carry: Arrays) -> jax.Array:
    """The size of a state's rounding error, and its parts along a few fixed directions."""
    floats = [x for x in carry if is_inexact(x)]
    parts = [part for x in floats for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    finite = [jnp.where(jnp.isinf(x), 0, x).astype(jnp.float32) for x in parts]
    noise = sum(
        max(float(jnp.finfo(x.dtype).eps) / 8, 2.0**-23) * norm(wide)
        for x, wide in zip(parts, finite, strict=True)
    )
    along = [dot(finite, scattered(finite, seed)) for seed in range(_DIRECTIONS)]
    return jnp.array([noise, *along], jnp.float32)


def has_come_again(before: np.ndarray, was: np.ndarray, now: np.ndarray) -> bool:
    """Whether two sketches of a state differ by little of the step that led there from `before`."""
    step, gap = (np.linalg.norm((was - other)[1:]) for other in (before, now))
    is_spoiled = np.isnan(was).any() and np.isnan(now).any()
    return bool(is_spoiled or gap <= _SHARE_OF_A_STEP * step + _ROUNDING * was[0])
