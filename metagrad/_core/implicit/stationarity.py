"""Tell whether a point is so near a root or a smooth minimum that its derivative is right.

A Newton step says where the solution is. The derivative along one direction is then taken at both
points. Where these differ, or the step is long for some entry, the derivative becomes NaN.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from optax import tree

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import row_at
from metagrad._jaxpr.program import Program, trace
from metagrad._rules.host import call_host
from metagrad._rules.root import Test
from metagrad._vectors import at_unit_scale, dot, largest, norm, scattered
from metagrad.solvers import ConvergenceWarning, Matvec, Solver

_MOST_STEPS, _RESIDUAL = 300, 1e-5
_LOPSIDED = 0.05
_FAULTS = (
    "its Hessian is not symmetric, as under a hook. Pass its gradient to `root`",
    "it curves downwards there, as at a maximum or a saddle. Train from another start, or pass its "
    "gradient to `root`",
    "the solution is {:.1e} of an entry's size away. {}",
    "the derivative at the solution differs by {:.1e}. {}",
    "its gradient jumps there. {2}",
)
_FOR_MINIMA = (
    "If training stopped early, train for longer. At a kink, such as a lasso's zeros, or at an "
    "active bound, pass a proximal or projected step to `fixed_point`, or use `unroll`"
)


@dataclasses.dataclass(frozen=True)
class Equations:
    """`residual(point) = 0`. With no `solver`, it is the gradient of an objective to minimise."""

    residual: Program
    jacobian_at: Callable[[PyTree], Matvec]
    solver: Solver | None

    def test(self, point: PyTree, rtol: float) -> Test:
        """The two programs that judge a point."""
        verdict = functools.partial(self._verdict, rtol)
        return Test(trace(self._newton_step, point), trace(verdict, *[point] * 4))

    def _solved(self, matvec: Matvec, b: PyTree, enough: PyTree = None) -> PyTree:
        if self.solver:
            return self.solver(matvec, b)
        enough = tree.zeros_like(b) if enough is None else tree.scale(1 / largest(b), enough)
        return at_unit_scale(lambda b: _descend(matvec, b, _RESIDUAL, enough)[0], b)

    def _beyond_rounding(self, point: PyTree) -> tuple[PyTree, PyTree]:
        """The residual but for entries that the last bits of `point` explain, and that noise."""
        residual = self.residual(point)
        nudged = jax.tree.map(
            lambda x, z: x * (1 + 2 * jnp.finfo(x.dtype).eps * jnp.sign(z)), point, scattered(point)
        )
        noise = jax.tree.map(lambda a, b: 4 * jnp.abs(a - b), residual, self.residual(nudged))
        if not self.solver:  # an entry's own estimate may be small by chance
            noise = jax.tree.map(lambda x: x + _geometric_mean(x), noise)
        return jax.tree.map(lambda r, n: jnp.where(jnp.abs(r) <= n, 0, r), residual, noise), noise

    def _newton_step(self, point: PyTree) -> PyTree:
        residual, noise = self._beyond_rounding(point)
        # Leaving single entries out would turn rounding error into a push along flat directions.
        whole = tree.scale(largest(residual) != 0, self.residual(point))
        return self._solved(self.jacobian_at(point), residual if self.solver else whole, noise)

    def _verdict(
        self, rtol: float, point: PyTree, step: PyTree, drift: PyTree, drift_there: PyTree
    ) -> PyTree:
        there, moves = tree.sub(point, step), largest(step) != 0
        here_times, there_times = self.jacobian_at(point), self.jacobian_at(there)

        def solve(b: PyTree, _: None) -> tuple[PyTree, PyTree]:
            x = self._solved(here_times, b)
            bent = tree.sub(there_times(x), here_times(x))
            return tree.sub(tree.sub(drift_there, drift), bent), x

        # The derivative, and then its change. A loop compiles the solver once for both.
        both = lax.scan(solve, tree.scale(moves, drift), length=2)[1]
        slope, error = row_at(both, 0), row_at(both, 1)
        effect = jnp.where(moves & (norm(error) != 0), norm(error) / norm(slope), 0)
        distance = _longest_share(step, point, slope)
        faults = [False, False, ~(distance <= rtol), ~(effect <= rtol), False]
        if not self.solver:
            residual = self.residual(point)
            surprise = tree.sub(self.residual(there), tree.sub(residual, here_times(step)))
            noise = norm(self._beyond_rounding(point)[1])
            faults[:2] = _shape_faults(here_times, point)
            faults[4] = moves & (norm(surprise) > norm(residual) / 2 + noise)
        found = jnp.array(faults)
        warn = functools.partial(_warn, self.solver is None, rtol)
        call_host(warn, found.any(), found.argmax(), jnp.stack([distance, effect]), if_any=True)
        return jax.tree.map(lambda x: jnp.where(found.any(), jnp.nan, jnp.ones_like(x)), point)


def _longest_share(step: PyTree, point: PyTree, slope: PyTree) -> jax.Array:
    """A step as a share of each entry. One near zero takes the others' size, up to 1."""
    sizes = jax.tree.map(lambda x, t: jnp.maximum(jnp.abs(x), jnp.abs(t)).clip(max=1), point, slope)
    usual = tree.sum(sizes) / tree.size(point)

    def share(moved: jax.Array, x: jax.Array) -> jax.Array:
        is_real = ~(jnp.abs(moved) <= jnp.finfo(x.dtype).eps * (1 + 100 * jnp.abs(x)))
        return jnp.where(is_real, moved / jnp.maximum(jnp.abs(x), usual), 0)

    return largest(jax.tree.map(share, step, point))


