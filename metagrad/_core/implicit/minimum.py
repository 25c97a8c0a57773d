"""Differentiate a minimum by the implicit function theorem, whatever found it."""

from collections.abc import Callable

import jax
from jax import lax

from metagrad import solvers
from metagrad._checks import (
    PyTree,
    real_scalar,
    require_function,
)
from metagrad._core.implicit.solving import (
    guarded,
    outlined,
    require_solver,
    tied,
    tolerance,
    traced_for,
)
from metagrad._core.implicit.stationarity import Equations
from metagrad._core.learner.trainable import Trainable, partition_trainable
from metagrad._core.state import State
from metagrad._cpu.tuning import tuned
from metagrad._debugging import filtered
from metagrad._jaxpr.program import Program, trace
from metagrad._rules import obstacles
from metagrad._rules.exact import trace_exact
from metagrad._rules.root import as_root
from metagrad._trees import combine, partition_real
from metagrad.config import is_outlining


@filtered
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
    and higher orders work. Away from a smooth minimum, or if the solve fails, the derivative is
    NaN and a `solvers.ConvergenceWarning` says why. The objective's products have
    full precision, unless `jax.default_matmul_precision` is set or the solver has `rtol=None`.

    Args:
        objective: `objective(params)`, the scalar that training minimised.
        params: Its minimum: the result of any optimizer, or a model trained earlier.
        solver: Any `(matvec, b) -> x` that solves `H x = b`. The default is `solvers.cg()`.
        trainable: As for a `Learner`. Leaves that training left frozen, and integer leaves, are
            inputs of the objective and keep their own derivative.
        rtol: By what share the derivative, or an entry of `params`, may be off. None accepts any
            point, for an approximation, and so does a `solver` that was made with `rtol=None`.

    >>> def shrunk_mean(decay):
    ...     objective = lambda w: (w - 3.0) ** 2 + decay * w**2
    ...     return implicit(objective, 3.0 / (1 + decay))
    >>> float(jax.grad(shrunk_mean)(1.0))
    -0.75
    """
    require_function(objective, "objective", "lambda params: scalar")
    solver = solvers.cg() if solver is None else solver
    require_solver(solver)
    rtol = tolerance(solver, rtol)
    if isinstance(params, State):
        raise TypeError(
            "`params` is a State, but only parameters are optimal. Pass `state.params`."
        )
    active, frozen = partition_trainable(params, trainable)
    point, discrete = partition_real(active, "params")
    point, frozen = lax.stop_gradient(point), combine(discrete, frozen)

    def value(point: PyTree) -> jax.Array:
        return real_scalar(objective(combine(point, frozen)), "objective")

    program, point = traced_for(solver, value, point)
    if is_outlining():
        return combine(outlined(solver, program(point), point), frozen)
    return combine(
        tuned(lambda program: _as_minimum(program, point, solver, rtol), program), frozen
    )


def _as_minimum(
    objective: Program, point: PyTree, solver: solvers.Solver, rtol: float | None
) -> PyTree:
    first = trace_exact(jax.grad(lambda point: objective(point)), point)
    is_suspect = objective.has(obstacles.SUSPECTS)
    gradient = (
        trace(lambda point: obstacles.explained(first, point), point) if is_suspect else first
    )

    def hessian_at(point: PyTree) -> solvers.Matvec:
        # The Hessian is symmetric, and reverse mode also gets through a `custom_vjp`.
        _, pullback = jax.vjp(lambda point: gradient(point), point)
        return jax.jit(lambda vector: tied(*pullback(vector)))  # traced once, not per use

    def solve(point: PyTree, b: PyTree) -> PyTree:
        matvec, method = hessian_at(point), guarded(solver, rtol)
        return tied(lax.custom_linear_solve(matvec, tied(b), method, symmetric=True))

    test = None if rtol is None else Equations(gradient, hessian_at, None).test(point, rtol)
    return as_root(gradient, trace(solve, point, point), point, test)
