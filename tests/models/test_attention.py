import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close, temp_bytes

pytestmark = pytest.mark.usefixtures("float32")  # JAX's softmax is in float32 whatever it is given

rng = np.random.default_rng(0)
T, S = 259, 140
Q, K, V = (np.float32(rng.normal(size=s)) for s in [(2, T, 4, 3), (2, S, 2, 3), (2, S, 2, 3)])
OPTIONS = {
    "causal": {"is_causal": True, "scale": 0.3},
    "full": {"bias": np.float32(rng.normal(size=(4, T, S))), "mask": rng.random((T, S)) > 0.3},
    "shared": {"bias": np.float32(rng.normal(size=S)), "mask": rng.random((2, 1, 1, S)) > 0.3},
    "window": {"local_window_size": (130, 2), "return_residual": True},
    "symmetric": {"local_window_size": 5, "is_causal": True},
    "lengths": {
        "query_seq_lengths": np.int32([100, 200]),
        "key_value_seq_lengths": np.int32([S, 9]),
    },
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.costly
def test_the_answer_is_jaxs(options):
    expected = jax.nn.dot_product_attention(Q, K, V, **options)
    assert_close(mg.models.attention(Q, K, V, **options), expected, 1e-5, 1e-5)


@pytest.mark.parametrize("length", [1, 128, 129])
def test_any_length_without_a_batch_axis(length):
    x = Q[0, :length]
    assert_close(mg.models.attention(x, x, x), jax.nn.dot_product_attention(x, x, x), 1e-5, 1e-5)


def meta_gradient(attend):
    def after_a_step(w, x):
        def loss(w, x, ctx):
            return jnp.sin(attend(x * w[0], x * w[1], x * w[2], is_causal=True)).mean()

        learner = mg.Learner(loss, optax.sgd(3.0))
        return learner.evaluate(learner.step(learner.init(w), x)[0], x).loss

    return jax.jit(jax.grad(after_a_step, argnums=(0, 1)))


def test_the_meta_gradient_is_jaxs():
    found, expected = (
        meta_gradient(attend)(jnp.ones(3), Q)
        for attend in (mg.models.attention, jax.nn.dot_product_attention)
    )
    assert_close(found, expected, 1e-4, 1e-7)


@pytest.mark.costly
def test_the_meta_gradients_memory_is_linear_in_the_length(optimised):
    short, long = (
        temp_bytes(meta_gradient(mg.models.attention), jnp.ones(3), jnp.zeros((1, length, 2, 8)))
        for length in (1024, 4096)
    )
    assert long < 5 * short
    assert long < 2 * 4096**2 * 4  # the scores, once


def test_a_kernel_without_a_second_derivative_is_refused():
    with pytest.raises(ValueError, match="second derivative"):
        mg.models.attention(Q, K, V, implementation="cudnn")
