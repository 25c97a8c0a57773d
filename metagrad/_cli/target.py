"""The rows of `--target`: half of them guide a choice of data, and the others judge it."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad import attribution, data
from metagrad._cli import pretrained

_LEAST_ROWS = 64


def require_two(texts: data.Texts, path: Path) -> None:
    """Before the model loads."""
    if sum(map(bool, texts.text)) < 2:
        raise ValueError(f"{path} needs at least 2 rows: half guide, and half judge the result.")


class Target:
    """`rng` has drawn the halves, and is there for further draws."""

    def __init__(self, job: attribution.Finetuning, texts: data.Texts, path: Path) -> None:
        self._job, self.rng = job, np.random.default_rng(job.settings["seed"])
        rows = pretrained.encoded(job, texts, path)
        shuffled = self.rng.permutation([number for number, text in enumerate(texts.text) if text])
        if len(shuffled := shuffled[rows["mask"].any(1)[shuffled]]) < 2:
            raise ValueError(f"{path} needs at least 2 rows with an answer. Raise --max-length.")
        halves = np.array_split(shuffled, 2)
        self._guide, self._held_out = ({k: x[half] for k, x in rows.items()} for half in halves)
        self.labels = self._guide["label"]
        self.metrics: dict[str, Any] = {
            "held_out": len(halves[1]),
            "held_out_rows": sorted(halves[1].tolist()),
            "cut_targets": int(rows["cut"].sum()),
        }
        self._warning = (
            f"{path} is too small to guide a choice: with {len(shuffled)} rows, it may do worse "
            f"than chance. Give it {_LEAST_ROWS} or more, and several for each class or topic.\n"
        ) * (len(shuffled) < _LEAST_ROWS)
        if self._warning:
            pretrained.say(self._warning.strip())

    def guiding_loss(self, params: Any) -> jax.Array:
        """The measurement that the choice lowers."""
        return self._job.losses(params, self._guide).mean()

    def losses(self, params: Any) -> np.ndarray:
        """On each held-out row."""
        return np.asarray(self._job.losses(params, self._held_out))

    def trained_on(self, texts: data.Texts, what: str) -> Any:
        """The parameters after the same training on other rows."""
        pretrained.say(f"Training on {what}.")
        return self._job.with_texts(texts).train(jnp.ones(len(texts)))

    def verdict(self, ours: np.ndarray, other: np.ndarray, name: str) -> str:
        """Whether the held-out rows show a gain over the choice called `name`."""
        gains = other - ours
        error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else np.inf
        word = "better than" if gains.mean() > 0 else "WORSE than"
        word = word if abs(gains.mean()) > 2 * error else "not clearly different from"
        return f"{self._warning}That is {word} {name}: a gain of {gains.mean():.4f} ± {error:.4f}."


def means(losses: dict[str, np.ndarray]) -> dict[str, Any]:
    """For `metrics.json`."""
    found = {f"loss_{name}": float(each.mean()) for name, each in losses.items()}
    if not np.isfinite(list(found.values())).all():
        raise FloatingPointError("Training diverged. Lower --rate.")
    return found
