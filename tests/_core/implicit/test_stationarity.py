"""Away from a smooth minimum or a root, the derivative is NaN and a warning says why."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad import solvers
from tests.support import assert_close


def lasso(penalty, **options):
    def solution(centre):
        shrunk = jnp.sign(centre) * jnp.maximum(jnp.abs(centre) - penalty, 0)
        objective = lambda w: ((w - centre) ** 2).sum() / 2 + penalty * jnp.abs(w).sum()  # noqa: E731
        return mg.implicit(objective, shrunk, **options).sum()

    return solution, jnp.array([3.0, penalty / 2])


def bounded(**options):
    def solution(centre):
        return mg.implicit(lambda w: ((w - centre) ** 2).sum(), centre.clip(max=1), **options).sum()

    return solution, jnp.array([0.5, 1.2])


def stopped_early(**options):
    def solution(centre):
        return mg.implicit(lambda w: jnp.cosh(w - centre).sum(), 0.9 * centre, **options).sum()

    return solution, jnp.array([1.0, 2.0])


def at(objective, point, **options):
    """The minimum of `objective` under a tilt."""

    def solution(tilt):
        return mg.implicit(lambda w: objective(w) + tilt @ w, np.array(point), **options).sum()

    return lambda: (solution, jnp.zeros(len(point)))


def twisted(w):
    return mg.hooks.map_grad(w, lambda g: g + g[::-1] * jnp.array([1, 0])) @ w


def run(transform, solution, point):
    found = np.asarray(jax.jit(transform(solution))(point))
    jax.effects_barrier()
    return found


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        (lambda: lasso(1.0), "size away"),
        (lambda: lasso(1e-5), "gradient jumps"),
        (bounded, "active bound"),
        (stopped_early, "train for longer"),
        (at(lambda w: ((w**2 - 1) ** 2).sum(), [0.0]), "a maximum"),
        (
            at(lambda w: w[1:] @ w[1:] - w[0] ** 2 / 100, [0.0] * 40, solver=solvers.dense()),
            "saddle",
        ),
        (at(lambda w: ((w - np.array([1e6, 1e6, 1])) ** 2).sum(), [1e6, 1e6, 0.9]), "size away"),
        (
            at(lambda w: jnp.cosh(w - 1000).sum(), [1000.5]),
            "the derivative at the solution differs",
        ),
        (at(twisted, [0.0, 0.0], solver=solvers.dense()), "not symmetric"),
    ],
)
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
@pytest.mark.costly
def test_it_warns_once(problem, words, transform):
    with pytest.warns(solvers.ConvergenceWarning, match=f"no smooth minimum.*{words}") as caught:
        assert np.isnan(run(transform, *problem())).all()
    assert len(caught) == 1


def test_under_vmap_a_bad_point_spoils_only_itself():
    solution, bad = bounded()
    with pytest.warns(solvers.ConvergenceWarning, match="no smooth minimum"):
        found = run(lambda fn: jax.vmap(jax.grad(fn)), solution, jnp.stack([bad / 2, bad]))
    np.testing.assert_allclose(found, [[1, 1], [np.nan, np.nan]])


@pytest.mark.costly
def test_it_is_quiet_at_a_smooth_minimum_and_when_asked_to_be(recwarn, float32):
    solution, point = lasso(0.1)
    assert_close(run(jax.grad, solution, point + 1.1), np.ones(2), 1e-5)
    assert_close(run(jax.grad, bounded()[0], jnp.zeros(2)), np.ones(2), 1e-5)
    run(lambda fn: fn, *stopped_early())
    for options in ({"rtol": None}, {"rtol": 0.5}, {"solver": solvers.cg(rtol=None)}):
        assert_close(run(jax.grad, *stopped_early(**options)), np.ones(2), 1e-4)
    assert not recwarn.list


@pytest.mark.parametrize("by", [mg.implicit, lambda f, w: mg.root(jax.grad(f), w)])
@pytest.mark.costly
def test_a_large_intercept_hides_no_weight_that_has_not_arrived(by, float32):
    rng, scales, mask = np.random.default_rng(1), np.array([1, 1, 0.03]), np.array([1.0, 1, 1, 0])
    x = rng.normal(size=(200, 3)) * scales
    x, y = np.c_[x, np.ones(200)], 300 + x @ (1 / scales) + rng.normal(size=200)
    hessian = x.T @ x / 200 + 1e-4 * np.diag(mask)
    best = np.linalg.solve(hessian, x.T @ y / 200)

    def weight(decay, point):
        return by(lambda w: ((x @ w - y) ** 2).mean() + decay * mask @ w**2, point)[2]

    slope = jax.jit(jax.grad(weight))
    assert_close(slope(1e-4, best), -np.linalg.solve(hessian, mask * best)[2], 1e-3)
    with pytest.warns(solvers.ConvergenceWarning, match="derivative is NaN"):
        assert np.isnan(run(lambda fn: fn, lambda w: slope(1e-4, w), best * [1, 1, 0.5, 1]))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.costly
def test_a_flat_direction_and_an_unused_weight_raise_no_alarm(seed, dtype):
    """Softmax regression whose biases have no decay, trained to convergence."""
    rng = np.random.default_rng(seed)
    x, y = (rng.normal(size=(60, 4)) * [1, 1, 0.3, 0]).astype(dtype), rng.integers(3, size=60)
    start = {"w": rng.normal(size=(4, 3)).astype(dtype), "b": np.zeros((1, 3), dtype)}

    @functools.partial(jax.jit, static_argnums=0)
    def slope(is_implicit, x, y, start):
        def loss(p):
            return optax.softmax_cross_entropy_with_integer_labels(x @ p["w"] + p["b"], y).mean()

        def after_training(decay):
            def objective(p, *_):
                return loss(p) + decay * (p["w"] ** 2).sum()

            learner = mg.Learner(objective, optax.sgd(1.0))
            p = mg.unroll(learner.step, learner.init(start), mg.repeat(None, 200))[0].params
            return loss(mg.implicit(objective, p) if is_implicit else p)

        return jax.grad(after_training)(dtype(0.03))

    assert_close(slope(True, x, y, start), slope(False, x, y, start), 1e-3)


def test_a_solver_of_your_own_that_fails_gives_nan():
    def stopped(matvec, b):
        return b / 2

    problem = at(lambda w: w[0] ** 2 + 9 * w[1] ** 2, [0.0, 0.0], solver=stopped)
    with pytest.warns(solvers.ConvergenceWarning, match="The `solver` stopped"):
        assert np.isnan(run(jax.grad, *problem())).all()
    asked = at(lambda w: w[0] ** 2 + 9 * w[1] ** 2, [0.0, 0.0], solver=stopped, rtol=None)
    assert_close(run(jax.grad, *asked()), np.full(2, -0.5))
