"""The few-shot experiments of the commands, built again so that the outer optimizer can vary."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

import metagrad as mg
from metagrad import data, fewshot

GLOROT, SMALL = jax.nn.initializers.glorot_uniform(), jax.nn.initializers.truncated_normal(0.01)
_CROSS_ENTROPY = optax.softmax_cross_entropy_with_integer_labels


@dataclasses.dataclass(frozen=True)
class Recipe:
    method: str
    inner_rate: float
    inner_steps: int
    test_steps: int
    outer_rate: float
    tasks: int


@dataclasses.dataclass(frozen=True)
class Experiment:
    method: fewshot.Method
    init: Callable[[jax.Array], ArrayTree]
    sample: Callable[[jax.Array], data.Task]
    sample_unseen: Callable[[jax.Array, int], data.Task]  # from a key and a number of tasks

    def training(self, optimizer: Any, steps: int, seed: int) -> tuple[Any, Any, mg.Feed]:
        """For `fit`. The state comes with a mean of the parameters over the last tenth or so."""
        keys = jax.random.split(jax.random.key(seed), 3)
        learner = mg.Learner(self.method.loss, optimizer)
        first = learner.init(self.method.init(self.init(keys[0]))[0])

        def step(both: Any, tasks: data.Task) -> Any:
            state, info = learner.step(both[0], tasks)
            mean = optax.incremental_update(state.params, both[1], 10 / (state.step + 9))
            return (state, mean), info

        return step, (first, first.params), mg.each(jax.random.split(keys[1], steps), self.sample)

    def scorer(self, steps: int, episodes: float) -> Callable[[mg.State], Any]:
        """Scores a trained state on the same unseen episodes at every call."""
        count = max(2, round(episodes))
        size = max(n for n in range(1, 33) if count % n == 0)
        keys = jax.random.split(jax.random.split(jax.random.key(0), 3)[2], count // size)
        feed = mg.each(keys, lambda key: self.sample_unseen(key, size))
        return lambda trained: fewshot.evaluate(self.method, trained, feed, steps=steps)


def layers(key: jax.Array, shapes: list[tuple[int, ...]], draw: Any = GLOROT) -> ArrayTree:
    keys = jax.random.split(key, len(shapes))
    made = [{"kernel": draw(keys[i], x), "bias": jnp.zeros(x[-1])} for i, x in enumerate(shapes)]
    return {"body": made[:-1], "head": made[-1]}


def regressor(params: Any, x: jax.Array) -> jax.Array:
    for layer in params["body"]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ params["head"]["kernel"] + params["head"]["bias"]


def classifier(params: Any, x: jax.Array) -> jax.Array:
    """Strided convolutions or dense layers, each with batch norm and ReLU."""
    for layer in params["body"]:
        if (kernel := layer["kernel"]).ndim == 2:
            x = x.reshape(len(x), -1) @ kernel
        else:
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=layout)
        x -= x.mean(axes := tuple(range(x.ndim - 1)))
        x = jax.nn.relu(x * jax.lax.rsqrt(jnp.square(x).mean(axes) + 1e-3) + layer["bias"])
    return x.mean(tuple(range(1, x.ndim - 1))) @ params["head"]["kernel"] + params["head"]["bias"]


def omniglot(
    recipe: Recipe, network: str, train: Any, unseen: Any, ways: int, shots: int, queries: int
) -> Experiment:
    batches = recipe.inner_steps if recipe.method == "reptile" else 1
    outputs = 64 if recipe.method == "protonet" else ways
    convolutions = [(3, 3, 1, 64), *[(3, 3, 64, 64)] * 3]
    dense = [(784, 256), (256, 128), (128, 64), (64, 64)]
    body, draw = (convolutions, GLOROT) if network == "conv" else (dense, SMALL)
    episodes = functools.partial(data.episodes, ways=ways, queries=queries, rotate=True)
    return Experiment(
        _method(recipe, ways, batches),
        lambda key: layers(key, [*body, (64, outputs)], draw),
        lambda key: episodes(key, train, recipe.tasks, shots=shots * batches),
        lambda key, tasks: episodes(key, unseen, tasks, shots=shots),
    )


def _method(recipe: Recipe, ways: int, batches: int) -> fewshot.Method:
    def is_norm(path: str) -> bool:
        return path.startswith("body") and path.endswith("bias")

    if recipe.method == "protonet":
        return fewshot.ProtoNet(classifier, _CROSS_ENTROPY, ways=ways)
    rate, sgd = recipe.inner_rate, {"optimizer": optax.sgd(recipe.inner_rate)}
    solver = mg.solvers.cg(2, damping=1 / rate, rtol=None)
    kind, options = {
        "maml": (fewshot.MAML, sgd),
        "fomaml": (fewshot.FirstOrderMAML, sgd),
        "reptile": (fewshot.Reptile, sgd | {"batches": batches}),
        "anil": (fewshot.ANIL, sgd | {"head": {"body": False, "head": True}}),
        "metasgd": (fewshot.MetaSGD, {"rate": rate}),
        "maml++": (fewshot.MAMLPlusPlus, {"rate": rate, "norms": is_norm, "anneal_steps": 1000}),
        "imaml": (fewshot.IMAML, sgd | {"strength": 0.1, "solver": solver}),
    }[recipe.method]
    return kind(classifier, _CROSS_ENTROPY, steps=recipe.inner_steps, **options)
