"""Small runs that the tests of `fit` share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metagrad as mg
from metagrad._store.arrays import plain


def noisy_loss(params, batch, ctx):
    noise = 0.1 * jax.random.uniform(ctx.key, batch.shape)
    error = (batch + noise) @ params["w"] + params["frozen"] - 1
    return mg.Loss((error**2).mean(), model_state=ctx.model_state + error.mean(), aux=error)


def draw_batch(key):
    return jax.random.uniform(key, (4, 3))


@functools.cache
def noisy_learner(rate):
    return mg.Learner(noisy_loss, optax.adam(rate), trainable={"w": True, "frozen": False})


def noisy_run(*, steps=12, rate=0.1, width=(), start=0.0, seed=0, data_seed=1):
    """The arguments of a run with a key, a frozen leaf, a model state and sampled batches."""
    learner = noisy_learner(rate)
    params = {"w": np.full((3, *width), start), "frozen": 0.5}
    state = learner.init(params, model_state=jnp.zeros(()), key=jax.random.key(seed))
    keys = jax.random.split(jax.random.key(data_seed), steps)
    return learner.step, state, mg.each(keys, draw_batch)


def assert_identical(actual, expected):
    """Trees agree in structure and types, and bit for bit."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (left.dtype, left.shape) == (right.dtype, right.shape)
        assert np.asarray(plain(left)).tobytes() == np.asarray(plain(right)).tobytes()


def contents(folder):
    """Every file's bytes and time of change."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
