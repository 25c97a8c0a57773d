"""A model that is ready to train, and its training on some rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from metagrad._checks import PyTree
from metagrad._core.learner.learner import Learner
from metagrad._core.loop.feeds import each
from metagrad._core.loop.unroll import unroll
from metagrad._core.state import State
from metagrad._finetuning import objectives, packing
from metagrad._finetuning.recipe import Descent, Recipe


@dataclasses.dataclass(frozen=True)
class Setup:
    """All of a fine-tuning that stays when its rows change."""

    network: objectives.Network
    descent: Descent
    epochs: int | None
    batch_size: int | None
    seed: int
    token_bytes: int  # in a meta-gradient
    has_own_factors: bool
    last_layer: str
    curvature: Callable[[int], float] | None  # of a new head that is centred, by the batch size

    def trainable(self, params: PyTree) -> PyTree:
        """Two factors that learn amplify each other, and so a small change of the data."""
        if not self.has_own_factors:
            return params
        return jax.tree.map_with_path(
            lambda path, x: jax.lax.stop_gradient(x) if path[-1].key == "down" else x, params
        )


class Training:
    """Rows dealt into steps. `can_pack(tokens)` says if rows up to that one may share a line."""

    def __init__(
        self, setup: Setup, rows: objectives.Rows, can_pack: Callable[[np.ndarray], bool]
    ) -> None:
        self._setup, descent = setup, setup.descent
        used, row_bytes = rows["mask"].any(1), rows["mask"].shape[1] * setup.token_bytes
        recipe = Recipe.choose(int(used.sum()), row_bytes, setup.epochs, setup.batch_size)
        self.batches = recipe.order(np.flatnonzero(used), setup.seed)
        shared = setup.network, rows, self.batches, not descent.is_smooth
        self.objective = objectives.Padded(recipe.microbatches, *shared)
        self._optimizer = descent.build(recipe.steps)
        if setup.curvature:
            self.objective = objectives.Centred(recipe.microbatches, *shared)
            of_head = descent.for_head(setup.curvature(recipe.batch_size), recipe.steps)
            is_head = jax.tree.map_with_path(self._is_in_head, setup.network.net.params)
            self._optimizer = optax.partition({False: self._optimizer, True: of_head}, is_head)
        elif not setup.network.labels and (
            packed := packing.plan(can_pack, rows, self.batches, row_bytes)
        ):
            recipe = dataclasses.replace(recipe, microbatches=packed.parts)
            self.objective = objectives.Packed(packed.lines, packed.lengths, packed.parts, *shared)
        self.recipe = recipe

    def run(self, start: PyTree, weights: jax.Array) -> PyTree:
        """The parameters after training."""
        setup, (load, on_batch) = self._setup, self.objective.steps(weights)
        learner = Learner(
            lambda params, batch, ctx: on_batch(setup.trainable(params), batch),
            setup.descent.clipped(self._optimizer),
            microbatches=1 if setup.curvature else self.recipe.microbatches,
        )

        def step(state: State, batch: PyTree) -> tuple[State, None]:
            # With micro-batches, the loss's value would cost a forward pass of its own.
            return learner.step(state, batch)[0], None

        params = unroll(step, learner.init(start), each(self.objective.feed, load))[0].params
        return self.objective.finished(params, weights)

    def _is_in_head(self, path: tuple[Any, ...], _: Any) -> bool:
        return ".".join(entry.key for entry in path).startswith(f"{self._setup.last_layer}.")
