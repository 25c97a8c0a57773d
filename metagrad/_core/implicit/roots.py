"""Differentiate the solution of a system of equations, whatever found it."""

from collections.abc import Callable

import jax
import optax
from jax import lax

from metagrad import solvers
from metagrad._checks import PyTree, first_difference, require_arrays, require_function
from metagrad._core.implicit.solving import (
    guarded,
    outlined,
    require_solver,
    tied,
    tolerance,
    traced_for,
)
from metagrad._core.implicit.stationarity import Equations
from metagrad._cpu.tuning import tuned
from metagrad._debugging import filtered
from metagrad._jaxpr.program import Program, trace
from metagrad._rules.root import as_root, linearised
from metagrad._trees import combine, partition, partition_real
from metagrad.config import is_outlining


@filtered
def root(
    residual: Callable[[PyTree], PyTree],
    solution: PyTree,
    *,
    solver: solvers.Solver | None = None,
    rtol: float | None = 1e-3,
) -> PyTree:
    """Return `solution` unchanged, with the derivative that keeps `residual(solution)` at zero.

    That is `-J^-1 d(residual)`, with respect to whatever `residual` closes over. `J` is its
    Jacobian, which must be invertible and need not be symmetric. No derivative flows into
    `solution`. Both modes and higher orders work.

    Args:
        residual: A function from a tree shaped like `solution` to another such tree.
        solution: Its root, from any solver. Integer leaves are held as they are.
        solver: Any `(matvec, b) -> x`, for `J` and its transpose. By default `solvers.gmres()`.
        rtol: As for `implicit`. Further from a root than this, the derivative is NaN.

    >>> def square_root(a):
    ...     return root(lambda x: x**2 - a, 2.0)
    >>> float(jax.grad(square_root)(4.0))
    0.25
    """
    require_function(residual, "residual", "lambda solution: zeros")
    return _solved(residual, "residual", lambda x, y: y, solution, solver, rtol)


@filtered
def fixed_point(
    fn: Callable[[PyTree], PyTree],
    solution: PyTree,
    *,
    solver: solvers.Solver | None = None,
    rtol: float | None = 1e-3,
) -> PyTree:
    """Return `solution` unchanged, with the derivative that keeps `fn(solution) == solution`.

    It is `root` for `x - fn(x)`, and has the same options. With a proximal or projected gradient
    step as `fn`, it differentiates a minimum at a kink or under constraints (Blondel et al. 2022,
    arXiv 2105.15183). `fn` need not be a contraction.

    >>> def limit(a):
    ...     return fixed_point(lambda x: x / 2 + a, 2.0)
    >>> float(jax.grad(limit)(1.0))
    2.0
    """
    require_function(fn, "fn", "lambda solution: solution")
    return _solved(fn, "fn", optax.tree.sub, solution, solver, rtol)


def _solved(
    fn: Callable[[PyTree], PyTree],
    name: str,
    as_residual: Callable[[PyTree, PyTree], PyTree],
    solution: PyTree,
    solver: solvers.Solver | None,
    rtol: float | None,
) -> PyTree:
    solver = solvers.gmres() if solver is None else solver
    require_solver(solver)
    rtol = tolerance(solver, rtol)
    point, discrete = partition_real(solution, "solution")
    is_real = jax.tree.map(lambda _, leaf: leaf is not None, solution, point)

    def residual(point: PyTree) -> PyTree:
        require_arrays(result := fn(combine(point, discrete)), f"{name}(solution)")
        if difference := first_difference(solution, result, "solution", dtypes=False):
            raise TypeError(
                f"From `solution` to what `{name}` returned, {difference}. There must be one "
                "equation for each unknown: return a tree shaped like `solution`."
            )
        return optax.tree.cast_like(as_residual(point, partition(result, is_real)[0]), point)

    program, point = traced_for(solver, residual, lax.stop_gradient(point))
    if is_outlining():
        return combine(outlined(solver, program(point), point), discrete)
    return combine(tuned(lambda program: _as_root(program, point, solver, rtol), program), discrete)


def _as_root(
    residual: Program, point: PyTree, solver: solvers.Solver, rtol: float | None
) -> PyTree:
    method = guarded(solver, rtol)

    def jacobian_at(point: PyTree) -> solvers.Matvec:
        pushforward = linearised(residual, lambda point: residual(point), point)
        return jax.jit(lambda vector: tied(pushforward(tied(vector))))

    def solve(point: PyTree, b: PyTree) -> PyTree:
        return tied(lax.custom_linear_solve(jacobian_at(point), tied(b), method, method))

    test = None if rtol is None else Equations(residual, jacobian_at, method).test(point, rtol)
    return as_root(residual, trace(solve, point, point), point, test)
