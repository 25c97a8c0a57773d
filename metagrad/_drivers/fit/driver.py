"""`unroll`, driven from the host."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from metagrad._checks import PyTree, whole_number
from metagrad._core.loop.feeds import Feed
from metagrad._core.loop.loop import Carry, Step
from metagrad._core.state import Info
from metagrad._debugging import filtered
from metagrad._drivers import console
from metagrad._drivers.batches import Streamed
from metagrad._drivers.fit import history
from metagrad._drivers.fit.blocks import Blocks
from metagrad._drivers.fit.directory import Directory
from metagrad._drivers.fit.reports import Callback, Watchers
from metagrad._drivers.fit.stepping import SteppedBlocks
from metagrad._jaxpr.arrays import is_stepping
from metagrad._store.hosts import Hosts
from metagrad._store.identity import types_of
from metagrad._store.manifest import FIT
from metagrad._store.store import Saving, is_close

_BLOCK_SECONDS = 0.5  # long enough to hide a block's overhead, short enough for the bar and Ctrl-C
_MOST_GROWTH = 8
# The state before a block is kept, to find the step and the line of a NaN. Beyond this size it is
# kept only if there are several steps to tell apart.
_SMALL_BYTES = 2**27


@filtered
def fit(
    step: Step[Carry],
    state: Carry,
    feed: Feed,
    *,
    directory: str | os.PathLike[str] | None = None,
    save_every: int = 1000,
    callback: Callback | None = None,
    progress: bool = True,
    callback_every: int | None = None,
    settings: Mapping[str, Any] | None = None,
    check_finite: bool = True,
    stop: Callable[[int, PyTree], bool] | None = None,
    best: str | None = None,
    logger: Callable[[int, dict[str, Any]], object] | None = None,
    assume_same: bool = False,
) -> tuple[Carry, PyTree]:
    """Run `unroll(step, state, feed)` with a progress bar, callbacks, saving and resuming.

    It compiles once. It cannot be differentiated or jitted, so it is for the outermost loop.
    Under `jax.distributed`, every process makes the same call, and the first shows the bar.

    Args:
        step: A pure `step(state, batch) -> (state, output)`, such as `learner.step`.
        state: The state before the first step, also when resuming.
        feed: From `repeat`, `each` or `stream`. A longer one extends a saved run.
        directory: Where to save. The same call resumes from there, to bit-identical results.
        save_every: Save at each multiple of this many steps, at the end, and on Ctrl-C.
        callback: `callback(steps_done, state, outputs)`, with the outputs since the previous
            multiple of `callback_every`. Numbers that it returns go into `history.jsonl`.
        progress: Show a bar on standard error.
        callback_every: Call back and add to the history at each multiple of this many steps, and
            at the end. The default is `save_every`.
        settings: JSON values that are saved with the run and must match when it resumes.
        check_finite: Stop once the state holds a NaN, or an infinity in a leaf that began with
            none. Such a state is not saved.
        stop: `stop(steps_done, numbers)` sees what the callback returned, and ends the run by
            returning True. A saved run then stays ended for any call that has a `stop`.
        best: The name of one of those numbers. The state in which it was lowest stays in
            `directory`, for `load(directory, best=True)`.
        logger: `logger(steps_done, numbers)` gets each line of the history as a dict, in the
            first process. It needs no `directory`.
        assume_same: Resume even if the code or the data differs, or cannot be shown not to.

    Returns:
        The final state and the stacked outputs of all steps, those before a resume included.

    Raises:
        FloatingPointError: The state is not finite. It names the step, the leaf and the line.
        ValueError: `directory` is damaged or holds another run. It is left untouched.

    >>> import metagrad as mg
    >>> def show(steps_done, total, outputs):
    ...     print(steps_done, total, outputs)
    >>> feed = mg.repeat(10, 5)
    >>> _ = mg.fit(lambda total, x: (total + x, total), 0, feed, callback=show, callback_every=3)
    3 30 [ 0 10 20]
    5 50 [30 40]
    """
    save_every = whole_number(save_every, "save_every", least=1)
    if callback_every is not None:
        callback_every = whole_number(callback_every, "callback_every", least=1)
    watchers = Watchers(callback, stop, best, logger)
    if best is not None and directory is None:
        raise ValueError("`best` keeps a state in `directory`, but there is none. Pass one.")
    saving = Saving(directory, settings, assume_same)
    kind = SteppedBlocks if is_stepping() and isinstance(feed, Feed) and len(feed) else Blocks
    blocks = kind(step, state, feed, is_saved=directory is not None)
    if not len(feed):
        return blocks.state(blocks.initial), blocks.outputs(blocks.empty_rows())
    periods = save_every, callback_every or save_every
    hosts = Hosts("fit", shared=directory is not None or blocks.spans_hosts)
    stops = np.array([len(feed), *periods, bool(watchers), check_finite])
    hosts.require_same([stops, blocks.inputs], "states, data or options")
    with contextlib.ExitStack() as stack:
        store, interrupted = None, threading.Event()
        if directory is not None:
            state_types = types_of(blocks.state_types, "state")
            facts = {"state": state_types, "outputs": types_of(blocks.output_types, "outputs")}
            opened = saving.opened(FIT, hosts, blocks.identity(), **facts)
            store = Directory(stack.enter_context(opened), blocks)
        run = _Run(blocks, hosts, store, watchers, *periods, check_finite)
        if store:
            stack.enter_context(console.deferred_interrupt(interrupted))
        has_bar = progress and jax.process_index() == 0
        show = stack.enter_context(_bar(run.done, len(feed))) if has_bar else None
        run.finish(interrupted, show)
    return blocks.state(run.carry), blocks.outputs([leaf[: run.done] for leaf in run.rows])


class _Run:
    """A run in progress: how far it is, and what is due there."""

    def __init__(
        self,
        blocks: Blocks,
        hosts: Hosts,
        store: Directory | None,
        watchers: Watchers,
        save_every: int,
        report_every: int,
        check_finite: bool,
    ) -> None:
        self._blocks, self._hosts, self._store, self._watchers = blocks, hosts, store, watchers
        self._save_every, self._report_every = save_every, report_every
        self._periods = [save_every] * bool(store) + [report_every] * bool(store or watchers)
        self._check_finite = check_finite
        self._steps = blocks.steps
        self._block_steps = 1
        self._ahead = 0  # the length of the next block, if its batches were read during the last
        self._is_shown = False  # whether the callback may still hold the carry
        self._began = time.monotonic()
        self.rows = blocks.empty_rows()
        self.carry, self.done = blocks.initial, 0
        self._is_stopped = False
        self._is_small = sum(x.nbytes for x in jax.tree.leaves(self.carry)) <= _SMALL_BYTES
        if store:
            self.carry, self.done = store.read(self.rows), store.saved["step"]
            self._is_stopped = store.saved["is_stopped"] and watchers.stop is not None
            self._began -= store.saved["seconds"]
            store.take_over(best=self._rescored_best(store))

    def _rescored_best(self, directory: Directory) -> dict[str, Any]:
        """No trace shows what a callback reads, so it must give the best state its old score."""
        store, best, watchers = directory.store, directory.saved["best"], self._watchers
        if not best or watchers.best is None:
            return best
        if watchers.best != best["name"]:
            raise ValueError(
                f"The run in {store.path} keeps its best state by {best['name']!r}, but `best` is "
                f"{watchers.best!r}. Pass the first, or choose another directory."
            )
        assert watchers.callback is not None
        state, step = self._blocks.state(directory.carry_at(best["step"])), best["step"]
        outputs = self._outputs(best.get("since", self._last_report(step)), step)
        with self._hosts.jointly():
            score = watchers.score(watchers.callback(step, state, outputs))
            if not store.assume_same and not is_close(np.float32(best["value"]), np.float32(score)):
                was = f"{best['name']} of its best state was {best['value']:.6g}"
                raise store.refusal(f"{was}, and the callback now gives {score:.6g}")
        return best | {"value": score} if store.assume_same else best

    def _last_report(self, before: int) -> int:
        return (before - 1) // self._report_every * self._report_every

    def _outputs(self, start: int, stop: int) -> PyTree:
        return self._blocks.outputs([leaf[start:stop] for leaf in self.rows])

    def finish(self, interrupted: threading.Event, show: Callable[..., None] | None) -> None:
        """Take the remaining steps."""
        if self._store and self._store.reported < self.done and self._due(self._report_every):
            self._report()  # the run was killed between a save and its report
        stopping = self._agree(interrupted)
        while self.done < self._steps and not stopping and not self._is_stopped:
            rows = self._advance()
            if show:
                outputs = jax.tree.unflatten(jax.tree.structure(self._blocks.output_types), rows)
                show(self.done, outputs)
            if self._due(self._save_every):
                self._save()
            if not (stopping := self._agree(interrupted)) and self._due(self._report_every):
                self._report()
                stopping = self._agree(interrupted)
        if stopping:
            self._save()
            raise KeyboardInterrupt

    def _agree(self, interrupted: threading.Event) -> bool:
        """Settle the next block's length, which each process times, and whether to stop."""
        lengths, stops = self._hosts.gather(self._block_steps, interrupted.is_set()).T
        self._block_steps = int(lengths.min())
        return bool(stops.any())

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """A fault in the user's own code should cost no training."""
        try:
            with self._hosts.jointly():
                yield
        except BaseException:
            self._save()
            raise

    def _length_from(self, done: int) -> int:
        to_next_stop = [period - done % period for period in self._periods]
        return min([self._block_steps, self._steps - done, *to_next_stop])

    def _advance(self) -> list[np.ndarray]:
        count, batches = self._ahead or self._length_from(self.done), self._blocks.batches
        end, began = self.done + count, time.perf_counter()
        with self._saving_on_failure():
            batches.fetch(self.done, count)
        self._hosts.require_same(batches.fetched(), "batches")
        # Nothing is read past a stop, since a callback may change what the stream gives.
        is_stop = any(end % period == 0 for period in self._periods)
        self._ahead = self._length_from(end) if isinstance(batches, Streamed) and not is_stop else 0
        block = self._blocks.run(
            self.carry,
            self.done,
            count,
            keeps=self._is_shown or (self._check_finite and (count > 1 or self._is_small)),
            meanwhile=lambda: batches.read_ahead(end, self._ahead),
        )
        self._is_shown = False
        affordable = int(count * _BLOCK_SECONDS / max(time.perf_counter() - began, 1e-9))
        limit = min(self._block_steps * _MOST_GROWTH, self._blocks.capacity)
        self._block_steps = max(1, min(affordable, limit))
        if self._check_finite:
            self._blocks.require_finite(self.carry, self.done, count, block)
        for leaf, rows in zip(self.rows, block.rows, strict=True):
            leaf[self.done : self.done + count] = rows
        self.carry, self.done = block.carry, self.done + count
        return block.rows

    def _due(self, period: int) -> bool:
        return self.done % period == 0 or self.done == self._steps

    def _save(self) -> None:
        if self._store:
            self._store.save(self.done, self.carry, self.rows, time.monotonic() - self._began)

    def _report(self) -> None:
        store, watchers = self._store, self._watchers
        if not (store or watchers):
            return
        outputs = self._outputs(start := self._last_report(self.done), self.done)
        with self._saving_on_failure():
            returned, figures = None, {}
            if watchers.callback:
                self._is_shown = True
                returned = watchers.callback(self.done, self._blocks.state(self.carry), outputs)
            if store or watchers.logger:
                figures = history.line(self.done, time.monotonic() - self._began, outputs, returned)
            score = watchers.score(returned)
            ends = watchers.stop is not None and bool(watchers.stop(self.done, returned))
            if watchers.logger and jax.process_index() == 0:
                watchers.logger(self.done, dict(figures))
        is_best = store is not None and score < store.saved["best"].get("value", math.inf)
        flags = self._hosts.gather(is_best, ends)
        self._is_stopped |= bool(flags[:, 1].any())
        if not store:
            return
        # The line comes last: without it, a resumed run makes this report again.
        if flags[0, 0] or self._is_stopped:
            self._save()
            best = {"name": watchers.best, "step": self.done, "since": start, "value": score}
            best = best if flags[0, 0] else store.saved["best"]
            store.mark(best=best, is_stopped=self._is_stopped)
        with self._saving_on_failure():
            store.report(figures)


@contextlib.contextmanager
def _bar(done: int, steps: int) -> Iterator[Callable[[int, PyTree], None]]:
    with console.bar(done, steps) as bar:

        def show(done: int, outputs: PyTree) -> None:
            if isinstance(outputs, Info):
                with np.errstate(all="ignore"):
                    loss = np.asarray(outputs.loss, np.float64).mean()
                bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            bar.update(done - bar.n)

        yield show
