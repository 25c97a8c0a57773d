"""Measure how far a gradient's prediction holds."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from metagrad._checks import PyTree
from metagrad._debugging import filtered
from metagrad.diagnostics._landscape import Landscape, length
from metagrad.diagnostics._report import page

_MULTIPLES = 2.0 ** np.arange(-24, 5)
_REAL_STEP = 24  # the index of the multiple 1


@dataclasses.dataclass(frozen=True, repr=False)
class Smoothness:
    """What `smoothness` found. It is true if the gradient predicts the real step.

    Attributes:
        step_length: The Euclidean length of the real step.
        lengths: The lengths of the steps tried, each twice the last.
        predicted: The change in value that the gradient predicts for each.
        actual: The change in value that each makes.
        resolution: Changes smaller than this are lost in the value's rounding.

    >>> report = smoothness(lambda x: x**2, 1.0, update=-0.5)
    >>> report.ratio, report.reach
    (0.75, 1.0)
    """

    step_length: float
    lengths: np.ndarray
    predicted: np.ndarray
    actual: np.ndarray
    resolution: float

    @property
    def ratios(self) -> np.ndarray:
        """Actual over predicted change for each length. NaN where a step is lost in rounding."""
        is_lost = np.maximum(abs(self.actual), abs(self.predicted)) <= self.resolution
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(is_lost, np.nan, self.actual / self.predicted)

    @property
    def ratio(self) -> float:
        """Actual over predicted change for the real step: 1 is perfect, and below 0 is backward."""
        return float(self.ratios[_REAL_STEP])

    @property
    def reach(self) -> float:
        """The longest step that the gradient predicts to within half, or 0 if there is none."""
        return float(self.lengths[self._holds].max(initial=0.0))

    @property
    def _holds(self) -> np.ndarray:
        # On a rough surface one length can agree by luck, so its half and quarter must too.
        close = np.pad(np.abs(self.ratios - 1) <= 0.5, (2, 0))
        return close[2:] & close[1:-1] & close[:-2]

    def __bool__(self) -> bool:
        return bool(self._holds[_REAL_STEP])

    def __repr__(self) -> str:
        effect = (
            f"a step of length {self.step_length:.3g} changes the value by {self.ratio:.3g} times "
            "what the gradient predicts."
        )
        if np.isnan(self.ratio) and np.isfinite(self.actual[_REAL_STEP]):
            summary = (
                f"Too small to tell: the effect of a step of length {self.step_length:.3g} is lost "
                "in rounding. Pass a longer `update`, or use float64."
            )
        elif self:
            summary = f"Smooth: {effect} It holds up to a length of at least {self.reach:.3g}."
        elif self.reach > self.step_length:
            summary = (
                f"Not predictive: {effect} Longer steps, up to {self.reach:.3g}, are predicted, "
                "so this one is lost in rounding or in a fine ripple."
            )
        else:
            extent = f"only up to a length of {self.reach:.3g}" if self.reach else "at no length"
            summary = (
                f"Not predictive: {effect} It holds {extent}. Take shorter steps, make the inner "
                "training smoother (a lower rate, fewer steps, `eps_root`), or use `es`."
            )
        rows = [("step length", "predicted", "actual", "ratio")]
        columns = self.lengths, self.predicted, self.actual, self.ratios
        for i in range(_REAL_STEP % 4, len(self.lengths), 4):
            if i >= _REAL_STEP or not np.isnan(self.ratios[i]):
                first, predicted, actual, ratio = (f"{column[i]:.3g}" for column in columns)
                rows.append((first + " (real)" * (i == _REAL_STEP), predicted, actual, ratio))
        return page(summary, rows)


@filtered
def smoothness(
    fn: Callable[[PyTree], jax.typing.ArrayLike],
    meta: PyTree,
    *,
    update: PyTree = None,
    gradient: PyTree = None,
) -> Smoothness:
    """Take a real step from `meta`, and compare its effect with what the gradient predicts.

    An exact meta-gradient of chaotic training describes only a tiny neighbourhood, and is of no
    use. This finds that neighbourhood's size, from one gradient and 30 calls of `fn`.

    Args:
        fn: `fn(meta)`, a scalar. Close over data and keys.
        meta: The point. Integer leaves are held fixed.
        update: The step, as the outer optimizer would add it to `meta`. The default goes down
            the gradient by 1% of the length of `meta`, or by 0.01 from zero.
        gradient: The tree to judge, from any estimator. The default is `jax.grad(fn)(meta)`.

    >>> bool(smoothness(lambda x: x**2, 1.0))
    True
    >>> bool(smoothness(lambda x: x**2 + jax.numpy.sin(5000 * x) / 100, 1.0))
    False
    """
    land = Landscape(fn, meta, gradient)
    steepness = length(land.gradient)
    if not (math.isfinite(land.value) and math.isfinite(steepness)):
        raise ValueError(
            f"`fn(meta)` is {land.value} and its gradient has length {steepness}, which predicts "
            "nothing. `diagnostics.trajectory` finds the step at which they stop being finite."
        )
    if not steepness:
        raise ValueError(
            "The gradient is zero, so it predicts no change. Move `meta` off the stationary "
            "point; if `fn` has no derivative, pass an estimate from `es` as `gradient`."
        )
    if update is None:
        distance = 0.01 * (length(land.point) or 1.0)
        step = [-distance * (slopes / steepness) for slopes in land.gradient]
    else:
        step = land.leaves(update, "update")
    if not 0 < (step_length := length(step)) < math.inf:
        raise ValueError(f"`update` has length {step_length}. Pass a finite step that is not zero.")

    predicted, actual = [], []
    for multiple in _MULTIPLES:
        # The prediction is for the step that is left after rounding.
        taken = [
            np.asarray(x + multiple * move, dtype).astype(np.float64) - x
            for x, move, dtype in zip(land.point, step, land.dtypes, strict=True)
        ]
        predicted.append(sum(map(np.vdot, land.gradient, taken)))
        actual.append(land.change(dict(enumerate(taken))))
    resolution = 10 * land.eps * abs(land.value)
    return Smoothness(
        step_length, step_length * _MULTIPLES, np.array(predicted), np.array(actual), resolution
    )
