import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from metagrad._jaxpr.padding import on_first_rows
from tests.support import assert_close

ROWS = np.random.default_rng(0).normal(size=(6, 6))  # square, so that no size tells the axes apart


@pytest.fixture(autouse=True)
def broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


@jax.custom_jvp
def centred(x):
    return x - x.mean(0)


centred.defjvp(lambda xs, ts: (centred(*xs), centred(*ts)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x - x.var(0, ddof=1) + x.sum(0) * (1 / len(x)) + x.mean(1, keepdims=True),
        lambda x: jax.nn.softmax(x @ x.T) @ x / (len(x) - 1),
        lambda x: x.cumsum(0) + x.min(0) + x.prod(0) + (x > 0).all(0) + x.argmax(0),
        lambda x: lax.scan(lambda x, _: (jax.checkpoint(lambda x: x / x.std(0))(x), 0), x, None, 2)[
            0
        ],
        lambda x: lax.map(jnp.sort, x) + x[jnp.arange(len(x)), x.argmax(1)][:, None],
    ],
)
@pytest.mark.costly
def test_values_and_gradients_are_those_of_the_real_rows(fn):
    def result(run):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(run(x)[:4]).sum()))(ROWS)

    assert_close(result(lambda x: on_first_rows(fn, x, jnp.int32(4))), result(lambda x: fn(x[:4])))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x - jnp.median(x, 0), "test_padding.py.* by their position"),
        (lambda x: x[::-1], "by their position"),
        (lambda x: jnp.roll(x, 1, 0), "by their position"),
        (lambda x: x - x[-1], "by their position"),
        (lambda x: lax.scan(lambda c, row: (c + row, c), 0 * ROWS[0], x)[0], "by their position"),
        (lambda x: x - x.ravel().mean(), "merged"),
        (lambda x: x * (len(x) / (len(x) - 1)), "Python worked out"),
        (centred, "hidden"),
        (lambda x: sum(x[i] for i in range(len(x))), "other operations"),
        (lambda x: x.reshape(2, 3, 6), "any number of rows"),
    ],
)
def test_what_no_mask_can_mend_is_refused(fn, cause):
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(lambda x, count: on_first_rows(fn, x, count), ROWS, 4)
