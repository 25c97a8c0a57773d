"""A loss whose gradient JAX cannot differentiate gets an error with a remedy, which works."""

import diffrax
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import metagrad as mg
from tests._rules.training import assert_exact_at_zero, trained


def offloading(w, *_):
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    layer = jax.checkpoint(lambda x, _: (jnp.sin(x @ (w + jnp.eye(2))), None), policy=policy)
    return lax.scan(layer, jnp.ones((3, 2)), length=2)[0].mean()


def test_an_offloading_policy():
    with pytest.raises(ValueError, match=r"offloads.*mixed_mode=True"):
        jax.make_jaxpr(jax.grad(lambda t: trained(offloading, t)))(0.0)
    assert_exact_at_zero(lambda t: trained(offloading, t, mixed_mode=True))


def solved(adjoint):
    def loss(w, *_):
        term = diffrax.ODETerm(lambda t, y, w: jnp.cos(w + y))
        options = {"args": w, "adjoint": adjoint, "max_steps": 2}
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.5, 1.0, **options).ys[0]

    return loss


@pytest.mark.parametrize("adjoint", [diffrax.RecursiveCheckpointAdjoint, diffrax.BacksolveAdjoint])
@pytest.mark.costly
def test_an_adjoint_that_cannot_be_differentiated(adjoint):
    with pytest.raises(ValueError, match=r"ODE solver.*DirectAdjoint"):
        jax.make_jaxpr(jax.grad(lambda t: trained(solved(adjoint()), t)))(0.0)


def test_the_same_under_implicit():
    loss = solved(diffrax.RecursiveCheckpointAdjoint())
    with pytest.raises(ValueError, match="DirectAdjoint"):
        jax.make_jaxpr(jax.grad(lambda t: mg.implicit(lambda w: loss(w) + t * w**2, 0.0)))(1.0)


def test_the_adjoint_that_it_suggests():
    assert_exact_at_zero(lambda t: trained(solved(diffrax.DirectAdjoint()), t))
