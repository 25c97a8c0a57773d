"""Where to run next, given the values and slopes so far.

The sizes of meta-gradients span many orders, so steps go by their signs, and each entry has a
length of its own, as in Rprop (Riedmiller and Braun 1993). Values decide whether a step is kept.
Such steps take turns with a model of the whole surface, which moves groups of entries together.
Each goes on while it pays.
"""

import functools
from typing import NamedTuple

import numpy as np

from metagrad._drivers.tune import surface
from metagrad._drivers.tune.space import Space

_FIRST_LENGTH, _MOST_LENGTH, _GROWTH = 0.7, 2.0, 1.5
_RETREAT = 0.3  # from a run that diverged
_CALMER = 1.5  # how far all positive entries fall, when there is nothing else to go by
_SHORT, _LEAST_LENGTH = 0.25, 1e-4  # over a short step, a smooth function has no bump
_MISFITS = 2
_WILD = 20  # a slope that promises this many times the whole value is chaos
_LEAST_REACH, _MOST_REACH, _NARROWING = 0.4, 4.0, 0.7  # of the model, from a good run
_MOST_GUESSES = 4
_PAYING = 0.005  # of all that has been gained
_PLATEAU = 0.05  # until the value has fallen by this share, the model keeps its reach


class Point(NamedTuple):
    """One run, in the coordinates of a `Space`."""

    position: np.ndarray
    value: float
    slope: np.ndarray


class Search:
    """A function of the points that it is told, so that telling them again resumes it."""

    def __init__(self, space: Space, rounding: float) -> None:
        self._space, self._rounding = space, rounding
        self._points: list[Point] = []
        self._best: Point | None = None
        self._calmed: Point | None = None  # the last point from which calmer training was tried
        self._lengths = np.full(space.first.shape, _FIRST_LENGTH)
        self._misfits = 0  # steps whose values their slopes cannot explain
        self._guesses = 0  # blind runs in a row that gained nothing
        self._gained, self._reach = 0.0, _MOST_REACH
        self._is_models_turn = self._has_seen_slope = self.is_rough = False

    def next(self) -> np.ndarray | None:
        """The position to run, or None if no step can gain more than rounding."""
        best = self._best
        if best is None:
            return self._away_from_start()
        if self._is_models_turn:
            return self._modelled(best)
        if self._is_blind(best):
            return best.position - _CALMER * self._calmer()
        return self._downhill(best)

    def tell(self, point: Point) -> None:
        """Learn from a run."""
        best = self._best
        self._points.append(point)
        if np.isfinite(point.value) and (best is None or point.value < best.value):
            self._best = point
        if best is not None:
            self._adapt(best, point)
        self._has_seen_slope |= self._best is point and bool(point.slope.any())
        if best is not None:
            self._take_turns(best, point if self._best is point else best)

    def _away_from_start(self) -> np.ndarray:
        """Too large a rate is what most often diverges, so two runs in three go down."""
        space, count = self._space, len(self._points)
        ups = count // 3
        distance = ups if count % 3 == 0 else ups - count
        return space.first + _CALMER * distance * self._calmer()

    def _adapt(self, best: Point, point: Point) -> None:
        is_finite = np.isfinite(point.value) and np.isfinite(point.slope).all()
        if self._is_blind(best):
            self.is_rough, self._guesses = True, self._guesses + 1
            if self._best is point or (self._misfits and self._guesses > _MOST_GUESSES):
                self._lengths[:], self._misfits, self._guesses = _FIRST_LENGTH / 2, 0, 0
        elif self._is_models_turn:
            if self._best is point:
                half = np.abs(point.position - best.position) / 2
                self._lengths = np.maximum(self._lengths, half.clip(max=_FIRST_LENGTH))
        elif is_finite:
            self._count_misfit(best, point)
            self._lengths = (self._lengths * _factors(best, point)).clip(max=_MOST_LENGTH)
        else:
            self._lengths *= _RETREAT

    def _take_turns(self, before: Point, best: Point) -> None:
        self._gained += before.value - best.value
        if self._is_models_turn and self._gained > _PLATEAU * abs(best.value):
            factor = _NARROWING if best is before else 1 / _NARROWING
            self._reach = min(max(factor * self._reach, _LEAST_REACH), _MOST_REACH)
        if self._is_blind(best):
            self._is_models_turn, self._calmed = best is self._calmed, best
        elif self._downhill(best) is None:
            self._is_models_turn = True
        elif before.value - best.value <= _PAYING * self._gained:
            self._is_models_turn = not self._is_models_turn

    def _downhill(self, best: Point) -> np.ndarray | None:
        position = best.position - self._lengths * np.sign(best.slope)
        step = position.clip(self._space.least, self._space.most) - best.position
        is_flat = -best.slope @ step <= self._rounding * abs(best.value)
        return None if is_flat or np.abs(step).max() < _LEAST_LENGTH else best.position + step

    def _is_blind(self, best: Point) -> bool:
        has_slope = self._has_seen_slope and np.isfinite(best.slope).all()
        return self._misfits >= _MISFITS or not has_slope

    def _calmer(self) -> np.ndarray:
        is_log = self._space.is_log
        return is_log if is_log.any() else np.ones(is_log.shape)

    def _modelled(self, best: Point) -> np.ndarray | None:
        space, points = self._space, self._points
        total = functools.partial(np.bincount, space.group_of)

        def mean(position: np.ndarray) -> np.ndarray:
            return total(position) / total()

        found = surface.most_promising(
            np.array([mean(point.position) for point in points]),
            np.array([point.value for point in points]),
            np.array([total(point.slope) for point in points]),
            (mean(space.least), mean(space.most)),
            self._reach,
            np.random.default_rng(len(points)),
        )
        if found is None:
            return None if self._is_blind(best) else self._downhill(best)
        return best.position + (found - mean(best.position))[space.group_of]

    def _count_misfit(self, start: Point, end: Point) -> None:
        step = end.position - start.position
        before, after, change = start.slope @ step, end.slope @ step, end.value - start.value
        if -before / _WILD > abs(start.value) > 2 * abs(change):
            self._misfits = _MISFITS
        elif before <= change <= min(after, 0):
            self._misfits = 0
        elif np.abs(step).max() < _SHORT:
            self._misfits += change > max(after, 0) + 100 * self._rounding * abs(start.value)


def _factors(start: Point, end: Point) -> np.ndarray:
    """How to scale each entry's length, after a step from `start` to `end`."""
    has_turned = np.sign(start.slope) * np.sign(end.slope) < 0
    total = np.abs(start.slope) + np.abs(end.slope)
    to_turn = np.abs(start.slope) / np.where(has_turned, total, 1)  # a share of the step
    if end.value < start.value:
        return np.where(has_turned, (1 - to_turn).clip(0.3, 0.7), _GROWTH)
    # The lowest point of the parabola that has the first slope and both values.
    promised = -start.slope @ (end.position - start.position)
    share = np.clip(promised / (2 * (promised + end.value - start.value) or 1), _RETREAT, 0.5)
    if not has_turned.any():
        return np.full(has_turned.shape, share)
    return np.where(has_turned, np.minimum(to_turn, 1.5 * share).clip(min=0.2), 1.5 * share)
