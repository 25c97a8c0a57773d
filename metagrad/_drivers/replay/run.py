"""A replay's passes, with the saves and the progress bars around them."""

import contextlib
import dataclasses
import math
import sys
import threading
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, describe, spell_bytes
from metagrad._drivers import console
from metagrad._drivers.replay import budget
from metagrad._drivers.replay.passes import NotFinite, Passes, RoundsOtherwise, gradient_name
from metagrad._drivers.replay.pieces import layout_of
from metagrad._drivers.replay.programs import Programs
from metagrad._drivers.replay.rows import Rows
from metagrad._drivers.replay.shelves import BATCHES, InMemory, OnDisk
from metagrad._jaxpr.memory import expect_to_fill, return_freed_memory

# A save comes once this many times its own cost has passed since the last, but at most so often.
_WORK_PER_SAVE = 30
_LEAST_SECONDS = 1.0
_GUESSED_BYTES_PER_SECOND = 5e8


class Options:
    """The checked options of `replay`."""

    def __init__(
        self, checkpoints: budget.Budget, progress: bool, group: budget.Budget, check_finite: bool
    ) -> None:
        self.slots = budget.checked(checkpoints, "checkpoints")
        self.group = budget.checked(group, "group")
        self.progress = progress and jax.process_index() == 0
        self.check_finite = check_finite


