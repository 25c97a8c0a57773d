"""Max pools that are taken before the operations that lead up to them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax import lax

import metagrad as mg
from tests.support import assert_close, random_like, tuned

PIXELS = (0, 1, 2)


def normalized(x, scale):
    return (
        (x - x.mean(PIXELS, keepdims=True)) * lax.rsqrt(x.var(PIXELS, keepdims=True) + 1e-5) * scale
    )


def pool(x, window=(2, 2), strides=(2, 2), padding="VALID"):
    return nn.max_pool(x, window, strides, padding)


def beside_a_skip(x, scale):
    hidden = jnp.tanh(x * scale)
    return pool(hidden) + jnp.sin(hidden).mean()


with_another_slope = jax.custom_jvp(nn.relu.fun)
with_another_slope.defjvps(lambda tangent, _, x: tangent * nn.sigmoid(x))

# Some scales are negative, so that the least entry wins.
MOVED = {
    "batch norm and ReLU": lambda x, scale: pool(nn.relu(normalized(x, scale))),
    "not monotonic": lambda x, scale: pool(nn.gelu(x * scale) * jnp.tanh(x)),
    "jitted, with a select": lambda x, scale: pool(nn.leaky_relu(jnp.where(x > 1, 0.5, x) * scale)),
    "overlapping": lambda x, scale: pool(nn.silu(x * scale), (3, 2), (2, 1)),
    "after a sum of two": lambda x, scale: pool(jnp.tanh(x * scale + x[::-1])),
    "beside a skip": beside_a_skip,
    "a stride alone": lambda x, scale: pool(jnp.exp(x * scale), (2, 1), (2, 2)),
}
KEPT = {
    "padded": lambda x, scale: pool(jnp.tanh(x * scale), (3, 3), (2, 2), "SAME"),
    "uneven in a window": lambda x, scale: pool(x * scale * jnp.arange(7.0).reshape(1, 1, 7, 1)),
    "from integers": lambda x, scale: pool(jnp.argsort(x, 1) * scale),
    "from fewer entries": lambda x, scale: pool(x[..., :1] * scale),
    "ReLU with another rule": lambda x, scale: pool(with_another_slope(x * scale)),
    "a rule for one shape": lambda x, scale: pool(nn.relu6(x * scale)),
}


def arguments():
    return random_like(jnp.zeros((2, 6, 7, 3)), 0), jnp.array([[[[1.5, -0.7, 0.3]]]])


@pytest.mark.parametrize("name", MOVED | KEPT)
@pytest.mark.costly
def test_two_orders_equal_the_native_ones(name):
    block, (x, scale) = (MOVED | KEPT)[name], arguments()

    def orders(block):
        def first(*args):
            return jax.grad(lambda *args: jnp.sin(block(*args)).sum(), (0, 1))(*args)

        gradient, pull_back = jax.vjp(first, x, scale)
        return block(x, scale), gradient, pull_back(random_like(gradient, 1))

    assert_close(jax.jit(lambda: orders(tuned(block)))(), jax.jit(lambda: orders(block))())
    assert ("max_pool_pick" in str(jax.make_jaxpr(tuned(block))(x, scale))) == (name in MOVED)


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize("place", [(0, 0), (0, 1), (1, 1)])
def test_a_nan_is_handed_on_from_any_place_in_a_window(place, wrap):
    def block(x):
        return pool(nn.relu(2 * x))

    x = arguments()[0].at[0, *place, 0].set(np.nan)
    result = wrap(tuned(block))(x)
    assert np.isnan(result).sum() == 1
    np.testing.assert_array_equal(result, block(x))


def test_a_window_of_minus_infinity_outside_jit(monkeypatch):
    monkeypatch.setattr("metagrad._core.tasks.map_tasks.is_stepping", lambda: False)

    def total(x):
        return jnp.exp(pool(2 * x + 1)).sum()

    x = arguments()[0].at[0, :2, :2].set(-np.inf)
    with jax.disable_jit():
        actual = jax.value_and_grad(lambda x: mg.map_tasks(total, x[None])[0])(x)
    assert_close(actual, jax.value_and_grad(total)(x))


def test_a_chain_of_any_length():
    def block(x):
        for _ in range(400):
            x += 0.01 * jnp.tanh(x)
        return pool(x)

    assert_close(tuned(block)(arguments()[0]), block(arguments()[0]))


def test_a_flax_network_with_ties_in_its_images():
    net = nn.Sequential(
        [nn.Conv(4, (3, 3)), nn.BatchNorm(use_running_average=False), nn.relu, pool, jnp.ravel]
    )
    x = (arguments()[0] > 1).astype(float)[..., :1]  # mostly background
    params = random_like(jax.eval_shape(net.init, jax.random.key(0), x)["params"], 1)
    params = optax.tree.cast(params, float)

    def loss(params, x, ctx):
        return jnp.sin(net.apply({"params": params}, x, mutable="batch_stats")[0]).mean()

    def ours(params):
        learner = mg.Learner(loss, optax.sgd(0.5))
        return learner.evaluate(learner.step(learner.init(params), x)[0], x[::-1, ::-1]).loss

    def plain(params):
        stepped = jax.tree.map(lambda p, g: p - 0.5 * g, params, jax.grad(loss)(params, x, None))
        return loss(stepped, x[::-1, ::-1], None)

    assert "early pools" in mg.plan(ours, params).rewrites
    assert_close(jax.jit(jax.grad(ours))(params), jax.jit(jax.grad(plain))(params), atol=1e-10)
