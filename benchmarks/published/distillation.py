"""Distil MNIST into ten images for one LeNet start, as Wang et al. (2018, arXiv 1811.10959) did."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import metagrad as mg

BATCH = 128


class LeNet(nn.Module):
    smooth: bool  # tanh and mean pooling, or else ReLU and max pooling

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        squash, pool = (nn.tanh, nn.avg_pool) if self.smooth else (nn.relu, nn.max_pool)
        for features, padding in [(6, "SAME"), (16, "VALID")]:
            x = pool(squash(nn.Conv(features, (5, 5), padding=padding)(x)), (2, 2), (2, 2))
        x = x.reshape(len(x), -1)
        for features in (120, 84):
            x = squash(nn.Dense(features)(x))
        return nn.Dense(10)(x)


def distil(steps: int, *, smooth: bool) -> dict[str, Any]:
    """The test accuracy after `steps` outer steps, and what they cost."""
    splits, began = mg.data.mnist(), time.monotonic()
    mean, spread = splits.train[0].mean(), splits.train[0].std()
    (images, labels), test = (((x - mean) / spread, y) for x, y in (splits.train, splits.test))
    net, rates = LeNet(smooth), jnp.array([0.5] if smooth else [0.05] * 3)
    start = jax.jit(net.init)(jax.random.key(0), images[:1])

    def loss(params: Any, batch: Any, ctx: mg.Context) -> mg.Loss:
        logits = net.apply(params, batch[0])
        value = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
        return mg.Loss(value, aux=(logits.argmax(-1) == batch[1]).mean())

    def meta_loss(lesson: Any, digits: Any, ctx: mg.Context) -> mg.Loss:
        inner = mg.Learner(loss, optax.sgd(lambda step: jnp.exp(lesson["log_rates"][step])))
        feed = mg.repeat((lesson["images"], jnp.arange(10)), len(rates))
        exam = inner.evaluate(mg.unroll(inner.step, inner.init(start), feed)[0], digits)
        return mg.Loss(exam.loss, aux=exam.aux)

    lesson = {
        "images": jnp.stack([images[labels == digit].mean(0) for digit in range(10)]),
        "log_rates": jnp.log(rates),
    }
    adam = optax.adam(optax.cosine_decay_schedule(0.05, steps), b2=0.99)
    outer = mg.Learner(meta_loss, optax.chain(optax.clip_by_global_norm(1.0), adam))
    rows = jax.random.randint(jax.random.key(1), (steps, BATCH), 0, len(labels))
    feed = mg.each(rows, lambda rows: (images[rows], labels[rows]))
    state, _ = mg.fit(outer.step, outer.init(lesson), feed)
    seconds, accuracy = round(time.monotonic() - began), float(outer.evaluate(state, test).aux)
    interval = 1.96 * (accuracy * (1 - accuracy) / len(test[1])) ** 0.5
    return {"steps": steps, "seconds": seconds, "accuracy": accuracy, "accuracy_ci95": interval}
