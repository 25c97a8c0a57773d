"""The runs that each release saved in its folder here. Never rewrite those: users have their like.

They are in float32. Commands run in a copy of the release's folder `inputs`.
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


def fit_best(directory, steps, *, goal=1.0, penalty=0.0, **options):
    """A stream, a table in the closure, and a best state that is not the last."""
    table = np.linspace(0.5, 1.5, 3, dtype=np.float32)

    def loss(w, x, ctx):
        inside = jnp.where((ctx.step > 1) & (ctx.step < 4), penalty, 0.0)
        return (table * (w - x) ** 2).sum() + inside * w @ w

    learner = mg.Learner(loss, optax.sgd(0.1, momentum=0.5))
    return mg.fit(
        learner.step,
        learner.init(jnp.zeros(3)),
        mg.stream((np.float32(2 + n / 10) for n in range(steps)), steps),
        directory=directory,
        save_every=2,
        callback=lambda done, state, _: {"error": jnp.abs(state.params - goal).sum()},
        best=directory and "error",
        progress=False,
        **options,
    )


ROWS = np.sin(np.arange(24, dtype=np.float32)).reshape(8, 3)


def train(weights, activation=jax.nn.softplus):
    def loss(w, row, ctx):
        return weights[row] * (activation(jnp.asarray(ROWS)[row] @ w) - 2) ** 2

    learner = mg.Learner(loss, optax.adam(0.1, eps_root=1e-4))
    return mg.unroll(learner.step, learner.init(jnp.ones(3)), mg.each(np.arange(8)))[0].params


def replay(directory, activation=jax.nn.softplus, **options):
    def make(rate):
        learner = mg.Learner(lambda w, x, _: (activation(x @ w) - 2) ** 2, optax.adam(rate))
        return learner.step, learner.init(jnp.ones(3))

    options |= {"directory": directory, "checkpoints": 2, "group": 2, "progress": False}
    return mg.replay(make, 0.1, mg.stream(iter(ROWS), 8), lambda state: state.params, **options)


def check(directory, activation=jax.nn.softplus, **options):
    arguments = lambda weights: train(weights, activation), jnp.sum, ROWS[:, 0], jax.random.key(0)
    return mg.attribution.check(*arguments, retrainings=4, directory=directory, **options)


def tune(directory, activation=jax.nn.softplus, runs=4, **options):
    def error(weights):
        return ((train(weights, activation) - 1.2) ** 2).sum()

    return mg.tune(error, jnp.ones(8), runs=runs, directory=directory, progress=False, **options)


FEW_TASKS = ["--tasks=2", "--episodes=4", "--ways=2", "--save-every=2", "--steps=4"]
COMMANDS = {
    "sinusoid": [*SINUSOID_FLAGS, "--save-every=2", "--steps=4"],
    "omniglot": ["omniglot", "--network=conv", "--method=reptile", *FEW_TASKS],
    "images": ["images", "photos", "--size=4", "--network=fc", "--method=imaml", *FEW_TASKS],
    "attribute": ["attribute", "--model=language", "--queries=other.jsonl", "--check=3"],
    "select": ["select", "--model=encoder", "--target=other.jsonl"],
}
COMMANDS["images"] += ["--validate"]
for _name in ("attribute", "select"):
    COMMANDS[_name] += ["--train=train.jsonl", "--epochs=2", "--batch-size=8", "--rate=0.001"]


def characters(folder, *, validation):
    """In place of `data.omniglot`."""
    pixels = np.random.RandomState(0).randint(2, size=(3, 4, 5, 28, 28, 1)).astype(np.float32)
    return mg.data.Splits(*pixels)
