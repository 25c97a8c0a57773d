"""Meta-train with Adam, and keep a running average of the meta-parameters."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from chex import ArrayTree

import metagrad as mg
from metagrad import data, fewshot
from metagrad._cli.out import require_own
from metagrad._cli.recipes import Recipe

_WATCHED_EPISODES = 512


@dataclasses.dataclass(frozen=True)
class Run:
    """The flags that every command has, beside its recipe."""

    steps: int | None
    seed: int
    out: Path
    save_every: int
    episodes: int
    assume_same: bool


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A method, its first parameters, and its tasks."""

    method: fewshot.Method
    init: Callable[[jax.Array], ArrayTree]
    sample: Callable[[jax.Array], data.Task]
    sample_unseen: Callable[[jax.Array, int], data.Task]  # a key, and how many tasks

    def training(
        self, optimizer: optax.GradientTransformation, steps: int, seed: int
    ) -> tuple[Callable[..., Any], tuple[mg.State, ArrayTree], mg.Feed]:
        """The arguments of `fit`. Its state is the outer Learner's, and the averaged parameters."""
        init_key, train_key, _ = jax.random.split(jax.random.key(seed), 3)
        outer = mg.Learner(self.method.loss, optimizer)

        # Averaging about the last tenth of the run does what a decaying rate would, and needs no
        # end to be fixed, so a finished run can be extended.
        def step(both: tuple[mg.State, ArrayTree], tasks: data.Task) -> tuple[ArrayTree, mg.Info]:
            state, info = outer.step(both[0], tasks)
            share = jnp.asarray(10 / (state.step + 9), float)
            return (state, optax.incremental_update(state.params, both[1], share)), info

        start = outer.init(self.method.init(self.init(init_key))[0])
        return step, (start, start.params), mg.each(jax.random.split(train_key, steps), self.sample)

    def held_out(self, episodes: int, seed: int) -> mg.Feed:
        """Exactly `episodes` unseen tasks, in small batches."""
        size = next(n for n in range(32, 0, -1) if episodes % n == 0)
        keys = jax.random.split(jax.random.split(jax.random.key(seed), 3)[2], episodes // size)
        return mg.each(keys, lambda key: self.sample_unseen(key, size))


def best_step(folder: Path) -> int | None:
    """The step of the best state of the run in `folder`, if it keeps one."""
    if not mg.settings_of(folder):
        return None
    return json.loads((folder.expanduser() / "run.json").read_bytes()).get("best", {}).get("step")


def meta_train(
    experiment: Experiment,
    recipe: Recipe,
    run: Run,
    default_steps: int,
    settings: dict[str, Any],
    *,
    keeps_best: bool = False,
) -> tuple[mg.State, jax.Array]:
    """Return the state with the averaged meta-parameters, and the loss at every step."""
    trained_by = {k: v for k, v in recipe.settings().items() if k != "test_steps"}
    own_defaults = {k: v for k, v in mg.settings_of(run.out).items() if k == "defaults"}
    watching: dict[str, Any] = {}
    if keeps_best:
        feed = experiment.held_out(min(run.episodes, _WATCHED_EPISODES), run.seed + 1)

        def validate(steps_done: int, both: tuple[mg.State, ArrayTree], _: Any) -> dict[str, float]:
            averaged = both[0].replace(params=both[1])
            score = fewshot.evaluate(experiment.method, averaged, feed, steps=recipe.test_steps)
            return {"validation_error": 1 - (score.accuracy or 0)}

        watching = {"callback": validate, "best": "validation_error"}
    (state, average), history = mg.fit(
        *experiment.training(optax.adam(recipe.outer_rate), run.steps or default_steps, run.seed),
        directory=run.out,
        save_every=run.save_every,
        settings=settings | trained_by | own_defaults | {"seed": run.seed},
        assume_same=run.assume_same,
        **watching,
    )
    require_own(run.out, settings["command"])
    return state.replace(params=average), history.loss
