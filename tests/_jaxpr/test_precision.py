import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import metagrad as mg
from metagrad._jaxpr.precision import in_float64
from metagrad._jaxpr.program import trace


def train(rate):
    images = jax.random.normal(jax.random.key(0), (4, 1, 4, 4))

    def loss(filters, labels, ctx):
        features = jax.nn.relu(lax.conv(images, filters, (1, 1), "SAME"))
        logits = lax.reduce_window(features, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return -jax.nn.log_softmax(logits.sum((2, 3)))[jnp.arange(4), labels].mean()

    learner = mg.Learner(loss, optax.adam(rate))
    start = learner.init(jax.random.uniform(jax.random.key(1), (2, 1, 2, 2)))
    _, info = mg.unroll(learner.step, start, mg.repeat(np.arange(4) % 2, 5), checkpoints=5)
    return info.loss[-1]


def solve(x):
    start = lax.while_loop(lambda w: w < 0.9, lambda w: (w + 1) / 2, x)
    root = mg.implicit(lambda w: (w - x) ** 2, start)
    matrix = jnp.eye(2) + root
    return lax.cond(x > 0, lambda: jnp.linalg.solve(matrix, jnp.ones(2)).sum(), lambda: x)


@pytest.mark.parametrize("fn", [train, solve])
def test_gives_the_same_function_with_less_rounding(float32, fn):
    x = np.float32(0.125)
    program, value = trace(fn, x), jax.jit(fn)(x)
    with jax.enable_x64(True):
        wide = jax.jit(in_float64)
        here, near, far = (float(wide(program, np.float64(x) + h)) for h in (0, 1e-10, 1e-6))
    assert here == pytest.approx(float(value), rel=1e-5)
    assert (near - here) / 1e-10 == pytest.approx((far - here) / 1e-6, rel=1e-3)
    assert far != here


def test_only_rounding_that_was_asked_for_stays(float32):
    def stored(x):
        policy = jax.checkpoint_policies.everything_saveable
        return jax.grad(jax.checkpoint(lambda x: jnp.sin(jnp.exp(x)), policy=policy))(x)

    program = trace(lambda x: (stored(x), jax.lax.reduce_precision(x, 8, 7)), jnp.float32(0))
    with jax.enable_x64(True):
        slope, rounded = map(float, in_float64(program, jnp.float64(0.3)))
    assert abs(slope - np.cos(np.exp(0.3)) * np.exp(0.3)) < 1e-14
    assert rounded == 77 / 256
