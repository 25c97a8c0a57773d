"""Judge a claimed slope of a function of one variable, whose values are rounded and may jump.

No single step size can be trusted: a small one measures rounding, and a large one curvature or the
jumps that ReLUs put into a meta-loss. So the slope is fitted at a ladder of sizes, each with an
error bar from its own residuals, and a verdict is given only where the bars allow one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

Verdict: TypeAlias = Literal["right", "wrong", "inconclusive"]

# Uneven, so that they do not fall into step with the rounding.
_OFFSETS = np.array([-1, -0.83, -0.59, -0.41, -0.23, 0, 0.19, 0.43, 0.61, 0.79, 0.97])
_CUBIC = np.vander(_OFFSETS, 4, increasing=True)
_FIT = np.linalg.pinv(_CUBIC)
_BAR_PER_NOISE = 6 * float(np.linalg.norm(_FIT[1]))  # six standard errors
_RUNG = 4.0


@dataclasses.dataclass(frozen=True)
class Reading:
    """The slope of a cubic fitted to the values within `step` of the point."""

    step: float
    slope: float
    noise: float  # the values' scatter about the cubic
    change: float  # the largest change of value
    is_flat: bool  # most values are equal: the step is lost in rounding, or has no effect

    @property
    def bar(self) -> float:
        return _BAR_PER_NOISE * self.noise / self.step


class Line:
    """`change(t)`, which is 0 at 0, where the value is `value` and the slope should be `claim`."""

    def __init__(
        self, change: Callable[[float], float], value: float, eps: float, size: float, claim: float
    ) -> None:
        self._change, self._value, self._eps = change, value, eps
        self.size, self.claim = size, claim
        self.readings: dict[int, Reading] = {}
        self._least = size * max(16 * eps, 2.0**-37)
        self._rungs = math.floor(math.log(max(size, 1.0) / self._least, _RUNG) + 0.6)

    def confirm(self, tolerance: float, tries: int) -> Reading | None:
        """A reading that bears the claim out, among the smallest steps at which one could."""
        rounding = _BAR_PER_NOISE * self._eps * abs(self._value) / 2
        sharp = [k for k in range(self._rungs) if rounding <= 2 * tolerance * self._step(k)]
        for reading in map(self._read, sharp[:tries]):
            if self._contradicts(tolerance, reading) and not reading.is_flat:
                break
            if self._confirms(tolerance, reading):
                return reading
        return None

    def judge(self, tolerance: float) -> tuple[Verdict, Reading | None]:
        """Climb the whole ladder. Return the verdict, and the reading that bears it out best."""
        confirms = functools.partial(self._confirms, tolerance)
        contradicts = functools.partial(self._contradicts, tolerance)
        against: list[Reading] = []
        firm: list[Reading] = []
        for rung in range(self._rungs):
            reading = self._read(rung)
            if confirms(reading):
                # A slope that differs only at small steps is a fine ripple, or is rounding.
                return ("inconclusive" if firm or len(against) > 1 else "right"), reading
            if contradicts(reading) and not reading.is_flat:
                against.append(reading)
                if self._is_smooth(rung):
                    firm.append(reading)
            is_spent = reading.step > self.size / 4 and not self._is_smooth(rung)
            if len(firm) == 5 or is_spent or not math.isfinite(reading.noise):
                break
        readings = [r for r in self.readings.values() if math.isfinite(r.noise)]
        firm += [r for r in readings if r.is_flat and r.step > self.size / 100 and contradicts(r)]
        verdict: Verdict = "wrong" if firm else "inconclusive"
        candidates = firm or [r for r in readings if not r.is_flat] or readings
        return verdict, min(candidates, key=lambda reading: reading.bar, default=None)

    def _confirms(self, tolerance: float, reading: Reading) -> bool:
        return abs(reading.slope - self.claim) + reading.bar < tolerance

    def _contradicts(self, tolerance: float, reading: Reading) -> bool:
        return abs(reading.slope - self.claim) - 2 * reading.bar > tolerance

    def _is_smooth(self, rung: int) -> bool:
        """Whether the scatter is rounding alone. Jumps would grow it eightfold in three rungs."""
        return rung >= 3 and self._read(rung).noise <= 3 * self._read(rung - 3).noise

    def _step(self, rung: int) -> float:
        return self._least * _RUNG**rung

    def _read(self, rung: int) -> Reading:
        if rung not in self.readings:
            self.readings[rung] = self._fit(self._step(rung))
        return self.readings[rung]

    def _fit(self, step: float) -> Reading:
        changes = np.array([self._change(step * offset) if offset else 0.0 for offset in _OFFSETS])
        if not np.isfinite(changes).all():
            return Reading(step, math.nan, math.nan, math.nan, is_flat=False)
        cubic, change = _FIT @ changes, float(np.abs(changes).max())
        scatter = math.hypot(*(changes - _CUBIC @ cubic)) / math.sqrt(len(changes) - len(cubic))
        noise = max(scatter, self._eps * (abs(self._value) + change) / 2)
        is_flat = len(set(changes)) < len(changes) / 2
        return Reading(step, float(cubic[1]) / step, noise, change, is_flat)
