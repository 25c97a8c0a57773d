"""Score rows that were never trained on, as they stream by."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import PyTree, leading_length, real_scalar, require_function, whole_number
from metagrad._debugging import filtered
from metagrad._drivers import console
from metagrad._drivers.replay.run import Options
from metagrad._phases import announcing
from metagrad._store.arrays import checksum
from metagrad._store.hosts import Hosts
from metagrad._store.manifest import POOL
from metagrad._store.store import Saving, Store
from metagrad.attribution._added import Added, Losses
from metagrad.attribution._problem import NOTHING_TO_REPLAY, Examples, Problem, Train

_SCORES = "scores.bin"  # as float64, each batch's size and checksum, and then its rows' pairs
_ROWS_PER_SAVE = 1024


@filtered
def candidates(
    train: Train,
    measure: Callable[[PyTree], ArrayLike],
    examples: Examples,
    losses: Losses,
    pool: Iterable[PyTree],
    *,
    steps: Sequence[int] | None = None,
    rows: int | None = None,
    directory: str | os.PathLike[str] | None = None,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    assume_same: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `pool`, the derivative of `measure` by its weight at zero, had it been there.

    The row is taken to be in the batch of each of `steps`. If `measure` is a loss, a row with a
    negative score would help. One backward pass serves the whole pool, and a row then costs one
    derivative in forward mode for each of `steps`.

    Args:
        train: As for `influence`. Each step of its longest `unroll` calls `Learner.step` once.
        measure: `measure(model)`, a scalar.
        examples: As for `influence`.
        losses: `losses(params, rows, ctx)`: a vector of what each row would add to a step's loss.
        pool: Yields batches of rows, and is read once. Each shape is compiled once.
        steps: The steps to score at, counted from 0. By default, the one a third of the way in.
        rows: How many rows the pool has, for the progress bar.
        directory: Where to keep the backward pass and the scores, so that the same call resumes.
        progress: As for `replay`.
        settings: As for `fit`.
        assume_same: As for `fit`.

    Returns:
        The rows' scores, and their losses summed over `steps`.

    >>> import jax.numpy as jnp, optax, metagrad as mg
    >>> def train(weights):
    ...     learner = mg.Learner(lambda w, x, ctx: weights @ (w - x) ** 2, optax.sgd(0.125))
    ...     return mg.unroll(learner.step, learner.init(0.0), mg.repeat(jnp.zeros(2), 2))[0].params
    >>> losses, pool = lambda w, x, ctx: (w - x) ** 2, [jnp.array([1.0, -2.0])]
    >>> candidates(train, lambda w: (w - 1) ** 2, 2, losses, pool, steps=[1])[0].tolist()
    [-0.5, 1.0]
    """
    require_function(measure, "measure", "measure(model) -> scalar")
    require_function(losses, "losses", "losses(params, rows, ctx) -> vector")
    saving, batches = Saving(directory, settings, assume_same), _batches(pool)
    options, first = Options("auto", progress, "auto", True), next(batches)
    with announcing(options.progress), contextlib.ExitStack() as stack:
        problem = Problem(train, lambda x: real_scalar(measure(x), "measure"), examples, None)
        added = Added(problem, chosen := _steps(steps, problem.steps), losses)
        added.check(first)
        store, calls_host = None, False
        if saving.path is not None:
            facts = [["`steps`", chosen]]
            hosts, identity = Hosts("candidates", shared=True), added.identity(first)
            calls_host = identity.calls_host
            store = stack.enter_context(saving.opened(POOL, hosts, identity, at=facts))
        backward = Saving(saving.path and saving.path / "replay", settings, assume_same)
        scorer = _Scorer(added, lambda: added.train(options, backward), store, calls_host)
        found = scorer.all(itertools.chain([first], batches), rows, options.progress)
    return found[:, 0], found[:, 1]


