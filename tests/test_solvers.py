from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metagrad import solvers
from tests.support import assert_close


def system(eigenvalues, seed=0):
    rng = np.random.default_rng(seed)
    basis, _ = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))
    return basis * np.asarray(eigenvalues) @ basis.T, rng.normal(size=len(eigenvalues))


def compiled(solver):
    """The solver on a matrix, whose vectors it sees as trees of two leaves."""

    def split(vector):
        return {"head": vector[0], "tail": vector[1:]}

    def join(tree):
        return jnp.append(tree["head"], tree["tail"])

    solve = jax.jit(lambda matrix, b: join(solver(lambda v: split(matrix @ join(v)), split(b))))

    def run(matrix, b):
        x = np.asarray(solve(matrix, b))
        jax.effects_barrier()
        return x

    return run


DAMPED = {
    "cg": solvers.cg(damping=0.5, rtol=1e-12),
    "minres": solvers.minres(damping=0.5, rtol=1e-12),
    "neumann": solvers.neumann(400, step_size=0.2, damping=0.5, rtol=1e-12),
    "dense": solvers.dense(damping=0.5, rtol=1e-12),
}


@pytest.mark.parametrize("name", DAMPED)
def test_solves_damped_systems_at_any_scale(name):
    solve = compiled(DAMPED[name])
    for seed, scale in enumerate([1.0, 1e-250, 1e250, 0.0]):
        matrix, b = system(np.linspace(0, 5, 8), seed)
        expected = scale * np.linalg.solve(matrix + 0.5 * np.eye(8), b)
        assert_close(solve(matrix, scale * b), expected, 1e-9, 0)


@pytest.mark.parametrize("make", [solvers.minres, solvers.dense])
def test_solves_indefinite_systems(make):
    solve = compiled(make(rtol=1e-11))
    for seed in range(5):
        matrix, b = system(np.linspace(-3, 3, 20), seed)
        assert_close(solve(matrix, b), np.linalg.solve(matrix, b), 1e-7)
    signs = np.tile([1.0, -1.0], 10)  # b has no curvature, so conjugate gradients break down
    assert_close(solve(np.diag(signs), np.ones(20)), signs)


@pytest.mark.parametrize("make", [solvers.cg, solvers.minres, solvers.dense])
def test_float32_rounding_raises_no_alarm(float32, make):
    solve = compiled(make() if make is solvers.dense else make(500))
    for seed, scale in enumerate([1.0, 1e-8, 1e8]):
        matrix, b = system(scale * np.geomspace(1e-3, 1, 40), seed)
        expected = np.linalg.solve(matrix, b)
        assert np.linalg.norm(solve(matrix, b) - expected) < 1e-3 * np.linalg.norm(expected)


def test_neumann_sums_exactly_its_terms():
    matrix, b = system([0.5, 1.0, 2.0])
    terms = [np.linalg.matrix_power(np.eye(3) - 0.3 * matrix, k) @ b for k in range(4)]
    assert_close(compiled(solvers.neumann(4, step_size=0.3))(matrix, b), 0.3 * sum(terms))


@pytest.mark.parametrize(
    ("make", "options", "eigenvalues", "remedy"),
    [
        (partial(solvers.cg, 2), {}, [1, 5, 25, 125], "max_steps"),
        (partial(solvers.minres, 2), {}, [1, -5, 25, 125], "max_steps"),
        (partial(solvers.neumann, 20, step_size=1.0), {}, [1, 1, 1, 3], "lower `step_size`"),
        (partial(solvers.neumann, 2, step_size=0.1), {"rtol": 1e-3}, [1, 1, 1, 3], "raise `steps`"),
        (solvers.dense, {}, [0, 1, 2, 3], "singular"),
        (solvers.cg, {"rtol": 1e-30}, [1, 5, 25, 125], "loosen `rtol`"),
    ],
)
def test_a_miss_is_nan_and_warns_with_the_residual_and_the_remedy(
    make, options, eigenvalues, remedy
):
    matrix, b = system(eigenvalues)
    with pytest.warns(solvers.ConvergenceWarning, match=remedy) as caught:
        assert np.isnan(compiled(make(**options))(matrix, b)).all()
    x = compiled(make(rtol=None))(matrix, b)
    reported = float(str(caught[0].message).split("residual of ")[1].split(",")[0])
    if remedy not in ("singular", "loosen `rtol`"):  # there, the residual is all rounding
        assert reported == pytest.approx(np.linalg.norm(matrix @ x - b) / np.linalg.norm(b), 0.05)


@pytest.mark.parametrize("make", [solvers.cg, solvers.minres])
def test_a_fixed_budget_is_silent_but_hides_no_nan(float32, make):
    matrix, b = system([1, 5, 25, 125])
    assert np.linalg.norm(matrix @ compiled(make(1, rtol=None))(matrix, b) - b) > 0.1
    generous = compiled(make(1000, rtol=None))
    assert_close(generous(matrix, b), np.linalg.solve(matrix, b), 1e-3)
    assert np.isnan(generous(matrix * np.nan, b)).all()


def test_a_nan_hessian_warns():
    with pytest.warns(solvers.ConvergenceWarning, match="second derivative is finite"):
        compiled(solvers.cg())(np.full((2, 2), np.nan), np.ones(2))


def test_leaves_keep_their_dtypes():
    b = [jnp.ones(2, jnp.bfloat16), jnp.ones(3, jnp.float32)]
    x = jax.jit(lambda b: solvers.cg()(lambda v: [2 * v[0], 2 * v[1]], b))(b)
    assert [(leaf.dtype, float(leaf[0])) for leaf in x] == [(leaf.dtype, 0.5) for leaf in b]


def test_a_batch_shares_one_callback():
    def solve(b):
        return solvers.cg()(lambda v: 2 * v, b)

    program = jax.jit(jax.vmap(jax.vmap(solve))).lower(jnp.ones((5, 6, 2))).as_text()
    assert program.count("python_cpu_callback") == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: solvers.cg(0), "max_steps"),
        (lambda: solvers.minres(2.5), "max_steps"),
        (lambda: solvers.cg(damping=-1.0), "damping.*zero or positive"),
        (lambda: solvers.dense(rtol=0.0), "rtol.*positive"),
        (lambda: solvers.neumann(0, step_size=0.1), "steps"),
        (lambda: solvers.neumann(5, step_size=np.nan), "step_size"),
    ],
)
def test_invalid_settings_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
