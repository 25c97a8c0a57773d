"""Learn how much of training each source of examples should get."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import PyTree, whole_number
from metagrad._debugging import filtered
from metagrad.attribution._problem import Train
from metagrad.attribution._rounds import Rounds

# Each source has its own step in the logarithm of its share, as in Rprop.
_FIRST_STEP, _LONGEST_STEP, _GROWTH, _SHRINKAGE = 0.7, 2.0, 1.2, 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Mixture:
    """What `mixture` found.

    Attributes:
        shares: For each source, its share of training in the round with the lowest measurement.
        history: Rounds by sources, the shares that were tried. The first are the natural ones.
        measured: The measurement in each round.

    >>> found = Mixture({"a": 0.75, "b": 0.25}, np.array([[0.75, 0.25]]), np.array([1.0]))
    >>> found.sample(["a", "a", "a", "b"], 8, seed=0).tolist()
    [0, 0, 1, 1, 2, 2, 3, 3]
    """

    shares: dict[Any, float]
    history: np.ndarray
    measured: np.ndarray

    def sample(self, sources: ArrayLike, count: int, *, seed: int) -> np.ndarray:
        """The numbers, in order, of `count` examples drawn by the shares.

        No example of a source comes again before all have come.
        """
        sources, rng = np.asarray(sources), np.random.default_rng(seed)
        ends = np.cumsum([0, *self.shares.values()])
        counts = np.diff(np.round(ends / ends[-1] * whole_number(count, "count")).astype(int))
        found = []
        for name, wanted in zip(self.shares, counts, strict=True):
            if not len(own := np.flatnonzero(sources == name)) and wanted:
                raise ValueError(f"`sources` has no {name!r}. Pass those that `mixture` got.")
            found.append(np.resize(rng.permutation(own), wanted))
        return np.sort(np.concatenate(found))


@filtered
def mixture(
    train: Train,
    measure: Callable[[PyTree], ArrayLike],
    sources: ArrayLike,
    *,
    rounds: int = 8,
    directory: str | os.PathLike[str] | None = None,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    assume_same: bool = False,
) -> Mixture:
    """The share of each source that lowers `measure` the most, at a fixed amount of training.

    An example's weight is its source's share over that source's share of the examples, so the
    weights keep their sum. One backward pass gives the slope by every share. Each share then moves
    against its slope, by a factor that grows while the sign holds and shrinks when it turns. So
    there is no outer rate.

    Args:
        train: As for `influence`.
        measure: `measure(model)`, a loss. Judge the result on data that it does not read.
        sources: For each example, the name or the number of its source.
        rounds: How many meta-gradients to take.
        directory: Replay each round in a folder here, so that the same call resumes.
        progress: As for `replay`.
        settings: As for `fit`.
        assume_same: As for `fit`.

    >>> import jax.numpy as jnp
    >>> train = lambda weights: weights @ jnp.array([0.0, 0.0, 1.0, 1.0]) / 4
    >>> found = mixture(train, lambda mean: (mean - 0.9) ** 2, ["low", "low", "high", "high"])
    >>> round(found.shares["high"], 1)
    0.9
    """
    if np.ndim(sources) != 1:
        raise ValueError("`sources` must be a list, with each example's source. Flatten it.")
    names, members, counts = np.unique(sources, return_inverse=True, return_counts=True)
    if len(names) < 2:
        raise ValueError(f"`sources` has only {names.tolist()}. A mixture needs two or more.")
    rounds = whole_number(rounds, "rounds", least=2)
    run = Rounds(train, measure, len(members), directory, progress, settings, assume_same)
    natural = shares = counts / counts.sum()
    lengths, before = np.full(len(names), _FIRST_STEP), np.zeros(len(names))
    history, measured = [], []
    for number in range(1, rounds + 1):
        value, by_example = run.at((shares / natural)[members], number, rounds)
        history.append(shares)
        measured.append(value)
        slopes = np.bincount(members, by_example)
        signs = np.sign(slopes - shares * slopes.sum())  # what one gains, all lose in proportion
        lengths *= np.select([signs * before > 0, signs * before < 0], [_GROWTH, _SHRINKAGE], 1)
        lengths, before = np.minimum(lengths, _LONGEST_STEP), signs
        shares = shares * np.exp(-signs * lengths)
        shares = shares / shares.sum()
    best = dict(zip(names.tolist(), history[np.argmin(measured)].tolist(), strict=True))
    return Mixture(best, np.array(history), np.array(measured))
