"""`plan`'s estimates, against what XLA reports once each change is made."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import metagrad as mg

pytestmark = pytest.mark.usefixtures("float32", "optimised")


def planned(shape, steps=2, attend=jax.nn.dot_product_attention, **options):
    def trained(w, x):
        def loss(w, x, ctx):
            return jnp.sin(attend(x * w[0], x * w[1], x)).mean()

        learner = mg.Learner(loss, optax.sgd(0.1), **options)
        return mg.unroll(learner.step, learner.init(w), mg.repeat(x, steps))[0].params.sum()

    return mg.plan(jax.grad(trained), jnp.ones(2), jax.ShapeDtypeStruct(shape, jnp.float32))


def estimate(plan, name):
    ((number, unit),) = re.findall(rf"with `{name}`: about ([\d.]+) (\w)B", str(plan))
    return float(number) * {"k": 1e3, "M": 1e6, "G": 1e9}[unit]


def test_the_estimates_for_a_step_hold_within_a_factor_of_two():
    shape = (16, 1024, 2, 8)
    plan = planned(shape)
    for name, change in [
        ("microbatches=16", {"microbatches": 16}),
        ("models.attention", {"attend": mg.models.attention}),
    ]:
        assert 0.5 < estimate(plan, name) / planned(shape, **change).working_bytes < 2
    assert "replay" not in str(plan)
    assert plan.suggest(2 * plan.working_bytes).endswith("as it is.")
    assert plan.suggest(plan.working_bytes / 3).endswith("use `models.attention`.")
    both = plan.suggest(plan.working_bytes / 40)
    parts = int(re.search(r"`models.attention` and `microbatches=(\d+)`", both)[1])
    fitted = planned(shape, attend=mg.models.attention, microbatches=parts)
    assert fitted.working_bytes < plan.working_bytes / 40
    assert plan.suggest(1000).startswith("No setting")


def test_stored_states_call_for_replay():
    def last(x):
        return mg.unroll(lambda x, _: (jnp.sin(x), None), x, mg.repeat(None, 10_000))[0].sum()

    x = jax.ShapeDtypeStruct((10**6,), jnp.float32)
    plan = mg.plan(jax.grad(last), x)
    assert 4e6 < estimate(plan, "replay") < 10 * 4e6 < plan.working_bytes / 10
    assert plan.suggest(100e6) == "To fit in 100 MB, use `replay`."
    assert mg.plan(last, x).savings == ()
