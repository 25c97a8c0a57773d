"""Low-rank steps give what a kernel per task gives, and give way where they cannot."""

import jax
import jax.numpy as jnp
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, dot, finite_difference, random_like, temp_bytes, with_notes

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a rewrite for the CPU")
SHAPES = {"first": (96, 80), "tied": (80, 80), "head": (80, 3)}


def plain(params, x):
    return jnp.tanh(x @ params["first"]) @ params["head"]


def tied_and_transposed(params, x):
    hidden = jnp.tanh(jnp.einsum("oi,ni->on", params["first"].T, x).T @ params["tied"])
    return jax.nn.relu(hidden @ params["tied"].T) @ params["head"]


def over_tokens(params, x):
    return jax.checkpoint(plain)(params, x[:, None] * jnp.ones((1, 2, 1))).mean(1)


def penalised(params, x):
    return plain(params, x) * jnp.sin(params["first"]).mean()


def decayed(rate):
    return optax.chain(optax.add_decayed_weights(0.1), optax.sgd(lambda n: rate / (1 + n)))


def meta_loss(model, optimizer, steps, **options):
    def total(meta):
        def loss(params, x, ctx):
            return jnp.sin(model(params, x)).mean()

        learner = mg.Learner(loss, optimizer(meta["rate"]), **options)

        def task(xs):
            state, info = mg.unroll(learner.step, learner.init(meta["params"]), mg.each(xs[:steps]))
            return learner.evaluate(state, xs[-1]).loss + info.loss @ jnp.arange(steps)

        return mg.map_tasks(task, meta["data"]).sum()

    params = random_like({name: jnp.zeros(shape) for name, shape in SHAPES.items()}, 0, 0.2)
    return total, {"params": params, "rate": 0.3, "data": random_like(jnp.zeros((3, 4, 2, 96)), 1)}


@with_notes
def is_factored(fn, *args):
    lowered = jax.jit(fn).trace(*args).lower(lowering_platforms=("cpu",))
    return "low-rank steps" in lowered.as_text(debug_info=True)


@pytest.mark.parametrize(
    ("model", "optimizer", "steps"),
    [(plain, decayed, 3), (tied_and_transposed, optax.sgd, 2), (over_tokens, optax.sgd, 1)],
)
@pytest.mark.costly
def test_the_meta_gradient_is_that_of_the_untuned_run(model, optimizer, steps):
    total, meta = meta_loss(model, optimizer, steps)
    assert is_factored(total, meta)
    direction, (value, gradient) = random_like(meta, 2), jax.jit(jax.value_and_grad(total))(meta)
    with mg.config.tuning(False):
        untuned = jax.jit(total)
        assert_close(value, untuned(meta))
        assert_close(dot(gradient, direction), finite_difference(untuned, meta, direction), 1e-6)


def test_first_order_steps_stay_first_order():
    total, meta = meta_loss(plain, optax.sgd, 2, first_order=True)
    assert is_factored(total, meta)
    gradient = jax.jit(jax.grad(total))
    tuned = gradient(meta)
    with mg.config.tuning(False):
        assert_close(tuned, gradient(meta))


@pytest.mark.usefixtures("optimised")
@pytest.mark.costly
def test_no_task_has_a_kernel_of_its_own():
    total, meta = meta_loss(plain, optax.sgd, 3)
    meta["params"] = {"first": jnp.zeros((300, 300)), "head": jnp.zeros((300, 3))}
    meta["data"] = jnp.zeros((20, 4, 2, 300))
    kernels = 20 * meta["params"]["first"].nbytes
    assert temp_bytes(jax.grad(total), meta) < kernels
    with mg.config.tuning(False):
        assert temp_bytes(jax.grad(total), meta) > 3 * kernels


@pytest.mark.parametrize(("model", "optimizer"), [(plain, optax.adam), (penalised, optax.sgd)])
def test_what_needs_the_kernel_itself_is_left_alone(model, optimizer):
    assert not is_factored(*meta_loss(model, optimizer, 2))
