"""Few-shot regression of sine waves: learn a start from which a few steps fit any of them."""

import operator

import jax
import optax
from chex import ArrayTree

from metagrad import data, fewshot, plot
from metagrad._cli import networks, recipes, results
from metagrad._cli.recipes import Recipe
from metagrad._cli.training import Experiment, Run, meta_train

STEPS = 3000


def init(key: jax.Array) -> ArrayTree:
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
    shown = jax.device_get((tasks, *jax.jit(jax.vmap(curves))(tasks)))
    for index, axes in enumerate(panel.subplots(2, 2, sharex=True, sharey=True).flat):
        task, unadapted, adapted = jax.tree.map(operator.itemgetter(index), shown)
        plot.adaptation(task, {"before": unadapted, "after": adapted}, axes)
        axes.get_legend().set_visible(index == 0)
    panel.suptitle("Adapting to held-out tasks")
    figure.savefig(run.out / "sinusoid.png")
    return (
        "Squared error on held-out tasks: {mse_before:.3f} ± {mse_before_ci95:.3f} before "
        "adapting, {mse_after:.3f} ± {mse_after_ci95:.3f} after."
    ).format(**metrics)
