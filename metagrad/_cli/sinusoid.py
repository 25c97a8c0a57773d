"""Few-shot regression of sine waves: learn a start from which a few steps fit any of them."""

from typing import Any

import jax
import numpy as np
import optax

from metagrad import data, fewshot
from metagrad._checks import PyTree
from metagrad._cli import networks, recipes, results
from metagrad._cli.recipes import Recipe
from metagrad._cli.training import Experiment, Run, meta_train

STEPS = 3000


def init(key: jax.Array) -> PyTree:
    return networks.init_layers(key, [1, 40, 40, 1])


def regress(recipe: Recipe, run: Run, *, shots: int) -> str:
    """Meta-train, test, write the results into `run.out`, and return a summary."""
    method = recipes.build(recipe, networks.mlp, optax.squared_error, None)
    settings = {"command": "sinusoid", "shots": shots}
    experiment = Experiment(
        method,
        init,
        sample=lambda key: data.sinusoids(key, recipe.tasks, shots=shots),
        sample_unseen=lambda key, tasks: data.sinusoids(key, tasks, shots=shots, queries=100),
    )
    trained, losses = meta_train(experiment, recipe, run, STEPS, settings)
    feed, lengths = experiment.held_out(run.episodes, run.seed), (0, recipe.test_steps)
    before, after = (fewshot.evaluate(method, trained, feed, steps=steps) for steps in lengths)
    metrics = {"mse_before": before.loss, "mse_before_ci95": before.loss_ci95}
    metrics |= {"mse_after": after.loss, "mse_after_ci95": after.loss_ci95}
    results.write_metrics(run, recipe, metrics | settings)

    def curves(task: data.Task) -> list[jax.Array]:
        states = (method.adapt(trained, task.support, steps=steps) for steps in lengths)
        return [method.predict(state, task.query[0]) for state in states]

    tasks = jax.jit(experiment.sample_unseen, static_argnums=1)(jax.random.key(run.seed), 4)
    figure, panel = results.figure_with_curve(losses, "query error after adapting")
    _draw_tasks(panel, jax.device_get(tasks), *map(np.asarray, jax.jit(jax.vmap(curves))(tasks)))
    figure.savefig(run.out / "sinusoid.png")
    return (
        "Squared error on held-out tasks: {mse_before:.3f} ± {mse_before_ci95:.3f} before "
        "adapting, {mse_after:.3f} ± {mse_after_ci95:.3f} after."
    ).format(**metrics)


def _draw_tasks(panel: Any, tasks: data.Task, before: np.ndarray, after: np.ndarray) -> None:
    grid = panel.subplots(2, 2, sharex=True, sharey=True)
    for index, axes in enumerate(grid.flat):
        x, y = (values[index, :, 0] for values in tasks.query)
        order = x.argsort()
        axes.plot(x[order], y[order], color="0.75", linewidth=4, label="truth")
        axes.plot(x[order], before[index, order], "C0--", label="before")
        axes.plot(x[order], after[index, order], "C1", label="after")
        axes.plot(*(values[index] for values in tasks.support), "k.", label="support")
    panel.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    panel.suptitle("Adapting to held-out tasks")
