"""What `fit` keeps in its store: the latest state and the best, the outputs, and the history."""

import json
from typing import Any

import jax
import numpy as np

from metagrad._core.loop.loop import Leaves
from metagrad._drivers.batches import Streamed
from metagrad._drivers.fit import history
from metagrad._drivers.fit.blocks import Blocks
from metagrad._store import files
from metagrad._store.arrays import as_bytes, on_host, placed_like, plain
from metagrad._store.store import Store

_UNSAVED = {"step": 0, "seconds": 0.0, "best": {}, "is_stopped": False}


class Directory:
    """The saves of one run."""

    def __init__(self, store: Store, blocks: Blocks) -> None:
        self.store, self._blocks = store, blocks
        self.reported = 0  # the step of the history's last line

    @property
    def saved(self) -> dict[str, Any]:
        """The `step`, `seconds`, `best` and `is_stopped` of the last save."""
        return {name: self.store.saved.get(name, value) for name, value in _UNSAVED.items()}

    def read(self, rows: list[np.ndarray]) -> Leaves:
        """Return the saved carry, and read the outputs so far into `rows`."""
        store, batches, step = self.store, self._blocks.batches, self.saved["step"]
        if not step:
            return self._blocks.initial
        if step > self._blocks.steps:
            raise ValueError(
                f"The run in {store.path} has taken {step} steps, but only {self._blocks.steps} "
                "are asked for. Ask for at least as many, or choose another directory. It was "
                "left untouched."
            )
        carry = self.carry_at(step)
        for index, leaf in enumerate(rows):
            with (store.path / _outputs_name(index)).open("rb") as file:
                file.readinto(as_bytes(leaf[:step]))
        if not isinstance(batches, Streamed):
            store.require_same("feed", batches.checksums(step), "the feed holds other values")
        if store.is_doubted:
            store.announce_doubt(f"the {step} steps", is_possible=batches.repeatable)
            self._confirm(carry, [leaf[:step] for leaf in rows])
        hint = "seed it, or use `replay=False` throughout"
        store.require_same("feed", batches.checksums(step), f"the stream has other values ({hint})")
        return carry

    def _confirm(self, saved: Leaves, rows: list[np.ndarray]) -> None:
        blocks, step = self._blocks, self.saved["step"]
        carry, done, again = blocks.initial, 0, [leaf.copy() for leaf in rows]
        while done < step:
            count = min(done + 1, blocks.capacity, step - done)
            blocks.batches.fetch(done, count)
            block = blocks.run(carry, done, count, keeps=False)
            for leaf, new in zip(again, block.rows, strict=True):
                leaf[done : done + count] = new
            carry, done = block.carry, done + count
            if done == step or done.bit_length() > (done - count).bit_length():  # to refuse early
                self.store.confirm(blocks.outputs(rows), blocks.outputs(again), "outputs")
        self.store.confirm(blocks.state(saved), blocks.state(carry), "state")

    def carry_at(self, step: int) -> Leaves:
        """The latest carry or the best."""
        blocks = self._blocks
        like = jax.tree.leaves(plain(blocks.state(blocks.initial)))
        arrays = files.read_arrays(self.store.path / state_name(step), like)
        return jax.tree.map(placed_like, blocks.carry_of(arrays), blocks.initial)

    def take_over(self, **progress: Any) -> None:
        """Go on from the last save, which is known to be of this run."""
        store, step = self.store, self.saved["step"]
        store.adopt(feed=self._blocks.batches.checksums(step) if step else [], **progress)
        store.tidy([history.NAME])
        with store.writing() as is_mine:
            if is_mine:
                committed = store.files.get(history.NAME, files.EMPTY)[0]
                self.reported = history.cut(store.path / history.NAME, committed, step)
        self.reported = int(store.hosts.gather(self.reported)[0, 0])

    def save(self, step: int, carry: Leaves, rows: list[np.ndarray], seconds: float) -> None:
        """Commit the state after `step` steps, and the outputs up to there."""
        store, saved = self.store, self.saved
        if step == saved["step"]:
            return
        arrays = list(map(on_host, jax.tree.leaves(plain(self._blocks.state(carry)))))
        with store.writing() as is_mine:
            if is_mine:
                files.write_arrays(store.path / state_name(step), arrays)
        for index, leaf in enumerate(rows):
            store.append(_outputs_name(index), as_bytes(leaf[saved["step"] : step]))
        feed = self._blocks.batches.checksums(step)
        self.mark(step=step, seconds=seconds, feed=feed, is_stopped=False)

    def mark(self, **progress: Any) -> None:
        """Commit all that is written, and drop the states that are neither latest nor best."""
        path, saved = self.store.path, self.saved | progress
        steps = {saved["step"], saved["best"].get("step", saved["step"])}
        kept = [x for x in self.store.entries() if not x.is_dir()]
        kept += [x for step in steps for x in (path / state_name(step)).rglob("*") if x.is_file()]
        self.store.commit([x.relative_to(path).as_posix() for x in sorted(kept)], **saved)

    def report(self, figures: dict[str, Any]) -> None:
        """Add a line to the history."""
        self.store.append(history.NAME, f"{json.dumps(figures)}\n".encode())
        self.reported = figures["step"]


def state_name(step: int) -> str:
    """The folder that holds the state after so many steps."""
    return f"state-{step}"


def _outputs_name(index: int) -> str:
    return f"outputs-{index}.bin"
