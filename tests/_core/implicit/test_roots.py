"""`root` and `fixed_point`, against float64 differences of a solution found afresh."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import metagrad as mg
from metagrad import solvers
from tests.support import assert_close, finite_difference

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(12, 6)), RNG.normal(size=12), RNG.normal(size=(6, 6)) / 4
META, DIRECTION = np.array([0.15, 1.0]), np.array([0.3, -0.7])
UNITS = np.array([1e4, 1.0])


def descended(meta, w):
    return w - 0.2 * X.T @ (X @ w - meta[1] * Y) / 12


def lasso(meta, w):
    moved = descended(meta, w)
    return jnp.sign(moved) * jax.nn.relu(jnp.abs(moved) - 0.2 * meta[0])


def boxed(meta, w):
    return jnp.clip(descended(meta, w), -meta[0], meta[0])


def equilibrium(meta, z):
    return jnp.tanh(meta[1] * W @ z + X[0] + meta[0])


def iterated(step, meta, steps=2000):
    return lax.fori_loop(0, steps, lambda _, x: step(meta, x), jnp.zeros(6))


def solved(step, steps=2000, **options):
    def solution(meta):
        found = iterated(step, lax.stop_gradient(meta), steps)
        return mg.fixed_point(lambda x: step(meta, x), found, **options)

    return solution


@pytest.mark.parametrize(("step", "held_at"), [(lasso, 0), (boxed, 0.15), (equilibrium, None)])
@pytest.mark.costly
def test_both_modes_and_second_order(step, held_at):
    plain = jax.jit(lambda meta: iterated(step, meta))
    if held_at is not None:
        assert 0 < (np.abs(plain(META)) == held_at).sum() < 6

    def score(x):
        return jnp.sin(x + 0.3).sum()

    def loss(meta):
        return score(solved(step)(meta))

    @jax.jit
    def derivatives(meta):
        curve = jax.grad(lambda meta: jax.grad(loss)(meta) @ DIRECTION)(meta)
        pushed = jax.jvp(jax.grad(loss), (meta,), (DIRECTION,))
        return jax.jvp(solved(step), (meta,), (DIRECTION,)), pushed, curve

    (point, tangent), (gradient, pushed), curve = derivatives(META)
    assert_close(point, plain(META))
    assert_close(tangent, finite_difference(plain, META, DIRECTION), 1e-4, 1e-7)

    def slope(at):
        return finite_difference(lambda m: score(plain(m)), at, DIRECTION, 1e-4)

    assert_close(gradient @ DIRECTION, slope(META), 1e-4)
    expected = np.array([finite_difference(slope, META, unit, 1e-4) for unit in np.eye(2)])
    assert_close((pushed, curve), (expected, expected), 1e-3, 1e-6)


@pytest.mark.parametrize(
    "solver", [None, solvers.gmres(restart=2), solvers.dense(), solvers.neumann(80, step_size=1)]
)
@pytest.mark.costly
def test_trees_under_vmap_with_any_solver(solver):
    matrix = np.eye(6) - W

    def solution(b):
        def residual(x):
            rows = matrix @ jnp.append(x["most"], x["last"]) - x["count"] * b
            return {"most": rows[:5], "last": rows[5], "count": 0}

        x = jnp.linalg.solve(matrix, 2 * lax.stop_gradient(b))
        x = mg.root(residual, {"most": x[:5], "last": x[5], "count": 2}, solver=solver)
        return jnp.append(x["most"], x["last"])

    expected = np.stack([2 * np.linalg.inv(matrix)] * 2)
    assert_close(jax.jit(jax.vmap(jax.jacrev(solution)))(X[:2]), expected, 1e-3, 1e-4)


def test_reverse_mode_passes_a_custom_vjp():
    @jax.custom_vjp
    def mixed(z):
        return W @ z

    mixed.defvjp(lambda z: (W @ z, None), lambda _, cotangent: (W.T @ cotangent,))

    def step(meta, z):
        return jnp.tanh(meta[1] * mixed(z) + X[0] + meta[0])

    expected = finite_difference(lambda meta: iterated(equilibrium, meta).sum(), META, DIRECTION)
    gradient = jax.jit(jax.grad(lambda meta: solved(step)(meta).sum()))(META)
    assert_close(gradient @ DIRECTION, expected, 1e-4)


def test_gmres_on_random_systems_of_any_scale(float32):
    solve = jax.jit(lambda matrix, b: solvers.gmres()(lambda v: matrix @ v, b))
    for seed, scale in enumerate([1e-12, 1e-4, 1.0, 1e4, 1e12]):
        rng = np.random.default_rng(seed)
        x, noise = rng.normal(size=50), rng.normal(size=(50, 50)) / 10
        for matrix in (scale * (np.eye(50) + noise), scale * np.eye(50)):
            assert_close(solve(matrix, matrix @ x), x, 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("solution", "words"),
    [
        (solved(lasso, 5), "does not solve its equations"),
        (solved(lasso, 5, rtol=None), None),
        (
            lambda meta: mg.root(lambda x: UNITS * (x**2 - meta), META**0.5 + 0.5 / UNITS),
            "size away",
        ),
        (solved(equilibrium, solver=solvers.cg(10)), "solvers.cg stopped"),
        (lambda meta: mg.root(lambda x: x**3 - meta + META, jnp.zeros(2)), "solvers.gmres stopped"),
    ],
)
@pytest.mark.costly
def test_a_wrong_derivative_is_nan_and_warns(solution, words):
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = np.asarray(jax.jit(jax.grad(lambda meta: solution(meta).sum()))(META))
        jax.effects_barrier()
    assert any(words in str(warning.message) for warning in caught) if words else not caught
    assert np.isnan(found).all() if words else np.isfinite(found).all()


def test_mistakes():
    with pytest.raises(TypeError, match=r"shape of solution changes.*one equation for each"):
        mg.root(lambda x: x.sum(), jnp.zeros(2))
    with pytest.raises(TypeError, match="`fn` is a float"):
        mg.fixed_point(1.0, 1.0)
    with pytest.raises(TypeError, match="which was not called"):
        mg.root(lambda x: x, 0.0, solver=solvers.gmres)
    with pytest.raises(ValueError, match="no floating-point value"):
        mg.root(lambda x: x, 0)