class _Scorer:
    """Reads back the batches that are saved, and trains only if one is not."""

    def __init__(
        self, added: Added, train: Callable[[], None], store: Store | None, calls_host: bool
    ) -> None:
        # No batch shows what a callback reads for another.
        self._doubts_all = bool(store and store.is_doubted and calls_host)
        self._added, self._train, self._store = added, train, store
        self._saved, self._is_trained, self._unsaved = np.zeros(0), False, 0
        if store:
            store.tidy()
            if _SCORES in store.files:
                self._saved = np.fromfile(store.path / _SCORES)

    def all(self, batches: Iterator[PyTree], rows: int | None, progress: bool) -> np.ndarray:
        found, done, bar = bytearray(), 0, None
        with contextlib.ExitStack() as stack:
            stack.callback(self._save)
            for batch in batches:
                found += (scores := self._scores(batch, done)).tobytes()
                done += len(scores)
                if self._is_trained and progress:
                    if bar is None:
                        bar = stack.enter_context(console.bar(done, rows, desc="pool", unit="row"))
                    bar.update(min(done, rows or done) - bar.n)
        return np.frombuffer(found).reshape(-1, 2)

    def _scores(self, batch: PyTree, before: int) -> np.ndarray:
        store, count = self._store, len(jax.tree.leaves(batch)[0])
        saved, self._saved = np.split(self._saved, [2 + 2 * count])
        if store and len(saved):
            if saved[0] != count:
                had = f"the batch from row {before} had {saved[0]:.0f} rows and now has {count}"
                raise store.refusal(had, can_be_waived=False)
            if saved[1] != checksum(batch) and not store.assume_same:
                raise store.refusal(f"the pool holds other values in the batch from row {before}")
            scores = saved[2:].reshape(-1, 2)
            if store.is_doubted:
                store.announce_doubt("the scores" if self._doubts_all else "the first scores")
            if store.is_doubted or self._doubts_all:
                again = self._computed(batch, before)
                for name, was, now in zip(("a score", "a loss"), scores.T, again.T, strict=True):
                    store.confirm(was.astype(np.float32), now.astype(np.float32), name)
            if not before:
                store.adopt()
            return scores
        scores = self._computed(batch, before)
        if store:
            store.append(
                _SCORES, np.array([count, checksum(batch), *scores.flat], np.float64).tobytes()
            )
            self._unsaved += count
            if self._unsaved >= _ROWS_PER_SAVE:
                self._save()
        return scores

    def _computed(self, batch: PyTree, before: int) -> np.ndarray:
        if not self._is_trained:
            self._train()
            self._is_trained = True
        scores = self._added.scores(batch)
        if not (is_finite := np.isfinite(scores).all(1)).all():
            raise FloatingPointError(
                f"The score of row {before + is_finite.argmin()} of the pool, counting from 0, is "
                "not finite. Check that row's loss."
            )
        return scores

    def _save(self) -> None:
        if self._store and self._unsaved:
            self._store.commit([_SCORES])
            self._unsaved = 0


def _batches(pool: Iterable[PyTree]) -> Iterator[PyTree]:
    if isinstance(pool, Mapping) or hasattr(pool, "shape") or not isinstance(pool, Iterable):
        raise TypeError(
            f"`pool` is a {type(pool).__name__}, but it must yield batches of rows. Pass a list "
            "or a generator of them, such as `[rows]`."
        )
    is_empty = True
    for batch in pool:
        if leading_length(batch, "a batch of `pool`", "row"):
            is_empty = False
            yield batch
    if is_empty:
        raise ValueError("`pool` has no rows. Pass some; a generator is empty once it is used.")


def _steps(asked: Sequence[int] | None, count: int | None) -> list[int]:
    if not count:
        raise ValueError(NOTHING_TO_REPLAY)
    if asked is None:
        return [min(count - 1, max(1, count // 3))]  # a warm-up's first rate may be zero
    if np.ndim(asked) != 1 or not len(asked):
        raise TypeError(f"`steps` is {asked!r}. Pass a list of steps, such as `[0, {count - 1}]`.")
    found = sorted(whole_number(step, "steps") for step in asked)
    if found[-1] >= count or len(set(found)) < len(found):
        raise ValueError(f"`steps` is {found}. Name each step once, from 0 to {count - 1}.")
    return found
