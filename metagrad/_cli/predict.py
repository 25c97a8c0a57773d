"""Classify images with a run or a backbone, from a few examples of each class."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree

import metagrad as mg
from metagrad._cli import backbone as on_features
from metagrad._cli import classify, networks, recipes
from metagrad._cli.training import best_step

_BATCH = 64
_USUAL_SIZE = 28
_ESCAPES = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})


def predict(
    *,
    support: Path,
    images: Sequence[Path],
    size: int | None,
    depth: int | None,
    backbone: str | None,
    run_dir: Path | None = None,
) -> Iterator[str]:
    """A line for each image: its path, its class and that class's probability."""
    for image in images:
        if not image.expanduser().is_file():
            raise FileNotFoundError(
                f"{image} is not a file. Pass images, such as photos/*.jpg"
                + ", and no run beside --backbone." * bool(backbone)
            )
    if run_dir and mg.settings_of(run_dir).get("network") == "backbone":
        backbone = on_features.metrics_of(run_dir)["backbone"]
    if backbone and size:
        raise ValueError("A backbone scales images in its own way. Leave --size out.")
    if backbone:
        found = on_features.probabilities(backbone, run_dir, support, images, depth)
    else:
        assert run_dir is not None
        found = _probabilities(run_dir, support, images, size, depth)
    for path, (names, row) in zip(images, found, strict=True):
        if not np.isfinite(row).all():
            raise FloatingPointError("Adapting diverged. Train with a lower --inner-rate.")
        cells = str(path), names[int(row.argmax())], f"{row.max():.3f}"
        yield "\t".join(str(cell).translate(_ESCAPES) for cell in cells)


def _probabilities(
    run_dir: Path, support: Path, images: Sequence[Path], size: int | None, depth: int | None
) -> Iterator[tuple[Sequence[str], np.ndarray]]:
    settings, is_best = mg.settings_of(run_dir), best_step(run_dir) is not None
    meta = mg.load(run_dir, best=is_best)
    if settings.get("command") not in ("images", "omniglot"):
        raise ValueError(
            f"{run_dir} holds no classifier. Pass the --out of `images` or `omniglot`."
        )
    is_omniglot = settings["command"] == "omniglot"
    size, channels = _size(settings, meta, size), 1 if is_omniglot else 3
    classes = mg.data.images(support, size=size, channels=channels, depth=depth)
    if len(classes) > settings["ways"] and settings["method"] not in recipes.ON_EMBEDDINGS:
        raise ValueError(
            f"{support} has {len(classes)} classes, but the run learned to tell {settings['ways']} "
            f"apart. Leave some out, or train with --ways {len(classes)} or --method protonet."
        )

    def as_trained(pixels: Any) -> jax.Array:
        return jnp.asarray(1 - pixels if is_omniglot else pixels)  # there, ink is 1

    known = as_trained(classes.examples)
    method, steps = _method(settings, len(known), len(classes))
    trained = _trained(run_dir, method, settings, known.shape[1:], is_best)
    labels = np.repeat(np.arange(len(classes)), classes.counts)
    adapted = jax.jit(functools.partial(method.adapt, steps=steps))(trained, (known, labels))

    @jax.jit
    def probabilities(adapted: mg.State, known: jax.Array, x: jax.Array) -> jax.Array:
        return jax.nn.softmax(method.predict(adapted, jnp.concatenate([known, x]))[len(known) :])

    for first in range(0, len(images), _BATCH):
        paths = images[first : first + _BATCH]
        x = as_trained(np.stack([mg.data.image(path, classes) for path in paths]))
        yield from ((classes.names, row) for row in np.asarray(probabilities(adapted, known, x)))


def _size(settings: dict[str, Any], state: Any, given: int | None) -> int:
    known = _USUAL_SIZE if settings["command"] == "omniglot" else settings.get("size")
    if known is None and settings["network"] == "fc":
        known = math.isqrt(len(state["1"]["params"]["body"]["0"]["kernel"]) // 3)
    if known is None and given is None:
        raise ValueError("The run does not say its --size. Pass the one that it was trained at.")
    if known and given not in (None, known):
        raise ValueError(f"--size is {given}, but the run was trained at {known}. Leave it out.")
    return known or given or _USUAL_SIZE


def _method(settings: dict[str, Any], known: int, classes: int) -> tuple[mg.fewshot.Method, int]:
    """The run's method, with statistics from the support alone, and its steps of adaptation."""
    recipe = recipes.from_flags(recipes.for_classes(settings["network"], settings), dict(settings))

    def model(params: ArrayTree, x: jax.Array) -> jax.Array:
        outputs = networks.CLASSIFIERS[settings["network"]](params, x, known)
        return outputs if recipe.method in recipes.ON_EMBEDDINGS else outputs[:, :classes]

    criterion = optax.softmax_cross_entropy_with_integer_labels
    return recipes.build(recipe, model, criterion, classes), recipe.test_steps


def _trained(
    run_dir: Path,
    method: mg.fewshot.Method,
    settings: dict[str, Any],
    image: tuple[int, ...],
    is_best: bool,
) -> mg.State:
    def start(key: jax.Array) -> tuple[mg.State, ArrayTree]:
        params = classify.init(
            settings["network"], settings["method"], image, settings["ways"], key
        )
        state = mg.Learner(method.loss, optax.adam(1.0)).init(method.init(params)[0])
        return state, state.params

    state, average = mg.load(run_dir, jax.eval_shape(start, jax.random.key(0)), best=is_best)
    return state.replace(params=average)
