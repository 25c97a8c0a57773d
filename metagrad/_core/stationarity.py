"""Tell whether a point is a smooth minimum, as the implicit function theorem needs."""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from optax import tree

from metagrad._checks import PyTree
from metagrad._rules.alarm import call_host_if_any
from metagrad._vectors import dot, largest, norm
from metagrad.solvers import ConvergenceWarning

_ROUNDING = 100  # a step of fewer units in the last place may be noise


def warn_unless_stationary(
    gradient: Callable[[PyTree], PyTree],
    curvature: Callable[[PyTree], PyTree],
    point: PyTree,
    rtol: float,
) -> None:
    """Step down the gradient to where `curvature` puts the lowest point, and look at that step.

    A long one shows that training stopped early or is held at a bound. If the slope there is still
    as steep, the step has crossed a kink.
    """
    point = lax.stop_gradient(point)
    grads = lax.stop_gradient(gradient(point))
    slope = norm(grads)
    direction = jax.tree.map(lambda g: (g / jnp.where(slope > 0, slope, 1)).astype(g.dtype), grads)
    length = slope / dot(direction, lax.stop_gradient(curvature(direction)))
    step = tree.cast_like(tree.scale(-length, direction), point)
    remaining = dot(direction, lax.stop_gradient(gradient(tree.add(point, step))))

    # A minimum at the origin has no size to compare with, so a step within rounding of 1 passes.
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(point))
    size = norm(point) / np.sqrt(tree.size(point))
    moved = jnp.where(jnp.isfinite(length), largest(step), jnp.inf)
    is_real = (slope > 0) & (moved > _ROUNDING * eps * largest(point)) & (moved > eps)
    is_off = (moved > rtol * size) | (jnp.abs(remaining) > slope / 2)
    call_host_if_any(functools.partial(_warn, rtol))(is_real & is_off, moved / size)


def _warn(rtol: float, missed: np.ndarray, shares: np.ndarray) -> None:
    worst = shares[missed].max()
    found = f"one more step would move them by {worst:.1e} of their size, above rtol={rtol:g}"
    warnings.warn(
        "The `params` given to `implicit` are no smooth minimum of the objective: "
        f"{found if worst > rtol else 'its gradient jumps there'}. So the derivative is wrong. If "
        "training stopped early, train for longer. At a kink, such as a lasso's zeros, or at an "
        "active bound, differentiate the steps with `unroll`. To accept an approximation, pass "
        "`rtol=None`.",
        ConvergenceWarning,
        stacklevel=1,
    )
