"""Our rules, mapped inside a jit and differentiated outside it. All axes have one length, so a
misplaced one would raise no error."""

import jax
import jax.numpy as jnp
import optax
import pytest

import metagrad as mg
from metagrad._cpu import tasks
from tests.support import assert_close

THREE = [0.3, 1.0, 1.9]


def mixed_mode(w, mapped, custom):
    def loss(params, batch, ctx):
        return (jnp.sin(params[0]) * batch + jnp.sin(params[1])).sum()

    learner = mg.Learner(loss, optax.sgd(0.1), mixed_mode=custom)
    first, second = learner.step(learner.init((w, w)), mapped)[0].params
    return first * second**2


def early_gradient(w, mapped, custom):
    def task(t):
        x, _ = mg.unroll(lambda x, _: (jnp.sin(x * t), None), w, mg.repeat(None, 3))
        return x.sum(), jax.lax.stop_gradient(mapped * t)

    return jnp.multiply(*mg.map_tasks(task, jnp.array(THREE), chunk="auto" if custom else 3))


def binomial(w, mapped, custom):
    step, budget = lambda x, t: (jnp.sin(x * t + mapped), x), 2 if custom else "off"
    return mg.unroll(step, 1.0, mg.each(w), checkpoints=budget)[1]


@pytest.mark.parametrize("fn", [mixed_mode, early_gradient, binomial])
def test_mapped_first_and_differentiated_later(fn, monkeypatch):
    monkeypatch.setattr(tasks, "_CACHED_BYTES", 1)

    def total(w, custom):
        rows = jax.jit(jax.vmap(lambda mapped: fn(w, mapped, custom)))(jnp.array(THREE))
        return (rows * jnp.arange(9).reshape(3, 3)).sum()

    assert_close(*(jax.grad(total)(jnp.array(THREE), custom) for custom in (True, False)))
