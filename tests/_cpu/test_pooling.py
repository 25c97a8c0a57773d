import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import assert_close, finite_difference, random_like, tuned

POOLS = {
    "tiles": ((2, 6, 6, 3), (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    "tiles with a remainder": ((2, 3, 7, 8), (1, 1, 2, 3), (1, 1, 2, 3), "VALID"),
    "padded tiles": ((2, 7, 7, 3), (1, 3, 3, 1), (1, 3, 3, 1), "SAME"),
    "overlapping": ((2, 7, 6, 3), (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
    "gaps": ((11,), (2,), (3,), "VALID"),
    "volume": ((4, 5, 4), (2, 2, 2), (2, 1, 2), "SAME"),
}


def pools(name):
    shape, *settings = POOLS[name]

    def native(x):
        return lax.reduce_window(x, -np.inf, lax.max, *settings)

    return tuned(native), native, shape


@pytest.mark.parametrize("name", POOLS)
def test_value_and_gradient_equal_the_native_ones_even_on_ties(name):
    ours, native, shape = pools(name)
    x = jnp.round(random_like(jnp.zeros((2, *shape)), 0))

    def both(pool):
        result, pull_back = jax.vjp(jax.vmap(pool), x)
        return result, pull_back(random_like(result, 1))

    assert "max_pool_place" in str(jax.make_jaxpr(lambda: both(ours))())
    assert_close(jax.jit(lambda: both(ours))(), jax.jit(lambda: both(native))())


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.costly
def test_second_order_has_full_precision_in_both_modes(name):
    ours, native, shape = pools(name)
    x, direction = random_like([jnp.zeros(shape)] * 2, 0)
    gradient, native_gradient = (
        jax.grad(lambda x, pool=pool: jnp.sin(pool(x)).sum()) for pool in (ours, native)
    )
    expected = finite_difference(jax.jit(native_gradient), x, direction)
    forward = jax.jit(lambda: jax.jvp(gradient, (x,), (direction,))[1])()
    reverse = jax.jit(jax.grad(lambda x: jnp.vdot(gradient(x), direction)))(x)
    assert_close(forward, expected, rtol=0, atol=5e-9)
    assert_close(reverse, forward)
