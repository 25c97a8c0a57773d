"""Smooth functions that JAX spells through a kink get their second derivative, or NaN."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import pytest

from tests._rules.training import assert_exact_at_zero, trained
from tests.support import assert_close

POWERS = {
    "integer": lambda z: jnp.abs(z) ** 2,
    "float": lambda z: jnp.abs(z) ** 2.0,
    "square": lambda z: jnp.log1p(jnp.square(jnp.abs(z))),
    "product": lambda z: jnp.abs(z) * jnp.abs(z) + jnp.abs(z) ** 4 / 99,
}


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("name", POWERS)
def test_a_power_spectrum_with_empty_bins(name):
    def loss(w, *_):
        return POWERS[name](jnp.fft.rfft(w - 1)).mean() / 4

    assert_exact_at_zero(lambda t: trained(loss, jnp.array([t, 0, 0, 0]))[0])


OTHERS = {
    "magnitude": lambda w: jnp.cos(jnp.abs(w * (1 + 2j))),
    "hypot": lambda w: jnp.hypot(w, 2 * w) ** 2,
    "i0": jnp.i0,
    "scipy's i1": lambda w: jax.scipy.special.i1(w) ** 2,
}


@pytest.mark.parametrize("mixed_mode", [False, True])
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.costly
def test_any_other_is_nan_or_right_at_zero_and_right_elsewhere(name, mixed_mode):
    def run(w):
        return trained(lambda w, *_: OTHERS[name](w) / 9, w, mixed_mode=mixed_mode)

    def plain(w):
        for _ in range(3):
            w = w - 0.3 * jax.grad(OTHERS[name])(w) / 9
        return w

    slope = jax.jit(jax.grad(run))
    if name == "scipy's i1" and not jnp.isnan(slope(0.0)):  # newer JAX has a smooth rule for it
        assert_close(slope(0.0), (1 - 0.3 * 0.5 / 9) ** 3)
    else:
        assert jnp.isnan(slope(0.0))
    assert_close(slope(0.4), jax.jit(jax.grad(plain))(0.4))
