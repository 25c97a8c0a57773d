import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import pytest
from jax import lax

import metagrad as mg
from metagrad import solvers
from tests.support import assert_close, finite_difference, random_like, temp_bytes

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(12, 4)), rng.normal(size=12)
X_VAL, Y_VAL = rng.normal(size=(9, 4)), rng.normal(size=9)
LOG_DECAY = np.array([-1.0, 0.3, -0.5, 0.1])
TIGHT = solvers.cg(rtol=1e-12)


def ridge(w, log_decay, y=Y):
    return ((X @ w - y) ** 2).mean() + (jnp.exp(log_decay) * w**2).sum()


def ridge_solution(log_decay, y=Y):
    return jnp.linalg.solve(X.T @ X / len(X) + jnp.diag(jnp.exp(log_decay)), X.T @ y / len(X))


def validation(w):
    return ((X_VAL @ w - Y_VAL) ** 2).mean()


def closed_form(log_decay, y=Y):
    return validation(ridge_solution(log_decay, y))


def by_implicit(log_decay, y=Y, solver=TIGHT):
    w = lax.stop_gradient(ridge_solution(log_decay, y))
    return validation(mg.implicit(lambda w: ridge(w, log_decay, y), w, solver=solver))


def lineax_cg(matvec, b):
    shapes = jax.eval_shape(lambda: b)
    hessian = lineax.FunctionLinearOperator(matvec, shapes, lineax.positive_semidefinite_tag)
    return lineax.linear_solve(hessian, b, lineax.CG(rtol=1e-12, atol=1e-12)).value


SOLVERS = {
    "cg": TIGHT,
    "minres": solvers.minres(rtol=1e-12),
    "neumann": solvers.neumann(300, step_size=0.15),
    "dense": solvers.dense(),
    "lineax": lineax_cg,
}


def agree(transform, actual, expected, *args, rtol=1e-8):
    assert_close(jax.jit(transform(actual))(*args), jax.jit(transform(expected))(*args), rtol)


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.costly
def test_ridge_gradient_matches_the_closed_form(name):
    agree(jax.value_and_grad, lambda d: by_implicit(d, Y, SOLVERS[name]), closed_form, LOG_DECAY)


@pytest.mark.parametrize(
    "transform",
    [jax.jacfwd, jax.hessian, lambda fn: jax.jacrev(jax.grad(fn))],
    ids=["jacfwd", "hessian", "reverse twice"],
)
@pytest.mark.costly
def test_other_modes_and_orders_match_the_closed_form(transform):
    agree(transform, by_implicit, closed_form, LOG_DECAY)


@pytest.mark.costly
def test_works_without_jit_on_a_model_trained_earlier():
    trained = np.asarray(ridge_solution(LOG_DECAY))
    grad = jax.grad(lambda d: validation(mg.implicit(lambda w: ridge(w, d), trained, solver=TIGHT)))
    assert_close(grad(LOG_DECAY), jax.jit(jax.grad(closed_form))(LOG_DECAY), 1e-8)


def after_training(log_decay, steps, optimizer, use_implicit=True):
    learner = mg.Learner(lambda w, batch, ctx: ridge(w, log_decay), optimizer)
    feed = mg.repeat(None, steps)
    w = mg.unroll(learner.step, learner.init(jnp.zeros(4)), feed, checkpoints="off")[0].params
    if use_implicit:
        w = mg.implicit(lambda w: ridge(w, log_decay), w, solver=TIGHT)
    return validation(w)


def test_a_converged_unroll_gives_the_same_gradient():
    agree(
        jax.grad,
        lambda d: after_training(d, 300, optax.sgd(0.15)),
        lambda d: after_training(d, 300, optax.sgd(0.15), use_implicit=False),
        LOG_DECAY,
    )


@pytest.mark.costly
def test_accepts_an_optimizer_that_has_no_reverse_mode():
    agree(
        jax.grad, lambda d: after_training(d, 12, optax.lbfgs()), closed_form, LOG_DECAY, rtol=1e-5
    )


@pytest.mark.costly
def test_memory_does_not_depend_on_the_inner_step_count():
    short, long = (
        temp_bytes(jax.grad(lambda d, n=steps: after_training(d, n, optax.adam(0.1))), LOG_DECAY)
        for steps in (10, 100_000)
    )
    assert long == short


