"""`jax.jacrev` of `unroll`, driven from the host."""

import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, local_path, require_function, spell_bytes
from metagrad._core.loop.feeds import Feed
from metagrad._core.loop.loop import Leaves, Loop, Step, prepare
from metagrad._jaxpr.memory import return_freed_memory
from metagrad._training import console, identity, records
from metagrad._training.arrays import checksum, spans_hosts
from metagrad._training.hosts import Hosts
from metagrad._training.manifest import another_run
from metagrad._training.replay import budget
from metagrad._training.replay.passes import Passes, gradient_name
from metagrad._training.replay.pieces import Pieces, backward_passes, require_queries, trace_pieces
from metagrad._training.replay.programs import Programs
from metagrad._training.replay.rows import Rows
from metagrad._training.replay.shelves import BATCHES, DIGESTS, InMemory, OnDisk, ReplayManifest

# A save comes once this many times its own cost has passed since the last, but at most so often.
_WORK_PER_SAVE = 30
_LEAST_SECONDS = 1.0
_GUESSED_BYTES_PER_SECOND = 5e8


def replay(
    make: Callable[[PyTree], tuple[Step[Any], PyTree]],
    meta: PyTree,
    feed: Feed,
    measure: Callable[..., jax.typing.ArrayLike],
    *,
    directory: str | os.PathLike[str] | None = None,
    checkpoints: budget.Budget = "auto",
    progress: bool = True,
    queries: PyTree = None,
    group: budget.Budget = "auto",
) -> tuple[jax.Array, PyTree]:
    """The value and `jax.jacrev` of `lambda meta: measure(unroll(*make(meta), feed)[0])`.

    The device holds a few states, however long the run, and all measurements share one training.
    It cannot be traced by JAX. Under `jax.distributed`, all processes make the same call.

    Args:
        make: `make(meta) -> (step, state)`, such as `(learner.step, learner.init(params))`.
        meta: The floating-point arrays to differentiate by.
        feed: From `repeat`, `each` or `stream`. A stream is read once, and its batches are stored.
        measure: `measure(final_state)`, a scalar or a vector.
        directory: Where to store states, in place of the host's memory. The same call resumes from
            there, in either pass. Only the result stays once it has ended.
        checkpoints: How many states to store. The others are recomputed, to the same answer.
            `"auto"` takes what fits into the free memory or disk.
        progress: Say what was chosen and show a bar for each pass, on standard error.
        queries: Arrays with a row per measurement, for a scalar `measure(final_state, row)`. That
            is the same as a vector of all rows, but each gradient reads its own row alone.
        group: How many measurements go back through a step together. `"auto"` takes what fits.

    Returns:
        The measurement and its gradient, whose leaves have a leading axis if it is a vector.

    Raises:
        RuntimeError: A step gave another state when it was recomputed.
        ValueError: `directory` is damaged or holds another run. It is left untouched.
        OSError: The disk is too small, which is checked before training, or it filled up.

    >>> import metagrad as mg, optax
    >>> def make(rate):
    ...     learner = mg.Learner(lambda w, target, ctx: (w - target) ** 2, optax.sgd(rate))
    ...     return learner.step, learner.init(0.0)
    >>> value, slope = replay(make, 0.25, mg.repeat(1.0, 2), lambda state: state.params)
    >>> float(value), float(slope)
    (0.75, 2.0)
    """
    require_function(make, "make", "make(meta) -> (step, state)")
    require_function(measure, "measure", "measure(final_state)")
    options = Options(directory, checkpoints, progress, group)
    require_queries(queries)
    rows = Rows(feed)

    def begin(meta: PyTree) -> tuple[Loop, Leaves]:
        made = make(meta)
        if not isinstance(made, tuple | list) or len(made) != 2:
            raise TypeError(
                f"`make` returned a {type(made).__name__}, but it must return a pair. "
                "Return `(learner.step, learner.init(params))`."
            )
        return prepare(*made, rows.template, "off", None, None)

    pieces = trace_pieces(begin, lambda _, *args: measure(*args), meta, rows.template.xs, queries)
    return run_pieces(pieces, meta, rows, queries, options)


class Options:
    """The checked options of `replay`."""

    def __init__(
        self, directory: Any, checkpoints: budget.Budget, progress: bool, group: budget.Budget
    ) -> None:
        self.path = None if directory is None else local_path(directory, "directory")
        self.slots = budget.checked(checkpoints, "checkpoints")
        self.group = budget.checked(group, "group")
        self.progress = progress and jax.process_index() == 0


def run_pieces(
    pieces: Pieces, meta: PyTree, rows: Rows, queries: PyTree, options: Options
) -> tuple[jax.Array, PyTree]:
    """`replay`, for a run that has been traced."""
    programs = Programs(pieces, meta, queries)
    if rows.steps:
        programs.compile_advance(rows.example)
    is_spread = any(map(spans_hosts, [*programs.shared, *programs.carry_types]))
    hosts = Hosts("replay", shared=options.path is not None or is_spread)
    if hosts.are_several:
        sizes = np.array([rows.steps, options.slots or 0, options.group or 0])
        given = jax.tree.leaves((sizes, meta, queries, rows.template, pieces.begin, pieces.measure))
        hosts.require_same(checksum(given), "states, data or options")
    with contextlib.ExitStack() as stack:
        shelf: InMemory | OnDisk = InMemory(hosts)
        if options.path is not None:
            stack.enter_context(hosts.holding(options.path))
            shelf = OnDisk(options.path, hosts)
        run = _Run(programs, rows, shelf, options)
        if isinstance(shelf, OnDisk):
            run.open(shelf, _identity(pieces, meta, queries, rows))
        if not run.is_finished:
            run.prepare()
            run.finish()
        return run.result(meta)


