"""A small meta-learning problem, with a plain Python loop as its reference."""

import jax
import jax.numpy as jnp
import optax

import metagrad as mg
from tests.support import random_like


def loss(params, batch, ctx=None):
    x, y = batch
    return ((jnp.tanh(x @ params["body"]) @ params["head"] - y) ** 2).mean()


def make_params(seed=0):
    return random_like({"body": jnp.zeros((3, 4)), "head": jnp.zeros(4)}, seed, 0.5)


def make_batches(*leading, seed=1):
    return random_like((jnp.zeros((*leading, 5, 3)), jnp.zeros((*leading, 5))), seed)


def row(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def sgd_by_hand(params, rate, batches):
    """The final parameters, and the loss before each step."""
    losses = []
    for index in range(len(batches[0])):
        value, grads = jax.value_and_grad(loss)(params, row(batches, index))
        params = jax.tree.map(lambda p, g: p - rate * g, params, grads)
        losses.append(value)
    return params, jnp.array(losses)


def sgd_unrolled(params, rate, batches, flags=None, **options):
    learner = mg.Learner(loss, optax.sgd(rate), **(flags or {}))
    state, info = mg.unroll(learner.step, learner.init(params), mg.each(batches), **options)
    return state.params, info.loss


def score(params, losses):
    """A scalar that depends on the final state, and on every output in its order."""
    return (
        jnp.sin(params["body"]).sum()
        + params["head"].prod()
        + losses @ jnp.cos(jnp.arange(len(losses)))
    )
