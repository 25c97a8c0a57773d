"""Runs that the tests of `replay` share, and their answers by `jax.jacrev`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metagrad as mg

STEPS = 7
META = {"rate": 0.05, "start": np.array([0.5, -1.0, 0.25]), "weights": np.linspace(0.5, 1.5, 4)}
BATCHES = np.sin(np.arange(12.0 * STEPS)).reshape(STEPS, 4, 3)
PROBES = np.cos(np.arange(15.0)).reshape(5, 3)


def make(meta, decay=0.9):
    """Adam with dropout, a model state, and a frozen leaf that depends on `meta`."""

    def loss(params, batch, ctx):
        kept = batch * jax.random.bernoulli(ctx.key, 0.8, batch.shape)
        hidden = jax.nn.softplus(kept @ params["w"]) + params["frozen"] - ctx.model_state
        state = decay * ctx.model_state + 0.1 * hidden.mean()
        return mg.Loss(meta["weights"] @ (hidden - 2) ** 2, model_state=state)

    learner = mg.Learner(loss, optax.adam(meta["rate"]), trainable={"w": True, "frozen": False})
    params = {"w": meta["start"], "frozen": meta["start"].sum()}
    return learner.step, learner.init(params, model_state=0.0, key=jax.random.key(0))


def on_probe(state, probe):
    return jnp.tanh(probe @ state.params["w"]) * state.params["frozen"] + state.model_state


def on_all_probes(state):
    return on_probe(state, PROBES)


def by_jacrev(make, meta, feed, measure):
    def run(meta):
        return (measure(mg.unroll(*make(meta), feed)[0]),) * 2

    return jax.jit(jax.jacrev(run, has_aux=True))(meta)[::-1]


@functools.cache
def expected():
    return by_jacrev(make, META, mg.each(BATCHES), on_all_probes)


def replay(directory=None, feed=None, *, make=make, meta=META, measure=on_all_probes, **options):
    feed = mg.each(BATCHES) if feed is None else feed
    options = {"directory": directory, "progress": False} | options
    return mg.replay(make, meta, feed, measure, **options)
