"""Seeded losses made of awkward parts: every cost option gives the differences of the run.

Each starts at zero in some entries, where the parts that have a kink in their spelling have it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import metagrad as mg
from tests.support import assert_close, dot, finite_difference, random_like

SHAPE = (2, 2, 4)  # examples, channels, length

bent = jax.custom_jvp(lambda x: jnp.sin(x))
bent.defjvps(lambda dx, _, x: dx / (1 + x**2))

reversed_gradient = jax.custom_vjp(lambda x: x)
reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g / 2,))


def convolve(h, params):
    return lax.conv(h, params["filter"], (1,), "SAME")


def pool(h, params):
    # The ramp breaks the ties at zero, at which a pool truly has no derivative.
    ramped = h + jnp.arange(4.0)[None, None] / 7
    return h + lax.reduce_window(ramped, -np.inf, lax.max, (1, 1, 2), (1, 1, 1), "SAME") / 2


PARTS = [
    convolve,
    pool,
    lambda h, params: h @ params["matrix"],
    lambda h, params: jax.nn.softplus(h) - np.log(2),
    lambda h, params: jnp.logaddexp(h, -h) - np.log(2) + h,
    lambda h, params: h + jnp.abs(jnp.fft.fft(h)) ** 2 / 20,
    lambda h, params: bent(h),
    lambda h, params: reversed_gradient(h),
]
WRAPPERS = [
    lambda f: lambda h, p: lax.scan(lambda h, _: (f(h, p), None), h, length=2)[0],
    lambda f: lambda h, p: lax.map(lambda row: f(row[None], p)[0], h),
    lambda f: lambda h, p: lax.fori_loop(0, 2, lambda i, h: f(h, p) / (1 + i), h),
    lambda f: lambda h, p: lax.cond(h.sum() > -1e3, f, lambda h, p: 2 * h, h, p),
    lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
    jax.jit,
]
OPTIMIZERS = [
    optax.sgd,
    functools.partial(optax.adam, eps=0.3),
    lambda rate: optax.apply_if_finite(optax.sgd(rate, momentum=0.5), 9),
]
# Between them, these have every value of every option.
OPTIONS = [
    {"tuning": True, "mixed_mode": "auto", "checkpoints": "auto", "chunk": "auto"},
    {"tuning": False, "mixed_mode": True, "checkpoints": "off", "chunk": 1},
    {"tuning": True, "mixed_mode": True, "checkpoints": 2, "chunk": 2},
    {"tuning": False, "mixed_mode": False, "checkpoints": 5, "mesh": True},
]
SEEDS = range(4)


def make_loss(seed):
    """Two parts, each in two wrappers. The seeds between them use every part."""
    rng = np.random.default_rng(seed)
    layers = []
    for index in np.random.default_rng(seed // 4).permutation(len(PARTS)).reshape(4, 2)[seed % 4]:
        wrappers = rng.choice(WRAPPERS, 2)
        layers.append(functools.reduce(lambda f, wrap: wrap(f), wrappers, PARTS[index]))

    def loss(params, x, ctx):
        h = x * params["gain"][None]
        for layer in layers:
            h = layer(h, params)
        return jnp.sin(h + x).mean()

    return loss


def meta_loss(seed, meta, tuning, mixed_mode, checkpoints, chunk="auto", mesh=False):
    optimizer = OPTIMIZERS[seed % len(OPTIMIZERS)](meta["rate"])
    learner = mg.Learner(make_loss(seed), optimizer, mixed_mode=mixed_mode)

    def task(xs):
        start = learner.init(meta["params"])
        state, info = mg.unroll(learner.step, start, mg.each(xs), checkpoints=checkpoints)
        return jnp.sin(optax.tree.sum(state.params)) + info.loss.sum()

    mesh = jax.make_mesh((2,), ("tasks",), (jax.sharding.AxisType.Auto,)) if mesh else None
    with mg.config.tuning(tuning):
        return mg.map_tasks(task, meta["data"], chunk=chunk, mesh=mesh).sum()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.costly
def test_every_cost_option_gives_the_differences_of_the_run(seed):
    shapes = {"filter": (2, 2, 3), "matrix": (4, 4), "gain": SHAPE[1:]}
    params = random_like({name: np.zeros(shape) for name, shape in shapes.items()}, seed, 0.4)
    params["gain"] = params["gain"].at[0].set(0)
    meta = {"params": params, "rate": 0.2, "data": random_like(np.zeros((3, 6, *SHAPE)), seed)}
    direction = random_like(meta, seed + 1)
    for options in OPTIONS:
        run = jax.jit(jax.value_and_grad(functools.partial(meta_loss, seed, **options)))
        if options is OPTIONS[0]:
            value, _ = finite_difference(run, meta, direction)
        assert_close(dot(run(meta)[1], direction), value, rtol=1e-6)
