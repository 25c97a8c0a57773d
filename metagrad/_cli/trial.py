"""Two retrainings that tell whether the scores predict a real change."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from metagrad import attribution
from metagrad._cli import pretrained

_SHARE = 0.05
_MOST_RATIO = 2.5  # by which the real change may be off


def run(job: attribution.Finetuning, losses: Callable[..., Any], scores: np.ndarray) -> Any:
    """The gap in the mean loss between dropping the rows that help most and those that help least.

    A rise that any removal brings is in both, and cancels. None if there are too few rows.
    """
    used, totals = np.unique(job.batches[job.batches >= 0]), scores.mean(0)
    if len(used) < 2:
        return None
    ranked, count = used[np.argsort(totals[used])], max(1, round(_SHARE * len(used)))
    pretrained.say("Retraining twice, to see if the scores predict a real change.")
    best, worst = ranked[:count], ranked[-count:]
    ends = [losses(job.train(jnp.ones(len(totals)).at[x].set(0))).mean() for x in (best, worst)]
    actual = float(ends[0] - ends[1])
    predicted = float(totals[worst].sum() - totals[best].sum())
    return {
        "dropped": count,
        "predicted": predicted,
        "actual": actual if np.isfinite(actual) else None,
    }


def verdict(found: Any, settings: dict[str, Any]) -> str:
    """What `run` found, with the setting to move if the scores failed."""
    if found is None or not found["predicted"]:
        return ""
    actual, predicted = found["actual"], found["predicted"]
    figures = (
        f"dropping the {found['dropped']} most helpful rows, in place of the least, should raise "
        f"the loss by {predicted:.3g}, and "
    ) + ("made training diverge" if actual is None else f"changed it by {actual:+.3g}")
    figures += "" if found["on_these_queries"] else ", for the first queries of this run"
    if actual is not None and 1 / _MOST_RATIO < actual / predicted < _MOST_RATIO:
        return (
            f"The scores predict a real change: {figures}. For a rank correlation, add --check 20."
        )
    remedy = f"Lower --rate to {settings['rate'] / 4:.2g}, or raise --batch-size"
    if settings["optimizer"] == "adamw":
        remedy = f"Raise --adam-eps to {max(1e-4, 10 * settings['adam_eps']):.0e}, {remedy.lower()}"
    return f"The scores do NOT predict a real change: {figures}. Training is too rough. {remedy}."
