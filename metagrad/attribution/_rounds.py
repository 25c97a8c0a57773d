"""Meta-gradients at one set of weights after another, from one compilation."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import PyTree, local_path, real_scalar
from metagrad._drivers.replay.run import Options
from metagrad._jaxpr.program import Program, compiled
from metagrad._phases import announce, announcing
from metagrad._store.store import Saving
from metagrad.attribution._problem import NOTHING_TO_REPLAY, Problem, Train


class Rounds:
    """With a `directory`, each round is a replay in a folder of its own."""

    def __init__(
        self,
        train: Train,
        measure: Callable[[PyTree], ArrayLike],
        examples: int,
        directory: str | os.PathLike[str] | None,
        progress: bool,
        settings: Mapping[str, Any] | None,
        assume_same: bool,
    ) -> None:
        self._train, self._examples = train, examples
        self._measure = lambda model: real_scalar(measure(model), "measure")
        self._folder = None if directory is None else local_path(directory, "directory")
        self._options, self._saved = (
            Options("auto", progress, "auto", True),
            (settings, assume_same),
        )
        self._whole: Program | None = None

    def at(self, weights: ArrayLike, number: int, total: int) -> tuple[float, np.ndarray]:
        """The measurement, and its slope by the logarithm of each weight."""
        now = jnp.asarray(weights, float)
        with announcing(self._options.progress):
            announce(f"Round {number} of {total}")
            value, slopes = (
                self._whole_at(now) if self._folder is None else self._replay(now, number)
            )
        if not (np.isfinite(value) and np.isfinite(slopes).all()):
            raise FloatingPointError(
                f"The meta-gradient of round {number} is not finite. Lower the learning rate; "
                "`diagnostics.trajectory` finds where a NaN began."
            )
        return float(value), np.asarray(slopes)

    def _whole_at(self, now: jax.Array) -> tuple[jax.Array, jax.Array]:
        self._whole = self._whole or Problem(self._train, self._measure, self._examples, None).whole
        return compiled(_value_and_slopes, self._whole)(self._whole, now)

    def _replay(self, now: jax.Array, number: int) -> tuple[jax.Array, jax.Array]:
        assert self._folder is not None
        problem = Problem(lambda x: self._train(x * now), self._measure, self._examples, None)
        saving = Saving(self._folder / f"round-{number}", *self._saved)
        if (found := problem.replayed(self._options, saving)) is None:
            raise ValueError(NOTHING_TO_REPLAY)
        return found


def _value_and_slopes(whole: Program, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    value, slopes = jax.value_and_grad(whole)(weights)
    return value, weights * slopes
