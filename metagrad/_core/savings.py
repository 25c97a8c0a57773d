"""Estimate what `replay`, `microbatches` and `models.attention` would save, for `plan`.

XLA reports one total. Loops and steps note their sizes as they are traced, which splits it up.
"""

import dataclasses
import json
from contextlib import AbstractContextManager
from typing import Self

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree, spell_bytes
from metagrad._jaxpr.costs import share_of_scores
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import Program

QUERY_BLOCK = 128  # of `models.attention`: enough for fast products
_STATES_IN_HAND = 4  # a state, the next, and their cotangents
_MOST_LISTED_PARTS = 16
_LEAST_SAVING, _LEAST_BYTES = 0.2, 10**6  # that is worth a line


def noted_loop(stored: int, state_bytes: int) -> AbstractContextManager[None]:
    """Label a loop with how many states its backward pass stores."""
    return noted(f"loop {stored} {state_bytes}", "size")


def noted_step(loss: Program, batch: PyTree, parts: int) -> AbstractContextManager[None]:
    """Label a step with the size of its batch, and of its attention."""
    sizes = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    size = sizes.pop() if len(sizes) == 1 else ()
    examples = size[0] if size and isinstance(size[0], int) else 1
    share, length = share_of_scores(loss)
    return noted(f"step {examples} {parts} {share:.4f} {length}", "size")


@dataclasses.dataclass(frozen=True)
class Shares:
    """A program's working memory, by what it grows with."""

    stored: int = 0  # the states that loops keep for later
    states: int = 0  # those in hand
    activations: int = 0
    examples: int = 1  # in a batch
    parts: int = 1  # that it is cut into now
    scores: float = 0.0  # attention's share of the activations
    length: int = 0

    @classmethod
    def of(cls, working: int, notes: tuple[str, ...]) -> Self:
        """From XLA's total and the labels in the program."""
        rows = [(kind, [*map(json.loads, rest)]) for kind, *rest in map(str.split, notes)]
        loops, steps = ([row for kind, row in rows if kind == name] for name in ("loop", "step"))
        count, size = max(loops, key=lambda loop: loop[0] * loop[1], default=(0, 0))
        # A loop that is not differentiated stores nothing.
        stored = count * size if count * size <= working else 0
        states = min(_STATES_IN_HAND * size, working - stored)
        return cls(stored, states, working - stored - states, *max(steps, default=()))

    def savings(self) -> tuple[str, ...]:
        """A sentence for each change that would save much."""
        parts = min(self.examples, self.parts * _MOST_LISTED_PARTS)
        changes = [(True, False, self.parts), (False, True, self.parts), (False, False, parts)]
        now = self._needed(False, False, self.parts)
        return tuple(
            f"with {self._spell(*change)}: about {spell_bytes(self._needed(*change))} working"
            for change in changes
            if now - self._needed(*change) >= max(_LEAST_SAVING * now, _LEAST_BYTES)
        )

    def remedy(self, room: float) -> str | None:
        """The fewest changes that should fit, with the fewest parts."""
        doublings = range((self.examples // self.parts).bit_length() + 1)
        counts = [max(self.parts, min(self.examples, self.parts << n)) for n in doublings]
        changes = [(r, b, n) for n in counts for r in (False, True) for b in (False, True)]
        changes.sort(key=lambda change: change[0] + change[1] + (change[2] > self.parts))
        return next((self._spell(*c) for c in changes if self._needed(*c) <= room), None)

    def _needed(self, replayed: bool, in_blocks: bool, parts: int) -> float:
        gone = self.scores * (1 - QUERY_BLOCK / max(self.length, QUERY_BLOCK)) * in_blocks
        activations = self.activations * (1 - gone) * self.parts / max(parts, self.parts)
        return self.states + self.stored * (not replayed) + activations

    def _spell(self, replayed: bool, in_blocks: bool, parts: int) -> str:
        names = ["`replay`"] * replayed + ["`models.attention`"] * in_blocks
        return " and ".join(names + [f"`microbatches={parts}`"] * (parts > self.parts))
