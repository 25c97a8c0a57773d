"""N-way K-shot classification of Omniglot, or of a folder of images."""

import dataclasses
import functools
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from chex import ArrayTree

import metagrad as mg
from metagrad import data, fewshot, plot
from metagrad._cli import backbone as on_features
from metagrad._cli import networks, recipes, results
from metagrad._cli.recipes import Recipe
from metagrad._cli.training import Experiment, Run, best_step, meta_train

STEPS = {"fc": 20_000, "conv": 1000}
_EMBEDDING = 64
# Under batch norm, smaller kernels learn faster.
_SMALL = jax.nn.initializers.truncated_normal(0.01)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The flags that both classifying commands have."""

    network: str
    ways: int
    shots: int
    queries: int | None
    validate: bool


def omniglot(recipe: Recipe, run: Run, problem: Problem, *, folder: Path | None) -> str:
    """Meta-train, test, write the results into `run.out`, and return a summary."""
    splits = data.omniglot(folder, validation=100 if problem.validate else 0)
    return _classify(recipe, run, problem, splits, {"command": "omniglot"})


def images(
    recipe: Recipe,
    run: Run,
    problem: Problem,
    *,
    folder: Path,
    size: int,
    depth: int | None,
    backbone: str | None,
) -> str:
    """The same for a user's images. A fifth of the classes are for the test."""
    frozen = None if backbone is None else on_features.load(backbone, run.out)
    if frozen and (saved := mg.settings_of(run.out)) and saved.get("weights") != frozen.checksum:
        raise ValueError(f"{run.out} holds a run without this --backbone. Choose another --out.")
    classes = data.images(folder, size=size, depth=depth, backbone=frozen, progress=bool(frozen))
    validates = problem.validate or bool(frozen)
    test = max(problem.ways, len(classes) // 5)
    if len(classes) < (needed := problem.ways + test * (1 + validates)):
        raise ValueError(
            f"{folder} has {len(classes)} classes, but {problem.ways}-way episodes need {needed}, "
            "since held-out classes are never trained on. Lower --ways, or add classes."
        )
    splits = data.split(classes, test=test, validation=test * validates)
    if frozen and backbone:
        chosen = dataclasses.asdict(problem) | {"queries": problem.queries or problem.shots}
        chosen |= {"command": "images", "network": "backbone", "weights": frozen.checksum}
        name = str(Path(backbone).resolve()) if Path(backbone).is_dir() else backbone
        return on_features.train(recipe, run, splits, name, chosen)
    checksum = zlib.crc32(np.asarray(classes.examples).data)
    settings = {"command": "images", "pixels": checksum}
    saved = mg.settings_of(run.out)
    if saved.get("size", size) == size and saved.get("pixels", checksum) != checksum:
        raise ValueError(
            f"{run.out} holds a run on other images than {folder} has now. Choose another --out."
        )
    if not saved or "size" in saved:  # a run may not know it
        settings["size"] = size
    return _classify(recipe, run, problem, splits, settings)


def _prepare(recipe: Recipe, problem: Problem, splits: data.Splits, *, rotate: bool) -> Experiment:
    """The method and the episodes that the flags ask for."""
    train, unseen = splits.train, splits.validation if problem.validate else splits.test
    is_even = not isinstance(train, data.Classes)
    fewest, *image = train.shape[1:] if is_even else (min(train.counts), *train.examples.shape[1:])
    ways, shots, queries = problem.ways, problem.shots, problem.queries or problem.shots
    episodes = functools.partial(data.episodes, ways=ways, queries=queries, rotate=rotate)
    training_shots, batches = _support_in_training(recipe, shots, fewest - queries)
    model = networks.CLASSIFIERS[problem.network]
    criterion = optax.softmax_cross_entropy_with_integer_labels
    experiment = Experiment(
        method=recipes.build(recipe, model, criterion, ways, batches),
        init=functools.partial(init, problem.network, recipe.method, tuple(image), ways),
        sample=lambda key: episodes(key, train, recipe.tasks, shots=training_shots),
        sample_unseen=lambda key, tasks: episodes(key, unseen, tasks, shots=shots),
    )
    # A held-out class that is too small should fail now, and not after training.
    jax.eval_shape(lambda: experiment.sample_unseen(jax.random.key(0), 1))
    return experiment


def _support_in_training(recipe: Recipe, shots: int, room: int) -> tuple[int, int]:
    """Its shots and its batches. Reptile learns from the support alone, and so gets more."""
    if recipe.method != "reptile":
        return shots, 1
    shots = max(shots, min(recipe.least_shots or 0, room))
    batches = max(1, min(recipe.batches or recipe.inner_steps, room // shots))
    return shots * batches, batches


def _classify(
    recipe: Recipe, run: Run, problem: Problem, splits: data.Splits, settings: dict[str, Any]
) -> str:
    experiment = _prepare(recipe, problem, splits, rotate=settings["command"] == "omniglot")
    method, split = experiment.method, "validation" if problem.validate else "test"
    settings = (
        settings | dataclasses.asdict(problem) | {"queries": problem.queries or problem.shots}
    )
    trained, losses = meta_train(
        experiment, recipe, run, STEPS[problem.network], settings, keeps_best=problem.validate
    )
    feed = experiment.held_out(run.episodes, run.seed)
    score = fewshot.evaluate(method, trained, feed, steps=recipe.test_steps)
    metrics = {f"{split}_accuracy": score.accuracy, f"{split}_accuracy_ci95": score.accuracy_ci95}
    if best := best_step(run.out):
        metrics["best_step"] = best
    results.write_metrics(run, recipe, metrics | settings)

    def example(trained: ArrayTree, tasks: data.Task) -> tuple[ArrayTree, ArrayTree]:
        task = jax.tree.map(lambda leaf: leaf[0], tasks)
        adapted = method.adapt(trained, task.support, steps=recipe.test_steps)
        return trained, (task, method.predict(adapted, task.query[0]).argmax(-1))

    _, examples = mg.fit(example, trained, mg.each(feed.xs[:1], feed.load), progress=False)
    figure, panel = results.figure_with_curve(losses, "query cross-entropy after adapting")
    task, predicted = jax.tree.map(lambda leaf: np.asarray(leaf)[0], examples)
    above, below = (np.unique(y, return_index=True)[1][:5] for _, y in (task.support, task.query))
    first_of_each = data.Task([a[above] for a in task.support], [a[below] for a in task.query])
    plot.episode(first_of_each, panel.subplots(), predicted=predicted[below])
    panel.suptitle(f"The first {split} episode")
    figure.savefig(run.out / f"{settings['command']}.png")
    return f"{problem.ways}-way {problem.shots}-shot on {split} classes: {score}."


def init(network: str, method: str, image: tuple[int, ...], ways: int, key: jax.Array) -> ArrayTree:
    """A classifier's first parameters."""
    outputs = _EMBEDDING if method in recipes.ON_EMBEDDINGS else ways
    if network == "conv":
        return networks.init_layers(key, [image[-1], 64, 64, 64, 64, outputs], window=(3, 3))
    return networks.init_layers(key, [int(np.prod(image)), 256, 128, 64, 64, outputs], draw=_SMALL)