@pytest.mark.parametrize("name", ["cg", "minres", "plain"])
@pytest.mark.costly
def test_gradient_scales_with_the_outer_loss_in_float32(float32, name):
    def plain(matvec, b):  # knows nothing of scale, and divides 0 by 0
        x, residual, direction = 0 * b, b, b
        for _ in range(4):
            size = residual @ residual / (direction @ matvec(direction))
            x, following = x + size * direction, residual - size * matvec(direction)
            direction = following + following @ following / (residual @ residual) * direction
            residual = following
        return x

    solver = {"cg": None, "minres": solvers.minres(), "plain": plain}[name]
    gram, target, decay = np.float32(X.T @ X), np.float32(X.T @ Y), np.exp(LOG_DECAY)
    best = np.linalg.solve(gram + np.diag(decay), target)
    expected = -best * np.linalg.solve(gram + np.diag(decay), np.ones(4))

    def outer(decay, scale):
        def objective(w):
            return (w @ gram @ w + decay @ w**2) / 2 - target @ w

        return scale * mg.implicit(objective, best, solver=solver).sum()

    grad = jax.jit(jax.grad(outer))
    for scale in (1.0, 1e-20, 1e-30, 1e30, 0.0):
        assert_close(grad(decay, scale), scale * expected, rtol=1e-4, atol=0)
    assert np.isnan(grad(decay, np.nan)).all()


TARGETS = rng.normal(size=(3, 12))


@pytest.mark.parametrize(
    "over_tasks",
    [
        lambda fn: jax.vmap(fn)(TARGETS),
        lambda fn: lax.map(jax.checkpoint(fn), TARGETS),
        lambda fn: mg.map_tasks(jax.jit(fn), TARGETS, chunk=2),
    ],
    ids=["vmap", "checkpointed scan", "chunks"],
)
@pytest.mark.costly
def test_second_order_survives_other_transformations(over_tasks):
    def slope_and_curvature(fn):
        grad = jax.grad(lambda d: over_tasks(lambda y: fn(d, y)).sum())
        return lambda d: jax.jvp(grad, (d,), (jnp.cos(d),))

    agree(slope_and_curvature, by_implicit, closed_form, LOG_DECAY)


def test_one_minimum_may_serve_a_batch_of_objectives():
    def minimum(centre):
        return jax.vmap(lambda c: mg.implicit(lambda w: jnp.cosh(w - c * centre), 0.0))(
            jnp.arange(3.0)
        )

    assert_close(jax.jit(jax.jacrev(minimum))(0.0), np.arange(3.0))


@pytest.mark.costly
def test_matches_finite_differences_on_a_tree_with_closed_over_integers_and_keys():
    def meta_loss(meta, labels, key):
        @jax.jit
        def inner(meta):
            def objective(p):
                inputs = X + 0.1 * jax.random.normal(key, X.shape)
                logits = inputs @ p["w"] + p["b"][None]
                losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
                return meta["weights"] @ losses + meta["decay"] * optax.tree.vdot(p, p)

            def descend(_, p):
                return optax.tree.add_scale(p, -0.3, jax.grad(objective)(p))

            start = {"w": jnp.zeros((4, 3)), "b": jnp.zeros(3)}
            return mg.implicit(objective, lax.fori_loop(0, 200, descend, start), solver=TIGHT)

        return jnp.sin(inner(meta)["w"]).sum()

    meta = {"weights": jnp.full(12, 1 / 12), "decay": jnp.array(0.4)}
    rest, direction = (np.arange(12) % 3, jax.random.key(0)), random_like(meta, 1)
    both = jax.jit(jax.value_and_grad(meta_loss))
    expected = finite_difference(lambda meta: both(meta, *rest)[0], meta, direction)
    assert_close(optax.tree.vdot(both(meta, *rest)[1], direction), expected, 1e-6)


def test_leaves_that_the_meta_parameters_or_the_outer_loss_never_touch():
    def cubed(centre):
        def objective(p):
            return (p["a"] - centre) ** 2 + (p["b"] - 1) ** 2

        return mg.implicit(objective, {"a": centre, "b": 1.0})["a"] ** 3

    assert_close(jax.jit(jax.value_and_grad(jax.grad(cubed)))(2.0), (12.0, 12.0))


