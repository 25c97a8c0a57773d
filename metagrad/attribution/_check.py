"""Test scores against retraining without some of the examples."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import PyTree, describe, local_path, require_positive, whole_number
from metagrad._debugging import filtered
from metagrad._drivers import console
from metagrad._jaxpr.program import Program, compiled
from metagrad._store.arrays import checksum, on_host
from metagrad._store.hosts import Hosts
from metagrad._store.identity import types_of
from metagrad._store.manifest import CHECK
from metagrad._store.store import Saving
from metagrad.attribution._problem import Examples, Problem, Train


@dataclasses.dataclass(frozen=True, eq=False)
class Retraining:
    """What `check` found. Print it for a summary.

    Attributes:
        rank_correlation: The mean of `rank_correlations`.
        predicted: For each retraining, the change in the measurement that the influences predict.
            With several measurements, there is a row for each.
        actual: The change that retraining gave.
        dropped: For each retraining, the indices of the examples left out.

    >>> import jax.numpy as jnp
    >>> report = check(lambda w: w, lambda w: w @ jnp.arange(40), jnp.arange(40), jax.random.key(0))
    >>> report.dropped.shape, bool((report.predicted == report.actual).all())
    ((20, 2), True)
    """

    rank_correlation: float
    predicted: np.ndarray
    actual: np.ndarray
    dropped: np.ndarray

    @property
    def rank_correlations(self) -> np.ndarray:
        """Per measurement, Spearman's of `predicted` and `actual`. NaN if either is constant."""
        return _rank_correlations(self.predicted, self.actual)

    def __str__(self) -> str:
        retrainings, each = self.dropped.shape
        found = self.rank_correlations
        spread = f" (the mean of {len(found)}, from {found.min():.3f} to {found.max():.3f})"
        return (
            f"Rank correlation {self.rank_correlation:.3f}{spread * (len(found) > 1)} over "
            f"{retrainings} retrainings that each drop {each} examples.\nThe change in the "
            f"measurement was {self.actual.mean():.3g} ± {self.actual.std():.3g}, and the "
            f"prediction {self.predicted.mean():.3g} ± {self.predicted.std():.3g}."
        )


@filtered
def check(
    train: Train,
    measure: Callable[..., ArrayLike],
    influences: ArrayLike,
    key: jax.Array,
    *,
    fraction: float = 0.05,
    retrainings: int = 20,
    examples: Examples | None = None,
    queries: PyTree = None,
    directory: str | os.PathLike[str] | None = None,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    assume_same: bool = False,
) -> Retraining:
    """Drop random subsets, retrain without them, and compare with what `influences` predict.

    It runs on the host, outside jit. A dropped example keeps its place in its batch, with weight 0.
    All measurements share the retrainings.

    Args:
        train: As for `influence`.
        measure: As for `influence`.
        influences: What `influence` returns, or scores of that shape from any other method.
        key: Draws the subsets.
        fraction: The share of the examples that each retraining drops, but at least one.
        retrainings: The number of subsets, no two alike, or all that there are. One more run, with
            all the data, is the baseline.
        examples: As for `influence`. It is needed only for a weight per token.
        queries: As for `influence`.
        directory: Keep each finished retraining in its folder `check`, so that the same call
            resumes. It may be the directory of `influence`.
        progress: Show a bar on standard error.
        settings: As for `fit`.
        assume_same: As for `fit`.

    >>> import jax.numpy as jnp
    >>> from metagrad.attribution import influence
    >>> def train(weights):
    ...     return weights @ jnp.linspace(0, 1, 200) ** 2 / weights.sum()
    >>> scores = influence(train, jnp.square, 200)
    >>> round(check(train, jnp.square, scores, jax.random.key(0)).rank_correlation, 2)
    1.0
    """
    scores = np.asarray(influences, np.float64)
    if not scores.ndim or not np.isfinite(scores).all():
        raise ValueError(
            f"`influences` is {describe(scores)}, but it must be one finite number per example. "
            "Pass what `influence` returns; `diagnostics.trajectory` finds where a NaN began."
        )
    problem = Problem(train, measure, scores.shape[-1] if examples is None else examples, queries)
    shape = problem.whole.outputs.shape
    if scores.shape != (*shape, *problem.ones.shape):
        raise ValueError(
            f"`influences` is {describe(scores)}, but it must be one finite number per example "
            f"and measurement, of shape {(*shape, *problem.ones.shape)}. With a weight per token, "
            "pass `examples` as you did to `influence`."
        )
    dropped = _subsets(key, len(problem.ones), fraction, retrainings)
    folder = None if directory is None else local_path(directory, "directory") / "check"
    saving = Saving(folder, settings, assume_same)
    measured = _retrain(problem, dropped, saving, progress and jax.process_index() == 0)
    actual = np.moveaxis(measured[1:] - measured[0], 0, -1)
    if failed := (~np.isfinite(actual)).reshape(-1, len(dropped)).any(0).sum():
        raise FloatingPointError(
            f"The measurement is not finite in {failed} of {len(dropped)} "
            "retrainings. A batch may lose all its examples, so divide its loss by its size, not "
            "by the sum of its weights."
        )
    predicted = -scores.reshape(*shape, len(problem.ones), -1).sum(-1)[..., dropped].sum(-1)
    correlation = float(_rank_correlations(predicted, actual).mean())
    return Retraining(correlation, predicted, actual, dropped)


