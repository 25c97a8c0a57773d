"""Differentiate a minimum by the implicit function theorem, whatever found it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from metagrad import solvers
from metagrad._checks import (
    PyTree,
    first_difference,
    real_scalar,
    require_function,
    require_positive,
)
from metagrad._core.learner import gradients
from metagrad._core.learner.trainable import Trainable, partition_trainable
from metagrad._core.state import State
from metagrad._core.stationarity import warn_unless_stationary
from metagrad._cpu.tuning import tuned
from metagrad._jaxpr.program import Program, trace
from metagrad._rules import obstacles
from metagrad._rules.exact import trace_exact
from metagrad._rules.root import as_root
from metagrad._trees import combine, partition_real
from metagrad._vectors import at_unit_scale


def implicit(
    objective: Callable[[PyTree], jax.typing.ArrayLike],
    params: PyTree,
    *,
    solver: solvers.Solver | None = None,
    trainable: Trainable = None,
    rtol: float | None = 1e-3,
) -> PyTree:
    """Return `params` unchanged, with the derivative of `argmin objective`.

    The derivative is `-H^-1 d(grad objective)`, with respect to whatever `objective` closes over.
    None flows into `params`, so under jit the steps that found them cost no memory. Both modes
    and higher orders work. It is only as good as `params` is a smooth minimum, so taking the
    derivative anywhere else issues a `solvers.ConvergenceWarning`. The objective's products have
    full precision, unless `jax.default_matmul_precision` is set or the solver has `rtol=None`.

    Args:
        objective: `objective(params)`, the scalar that training minimised.
        params: Its minimum: the result of any optimizer, or a model trained earlier.
        solver: Any `(matvec, b) -> x` that solves `H x = b`. The default is `solvers.cg()`.
        trainable: As for a `Learner`. Leaves that training left frozen, and integer leaves, are
            inputs of the objective and keep their own derivative.
        rtol: Warn if one more step would move `params` by more than this share of their size.
            None turns the warning off, and so does a `solver` that was made with `rtol=None`.

    >>> def shrunk_mean(decay):
    ...     objective = lambda w: (w - 3.0) ** 2 + decay * w**2
    ...     return implicit(objective, 3.0 / (1 + decay))
    >>> float(jax.grad(shrunk_mean)(1.0))
    -0.75
    """
    require_function(objective, "objective", "lambda params: scalar")
    solver = solvers.cg() if solver is None else solver
    _require_solver(solver)
    if rtol is not None:
        require_positive(rtol, "rtol")
    is_checked = rtol is not None and getattr(solver, "rtol", rtol) is not None
    if isinstance(params, State):
        raise TypeError(
            "`params` is a State, but only parameters are optimal. Pass `state.params`."
        )
    active, frozen = partition_trainable(params, trainable)
    point, discrete = partition_real(active, "params")
    point, frozen = lax.stop_gradient(point), combine(discrete, frozen)

    def value(point: PyTree) -> jax.Array:
        return real_scalar(objective(combine(point, frozen)), "objective")

    # An accelerator rounds the factors of a product by default, and a residual would stall there.
    precision = jax.config.values["jax_default_matmul_precision"]
    is_exact = getattr(solver, "rtol", 0) is not None
    with jax.default_matmul_precision(precision or ("highest" if is_exact else None)):
        program, point = gradients.traced_per_device(lambda point: trace_exact(value, point), point)

    def differentiate(program: Program) -> PyTree:
        return _as_minimum(program, point, solver, rtol if is_checked else None)

    return combine(tuned(differentiate, program), frozen)


def _as_minimum(
    objective: Program, point: PyTree, solver: solvers.Solver, rtol: float | None
) -> PyTree:
    first = trace_exact(jax.grad(lambda point: objective(point)), point)
    is_suspect = objective.has(obstacles.SUSPECTS)
    gradient = (
        trace(lambda point: obstacles.explained(first, point), point) if is_suspect else first
    )

    def solve(point: PyTree, b: PyTree) -> PyTree:
        # The Hessian is symmetric, and reverse mode also gets through a `custom_vjp`.
        _, pullback = jax.vjp(lambda point: gradient(point), point)
        matvec = jax.jit(lambda vector: _tied(*pullback(vector)))  # traced once, not per use
        if rtol is not None:
            warn_unless_stationary(lambda point: gradient(point), matvec, point, float(rtol))
        return _tied(lax.custom_linear_solve(matvec, _tied(b), checked_solver, symmetric=True))

    def checked_solver(matvec: Callable[[PyTree], PyTree], b: PyTree) -> PyTree:
        return at_unit_scale(lambda b: _like(b, solver(matvec, b)), b)

    return as_root(gradient, trace(solve, point, point), point)


def _tied(tree: PyTree) -> PyTree:
    """Make each leaf depend on all: `custom_linear_solve` fails if only some have a derivative."""
    zero = sum((0 * leaf).sum() for leaf in jax.tree.leaves(tree))
    return jax.tree.map(lambda leaf: leaf + jnp.asarray(zero, leaf.dtype), tree)


def _require_solver(solver: solvers.Solver) -> None:
    require_function(solver, "solver", "solvers.cg()")
    if solver in (solvers.cg, solvers.dense, solvers.minres, solvers.neumann):
        raise TypeError(
            f"`solver` is the function `{solver.__name__}`, which was not called. "
            f"Call it with its settings, as in `solvers.{solver.__name__}(...)`."
        )


def _like(b: PyTree, x: PyTree) -> PyTree:
    if difference := first_difference(b, x, "b", dtypes=False):
        raise TypeError(
            f"From the `b` that `solver` got to the `x` that it returned, {difference}. "
            "Return the solution alone, shaped like `b`."
        )
    return x