def _shape_faults(hessian: Matvec, point: PyTree) -> tuple[jax.Array, jax.Array]:
    """Whether the Hessian is not symmetric, and whether it has a negative eigenvalue."""
    u, v, size = scattered(point, 1), scattered(point, 2), np.sqrt(tree.size(point))
    on_u, on_v = hessian(u), hessian(v)
    is_lopsided = jnp.abs(dot(v, on_u) - dot(u, on_v)) > _LOPSIDED * norm(u) * norm(on_v) / size
    # The part of `u` along a falling direction cannot shrink, so conjugate gradients must meet it.
    return is_lopsided, _descend(hessian, u, 1e-3 / size, tree.zeros_like(u))[1]


def _descend(hessian: Matvec, b: PyTree, rtol: float, enough: PyTree) -> tuple[PyTree, jax.Array]:
    """Conjugate gradients up to a flat or a falling direction, and whether they met the latter."""
    flatness = max(1e-8, 100 * max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(b)))
    like, b = b, tree.cast(b, jnp.result_type(jnp.float32, tree.dtype(b, "highest")))
    first = dot(b, b)

    def advance(carry: Any) -> Any:
        count, square, _, steepest, x, residual, direction = carry
        product = tree.cast_like(hessian(tree.cast_like(direction, like)), b)
        steepest = jnp.maximum(steepest, norm(product) / norm(direction))
        rise = dot(direction, product)
        curve = rise / dot(direction, direction) / steepest
        length = jnp.where(curve > flatness, square / rise, 0)
        residual = tree.add_scale(residual, -length, product)
        following = dot(residual, residual)
        turned = tree.add_scale(residual, following / square, direction)
        x = tree.add_scale(x, length, direction)
        return count + 1, following, curve, steepest, x, residual, turned

    def unfinished(carry: Any) -> jax.Array:
        count, square, curve, *_, residual, _ = carry
        excess = jax.tree.map(lambda r, e: jnp.maximum(jnp.abs(r) - e, 0), residual, enough)
        is_left = (square > rtol**2 * first) & (largest(excess) > 0)
        return (count < _MOST_STEPS) & (curve > flatness) & is_left

    start = 0, first, 0 * first + 1, 0 * first, tree.zeros_like(b), b, b
    _, _, curve, _, x, *_ = lax.while_loop(unfinished, advance, start)
    return tree.cast_like(x, like), curve < -flatness


def _geometric_mean(sizes: jax.Array) -> jax.Array:
    """Of the entries that are not zero. One large entry hardly moves it."""
    logs = jnp.log(jnp.where(sizes > 0, sizes, 1)).sum()
    return jnp.where(sizes.any(), jnp.exp(logs / (sizes > 0).sum()), 0).astype(sizes.dtype)


def _warn(is_minimum: bool, rtol: float, *found: np.ndarray) -> None:
    is_off, faults, shares = found
    fault, (distance, effect) = faults[is_off][0], shares[is_off][0]
    remedy = _FOR_MINIMA if is_minimum else "Iterate for longer"
    cause = _FAULTS[fault].format(effect if fault == 3 else distance, remedy, remedy)
    subject = "The `solution` given to `root` or `fixed_point` does not solve its equations"
    if is_minimum:
        subject = "The `params` given to `implicit` are no smooth minimum of the objective"
    warnings.warn(
        f"{subject} to rtol={rtol:g}, so the derivative is NaN: {cause}. To accept an "
        "approximation, raise `rtol` or pass `rtol=None`.",
        ConvergenceWarning,
        stacklevel=1,
    )
