"""`tune`, and what it returns."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import (
    PyTree,
    describe,
    named_leaves,
    real_scalar,
    require_function,
    strongly_typed,
    whole_number,
)
from metagrad._debugging import filtered
from metagrad._drivers import console
from metagrad._drivers.tune.search import Point, Search
from metagrad._drivers.tune.space import Bounds, Space
from metagrad._rules.exact import trace_as_written
from metagrad._store import records
from metagrad._store.arrays import on_host
from metagrad._store.hosts import Hosts
from metagrad._store.identity import Identity, types_of
from metagrad._store.manifest import TUNE
from metagrad._store.store import Saving, Store
from metagrad._trees import partition_real

_RUNS = "runs.bin"


class Run(NamedTuple):
    hyper: PyTree
    value: float
    gradient: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Tuned:
    """What `tune` found. Print it for a summary.

    Attributes:
        best: The tree of the run with the lowest value.
        value: That value.
        history: Every run in order, each with its `hyper`, `value` and `gradient`.
        is_rough: Whether the gradient ever failed as a guide, so that values alone chose a run.

    >>> result = tune(lambda rate: (jnp.log(rate) + 5) ** 2, 0.1, runs=2, progress=False)
    >>> [round(float(run.hyper), 3) for run in result.history]
    [0.1, 0.05]
    """

    best: PyTree
    value: float
    history: tuple[Run, ...] = dataclasses.field(repr=False)
    is_rough: bool

    def __str__(self) -> str:
        diverged = sum(not math.isfinite(run.value) for run in self.history)
        lines = [
            f"From {self.history[0].value:.4g} to {self.value:.4g} in {len(self.history)} runs"
            f"{f', of which {diverged} diverged' * bool(diverged)}."
            f"{' The meta-loss is rough.' * self.is_rough}"
        ]
        for name, leaf in named_leaves(self.best, "best"):
            low, high = float(leaf.min(initial=np.inf)), float(leaf.max(initial=-np.inf))
            lines.append(f"{name}: {low:.4g}" + f" to {high:.4g}" * (high != low))
        return "\n".join(lines)


@filtered
def tune(
    train: Callable[[PyTree], ArrayLike],
    start: PyTree,
    *,
    runs: int = 20,
    bounds: Bounds = None,
    directory: str | os.PathLike[str] | None = None,
    progress: bool = True,
    settings: Mapping[str, Any] | None = None,
    assume_same: bool = False,
) -> Tuned:
    """Search for the hyperparameters with the lowest `train(hyper)`, by its values and gradients.

    It runs on the host, and compiles `train` and its gradient once. It needs no rate of its own,
    backs off from a run that diverges, and warns if the meta-loss is too rough for its gradient.

    Args:
        train: `train(hyper)`, which trains with `unroll` and returns a validation loss.
        start: A tree of first guesses, in their own units. A leaf with no negative entry stays so
            unless `bounds` allows otherwise, and its positive entries move in log space. A leaf of
            zeros may take either sign.
        runs: The most runs to make. It may end sooner, if no step could gain more than rounding.
        bounds: `(low, high)` for all leaves, or a dict of such pairs by path, as in
            `{"momentum": (0, 0.99)}`. A path covers all leaves under it. None is an open end.
        directory: Save each run there. The same call resumes, and a larger `runs` goes on.
        progress: Show a bar on standard error.
        settings: As for `fit`.
        assume_same: As for `fit`.

    >>> import metagrad as mg, optax
    >>> def train(hyper):
    ...     learner = mg.Learner(lambda w, *_: (w - 3) ** 2, optax.sgd(hyper["rate"]))
    ...     state, _ = mg.unroll(learner.step, learner.init(0.0), mg.repeat(None, 1))
    ...     return learner.evaluate(state, None).loss
    >>> round(float(tune(train, {"rate": 0.01}, progress=False).best["rate"]), 2)
    0.5
    """
    require_function(train, "train", "lambda hyper: validation_loss")
    runs, start = whole_number(runs, "runs", least=1), _first_guesses(start)
    space, saving = Space(start, bounds), Saving(directory, settings, assume_same)

    def value(hyper: PyTree) -> jax.Array:
        return real_scalar(train(hyper), "train")

    program = trace_as_written(jax.value_and_grad(value), start)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in program.closure):
        raise TypeError("`train` closes over a traced value. Call `tune` outside jit and grad.")
    compiled, value_type = jax.jit(lambda program, x: program(x)), program.outputs[0]
    search = Search(space, float(jnp.finfo(value_type.dtype).eps))
    history: list[Run] = []

    def record(hyper: PyTree, value: Any, gradient: PyTree) -> None:
        history.append(Run(jax.device_put(hyper), float(value), jax.device_put(gradient)))
        with np.errstate(all="ignore"):
            search.tell(Point(space.position(hyper), float(value), space.slope(hyper, gradient)))

    def run(hyper: PyTree) -> Run:
        return Run(hyper, *jax.tree.map(on_host, compiled(program, hyper)))

    with contextlib.ExitStack() as stack:
        store = None
        if directory is not None:
            coordinates = np.stack([space.first, space.least, space.most]).astype(np.float32)
            identity = Identity(value, start, exact={"`start` or `bounds`": coordinates})
            hosts, types = Hosts("tune", shared=True), types_of(start, "start")
            store = stack.enter_context(saving.opened(TUNE, hosts, identity, types=types))
            for saved in _saved_runs(store, Run(start, value_type, start), run)[:runs]:
                record(*saved)
        is_quiet = not progress or jax.process_index() != 0
        bar = stack.enter_context(console.bar(len(history), runs, unit="run", disable=is_quiet))
        while len(history) < runs:
            if (position := search.next()) is None:
                break
            made = run(space.hyper(position) if history else start)
            if store:
                store.append(_RUNS, records.as_row(jax.tree.leaves(made)))
                store.commit([_RUNS], runs=len(history) + 1)
            record(*made)
            bar.set_postfix(best=f"{min(map(_score, history)):.4g}", refresh=False)
            bar.update()
    return _result(tuple(history), search.is_rough)


def _first_guesses(start: PyTree) -> PyTree:
    arrays = strongly_typed(start, "start")
    for name, leaf in named_leaves(arrays, "start"):
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError(f"{name} is traced. Call `tune` outside jit and grad.")
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"{name} is {describe(leaf)}, which has no gradient. Write a float, as in 1.0 "
                "rather than 1, or take it out of `start` and let `train` close over it."
            )
    return jax.tree.map(on_host, partition_real(arrays, "start")[0])


def _saved_runs(store: Store, like: Run, run: Callable[[PyTree], Run]) -> list[Run]:
    types, structure = jax.tree.flatten(like)
    rows = (
        records.read_row(store.path / _RUNS, i, types) for i in range(store.saved.get("runs", 0))
    )
    saved = [jax.tree.unflatten(structure, row) for row in rows]
    if store.is_doubted:
        store.announce_doubt(f"the {len(saved)} runs")
        slopes = []
        for was in saved:
            store.confirm(was.value, (now := run(was.hyper)).value, "`train`")
            slopes.append((was.gradient, now.gradient))
        # A gradient near the optimum is mostly rounding, so all are judged by the largest.
        before, after = jax.tree.map(lambda *rows: np.stack(rows), *slopes)
        store.confirm(before, after, "the gradient")
    store.adopt()
    store.tidy()
    return saved


def _score(run: Run) -> float:
    return run.value if math.isfinite(run.value) else math.inf


def _result(history: tuple[Run, ...], is_rough: bool) -> Tuned:
    best = min(history, key=_score)
    if not math.isfinite(best.value):
        raise FloatingPointError(
            f"`train` was not finite in any of {len(history)} runs, on either side of `start`. "
            "`diagnostics.trajectory` finds where it goes bad."
        )
    if is_rough:
        warnings.warn(
            "The meta-loss is rough: its gradient was zero, not finite, or did not predict short "
            "steps, so `tune` went on by values alone, which finds less. Return a smooth loss and "
            "not an accuracy, use smooth activations, give Adam an `eps_root`, or train for fewer "
            "steps. `diagnostics.smoothness` shows the roughness.",
            RuntimeWarning,
            stacklevel=3,
        )
    return Tuned(best.hyper, best.value, history, is_rough)
