"""`jax.jacrev` of `unroll`, driven from the host."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from metagrad._checks import PyTree, require_function
from metagrad._core.loop.feeds import Feed
from metagrad._core.loop.loop import Leaves, Loop, Step, prepare
from metagrad._debugging import filtered
from metagrad._drivers.replay import budget
from metagrad._drivers.replay.pieces import Pieces, require_queries, trace_pieces
from metagrad._drivers.replay.programs import Programs
from metagrad._drivers.replay.rows import Rows
from metagrad._drivers.replay.run import Options, Run
from metagrad._drivers.replay.shelves import InMemory, OnDisk
from metagrad._jaxpr.arrays import row_shapes
from metagrad._phases import announcing
from metagrad._store.arrays import spans_hosts
from metagrad._store.hosts import Hosts
from metagrad._store.identity import Identity, types_of
from metagrad._store.manifest import REPLAY
from metagrad._store.store import Saving


@filtered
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
    check_finite: bool = True,
    settings: Mapping[str, Any] | None = None,
    assume_same: bool = False,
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
        check_finite: Raise if the result holds a NaN or an infinity.
        settings: As for `fit`.
        assume_same: As for `fit`.

    Returns:
        The measurement and its gradient, whose leaves have a leading axis if it is a vector.

    Raises:
        FloatingPointError: The result is not finite. The run is made again to name the step.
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
    options = Options(checkpoints, progress, group, check_finite)
    saving = Saving(directory, settings, assume_same)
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

    feed = rows.template

    def outline(meta: PyTree, state: PyTree, row: PyTree, *query: PyTree) -> PyTree:
        step, first = make(meta)
        return first, step(state, feed.load(row) if feed.load else row)[0], measure(state, *query)

    def identity() -> Identity:
        row = feed.shared if feed.xs is None else row_shapes(feed.xs)
        query = () if queries is None else (row_shapes(queries),)
        exact = {"`meta`": meta, "`queries`": queries}
        return Identity(outline, meta, pieces.state_types, row, *query, exact=exact)

    with announcing(options.progress):
        pieces = trace_pieces(
            begin, lambda _, *args: measure(*args), meta, rows.template.xs, queries
        )
        return run_pieces(pieces, meta, rows, queries, options, saving, identity)


def run_pieces(
    pieces: Pieces,
    meta: PyTree,
    rows: Rows,
    queries: PyTree,
    options: Options,
    saving: Saving,
    identity: Callable[[], Identity],
) -> tuple[jax.Array, PyTree]:
    """`replay`, for a run that has been traced."""
    programs = Programs(pieces, meta, queries)
    if rows.steps:
        programs.compile_advance(rows.example)
    is_spread = any(map(spans_hosts, [*programs.shared, *programs.carry_types]))
    hosts = Hosts("replay", shared=saving.path is not None or is_spread)
    sizes = np.array([rows.steps, options.slots or 0, options.group or 0])
    given = sizes, meta, queries, rows.template, pieces.begin, pieces.measure
    hosts.require_same(given, "states, data or options")
    if saving.path is None:
        return Run(programs, rows, InMemory(hosts), options).finished(meta)
    facts = {
        "sizes": [
            ["the number of steps", rows.steps],
            *types_of(pieces.measure.outputs, "the measurement"),
            *types_of(queries, "queries"),
        ],
        "state": types_of(pieces.state_types, "state"),
        "meta": types_of(meta, "meta"),
    }
    with saving.opened(REPLAY, hosts, identity(), **facts) as store:
        run = Run(programs, rows, OnDisk(store), options)
        if not (store.is_doubted and run.is_finished):
            return run.finished(meta)
        store.announce_doubt("the result")
        options.slots = None  # they were meant for a disk
        again = Run(programs, rows, InMemory(hosts), options).finished(meta)
        store.require_same("feed", rows.checksums(), "the feed holds other values")
        store.confirm(run.result(meta), again, "the result")
        store.adopt()
        return again
