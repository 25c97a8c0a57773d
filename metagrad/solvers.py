"""Linear solvers for `implicit` and `root`. A solver is any function `(matvec, b) -> x` on trees.

`H` is a Hessian, or for `root` a Jacobian, which `cg` and `minres` suit only if it is symmetric.
Each one here solves `(H + damping * I) x = b`, then measures the true relative residual
`|b - (H + damping * I) x| / |b|`. If that exceeds `rtol` by more than rounding explains, it returns
NaN and issues a `ConvergenceWarning`, also inside jit and vmap. `rtol=None` accepts any answer.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from optax import tree

from metagrad._checks import PyTree, require_positive, whole_number
from metagrad._rules.host import call_host
from metagrad._vectors import at_unit_scale, dot, norm

__all__ = ["ConvergenceWarning", "cg", "dense", "gmres", "minres", "neumann"]

Matvec: TypeAlias = Callable[[PyTree], PyTree]
Solver: TypeAlias = Callable[[Matvec, PyTree], PyTree]


class ConvergenceWarning(RuntimeWarning):
    """Says why an implicit derivative is NaN: a solve failed, or the point is no solution.

    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     x = cg(max_steps=1)(lambda v: jnp.array([1.0, 9.0]) * v, jnp.ones(2))
    ...     jax.effects_barrier()
    >>> caught[0].category is ConvergenceWarning
    True
    """


def cg(max_steps: int = 100, *, damping: ArrayLike = 0.0, rtol: float | None = 1e-5) -> Solver:
    """Conjugate gradients, for a positive definite Hessian such as that at a strict minimum.

    Args:
        max_steps: The most steps to take. Each costs one Hessian-vector product.
        damping: Added to the Hessian's diagonal. It trades a bias for an easier solve.
        rtol: The relative residual to reach. None spends `max_steps` and accepts the result.

    >>> cg(damping=1.0)(lambda v: 3.0 * v, jnp.array([2.0, 4.0])).tolist()
    [0.5, 1.0]
    """
    max_steps = whole_number(max_steps, "max_steps", least=1)

    def method(matvec: Matvec, b: PyTree) -> PyTree:
        return _cg(matvec, b, max_steps, _aim(rtol, b))

    remedy = (
        f"Raise `max_steps` from {max_steps}, or add `damping`. If the Hessian may be indefinite, "
        "as it is short of a minimum, train for longer."
    )
    return checked("solvers.cg", method, damping, rtol, remedy)


def minres(max_steps: int = 100, *, damping: ArrayLike = 0.0, rtol: float | None = 1e-5) -> Solver:
    """MINRES (Paige and Saunders, 1975), for a symmetric matrix that may be indefinite.

    Its residual never grows, and its memory does not depend on `max_steps`. The arguments are
    those of `cg`.

    >>> x = minres()(lambda v: jnp.array([2.0, -2.0]) * v, jnp.ones(2))
    >>> [round(entry, 3) for entry in x.tolist()]
    [0.5, -0.5]
    """
    max_steps = whole_number(max_steps, "max_steps", least=1)
    remedy = (
        f"Raise `max_steps` from {max_steps}. If the Hessian is close to singular, regularise the "
        "objective or add `damping`."
    )

    def method(matvec: Matvec, b: PyTree) -> PyTree:
        atol = _aim(rtol, b) * norm(b)

        # Rounding hurts MINRES more than it does CG, so a second pass solves for what is left.
        def refine(_: jax.Array, carry: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
            steps_left, x = carry
            steps, correction = _minres(matvec, tree.sub(b, matvec(x)), steps_left, atol)
            return steps_left - steps, tree.add(x, correction)

        return lax.fori_loop(0, 2, refine, (max_steps, tree.zeros_like(b)))[1]

    return checked("solvers.minres", method, damping, rtol, remedy)


def gmres(
    max_steps: int = 300, *, restart: int = 30, damping: ArrayLike = 0.0, rtol: float | None = 1e-5
) -> Solver:
    """GMRES (Saad and Schultz, 1986), for a matrix that need not be symmetric.

    It stores `restart` vectors, and starts afresh after as many steps. The other arguments are
    those of `cg`.

    >>> x = gmres()(lambda v: jnp.array([[0.0, 2.0], [-4.0, 0.0]]) @ v, jnp.ones(2))
    >>> [round(entry, 3) for entry in x.tolist()]
    [-0.25, 0.5]
    """
    max_steps = whole_number(max_steps, "max_steps", least=1)
    restart = min(max_steps, whole_number(restart, "restart", least=1))

    def method(matvec: Matvec, b: PyTree) -> PyTree:
        # JAX's thresholds suit a matrix of about unit size.
        gain = norm(matvec(b)) / norm(b)
        shrink = jnp.where(gain > 0, 1 / gain, 1)
        x, _ = jax.scipy.sparse.linalg.gmres(
            lambda vector: tree.scale(shrink, matvec(vector)),
            b,
            tol=_aim(rtol, b),
            restart=restart,
            maxiter=-(-max_steps // min(restart, tree.size(b))),
            solve_method="incremental",
        )
        return tree.scale(shrink, x)

    remedy = (
        f"Raise `restart` from {restart} and `max_steps` from {max_steps}. If the matrix is close "
        "to singular, the solution may not be the only one nearby: regularise, or add `damping`."
    )
    return checked("solvers.gmres", method, damping, rtol, remedy)


def neumann(
    steps: int, *, step_size: ArrayLike, damping: ArrayLike = 0.0, rtol: float | None = 1.0
) -> Solver:
    """The series `step_size * sum((I - step_size * H)**k b for k in range(steps))`.

    It equals backpropagation through `steps` steps of gradient descent taken at the minimum
    (Lorraine et al. 2020, arXiv 1911.02590), and converges if every eigenvalue of `H` lies between
    0 and `2 / step_size`. Cutting it short is its purpose, so by default it fails only when it
    diverges.

    >>> float(neumann(3, step_size=0.5)(lambda v: v, 1.0))
    0.875
    """
    steps = whole_number(steps, "steps", least=1)
    require_positive(step_size, "step_size")

    def method(matvec: Matvec, b: PyTree) -> PyTree:
        size = jnp.asarray(step_size, tree.dtype(b))

        def add_term(_: jax.Array, x: PyTree) -> PyTree:
            return tree.add_scale(x, size, tree.sub(b, matvec(x)))

        return lax.fori_loop(1, steps, add_term, tree.scale(size, b))

    remedy = (
        "A residual above 1 means that the series diverges: lower `step_size`, or add `damping` "
        f"if the Hessian is indefinite. Otherwise raise `steps` from {steps}."
    )
    return checked("solvers.neumann", method, damping, rtol, remedy)


def dense(*, damping: ArrayLike = 0.0, rtol: float | None = 1e-5) -> Solver:
    """Build the whole matrix and factorise it. For up to a few thousand parameters.

    >>> dense()(lambda v: jnp.array([2.0, -4.0]) * v, jnp.ones(2)).tolist()
    [0.5, -0.25]
    """

    def method(matvec: Matvec, b: PyTree) -> PyTree:
        flat, unravel = ravel_pytree(b)
        columns = lax.map(
            lambda unit: ravel_pytree(matvec(unravel(unit)))[0],
            jnp.eye(flat.size, dtype=flat.dtype),
            batch_size=min(flat.size, 64),  # each product holds a pass's activations
        )
        return unravel(jnp.linalg.solve(columns.T, flat))

    remedy = "The Hessian is close to singular: regularise the objective, or add `damping`."
    return checked("solvers.dense", method, damping, rtol, remedy)


def _aim(rtol: float | None, b: PyTree) -> float:
    """Where to stop: a running residual drifts from the true one, and underflows at last."""
    return max((rtol or 0.0) / 2, float(jnp.finfo(tree.dtype(b)).eps))


def _cg(matvec: Matvec, b: PyTree, max_steps: int, rtol: float) -> PyTree:
    # JAX's own refuses explicitly sharded vectors.
    first = dot(b, b)

    def advance(carry: Any) -> Any:
        count, square, x, residual, direction = carry
        product = matvec(direction)
        length = square / dot(direction, product)
        residual = tree.add_scale(residual, -length, product)
        following = dot(residual, residual)
        turned = tree.add_scale(residual, following / square, direction)
        return count + 1, following, tree.add_scale(x, length, direction), residual, turned

    def unfinished(carry: Any) -> jax.Array:
        return (carry[0] < max_steps) & (carry[1] > rtol**2 * first)

    return lax.while_loop(unfinished, advance, (0, first, tree.zeros_like(b), b, b))[2]


def _minres(matvec: Matvec, b: PyTree, max_steps: Any, atol: jax.Array) -> tuple[Any, PyTree]:
    # JAX has only GMRES for this case, which stores a basis and can stall when it restarts.
    length, zeros = norm(b), tree.zeros_like(b)
    one, zero = jnp.ones_like(length), jnp.zeros_like(length)

    def over(vector: PyTree, divisor: jax.Array) -> PyTree:
        return tree.scale(jnp.where(divisor == 0, 0, 1 / divisor), vector)

    def advance(carry: Any) -> Any:
        count, residual, x, beta, (v, v_old), (w, w_old), (cos, cos_old), (sin, sin_old) = carry
        # Lanczos gives the next column of a tridiagonal matrix ...
        u = tree.add_scale(matvec(v), -beta, v_old)
        alpha = dot(v, u)
        u = tree.add_scale(u, -alpha, v)
        beta_new = norm(u)
        # ... which the last two rotations and a new one make triangular.
        far, near = sin_old * beta, sin * alpha + cos_old * cos * beta
        diagonal = cos * alpha - cos_old * sin * beta
        pivot = jnp.hypot(diagonal, beta_new)
        cos_new, sin_new = over((diagonal, beta_new), pivot)
        w_new = over(tree.add_scale(tree.add_scale(v, -near, w), -far, w_old), pivot)
        x = tree.add_scale(x, cos_new * residual, w_new)
        pairs = (over(u, beta_new), v), (w_new, w), (cos_new, cos), (sin_new, sin)
        return count + 1, -sin_new * residual, x, beta_new, *pairs

    def unfinished(carry: Any) -> jax.Array:
        count, residual, *_ = carry
        return (count < max_steps) & (jnp.abs(residual) > atol)

    pairs = (over(b, length), zeros), (zeros, zeros), (one, one), (zero, zero)
    count, _, x, *_ = lax.while_loop(unfinished, advance, (0, length, zeros, zero, *pairs))
    return count, x


def checked(
    name: str, method: Solver, damping: ArrayLike, rtol: float | None, remedy: str
) -> Solver:
    """Give `method` a damped system in one dtype at unit scale, and test its answer."""
    require_positive(damping, "damping", or_zero=True)
    if rtol is not None:
        require_positive(rtol, "rtol")
        rtol = float(rtol)

    def solver(matvec: Matvec, b: PyTree) -> PyTree:
        b = jax.tree.map(jnp.asarray, b)
        dtype = jnp.result_type(jnp.float32, *(leaf.dtype for leaf in jax.tree.leaves(b)))

        def damped(vector: PyTree) -> PyTree:
            product = tree.cast(matvec(tree.cast_like(vector, b)), dtype)
            return tree.add_scale(product, jnp.asarray(damping, dtype), vector)

        def solve(target: PyTree) -> PyTree:
            x = method(damped, target)
            product, length = damped(x), norm(target)
            residual = norm(tree.sub(target, product)) / length
            # An iteration that meets a NaN stops, and would pass off its start as the answer.
            missed = jnp.isnan(residual)
            if rtol is not None:
                # The same product, rounded differently, shows what cannot be measured.
                again = tree.scale(1 / 0.7, damped(tree.scale(0.7, x)))
                rounding = 10 * norm(tree.sub(product, again)) / length
                missed = (length > 0) & ~(residual <= rtol + jnp.minimum(rounding, 30 * rtol))
                warn = functools.partial(_warn, name, rtol, remedy)
                call_host(warn, missed, residual, rounding, if_any=True)
            return jax.tree.map(lambda leaf: jnp.where(missed, jnp.nan, leaf), x)

        return tree.cast_like(at_unit_scale(solve, tree.cast(b, dtype)), b)

    vars(solver)["rtol"] = rtol  # `implicit` accepts an approximation if its solver does
    return solver


def _warn(name: str, rtol: float, remedy: str, *found: np.ndarray) -> None:
    missed, residuals, rounding = found
    where = ""
    if missed.size > 1:
        where = f" This is the worst case; {missed.sum()} of {missed.size} batched solves missed."
    worst = residuals[missed].max()
    if not np.isfinite(worst):
        remedy = f"Check that the objective's second derivative is finite. {remedy}"
    elif worst < 1 and (residuals <= rounding)[missed].all():
        remedy = (
            "Rounding is the limit, since the products have too little precision. On a GPU or TPU, "
            'use `jax.default_matmul_precision("highest")`. Otherwise use a wider dtype, add '
            "`damping`, or loosen `rtol`."
        )
    elif worst < np.sqrt(np.finfo(residuals.dtype).eps):
        remedy += " Rounding may be the limit: loosen `rtol`, or use float64."
    warnings.warn(
        f"{name} stopped at a relative residual of {worst:.1e}, above rtol={rtol:g}, so "
        f"the implicit derivative is NaN.{where} {remedy}",
        ConvergenceWarning,
        stacklevel=1,
    )
