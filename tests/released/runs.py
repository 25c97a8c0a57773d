"""The runs that each release saved in its folder here. Never rewrite those: users have their like.

They are in float32, and unfinished.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metagrad as mg

SINUSOID_FLAGS = ["sinusoid", "--tasks", "2", "--inner-steps", "1", "--episodes", "2"]


def fit_adam(directory, steps):
    """Adam with a key, a frozen leaf, model state, outputs, settings and a callback."""

    def loss(params, batch, ctx):
        x = batch + 0.1 * jax.random.normal(ctx.key, batch.shape)
        error = jax.nn.softplus(x @ params["w"]) + params["frozen"] - 2
        return mg.Loss((error**2).mean(), model_state=ctx.model_state + error.mean(), aux=error)

    learner = mg.Learner(loss, optax.adam(0.1), trainable={"w": True, "frozen": False})
    params = {"w": jnp.array([0.5, -1.0, 0.25]), "frozen": 0.5}
    state = learner.init(params, model_state=jnp.zeros(()), key=jax.random.key(3))
    feed = mg.each(np.sin(np.arange(12.0 * steps)).reshape(steps, 4, 3))
    return mg.fit(
        learner.step,
        state,
        feed,
        directory=directory,
        save_every=2,
        callback=lambda done, state, outputs: {"size": jnp.abs(state.params["w"]).sum()},
        settings={"name": "sample"},
        progress=False,
    )
