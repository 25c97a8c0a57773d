"""What every command writes: `metrics.json`, and a figure with the learning curve."""

import json
from typing import Any

import jax
import numpy as np

from metagrad import plot
from metagrad._cli.recipes import Recipe
from metagrad._cli.training import Run


def write_metrics(run: Run, recipe: Recipe, metrics: dict[str, Any]) -> None:
    """Write `metrics` and the settings, with the steps and seconds of all the run's sittings."""
    last = json.loads((run.out / "history.jsonl").read_text().splitlines()[-1])
    # JSON has no NaN, which adaptation that diverges on a task would give.
    metrics = {
        k: None if isinstance(v, float) and not np.isfinite(v) else v for k, v in metrics.items()
    }
    metrics |= {"steps": last["step"], "seconds": last["seconds"], "episodes": run.episodes}
    metrics |= {"seed": run.seed, **recipe.settings()}
    (run.out / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")


def figure_with_curve(losses: jax.Array, label: str) -> tuple[Any, Any]:
    """A figure with the learning curve on its left, and the empty subfigure on its right."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(2, 3))[0]
    axes = plot.learning_curve(losses, left.subplots())
    axes.set(xlabel="meta-training step", ylabel=label)
    axes.set_ylim(bottom=0)
    axes.locator_params("x", nbins=5)
    left.suptitle("Meta-training")
    return figure, right
