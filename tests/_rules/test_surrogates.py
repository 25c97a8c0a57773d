"""The update from a surrogate is not the gradient of anything, so its Jacobian is not symmetric."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from tests._rules.training import assert_exact_at_zero, trained
from tests.support import assert_close

squash = jax.custom_jvp(lambda x: jnp.tanh(x))
squash.defjvps(lambda dx, _, x: dx / (1 + x**2))

clip_gradient = jax.custom_vjp(lambda x: x)
clip_gradient.defvjp(lambda x: (clip_gradient(x), None), lambda _, g: (jnp.tanh(g),))

rounded = jax.custom_jvp(lambda x: jnp.round(4 * x) / 4)
rounded.defjvps(lambda dx, *_: dx)


def loss_with(surrogate):
    return lambda w, *_: (surrogate(w) @ jnp.array([1.0, -2.0]) - 1) ** 2


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize("mixed_mode", [False, True])
@pytest.mark.parametrize("surrogate", [squash, clip_gradient], ids=["jvp", "vjp"])
def test_a_smooth_run_gets_its_own_derivative(surrogate, mixed_mode):
    def run(t):
        start = jnp.array([t + 0.9, 0.2])
        return trained(loss_with(surrogate), start, optax.sgd(0.1), mixed_mode=mixed_mode)[1]

    assert_exact_at_zero(run)


@pytest.mark.parametrize(
    "surrogate",
    [
        rounded,
        lambda w: w + lax.stop_gradient(jnp.sign(w) - w),
        lambda w: w * lax.stop_gradient(w[::-1]),
    ],
    ids=["rounded", "straight-through", "stopped"],
)
def test_any_other_is_differentiated_as_in_a_plain_loop(surrogate):
    loss, start = loss_with(surrogate), jnp.array([0.9, 0.2])

    def plain(w):
        for _ in range(3):
            w = w - 0.1 * jax.grad(loss)(w)
        return w

    expected = jax.jit(jax.jacrev(plain))(start)
    for flag in (False, True):
        ours = jax.jacrev(lambda w, flag=flag: trained(loss, w, optax.sgd(0.1), mixed_mode=flag))
        assert_close(jax.jit(ours)(start), expected)


def one_by_forward_rule(body):
    box = jax.custom_jvp(lambda x: body(x))
    box.defjvp(lambda x, dx: (box(*x), box(*x) * dx[0]))
    return box


def one_by_backward_rule(body):
    box = jax.custom_vjp(lambda x: body(x))
    box.defvjp(lambda x: (box(x), box(x)), lambda value, g: (value * g,))
    return box


@pytest.mark.parametrize("body", [jnp.ones_like, lambda x: 0 * x + 1], ids=["constant", "zero"])
@pytest.mark.parametrize("make", [one_by_forward_rule, one_by_backward_rule])
def test_a_rule_whose_body_ignores_its_input_holds_at_every_order(make, body):
    """The box of Foerster et al. (2018) is worth 1, and is its own derivative."""

    def derivatives(box):
        slope = jax.grad(lambda w: trained(lambda w, *_: 3 * box(jnp.sin(w)), w))
        return jax.jit(jax.value_and_grad(slope))(0.5)

    assert_close(derivatives(make(body)), derivatives(lambda x: jnp.exp(x - lax.stop_gradient(x))))