def test_frozen_and_integer_leaves_are_inputs_of_the_objective():
    def head(body):
        def objective(p):
            return (p["head"] * p["body"] - p["count"]) ** 2

        params = {"body": body, "head": 6 / body, "count": 6}
        params = mg.implicit(objective, params, trainable=lambda path: path != "body")
        return params["head"] + 10 * params["body"]

    assert_close(jax.jit(jax.grad(head))(2.0), 10 - 6 / 4)


def test_reverse_mode_gets_through_a_custom_vjp():
    @jax.custom_vjp
    def exp(x):
        return jnp.exp(x)

    exp.defvjp(lambda x: (exp(x), exp(x)), lambda y, cotangent: (y * cotangent,))

    def log(c):
        return mg.implicit(lambda w: exp(w) - c * w, jnp.log(c))

    assert_close(jax.jit(jax.grad(lambda c: jax.vmap(log)(c).sum()))(Y**2), 1 / Y**2)


def test_the_solver_may_close_over_traced_settings():
    @jax.jit
    def minimum(centre, damping):
        solver = solvers.neumann(60, step_size=damping / 4, damping=damping)
        return mg.implicit(lambda w: (w - centre) ** 2 / 2, centre, solver=solver)

    assert_close(jax.jit(jax.grad(minimum))(3.0, 1.0), 0.5)


@pytest.mark.costly
def test_convolutions_take_the_tuned_path():
    images, targets = rng.normal(size=(2, 2, 1, 5, 5))

    def predict(w):
        return lax.conv(images, w.reshape(1, 1, 2, 2), (1, 1), "SAME").ravel()

    design = np.asarray(jax.jit(jax.jacfwd(predict))(jnp.zeros(4)))

    def exact(decay):
        return jnp.linalg.solve(design.T @ design + decay * jnp.eye(4), design.T @ targets.ravel())

    def solution(decay):
        def objective(w):
            return ((predict(w) - targets.ravel()) ** 2).sum() + decay * w @ w

        return mg.implicit(objective, exact(decay), solver=TIGHT)

    agree(lambda fn: jax.grad(lambda decay: fn(decay).sum()), solution, exact, 2.0)
    assert "convolutions" in mg.plan(jax.jacrev(solution), 2.0).rewrites


def test_only_the_tasks_that_miss_the_tolerance_are_reported():
    def task(centre, curvature):
        def objective(w):
            return (curvature * (w - centre) ** 2).sum()

        return mg.implicit(objective, centre, solver=solvers.cg(1)).sum()

    grad = jax.jit(jax.grad(lambda c, k: jax.vmap(task, (None, 0))(c, k).sum()))
    assert_close(grad(jnp.ones(2), jnp.array([[1.0, 1], [2, 2], [3, 3]])), np.full(2, 3.0))
    jax.effects_barrier()

    def hard():
        grad(jnp.ones(2), jnp.array([[1.0, 1], [1, 9], [3, 3]])).block_until_ready()
        jax.effects_barrier()

    with pytest.warns(solvers.ConvergenceWarning, match=r"8\.0e-01.* 1 of 3 .*max_steps") as caught:
        hard()
    assert len(caught) == 1


STATE = mg.State(1.0, None, None, None, 0)


@pytest.mark.parametrize(
    ("objective", "params", "solver", "message"),
    [
        (lambda w: w, np.ones(2), None, r"`objective` gave float64\[2\].*scalar"),
        (lambda w: (w, w), 1.0, None, "`objective` gave a tuple"),
        (1.0, 1.0, None, "`objective` is a float"),
        (jnp.square, STATE, None, "state.params"),
        (jnp.square, 1, None, "no floating-point"),
        (jnp.abs, 1j, None, "real and imaginary"),
        (jnp.square, 1.0, solvers.cg, "`cg`, which was not called"),
        (jnp.square, 1.0, "cg", "`solver` is a str"),
        (jnp.square, 1.0, jax.scipy.sparse.linalg.cg, "solution alone"),
    ],
)
def test_mistakes_are_named(objective, params, solver, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mg.implicit(objective, params, solver=solver)