class _Run:
    """A replay's passes, with the saves and the bars around them."""

    def __init__(
        self, programs: Programs, rows: Rows, shelf: InMemory | OnDisk, options: Options
    ) -> None:
        self._programs, self._rows, self._shelf, self._options = programs, rows, shelf, options
        self._passes = Passes(programs, rows, shelf)
        self._identity: dict[str, Any] = {}
        self._group = options.group

    @property
    def is_finished(self) -> bool:
        return max(self._passes.remaining, default=1) == 0

    def open(self, shelf: OnDisk, current: dict[str, Any]) -> None:
        """Take up what the directory holds, if it is this run."""
        self._identity = current
        if (saved := shelf.open()) is None:
            return
        for field in ("sizes", "state", "meta"):
            if saved.identity[field] != current[field]:
                change = identity.first_change(saved.identity[field], current[field], field)
                raise another_run(shelf.path, change)
        self._rows.count = saved.batches
        values = saved.identity["values"] | {"the feed": saved.feed}
        for name, now in (current["values"] | {"the feed": self._rows.checksums()}).items():
            if values[name] != now:
                raise another_run(shelf.path, f"{name} holds other values")
        identity.require_same_programs(shelf.path, saved.identity["programs"], current["programs"])
        self._passes.resume(saved, shelf)
        if min(saved.remaining) <= self._rows.steps:
            self._group = saved.group
        else:
            self._passes.remaining = []  # no group has begun, so they may be formed anew
        shelf.tidy([] if self.is_finished else self._passes.state_names())

    def prepare(self) -> None:
        """Compile the backward pass and check the space, before any training."""
        programs, rows, shelf, passes = self._programs, self._rows, self._shelf, self._passes
        working = budget.compile_groups(programs, rows, shelf.hosts, self._group)
        return_freed_memory()
        passes.slots, size = budget.choose_slots(
            programs, rows, shelf, self._options.slots, working
        )
        self._group, count = programs.group, math.prod(programs.shape)
        passes.remaining = passes.remaining or [rows.steps + 1] * -(-count // programs.group)
        if self._options.progress:
            state = spell_bytes(records.size(programs.carry_types))
            place = f"in {shelf.path}" if isinstance(shelf, OnDisk) else "in the host's memory"
            groups = f", for {count} measurements in groups of {programs.group}" * (count > 1)
            print(
                f"Replaying {rows.steps} steps with checkpoints={passes.slots}: states of {state}, "
                f"up to {spell_bytes(size)} {place}, and {spell_bytes(working)} on the "
                f"device{groups}.",
                file=sys.stderr,
            )

    def finish(self) -> None:
        """Run both passes."""
        shelf, interrupted = self._shelf, threading.Event()
        with contextlib.ExitStack() as stack:
            show = stack.enter_context(contextlib.closing(_Bars(self._options.progress)))
            if isinstance(shelf, OnDisk):
                stack.enter_context(console.deferred_interrupt(interrupted))
                self._save()
            size = self._programs.group * self._programs.cotangent_bytes()
            size += records.size(self._programs.carry_types)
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
            shelf.drop(BATCHES)
            shelf.drop(DIGESTS)
            self._passes.stored, self._passes.latest = [], None
            self._save()
            if isinstance(shelf, OnDisk):
                shelf.tidy([])

    def _save(self) -> None:
        shelf, passes = self._shelf, self._passes
        if not isinstance(shelf, OnDisk):
            return
        before = passes.state_names()[-1]
        passes.put_down()
        shelf.commit(
            ReplayManifest(
                identity=self._identity,
                feed=self._rows.checksums(),
                batches=self._rows.count,
                stored=list(passes.stored),
                latest=passes.latest,
                group=self._programs.group,
                remaining=list(passes.remaining),
            )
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


def _identity(pieces: Pieces, meta: PyTree, queries: PyTree, rows: Rows) -> dict[str, Any]:
    measured = identity.of_types(pieces.measure.outputs, "the measurement")
    programs = identity.of_programs(pieces.begin, pieces.step, pieces.measure)
    backward = backward_passes(pieces, meta, rows.template.xs, queries)
    return {
        "sizes": [
            ["the number of steps", rows.steps],
            *measured,
            *identity.of_types(queries, "queries"),
        ],
        "state": identity.of_types(pieces.state_types, "state"),
        "meta": identity.of_types(meta, "meta"),
        "values": {"`meta`": identity.of_values(meta), "`queries`": identity.of_values(queries)},
        "programs": programs | {"derivatives": identity.of_derivatives(*backward)},
    }
