"""The batches, the schedule and the optimizer of a fine-tuning."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metagrad import optim
from metagrad._checks import PyTree, require_positive, whole_number
from metagrad._jaxpr.memory import accelerator_bytes
from metagrad._limits import total_memory

_LEAST_STEPS, _MOST_EPOCHS = 15, 8
_BATCHES_PER_EPOCH, _LEAST_BATCH, _MOST_BATCH = 3, 16, 256
_HEAD_STEP = 2.0  # times the inverse curvature; with its momentum, 6 would be unstable
# Without LoRA and with it.
_RATES = {"smooth": (1e-5, 8e-4), "adamw": (2e-5, 2e-4), "sgd": (1e-3, 0.1)}
_UNDER_A_NEW_HEAD = 1e-6, 3e-5
# From the share of the fall that is left, that of the peak rate.
_FALLS: dict[str, Callable[[Any], Any]] = {
    "linear": lambda left: left,
    "cosine": lambda left: (1 - jnp.cos(jnp.pi * left)) / 2,
    "constant": lambda left: 1.0,
}
_CPU_PART_BYTES = 2**30  # beyond which a part is no faster


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How the rows are dealt into steps."""

    epochs: int
    batch_size: int
    steps: int
    microbatches: int

    @classmethod
    def choose(cls, rows: int, row_bytes: int, epochs: Any, batch_size: Any) -> Self:
        """Fill in what is None. Large batches are smooth, and few rows need epochs."""
        if batch_size is None:
            wanted = min(max(rows / _BATCHES_PER_EPOCH, _LEAST_BATCH), _MOST_BATCH)
            batch_size = math.ceil(rows / math.ceil(rows / wanted))
        batch_size = min(whole_number(batch_size, "batch_size", least=1), rows)
        batches = math.ceil(rows / batch_size)
        if epochs is None:
            epochs = min(math.ceil(_LEAST_STEPS / batches), _MOST_EPOCHS)
        steps = whole_number(epochs, "epochs", least=1) * batches
        return cls(epochs, batch_size, steps, cls.parts(batch_size, row_bytes))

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


@dataclasses.dataclass(frozen=True)
class Descent:
    """The checked settings of the optimizer. What is None has its default."""

    optimizer: Any
    rate: Any
    weight_decay: Any
    clip: Any
    warmup: Any
    schedule: Any
    adam_eps: Any

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None]
        if not isinstance(self.optimizer, str):
            optim.safe(self.optimizer)
            if given[1:]:
                raise ValueError(f"`optimizer` is your own, so put `{given[1]}` into it.")
        elif self.optimizer not in _RATES:
            raise ValueError(f"`optimizer` is {self.optimizer!r}. Pass one of {list(_RATES)}.")
        if self.schedule not in (None, *_FALLS):
            raise ValueError(f"`schedule` is {self.schedule!r}. Pass one of {list(_FALLS)}.")
        if self.adam_eps is not None and self.optimizer != "adamw":
            raise ValueError("`adam_eps` is for AdamW. Choose that optimizer, or leave it out.")
        for name in set(given) - {"optimizer", "schedule"}:
            require_positive(getattr(self, name), name, or_zero=name in ("weight_decay", "warmup"))

    @property
    def is_smooth(self) -> bool:
        """Whether all of the training is made for scores that predict well."""
        return self.optimizer == "smooth"

    def filled(self, is_lora: bool, is_centred: bool) -> Self:
        """With the defaults."""
        if not isinstance(self.optimizer, str):
            return self
        rate = (_UNDER_A_NEW_HEAD if is_centred else _RATES[self.optimizer])[is_lora]
        defaults = {"rate": rate, "weight_decay": 0.0, "warmup": 0.25, "schedule": "linear"}
        defaults |= {"adam_eps": 1e-8} if self.optimizer == "adamw" else {}
        return dataclasses.replace(
            self, **{k: x for k, x in defaults.items() if vars(self)[k] is None}
        )

    def settings(self) -> dict[str, Any]:
        """As JSON values."""
        return vars(self) | ({} if isinstance(self.optimizer, str) else {"optimizer": "your own"})

    def build(self, steps: int) -> optax.GradientTransformation:
        """The optimizer, but for its clipping. Biases and norms do not decay."""
        if not isinstance(self.optimizer, str):
            return self.optimizer
        rate, decay = self._schedule(self.rate, steps), self.weight_decay
        if self.optimizer == "adamw":
            return optax.adamw(rate, eps=self.adam_eps, weight_decay=decay, mask=_matrices)
        if self.is_smooth:
            return optim.smooth(rate, weight_decay=decay, mask=_matrices)
        return optax.chain(optax.add_decayed_weights(decay, _matrices), optax.sgd(rate))

    def for_head(self, curvature: float, steps: int) -> optax.GradientTransformation:
        """Plain momentum. Normalising the gradient would hide the effect of a mislabelled row."""
        # In a long run the features move, and need a head that is slower than they are.
        rate = _HEAD_STEP / curvature * min(1, _LEAST_STEPS / steps)
        return optax.chain(
            optax.ema(0.5), optax.scale_by_learning_rate(self._schedule(rate, steps))
        )

    def clipped(self, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
        """`optimizer`, on gradients whose norm is at most `clip`."""
        return (
            optax.chain(optax.clip_by_global_norm(self.clip), optimizer) if self.clip else optimizer
        )

    def _schedule(self, peak: float, steps: int) -> Callable[[Any], jax.Array]:
        """As transformers' `get_scheduler`. The smooth recipe wastes no step at a rate of zero."""
        warm = self.warmup if self.warmup >= 1 else self.warmup * steps
        warm, early = (max(1, int(warm)), 1) if self.is_smooth else (math.ceil(warm), 0)

        def rate(step: Any) -> jax.Array:
            left = (steps - step) / max(1, steps - warm + early)
            rising = (step + early) / max(1, warm)
            return peak * jnp.where(step + early < warm, rising, _FALLS[self.schedule](left))

        return rate


def _matrices(params: PyTree) -> PyTree:
    """But for the `down` factors of `models.lora`, which do not learn here."""
    return jax.tree.map_with_path(lambda path, x: x.ndim > 1 and path[-1].key != "down", params)


def _part_bytes() -> int:
    """By the device's whole memory: what is free would differ when the run resumes."""
    if limit := accelerator_bytes():
        return limit // 4
    return min(_CPU_PART_BYTES, total_memory() // 8)