def _subsets(key: jax.Array, examples: int, fraction: float, retrainings: int) -> np.ndarray:
    require_positive(fraction, "fraction")
    each = max(1, round(fraction * examples))
    if each >= examples:
        raise ValueError(
            f"`fraction={fraction}` drops all {examples} examples. Pass a share such as 0.05."
        )
    wanted = whole_number(retrainings, "retrainings", least=3)
    wanted = min(wanted, math.comb(examples, min(each, examples - each, wanted)))
    further = (jax.random.fold_in(jax.random.split(key)[0], n) for n in itertools.count())
    keys = itertools.chain(jax.random.split(key, retrainings), further)
    found: dict[frozenset[int], np.ndarray] = {}
    while len(found) < wanted:
        rows = np.asarray(jax.random.choice(next(keys), examples, (each,), replace=False))
        found.setdefault(frozenset(rows.tolist()), rows)
    return np.stack(list(found.values()))


def _retrain(problem: Problem, dropped: np.ndarray, saving: Saving, progress: bool) -> np.ndarray:
    """The measurements with all the data, and then without each subset."""
    subsets = {
        f"{len(x)}:{checksum(x.astype(np.int32)):08x}": x for x in (dropped[0, :0], *dropped)
    }
    run = compiled(Program.__call__, problem.whole)
    with contextlib.ExitStack() as stack:
        store, measured = None, {}
        if saving.path is not None:
            types = types_of(problem.ones, "weights")
            types += types_of(problem.whole.outputs, "the measurement")
            opened = saving.opened(
                CHECK, Hosts("check", shared=True), problem.identity(), types=types
            )
            store = stack.enter_context(opened)
            if store.is_doubted:
                store.announce_doubt("the retrainings")
            else:
                store.adopt()
                measured = store.saved.get("measured", {})
        options = {"desc": "retraining", "unit": "run", "disable": not progress}
        bar = stack.enter_context(
            console.bar(len(subsets.keys() & measured), len(subsets), **options)
        )
        for name, rows in subsets.items():
            if name in measured:
                continue
            value = on_host(run(problem.whole, problem.ones.at[rows].set(0)))
            measured[name] = value.astype(np.float64).tolist()
            if store and store.is_doubted:  # the baseline decides, and the rest is replaced
                was = np.asarray(store.saved["measured"][name], value.dtype)
                store.confirm(was, value, "the measurement")
                store.adopt(measured=measured)
            elif store:
                store.commit(measured=measured)
            bar.update()
    return np.array([measured[name] for name in subsets])


def _rank_correlations(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    from scipy import stats

    pairs = zip(np.atleast_2d(predicted), np.atleast_2d(actual), strict=True)
    return np.array(
        [stats.spearmanr(x, y).statistic if np.ptp(x) and np.ptp(y) else np.nan for x, y in pairs]
    )
