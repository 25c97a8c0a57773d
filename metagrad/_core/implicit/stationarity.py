"""Tell whether a point is a smooth minimum or a root, as the implicit function theorem needs."""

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

    share, is_real = _judged(jnp.where(jnp.isfinite(length), largest(step), jnp.inf), point)
    is_off = (share > rtol) | (jnp.abs(remaining) > slope / 2)
    call_host_if_any(functools.partial(_warn, rtol))((slope > 0) & is_real & is_off, share)


def warn_unless_root(newton_step: PyTree, point: PyTree, rtol: float) -> None:
    """Judge by the way left to the root. A residual's size depends on its equation's units."""
    share, is_real = _judged(largest(newton_step), point)
    call_host_if_any(functools.partial(_warn_of_root, rtol))(is_real & (share > rtol), share)


def _judged(moved: jax.Array, point: PyTree) -> tuple[jax.Array, jax.Array]:
    """A move as a share of the point's size, and whether it is more than rounding."""
    # The origin has no size to compare with, so a step within rounding of 1 passes.
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(point))
    size = norm(point) / np.sqrt(tree.size(point))
    return moved / size, (moved > _ROUNDING * eps * largest(point)) & (moved > eps)


def _warn_of_root(rtol: float, missed: np.ndarray, shares: np.ndarray) -> None:
    warnings.warn(
        "The `solution` given to `root` or `fixed_point` does not solve its equations: it is off "
        f"by about {shares[missed].max():.1e} of its size, above rtol={rtol:g}. So the derivative "
        "is wrong. Iterate for longer. To accept an approximation, pass `rtol=None`.",
        ConvergenceWarning,
        stacklevel=1,
    )


def _warn(rtol: float, missed: np.ndarray, shares: np.ndarray) -> None:
    worst = shares[missed].max()
    found = f"one more step would move them by {worst:.1e} of their size, above rtol={rtol:g}"
    warnings.warn(
        "The `params` given to `implicit` are no smooth minimum of the objective: "
        f"{found if worst > rtol else 'its gradient jumps there'}. So the derivative is wrong. If "
        "training stopped early, train for longer. At a kink, such as a lasso's zeros, or at an "
        "active bound, pass a proximal or projected step to `fixed_point`, or other conditions of "
        "optimality to `root`, or differentiate the steps with `unroll`. To accept an "
        "approximation, pass `rtol=None`.",
        ConvergenceWarning,
        stacklevel=1,
    )
