"""A replay whose states stay on disk, so that further measurements need no training."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metagrad._checks import PyTree
from metagrad._drivers.replay.passes import gradient_name
from metagrad._drivers.replay.programs import Programs
from metagrad._drivers.replay.rows import Rows
from metagrad._drivers.replay.run import Options, Run
from metagrad._drivers.replay.shelves import OnDisk
from metagrad._jaxpr.arrays import Arrays

MODEL = "model.bin"


def answer_name(key: str) -> str:
    """The record of the gradient for the measurement with this digest."""
    return f"answer-{key}.bin"


@dataclasses.dataclass(frozen=True)
class Questions:
    """The measurements that have no answer yet."""

    keys: list[str]  # one for each query, or one for all that `measure` gives
    has_queries: bool
    model_of: Callable[[PyTree], Arrays]  # from the last state


class KeptReplay(Run):
    """It leaves a record for each answer and one of the model, and drops no state."""

    def __init__(
        self, programs: Programs, rows: Rows, shelf: OnDisk, options: Options, asked: Questions
    ) -> None:
        super().__init__(programs, rows, shelf, options)
        self._disk, self._asked = shelf, asked
        self._passes.on_trained = self._keep_model
        self._notes = {"asked": asked.keys}
        if shelf.store.saved.get("asked", asked.keys) != asked.keys:
            self._forget_groups()
        if shelf.store.is_doubted:
            shelf.durable -= {x for x in shelf.durable if x == MODEL or x.startswith("answer-")}

    def answer(self, meta: jax.Array) -> None:
        """Do all that remains, and write the answers."""
        gradient: Any = np.asarray(self.finished(meta)[1])
        rows = gradient if self._asked.has_queries else [gradient]
        for key, row in zip(self._asked.keys, rows, strict=True):
            self._disk.put(answer_name(key), [row])
        self._forget_groups()
        self._save()

    def _keep_model(self, carry: Arrays) -> None:
        programs = self._programs
        if MODEL not in self._disk.durable:
            state = programs.pieces.state_of(programs.shared, carry[: programs.own])
            self._disk.put(MODEL, self._asked.model_of(state))
        self._save()

    def _forget_groups(self) -> None:
        self._passes.turn_back()
        for group in range(len(self._passes.remaining)):
            self._disk.durable.discard(gradient_name(group))
        self._passes.remaining, self._group = [], self._options.group

    def _needs_states(self) -> bool:
        return True

    def _give_up(self) -> None:
        """A query that is not finite must not cost the others their answers."""
        if not any(name.startswith("answer-") for name in self._disk.durable):
            super()._give_up()
