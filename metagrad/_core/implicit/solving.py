"""How `implicit` and `root` use a solver."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from metagrad import solvers
from metagrad._checks import PyTree, first_difference, require_function, require_positive
from metagrad._core.learner import gradients
from metagrad._jaxpr.program import Program
from metagrad._rules.exact import trace_exact
from metagrad._vectors import at_unit_scale
from metagrad.config import at_full_precision


def require_solver(solver: solvers.Solver) -> None:
    """Reject what is no solver, such as the function that makes one."""
    require_function(solver, "solver", "solvers.cg()")
    if solver in (solvers.cg, solvers.dense, solvers.gmres, solvers.minres, solvers.neumann):
        raise TypeError(
            f"`solver` is the function `{solver.__name__}`, which was not called. "
            f"Call it with its settings, as in `solvers.{solver.__name__}(...)`."
        )


def tolerance(solver: solvers.Solver, rtol: float | None) -> float | None:
    """How far off a point may be. None if `rtol` or the solver asks for an approximation."""
    if rtol is None:
        return None
    require_positive(rtol, "rtol")
    return None if getattr(solver, "rtol", rtol) is None else float(rtol)


def traced_for(
    solver: solvers.Solver, fn: Callable[[PyTree], PyTree], point: PyTree
) -> tuple[Program, PyTree]:
    """`fn` and `point`, with products as precise as the solver needs."""
    # An accelerator rounds the factors of a product by default, and a residual would stall there.
    is_exact = getattr(solver, "rtol", 0) is not None
    traced = at_full_precision(trace_exact) if is_exact else trace_exact
    return gradients.traced_per_device(lambda point: traced(fn, point), point)


def guarded(solver: solvers.Solver, rtol: float | None) -> solvers.Solver:
    """`solver`, given entries near 1, and held to return a solution."""

    def solve(matvec: solvers.Matvec, b: PyTree) -> PyTree:
        return at_unit_scale(lambda b: _like(b, solver(matvec, b)), b)

    if rtol is None or hasattr(solver, "rtol"):  # ours test their own answers
        return solve
    remedy = "Make it more exact, or pass `rtol=None` to accept an approximation."
    return solvers.checked("The `solver`", solve, 0.0, rtol, remedy)


def outlined(solver: solvers.Solver, result: PyTree, point: PyTree) -> PyTree:
    """What stands for a solution in a run's identity."""
    total = optax.tree.sum(result)
    return guarded(solver, None)(
        lambda x: optax.tree.cast_like(optax.tree.scale(total, x), x), point
    )


def tied(tree: PyTree) -> PyTree:
    """Make each leaf depend on all: `custom_linear_solve` fails if only some have a derivative."""
    zero = sum((0 * leaf).sum() for leaf in jax.tree.leaves(tree))
    return jax.tree.map(lambda leaf: leaf + jnp.asarray(zero, leaf.dtype), tree)


def _like(b: PyTree, x: PyTree) -> PyTree:
    if difference := first_difference(b, x, "b", dtypes=False):
        raise TypeError(
            f"From the `b` that `solver` got to the `x` that it returned, {difference}. "
            "Return the solution alone, shaped like `b`."
        )
    return x
