"""A Learner inside the user's own `shard_map`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P, lax

import metagrad as mg
from tests._rules.training import assert_exact_at_zero, trained

XS = [1.0, 2.0]


def spread(task, out_specs):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(task, mesh=mesh, in_specs=(P(), P("d")), out_specs=out_specs)
    return lambda t: mapped(t, jnp.array(XS)).sum()


def error(w, x):
    return (jax.nn.softplus(w * x) - 1) ** 2


@pytest.mark.usefixtures("tuning")
@pytest.mark.parametrize(
    "options", [{}, {"mixed_mode": True, "checkpoints": 2}, {"optimizer": optax.adam(0.1, eps=0.1)}]
)
@pytest.mark.costly
def test_each_device_takes_its_own_gradient(options):
    def own(w, x):
        return trained(lambda w, *_: error(w, x), w, **options)

    ours = spread(lambda w, x: own(w, x[0])[None], P("d"))
    assert_exact_at_zero(ours, lambda t: sum(own(t, x) for x in XS))


def test_a_loss_averaged_over_the_devices_trains_one_shared_model():
    ours = spread(lambda w, x: trained(lambda w, *_: lax.pmean(error(w, x[0]), "d"), w), P())
    assert_exact_at_zero(ours, lambda t: trained(lambda w, *_: error(w, jnp.array(XS)).mean(), t))


def test_implicit_takes_each_devices_own_minimum():
    def task(t, x):
        return mg.implicit(lambda w: (w * x[0] - t) ** 2, 0.0)[None]

    assert_exact_at_zero(spread(task, P("d")), lambda t: sum(t / x for x in XS))