class Run:
    """A replay, from wherever its shelf says that it is."""

    def __init__(
        self, programs: Programs, rows: Rows, shelf: InMemory | OnDisk, options: Options
    ) -> None:
        self._programs, self._rows, self._shelf, self._options = programs, rows, shelf, options
        self._passes = Passes(programs, rows, shelf, options.check_finite)
        self._group = options.group
        self._notes: dict[str, Any] = {}  # more fields for the manifest
        if isinstance(shelf, OnDisk):
            self._layout = layout_of(programs.pieces, programs.live)
            self._carry = list(map(describe, programs.carry_types))
            if saved := shelf.store.saved:
                self._passes.resume(saved, shelf)
                self._group = saved["group"]

    @property
    def is_finished(self) -> bool:
        """Whether every group has its gradient."""
        return max(self._passes.remaining, default=1) == 0

    def finished(self, meta: PyTree) -> tuple[jax.Array, PyTree]:
        """Do all that remains, and return the result."""
        if isinstance(self._shelf, OnDisk):
            self._take_over(self._shelf)
        if not self.is_finished:
            self._prepare()
            self._run()
        return self.result(meta)

    def _take_over(self, shelf: OnDisk) -> None:
        store, passes, rows = shelf.store, self._passes, self._rows
        if not store.saved:
            return store.tidy()
        rows.count = store.saved["batches"]
        store.require_same("feed", rows.checksums(), "the feed holds other values")
        if store.saved["carry"] != self._carry and not (
            store.saved["carry"] is None and not self._programs.pieces.has_stacks
        ):
            passes.forget_states()  # which were laid out otherwise
        if store.is_doubted:
            store.announce_doubt("the stored states")
            passes.confirm(shelf)
            # Equal states do not show that the derivatives were taken by the same rules.
            for group in range(len(passes.remaining)):
                shelf.durable.discard(gradient_name(group))
            passes.remaining = [1] * len(passes.remaining)
            passes.turn_back()
            self._save()
        elif store.saved["layout"] != self._layout:
            passes.turn_back()
        store.adopt(feed=rows.checksums())
        store.tidy(passes.state_names() if self._needs_states() else [])
        if (
            min(passes.remaining, default=0) > rows.steps
        ):  # none has begun, so they may be formed anew
            passes.remaining, self._group = [], self._options.group

    def _prepare(self) -> None:
        """Compile the backward pass and check the space, before any training."""
        programs, rows, shelf, passes = self._programs, self._rows, self._shelf, self._passes
        working = budget.compile_groups(programs, rows, shelf.hosts, self._group)
        return_freed_memory()
        passes.slots, size = budget.choose_slots(
            programs, rows, shelf, self._options.slots, working
        )
        if programs.device.platform == "cpu" and isinstance(shelf, InMemory):
            expect_to_fill(working + size)
        self._group, count = programs.group, math.prod(programs.shape)
        passes.remaining = passes.remaining or [rows.steps + 1] * -(-count // programs.group)
        if self._options.progress:
            state = spell_bytes(programs.state_bytes)
            place = f"in {shelf.path}" if isinstance(shelf, OnDisk) else "in the host's memory"
            groups = f", for {count} measurements in groups of {programs.group}" * (count > 1)
            print(
                f"Replaying {rows.steps} steps with checkpoints={passes.slots}: states of {state}, "
                f"up to {spell_bytes(size)} {place}, and {spell_bytes(working)} on the "
                f"device{groups}.",
                file=sys.stderr,
            )

    def _run(self) -> None:
        passes, shelf = self._passes, self._shelf
        while not self.is_finished:
            try:
                self._run_passes()
            except (RoundsOtherwise, NotFinite) as event:
                passes.traces_faults = isinstance(event, NotFinite)
                why = "to find where a value stops being finite"
                if not passes.traces_faults:
                    why = "since the stored states were rounded otherwise than they are now"
                if self._options.progress:
                    print(f"Training again, {why}.", file=sys.stderr)
                passes.forget_states()
            except FloatingPointError:
                self._give_up()
                raise
        if not self._needs_states():
            shelf.drop(BATCHES)
            passes.forget_states()
        self._save()
        return_freed_memory()

    def _needs_states(self) -> bool:
        return not self.is_finished

    def _give_up(self) -> None:
        if isinstance(self._shelf, OnDisk):
            self._shelf.store.clear()

    def _run_passes(self) -> None:
        shelf, interrupted = self._shelf, threading.Event()
        with contextlib.ExitStack() as stack:
            show = stack.enter_context(contextlib.closing(_Bars(self._options.progress)))
            if isinstance(shelf, OnDisk):
                stack.enter_context(console.deferred_interrupt(interrupted))
                self._save()
            size = self._programs.group * self._programs.cotangent_bytes()
            size += self._programs.state_bytes
            due = _next_save(size / _GUESSED_BYTES_PER_SECOND)
            show(self._passes, self._rows.steps)
            try:
                for _ in self._passes.run():
                    show(self._passes, self._rows.steps)
                    flags = shelf.hosts.gather(interrupted.is_set(), time.monotonic() > due)
                    if flags.any() and not self.is_finished:
                        began = time.monotonic()
                        self._save()
                        due = _next_save(time.monotonic() - began)
                        if flags[:, 0].any():
                            raise KeyboardInterrupt
            except BaseException:
                if self._rows.has_failed:  # a fault in the user's own code should cost no training
                    self._save()
                raise

    def _save(self) -> None:
        shelf, passes = self._shelf, self._passes
        if not isinstance(shelf, OnDisk):
            return
        before = passes.state_names()[-1]
        passes.put_down()
        shelf.store.commit(
            sorted(shelf.durable),
            feed=self._rows.checksums(),  # of the batches so far
            batches=self._rows.count,
            stored=list(passes.stored),
            latest=passes.latest,
            group=self._group,
            layout=self._layout,
            carry=self._carry,
            remaining=list(passes.remaining),
            **self._notes,
        )
        if before != passes.state_names()[-1]:
            shelf.drop(before)

    def result(self, meta: PyTree) -> tuple[jax.Array, PyTree]:
        """The measurement and its gradient, from the records of all groups."""
        shape, groups = self._programs.shape, range(len(self._passes.remaining))
        likes = [self._programs.pieces.measure.outputs, *map(jax.typeof, jax.tree.leaves(meta))]
        rows = [(), *(like.shape for like in likes[1:])]
        pairs = zip(rows, likes, strict=True)
        types = [jax.ShapeDtypeStruct((self._group, *row), like.dtype) for row, like in pairs]
        records = [self._shelf.get(gradient_name(group), types) for group in groups]
        with contextlib.ExitStack() as stack:
            if len(groups) > 1:  # all of them may not fit on an accelerator
                with contextlib.suppress(RuntimeError):  # `JAX_PLATFORMS` leaves the CPU out
                    stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
            value, *leaves = (
                jnp.asarray(np.concatenate(parts)[: math.prod(shape)].reshape((*shape, *row)))
                for row, *parts in zip(rows, *records, strict=True)
            )
        return value, jax.tree.unflatten(jax.tree.structure(meta), leaves)


@dataclasses.dataclass
class _Bars:
    """A bar for the forward pass, and then one for the backward pass."""

    is_shown: bool
    _name: str = ""
    _bar: Any = None

    def __call__(self, passes: Passes, steps: int) -> None:
        if not self.is_shown:
            return
        if self._bar is None or self._name == "forward":
            self._update("forward", max(0, passes.seen - 1), steps)
        if passes.seen > steps:
            left = sum(min(count, steps) for count in passes.remaining)
            self._update(
                "backward", steps * len(passes.remaining) - left, steps * len(passes.remaining)
            )

    def _update(self, name: str, done: int, total: int) -> None:
        if name != self._name:
            self.close()
            # Recomputing comes in bursts, so the mean speed tells the time left best.
            self._name, self._bar = name, console.bar(done, total, desc=name, smoothing=0)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _next_save(seconds_per_save: float) -> float:
    return time.monotonic() + max(_LEAST_SECONDS, _WORK_PER_SAVE * seconds_per_save)
