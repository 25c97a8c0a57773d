"""Distil MNIST into ten images for any random ConvNet, on the protocol of Zhao et al. (2021)."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import metagrad as mg

WIDTH, STEPS, RATE, NETWORKS = 128, 300, 0.01, 5
# The variance of a first weight, times its layer's inputs.
GAINS = {"PyTorch": 1 / 3, "Flax": 1.0}
VALIDATION = 5000
SHORT_STEPS = 25  # after which the logits do little but grow, if the labels are one-hot
LABELS = np.eye(10, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Stage:
    """Outer steps through networks of one width. Narrow ones are cheap, and a rough guide."""

    width: int
    steps: int
    batch: int
    rate: float


STAGES = Stage(32, 600, 256, 0.03), Stage(WIDTH, 150, 128, 0.02)


def init(key: jax.Array, width: int, gain: Any) -> Any:
    shapes = (3, 3, 1, width), (3, 3, width, width), (3, 3, width, width), (9 * width, 10)
    draw = jax.nn.initializers.variance_scaling(gain, "fan_in", "uniform")
    return {
        "kernels": list(map(draw, jax.random.split(key, 4), shapes)),
        "scales": [jnp.ones(width)] * 3,
        "biases": [jnp.zeros(shape[-1]) for shape in shapes],
    }


def convnet(params: Any, x: jax.Array) -> jax.Array:
    """Three blocks of convolution, instance norm, ReLU and mean pooling, then a dense layer."""
    for kernel, scale, bias in zip(*map(params.get, ("kernels", "scales", "biases")), strict=False):
        x = lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        x = x - x.mean((1, 2), keepdims=True)
        x = jax.nn.relu(x * (scale * lax.rsqrt((x * x).mean((1, 2), keepdims=True) + 1e-5)) + bias)
        side = x.shape[1] // 2
        x = x[:, : 2 * side, : 2 * side].reshape(len(x), side, 2, side, 2, -1).mean((2, 4))
    return lax.collapse(x, 1) @ params["kernels"][-1] + params["biases"][-1]


def train(params: Any, lesson: jax.Array, steps: int) -> Any:
    """SGD on the ten images. Narrow kernels take longer steps, to learn as wide ones do."""

    def loss(params: Any, images: jax.Array, ctx: mg.Context) -> jax.Array:
        return optax.softmax_cross_entropy(convnet(params, images), LABELS).mean()

    rates = jax.tree.map(lambda _: RATE, params)
    rates["kernels"][1:] = [RATE * WIDTH / len(params["scales"][0])] * 3
    parts = optax.add_decayed_weights(5e-4), optax.trace(0.9), mg.optim.scale_by_rates(rates)
    learner = mg.Learner(loss, optax.chain(*parts))
    return mg.unroll(learner.step, learner.init(params), mg.repeat(lesson, steps))[0].params


def meta_loss(width: int, meta: Any, digits: Any, ctx: mg.Context) -> mg.Loss:
    gain_key, key = jax.random.split(ctx.key)
    gain = jnp.exp(jax.random.uniform(gain_key, minval=np.log(1 / 3), maxval=np.log(1.5)))
    params = train(init(key, width, gain), meta["images"], SHORT_STEPS)

    # A short training is less sure of itself than the full one, which should not count against it.
    def exam(params: Any, digits: Any, _: mg.Context) -> mg.Loss:
        logits = convnet(params, digits[0]) * jnp.exp(meta["log_sharpness"])
        value = optax.softmax_cross_entropy_with_integer_labels(logits, digits[1]).mean()
        return mg.Loss(value, aux=(logits.argmax(-1) == digits[1]).mean())

    examiner = mg.Learner(exam, optax.identity())
    result = examiner.evaluate(examiner.init(params), digits)
    return mg.Loss(result.loss, aux=result.aux)


def accuracies(lesson: jax.Array, digits: Any, gain: float, steps: int) -> list[float]:
    """The accuracy of each of some fresh networks that learn from `lesson` alone."""

    @jax.jit
    def accuracy(key: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
        params = train(init(key, WIDTH, gain), lesson, steps)
        found = lax.map(lambda x: convnet(params, x).argmax(-1), images.reshape(-1, 10, 28, 28, 1))
        return (found.ravel() == labels).mean()

    return [float(accuracy(key, *digits)) for key in jax.random.split(jax.random.key(99), NETWORKS)]


def distil(scale: float, folder: Path) -> tuple[jax.Array, float]:
    """The lesson, and the seconds that it took. The same call resumes from `folder`."""
    images, labels = map(jnp.asarray, mg.data.mnist(validation=VALIDATION).train)
    averages = jnp.stack([images[labels == digit].mean(0) for digit in range(10)])
    meta, seconds = {"images": averages, "log_sharpness": 0.5}, 0.0
    for number, stage in enumerate(STAGES):
        steps, directory = max(1, round(scale * stage.steps)), folder / f"stage-{number}"
        adam = optax.adam(optax.cosine_decay_schedule(stage.rate, steps, 0.02), b2=0.99)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), adam)
        outer = mg.Learner(functools.partial(meta_loss, stage.width), optimizer)
        key, rows_key = jax.random.split(jax.random.key(number))
        rows = jax.random.randint(rows_key, (steps, stage.batch), 0, len(labels))
        feed = mg.each(rows, lambda rows: (images[rows], labels[rows]))
        start = outer.init(meta, key=key)
        meta = mg.fit(outer.step, start, feed, directory=directory, save_every=100)[0].params
        seconds += json.loads((directory / "run.json").read_text())["seconds"]
    return meta["images"], seconds


def run(scale: float, folder: Path, archive: Path) -> dict[str, Any]:
    """Distil, write the lesson into `archive`, and score it on the test digits."""
    lesson, seconds = distil(scale, folder)
    np.savez(archive, images=lesson, labels=LABELS)
    test = [part[: 10 * max(1, round(scale * 1000))] for part in mg.data.mnist().test]
    steps = max(1, round(scale * STEPS))
    scores = {name: accuracies(lesson, test, gain, steps) for name, gain in GAINS.items()}
    return {"seconds": round(seconds), "accuracies": scores}
