"""A few steps of training, and the check of their derivative against differences of the run."""

import jax
import jax.numpy as jnp
import optax

import metagrad as mg
from tests.support import assert_close, finite_difference


def trained(loss, start, optimizer=None, feed=None, checkpoints="auto", **options):
    learner = mg.Learner(loss, optimizer or optax.sgd(0.3), **options)
    feed = mg.repeat(None, 3) if feed is None else feed
    return mg.unroll(learner.step, learner.init(start), feed, checkpoints=checkpoints)[0].params


def assert_exact_at_zero(fn, reference=None, forward=False):
    """Differences take no second derivative from JAX, and zero is where the kinks are."""
    zero = jnp.zeros(())
    if reference is None:  # one program gives both
        both = jax.jit(jax.value_and_grad(fn))
        reference, slope = (lambda t: both(t)[0]), both(zero)[1]
    else:
        reference, slope = jax.jit(reference), jax.jit(jax.grad(fn))(zero)
    expected = finite_difference(reference, zero, 1.0, 1e-5)
    assert abs(expected) > 1e-3
    assert_close(slope, expected, rtol=1e-6)
    if forward:
        assert_close(jax.jit(jax.jacfwd(fn))(zero), expected, rtol=1e-6)
