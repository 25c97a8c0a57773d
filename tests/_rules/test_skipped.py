"""A step that the optimizer skips, in whole or in part, leaves the meta-gradient right."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests._rules.training import assert_exact_at_zero, trained
from tests.support import random_like

OPTIMIZERS = {
    "sgd": lambda: optax.apply_if_finite(optax.sgd(0.1), 5),
    "adam": lambda: optax.apply_if_finite(optax.adam(0.1, eps=0.1), 5),
    "zeroed": lambda: optax.chain(optax.zero_nans(), optax.adam(0.1, eps=0.1)),
    "clipped first": lambda: optax.chain(
        optax.clip_by_global_norm(0.1), optax.zero_nans(), optax.sgd(0.1, momentum=0.5)
    ),
}


@pytest.mark.usefixtures("tuning")
def test_a_scalar():
    feed = mg.each(jnp.array([1.0, jnp.nan, 2.0]))
    loss = lambda w, x, _: (w * x - 1) ** 2  # noqa: E731
    assert_exact_at_zero(lambda t: trained(loss, t, OPTIMIZERS["sgd"](), feed), forward=True)


@pytest.mark.parametrize(
    ("name", "bad"), [*((name, np.nan) for name in OPTIMIZERS), ("sgd", np.inf)]
)
@pytest.mark.costly
def test_a_network_in_which_some_entries_stay_finite(name, bad):
    """ReLU masks the NaN for one bias, and the last term never meets it. `t` weighs both terms."""
    start = random_like({"w": np.zeros((3, 4)), "b": np.zeros(4), "other": np.zeros(2)}, 0)
    xs = random_like(np.zeros((3, 2, 3)), 1).at[1, 0, 1].set(bad)

    def run(t):
        def loss(params, x, _):
            hidden = jax.checkpoint(lambda w, b: jax.nn.relu(x @ w + b[None]))(
                params["w"], params["b"]
            )
            fit = jax.nn.softplus(jnp.tanh(hidden) @ params["w"].T).mean()
            return (1 + t) * (fit + jnp.sin(params["other"]).sum())

        moved = jax.tree.map(lambda leaf: leaf + t, start)
        final = trained(loss, moved, OPTIMIZERS[name](), mg.each(xs), mixed_mode=True)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(final))

    assert_exact_at_zero(run)


def test_a_nan_from_the_loss_itself_under_vmap():
    def loss(w, x, _):
        return jnp.sqrt(x + w) + jnp.linalg.solve(jnp.log(x + w)[None, None], w[None])[0]

    def run(t):
        def task(xs):
            return trained(loss, t + 1, OPTIMIZERS["adam"](), mg.each(xs))

        return jax.vmap(task)(jnp.array([[2.0, -9.0, 3.0], [4.0, 3.0, 2.0]])).sum()

    assert_exact_at_zero(run)


def test_a_nan_that_is_not_skipped_is_not_hidden():
    def run(weight):
        optimizer, feed = optax.apply_if_finite(optax.sgd(0.1), 0), mg.each(jnp.array([jnp.nan]))
        return trained(
            lambda w, x, _: weight * jnp.tanh(w @ jnp.full(2, x)), jnp.ones(2), optimizer, feed
        )[0]

    assert jnp.isnan(jnp.array(jax.value_and_grad(run)(1.0))).all()
