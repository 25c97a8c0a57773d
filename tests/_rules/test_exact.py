"""A custom rule holds at every order, inside any loop. Softplus has a kink in its body at zero."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.nn import softplus

import metagrad as mg
from tests._rules.training import assert_exact_at_zero, trained
from tests.support import assert_close, finite_difference

XS = [1.0, 2.0]


@jax.custom_vjp
def with_backward_rule(x):
    return softplus(x)


with_backward_rule.defvjp(
    lambda x: (softplus(x), x), lambda x, cotangent: (cotangent * jnp.exp(x - softplus(x)),)
)


@jax.custom_jvp
def pair(x):
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))), jnp.ones_like(x)


@pair.defjvp
def _(primals, tangents):
    (x,), (value, one) = primals, pair(*primals)
    return (value, one), (tangents[0] * jnp.exp(x - value), 0 * tangents[0])


def mapped(fn, w):
    return lax.map(lambda x: fn(x * w), jnp.array(XS)).sum()


LOSSES = {
    "map": lambda w: mapped(softplus, w),
    "fori_loop": lambda w: lax.fori_loop(1, 3, lambda i, total: total + softplus(i * w), 0.0),
    "nested": lambda w: mapped(
        lambda v: lax.cond(v < 9, lambda: mapped(softplus, v), lambda: v), w
    ),
    "checkpoint": lambda w: mapped(jax.checkpoint(lambda v: softplus(v) ** 2), w),
    "vmap": lambda w: jax.vmap(lambda x: mapped(softplus, x * w))(jnp.array(XS)).sum(),
    "two results": lambda w: mapped(lambda v: pair(v)[0], w),
    "custom_vjp": lambda w: mapped(lambda v: with_backward_rule(v) ** 2, w),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.costly
def test_in_a_loop_in_the_loss(name):
    fn = lambda t: trained(lambda w, *_: LOSSES[name](w) / 4, t)  # noqa: E731
    assert_exact_at_zero(fn, forward=name == "map")


@pytest.mark.usefixtures("tuning", "jax_options")
@pytest.mark.parametrize("mixed_mode", [False, True])
@pytest.mark.costly
def test_in_a_checkpoint_and_a_backward_rule_under_any_option(mixed_mode):
    def loss(w, *_):
        bent = jax.custom_vjp(jnp.sin)
        bent.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (cotangent / (2 + x),))
        return LOSSES["checkpoint"](w[0]) / 4 + (bent(w) @ jnp.array([1.0, -2.0]) - 1) ** 2

    assert_exact_at_zero(lambda t: trained(loss, t * jnp.ones(2), mixed_mode=mixed_mode)[0])


@pytest.mark.usefixtures("tuning")
@pytest.mark.costly
def test_ctc_with_a_zero_head():
    x, labels = jnp.sin(jnp.arange(12.0)).reshape(1, 4, 3), jnp.array([[1, 2]])

    def loss(w, *_):
        return optax.ctc_loss(x @ w, jnp.zeros((1, 4)), labels, jnp.zeros((1, 2))).sum()

    assert_exact_at_zero(lambda t: trained(loss, t * jnp.eye(3))[0, 1])


def centred(w):
    return softplus(w) - jnp.log(2.0)


@pytest.mark.parametrize("checkpoints", ["off", "auto", 5, 2])
@pytest.mark.costly
def test_in_the_unrolls_own_scan_up_to_third_order(checkpoints):
    def ours(w):
        step = lambda w, _: (centred(w), None)  # noqa: E731
        return mg.unroll(step, w, mg.repeat(None, 6), checkpoints=checkpoints)[0]

    def plain(w):
        for _ in range(6):
            w = centred(w)
        return w

    outer = jax.jacfwd if checkpoints == 2 else jax.grad  # the binomial schedule's limit
    assert_close(*(jax.jit(outer(outer(jax.grad(fn))))(0.0) for fn in (ours, plain)))


def test_in_the_loop_over_tasks():
    def total(w):
        return mg.map_tasks(lambda x: softplus(x * w) ** 2, jnp.array(XS), chunk=1).sum()

    assert_exact_at_zero(jax.grad(total))


@pytest.mark.costly
def test_under_implicit():
    def minimum(t):
        return mg.implicit(lambda w: mapped(softplus, w) - (1.5 + t) * w, 0.0)

    assert_close(jax.grad(minimum)(0.0), 1 / (1 / 4 + 4 / 4))


def test_under_online_forward_mode():
    def segment(t, w):
        w = w - 0.3 * jax.grad(lambda w: softplus(w + t))(w)
        return w, mapped(softplus, w + 0.15)

    online = mg.forward.Online(lambda t: 0.0, segment)
    slope, _ = jax.grad(online, has_aux=True)(0.0, online.init(0.0))
    assert_close(slope, 1.5 * -0.3 / 4)


def test_a_rule_may_apply_a_custom_function_to_its_tangent():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda x, t: (double(x[0]), double(t[0])))
    assert_exact_at_zero(
        lambda t: trained(lambda w, *_: mapped(lambda v: jnp.cos(double(v)), w), t)
    )


@pytest.mark.parametrize("place", ["loss", "step"])
@pytest.mark.parametrize("own", [jax.grad, jax.jacfwd, lambda fn: jax.grad(jax.jit(fn))])
@pytest.mark.costly
def test_under_a_derivative_that_the_user_takes(own, place):
    """As in a gradient penalty, or a step written by hand."""

    def slope(fn):
        def run(w):
            if place == "loss":
                return trained(lambda w, *_: own(fn)(w) ** 2, w, optax.sgd(0.1))
            return mg.unroll(lambda w, _: (w - 0.1 * own(fn)(w), None), w, mg.repeat(None, 2))[0]

        return jax.jit(jax.value_and_grad(run))(0.0)

    assert_close(slope(LOSSES["map"]), slope(lambda w: sum(softplus(x * w) for x in XS)))


def cubic_root(h):
    def newton(f, x):
        return lax.fori_loop(0, 12, lambda _, x: x - f(x) / (3 * x**2 + 1), x)

    return lax.custom_root(lambda x: x**3 + x - h, h, newton, lambda g, y: y / g(jnp.ones_like(y)))


@pytest.mark.costly
def test_a_root_and_a_mantissa_in_a_loop():
    """Newer JAX keeps these as high-level operations until it lowers them."""

    def loss(w, x, ctx):
        def layer(h, _):
            return jnp.tanh(jnp.frexp(cubic_root(h * w))[0]), None

        return lax.scan(layer, x, length=2)[0] ** 2

    def run(w):
        return trained(loss, w, optax.sgd(0.1), mg.repeat(0.7, 2))

    assert_close(jax.jit(jax.grad(run))(0.9), finite_difference(jax.jit(run), 0.9, 1.0), 1e-6)
