"""Schedules whose every argument may be traced. `optim` exports them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike


def as_float(step: ArrayLike) -> jax.Array:
    """An int32 divided by a Python number is float32 even when float64 is enabled."""
    return jnp.asarray(step, dtype=float)


def warmup_cosine(
    peak: ArrayLike,
    *,
    warmup_steps: ArrayLike,
    total_steps: ArrayLike,
    initial: ArrayLike = 0.0,
    final: ArrayLike = 0.0,
) -> optax.Schedule:
    """Rise linearly from `initial` to `peak`, then fall to `final` along half a cosine.

    Every argument may be traced and differentiated. `total_steps` includes the warm-up.

    >>> schedule = warmup_cosine(1.0, warmup_steps=2, total_steps=6)
    >>> [round(float(schedule(step)), 2) for step in (0, 1, 2, 4, 6, 9)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    if _is_known_false(lambda: 0 <= np.asarray(warmup_steps) <= np.asarray(total_steps)):
        raise ValueError(
            f"`warmup_steps` is {warmup_steps} and `total_steps` is {total_steps}. "
            "Choose a warm-up from 0 to `total_steps`, which includes it."
        )
    warmup, total = as_float(warmup_steps), as_float(total_steps)

    def schedule(step: ArrayLike) -> jax.Array:
        time = as_float(step)
        rising = initial + jnp.subtract(peak, initial) * _progress(time, warmup)
        remaining = (1 + jnp.cos(jnp.pi * _progress(time - warmup, total - warmup))) / 2
        return jnp.where(time < warmup, rising, final + jnp.subtract(peak, final) * remaining)

    return schedule


def _progress(elapsed: jax.Array, duration: jax.Array) -> jax.Array:
    """The finished share of a phase, which may have no length."""
    return jnp.where(elapsed < duration, elapsed / jnp.where(duration > 0, duration, 1), 1)


def exponential(
    initial: ArrayLike, *, decay_rate: ArrayLike, transition_steps: ArrayLike = 1
) -> optax.Schedule:
    """`initial * decay_rate ** (step / transition_steps)`, with every argument traceable.

    >>> float(exponential(1.0, decay_rate=0.5, transition_steps=10)(20))
    0.25
    """
    if _is_known_false(lambda: np.asarray(transition_steps) > 0):
        raise ValueError(f"`transition_steps` is {transition_steps}. Make it positive.")
    return lambda step: initial * decay_rate ** (as_float(step) / transition_steps)


def interpolated(steps: ArrayLike, values: ArrayLike) -> optax.Schedule:
    """Join the knots `(steps[i], values[i])` with straight lines, and stay level outside them.

    Both arguments may be traced, so a whole schedule can be learned as a few knots.

    >>> schedule = interpolated([0, 10, 20], [0.0, 1.0, 0.5])
    >>> [float(schedule(step)) for step in (5, 15, 30)]
    [0.5, 0.75, 0.5]
    """
    times, heights = as_float(steps), jnp.asarray(values)
    if times.ndim != 1 or times.shape != heights.shape or not times.size:
        raise ValueError(
            f"`steps` has shape {times.shape} and `values` has shape {heights.shape}. "
            "Pass two vectors of the same length, with at least one knot."
        )
    if _is_known_false(lambda: np.all(np.diff(steps) >= 0)):
        raise ValueError(f"`steps` is {steps!r}, which decreases. Sort the knots by step.")
    return lambda step: jnp.interp(as_float(step), times, heights)


def _is_known_false(condition: Callable[[], Any]) -> bool:
    """Test a NumPy condition on values that may be traced, and so not yet known."""
    try:
        return not condition()
    except jax.errors.TracerArrayConversionError:
        return False
