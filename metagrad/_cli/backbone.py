"""Few-shot classification on the features of a frozen vision model, for `images` and `predict`."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree

import metagrad as mg
from metagrad import data, fewshot
from metagrad._cli import results
from metagrad._cli.pretrained import begin_loading
from metagrad._cli.recipes import Recipe
from metagrad._cli.training import Experiment, Run, best_step, meta_train

STEPS = 2000
RECIPES = {name: Recipe(name, 0.0, 0, 0, 1e-3, 8) for name in ("ridge", "protonet")}
_SHARPNESS = 10.0  # of the frozen features' logits, which are squared distances


def load(name: str, cache: Path | None = None) -> data.Backbone:
    """The model, quietly."""
    begin_loading(name)
    return data.Backbone(name, cache=cache)


def train(
    recipe: Recipe, run: Run, splits: data.Splits, name: str, settings: dict[str, Any]
) -> str:
    """Meta-train a layer on the features, and keep it if it beats them on validation classes."""
    ways, shots, queries = (settings[x] for x in ("ways", "shots", "queries"))
    episodes = functools.partial(data.episodes, ways=ways, shots=shots, queries=queries)
    width = splits.train.examples.shape[1]

    def on(classes: data.Classes) -> Experiment:
        jax.eval_shape(lambda: episodes(jax.random.key(0), classes, 1))  # fail before training
        return Experiment(
            method=_method(recipe.method, ways),
            init=lambda key: _start(width),
            sample=lambda key: episodes(key, splits.train, recipe.tasks),
            sample_unseen=lambda key, tasks: episodes(key, classes, tasks),
        )

    parts = {"validation": on(splits.validation)}
    parts |= {} if settings["validate"] else {"test": on(splits.test)}
    last, losses = meta_train(parts["validation"], recipe, run, STEPS, settings, keeps_best=True)
    best = _best(run.out, last)
    rivals = {"trained": (parts["validation"].method, best), "frozen": _frozen(ways)}
    scores = {
        (part, rival): fewshot.evaluate(*pair, own.held_out(run.episodes, run.seed))
        for part, own in parts.items()
        for rival, pair in rivals.items()
    }
    kept = max(("frozen", "trained"), key=lambda x: scores["validation", x].accuracy or 0)
    metrics: dict[str, Any] = {"kept": kept, "best_step": best_step(run.out), "backbone": name}
    for (part, rival), score in scores.items():
        for prefix in [f"{part}_{rival}", *[part] * (rival == kept)]:
            metrics[f"{prefix}_accuracy"] = score.accuracy
            metrics[f"{prefix}_accuracy_ci95"] = score.accuracy_ci95
    results.write_metrics(run, recipe, metrics | settings)
    _draw(run.out, losses, scores)
    lines = [f"{ways}-way {shots}-shot on {x} classes, {y}: {z}." for (x, y), z in scores.items()]
    return "\n".join([*lines, f"Kept the {kept} features, which do better on validation classes."])


def _draw(out: Path, losses: jax.Array, scores: dict[tuple[str, str], fewshot.Score]) -> None:
    figure, panel = results.figure_with_curve(losses, "query cross-entropy after adapting")
    ax, found = panel.subplots(), np.array([(x.accuracy, x.accuracy_ci95) for x in scores.values()])
    colours = ["C0" if rival == "trained" else "C7" for _, rival in scores]
    labels = [f"{rival},\n{part} classes" for part, rival in scores]
    bars = ax.bar(labels, 100 * found[:, 0], yerr=100 * found[:, 1], color=colours)
    ax.bar_label(bars, fmt="%.1f")
    ax.set(ylabel="accuracy, %", ylim=(0, 108))
    panel.suptitle("Against the frozen features")
    figure.savefig(out / "images.png")


def probabilities(
    name: str, run_dir: Path | None, support: Path, images: Sequence[Path], depth: int | None
) -> Iterator[tuple[Sequence[str], np.ndarray]]:
    """The classes, and each image's probabilities. Without a run, by the frozen features."""
    backbone, settings = load(name), {} if run_dir is None else mg.settings_of(run_dir)
    if settings.get("weights", backbone.checksum) != backbone.checksum:
        raise ValueError(
            f"{name} is no longer the model that {run_dir} was trained on. Train again."
        )
    classes = data.images(support, depth=depth, backbone=backbone)
    method, trained = _frozen(len(classes))
    if run_dir and metrics_of(run_dir)["kept"] == "trained":
        method = _method(settings["method"], len(classes))
        start = mg.Learner(method.loss, optax.adam(1.0)).init(
            method.init(_start(backbone.width))[0]
        )
        trained = _best(run_dir, start)
    labels = np.repeat(np.arange(len(classes)), classes.counts)
    adapted, predict = method.adapt(trained, (classes.examples, labels)), jax.jit(method.predict)
    for path in images:
        logits = predict(adapted, data.image(path, classes, backbone=backbone)[None])
        yield classes.names, np.asarray(jax.nn.softmax(logits[0]))


def metrics_of(run_dir: Path) -> dict[str, Any]:
    """Of a finished run."""
    if not (path := run_dir.expanduser() / "metrics.json").exists():
        raise ValueError(f"The run in {run_dir} has not finished. Give its command again.")
    return json.loads(path.read_bytes())


def _start(width: int) -> ArrayTree:
    return {"kernel": jnp.zeros((width, width)), "log_length": jnp.zeros(())}


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)


def _embed(params: Any, x: jax.Array) -> jax.Array:
    """It starts as the frozen features."""
    return jnp.exp(params["log_length"]) * _unit(_unit(x) + _unit(x) @ params["kernel"])


def _method(name: str, ways: int) -> fewshot.Method:
    if name == "ridge":
        return fewshot.Ridge(_embed, ways=ways)
    return _by_prototypes(_embed, ways)


def _by_prototypes(embed: Any, ways: int) -> fewshot.Method:
    criterion = optax.softmax_cross_entropy_with_integer_labels
    return fewshot.ProtoNet(
        lambda params, x: _SHARPNESS**0.5 * embed(params, x), criterion, ways=ways
    )


def _frozen(ways: int) -> tuple[fewshot.Method, mg.State]:
    method = _by_prototypes(lambda _, x: _unit(x), ways)
    return method, mg.Learner(method.loss, optax.identity()).init(method.init(None)[0])


def _best(folder: Path, like: mg.State) -> mg.State:
    state, average = mg.load(folder, (like, like.params), best=True)
    return dataclasses.replace(state, params=average)
