"""A way of fine-tuning whose result is nearly linear in the examples' weights."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad._checks import PyTree, require_positive, whole_number
from metagrad._jaxpr.memory import accelerator_bytes
from metagrad._limits import total_memory

_LEAST_STEPS, _MOST_EPOCHS = 15, 8
_BATCHES_PER_EPOCH, _LEAST_BATCH, _MOST_BATCH = 3, 16, 256
_FLOOR = 0.2  # of a tensor's scale, as a share of all tensors' mean
_HEAD_STEP = 2.0  # times the inverse curvature; with its momentum, 6 would be unstable
_CPU_PART_BYTES = 2**30  # beyond which a part is no faster


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The settings of a fine-tuning."""

    epochs: int
    batch_size: int
    steps: int
    rate: float
    microbatches: int

    @classmethod
    def choose(cls, rows: int, row_bytes: int, epochs: Any, batch_size: Any, rate: Any) -> Self:
        """Fill in what is None. Large batches are smooth, and few rows need epochs."""
        if batch_size is None:
            wanted = min(max(rows / _BATCHES_PER_EPOCH, _LEAST_BATCH), _MOST_BATCH)
            batch_size = math.ceil(rows / math.ceil(rows / wanted))
        batch_size = min(whole_number(batch_size, "batch_size", least=1), rows)
        batches = math.ceil(rows / batch_size)
        if epochs is None:
            epochs = min(math.ceil(_LEAST_STEPS / batches), _MOST_EPOCHS)
        require_positive(rate, "rate")
        steps = whole_number(epochs, "epochs", least=1) * batches
        return cls(epochs, batch_size, steps, rate, cls.parts(batch_size, row_bytes))

    @staticmethod
    def parts(rows: int, row_bytes: int) -> int:
        """Into how many micro-batches to cut so many rows."""
        return math.ceil(rows / max(1, _part_bytes() // row_bytes))

    def order(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """The row numbers for each step. -1 fills the batches up to parts of equal size."""
        rng, batches = np.random.default_rng(seed), self.steps // self.epochs
        width = -(-self.batch_size // self.microbatches) * self.microbatches
        epochs = [np.array_split(rng.permutation(rows), batches) for _ in range(self.epochs)]
        filled = [np.pad(x + 1, (0, width - len(x))) - 1 for epoch in epochs for x in epoch]
        return np.array(filled, np.int32)

    def optimizer(self) -> optax.GradientTransformation:
        """Momentum with one scale per tensor."""
        return optax.chain(optax.ema(0.8), _scale_per_tensor(), self._schedule(self.rate))

    def head_optimizer(self, curvature: float) -> optax.GradientTransformation:
        """Plain momentum. A wrong label shortens the gradient, which a scale would hide."""
        # In a long run the features move, and need a head that is slower than they are.
        rate = _HEAD_STEP / curvature * min(1, _LEAST_STEPS / self.steps)
        return optax.chain(optax.ema(0.5), self._schedule(rate))

    def _schedule(self, peak: float) -> optax.GradientTransformation:
        """A warm-up of a quarter of the steps, and a linear fall."""
        warm = max(1, self.steps // 4)

        def rate(step: Any) -> jax.Array:
            share = jnp.minimum((step + 1) / warm, (self.steps - step) / (self.steps - warm + 1))
            return peak * share

        return optax.scale_by_learning_rate(rate)


def _scale_per_tensor() -> optax.GradientTransformation:
    """Adam scales each entry, which one example can decide. None decides a whole tensor's scale."""
    average = optax.ema(0.975)

    def squares(tree: PyTree) -> jax.Array:
        leaves = jax.tree.leaves(tree)
        # A vocabulary's gradient sits in a few words, which its whole size would push too far.
        most = np.quantile([leaf.size for leaf in leaves], 0.9, method="lower")
        return jnp.stack([jnp.square(leaf).sum() / min(leaf.size, most) for leaf in leaves])

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        means, state = average.update(squares(updates), state)
        # The floor keeps mere rounding error from growing.
        floor = jnp.square(_FLOOR * jnp.sqrt(means + 1e-30).mean())
        scales = jax.tree.unflatten(jax.tree.structure(updates), list(jax.lax.rsqrt(means + floor)))
        return jax.tree.map(jnp.multiply, updates, scales), state

    return optax.GradientTransformation(lambda params: average.init(squares(params)), update)


def _part_bytes() -> int:
    """By the device's whole memory: what is free would differ when the run resumes."""
    if limit := accelerator_bytes():
        return limit // 4
    return min(_CPU_PART_BYTES, total_memory() // 8)
