"""Check a gradient against finite differences, leaf by leaf."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np

from metagrad._checks import PyTree, require_positive, whole_number
from metagrad._debugging import filtered
from metagrad.diagnostics._landscape import Landscape, length
from metagrad.diagnostics._report import blaming, page, some_of
from metagrad.diagnostics._slopes import Line, Reading, Verdict


@dataclasses.dataclass(frozen=True)
class DirectionCheck:
    """The comparison along one direction within one leaf.

    Attributes:
        leaf: The leaf's path, such as `meta/lr`.
        direction: `"gradient"`, `"random"`, or `"axis"` in a leaf of one entry. Its entries have
            a root mean square of 1.
        claimed: The slope that the gradient gives.
        measured: The slope that finite differences give.
        uncertainty: The error bar of `measured`.
        verdict: `"right"`, `"wrong"` or `"inconclusive"`.

    >>> row = check_gradient(lambda x: x**2, 3.0).directions[0]
    >>> row.leaf, row.claimed, round(row.measured, 1)
    ('meta', 6.0, 6.0)
    """

    leaf: str
    direction: str
    claimed: float
    measured: float
    uncertainty: float
    verdict: Verdict


@dataclasses.dataclass(frozen=True, repr=False)
class GradientCheck:
    """What `check_gradient` found. It is true only if the gradient was shown to be right.

    Attributes:
        directions: Every comparison made.
        rtol: The relative tolerance.
        operation: For a gradient that is not finite, the operation and the line that made it so.

    >>> assert check_gradient(jax.numpy.sin, 1.0)
    """

    directions: tuple[DirectionCheck, ...]
    rtol: float
    operation: str | None = None

    @property
    def verdict(self) -> Verdict:
        """`"wrong"` if any direction is, `"right"` if all are, and otherwise `"inconclusive"`."""
        return _worst(self.directions).verdict

    def __bool__(self) -> bool:
        return self.verdict == "right"

    def __repr__(self) -> str:
        rows = [("leaf", "direction", "gradient", "measured", "+/-", "verdict")]
        for leaf in dict.fromkeys(row.leaf for row in self.directions):
            row = _worst(tuple(row for row in self.directions if row.leaf == leaf))
            numbers = f"{row.claimed:.5g}", f"{row.measured:.5g}", f"{row.uncertainty:.1g}"
            rows.append((leaf, row.direction, *numbers, row.verdict))
        return page(self._summary(), rows)

    def _summary(self) -> str:
        if self:
            return f"Right: the gradient agrees with finite differences to within {self.rtol:g}."
        if broken := [row.leaf for row in self.directions if not math.isfinite(row.claimed)]:
            return (
                f"Wrong: the gradient of {some_of(broken)} is not finite. "
                f"{blaming(self.operation)}`diagnostics.trajectory` finds the step."
            )
        leaves = some_of([row.leaf for row in self.directions if row.verdict == self.verdict])
        if self.verdict == "wrong":
            return (
                f"Wrong: the gradient of {leaves} disagrees with finite differences. Look for a "
                "stop_gradient, a custom derivative, `first_order`, `truncate`, or `implicit` "
                "with `rtol=None`."
            )
        return (
            f"Inconclusive: at no step size do finite differences settle the slope of {leaves} to "
            f"within {self.rtol:g}. The function is too rough or its rounding too coarse: use "
            "float64, fewer inner steps, or a larger `rtol`."
        )


def _worst(rows: tuple[DirectionCheck, ...]) -> DirectionCheck:
    return max(rows, key=lambda row: ("right", "inconclusive", "wrong").index(row.verdict))


@filtered
def check_gradient(
    fn: Callable[[PyTree], jax.typing.ArrayLike],
    meta: PyTree,
    *,
    gradient: PyTree = None,
    directions: int = 2,
    rtol: float | None = None,
    seed: int = 0,
) -> GradientCheck:
    """Compare the gradient of `fn` at `meta` with directional finite differences.

    Each leaf is checked by itself, so that a large one hides no fault in a small one. Step sizes
    are found from the function's own noise. A slope that float32 cannot confirm is measured again
    with the same program run in float64. Where noise still allows no verdict, the result is
    `"inconclusive"`, not a guess. A direction costs about 20 calls of `fn`, and 100 if it fails.

    Args:
        fn: `fn(meta)`, a scalar. Close over data and keys.
        meta: The point. Integer leaves are held fixed.
        gradient: The tree to check, from any estimator. The default is `jax.grad(fn)(meta)`.
        directions: How many random directions to try in each leaf, besides its gradient's.
        rtol: The relative error to allow: by default 1e-5 in float64, and otherwise 1e-2.
        seed: Chooses the random directions.

    >>> check_gradient(lambda x: x * x, 3.0).verdict
    'right'
    >>> check_gradient(lambda x: x * jax.lax.stop_gradient(x), 3.0).verdict
    'wrong'
    """
    directions = whole_number(directions, "directions", least=1)
    if rtol is not None:
        require_positive(rtol, "rtol")
    land = Landscape(fn, meta, gradient)
    if not math.isfinite(land.value):
        raise ValueError(
            f"`fn(meta)` is {land.value}, which has no slope. "
            f"{blaming(land.culprit(of_gradient=False))}`diagnostics.trajectory` finds the "
            "step at which a value stops being finite."
        )
    if rtol is None:
        rtol = 1e-5 if land.eps < 1e-10 else 1e-2
    rng = np.random.default_rng(seed)
    sizes = {i: length([x]) / math.sqrt(x.size) or 1.0 for i, x in enumerate(land.point) if x.size}
    effects = [length([land.gradient[i]]) * size for i, size in sizes.items()]
    strongest = max(filter(math.isfinite, effects), default=0.0)

    checked = []
    for i, size in sizes.items():
        slopes = land.gradient[i]
        for kind, direction in _directions(slopes, directions, rng):
            with np.errstate(invalid="ignore"):
                claim = float(np.vdot(slopes, direction))
            # A random direction is held to its typical slope, which chance cannot make zero. The
            # second term is the gradient's own rounding, which is all that some leaves have.
            tolerance = rtol * max(length([slopes]), abs(claim))
            tolerance += 100 * min(land.eps, 2.0**-23) * strongest / max(size, 1.0)
            line, verdict, best = _judge(land, i, direction, size, claim, tolerance)
            measured, bar = (best.slope, best.bar) if best else (math.nan, math.nan)
            row = DirectionCheck(land.names[i], kind, claim, measured, bar, verdict)
            checked.append((row, line))
    is_ours_broken = gradient is None and not all(np.isfinite(x).all() for x in land.gradient)
    operation = land.culprit(of_gradient=True) if is_ours_broken else None
    return GradientCheck(_excuse_idle(checked, strongest, rtol), rtol, operation)


def _directions(
    slopes: np.ndarray, count: int, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    if slopes.size == 1:
        yield "axis", np.ones_like(slopes)
        return
    # The gradient's own direction has the strongest signal, but is blind to entries left out.
    drawn = [("random", rng.normal(size=slopes.shape)) for _ in range(count)]
    for kind, direction in [("gradient", slopes), *drawn]:
        if 0 < (norm := length([direction])) < math.inf:
            yield kind, direction / norm * math.sqrt(slopes.size)


def _judge(
    land: Landscape, leaf: int, direction: np.ndarray, size: float, claim: float, tolerance: float
) -> tuple[Line, Verdict, Reading | None]:
    def across(land: Landscape) -> Line:
        return Line(lambda t: land.change({leaf: t * direction}), land.value, land.eps, size, claim)

    line = across(land)
    if not math.isfinite(claim):
        return line, "wrong", None
    # Float64 can step between the jumps that ReLUs make. It may confirm but not refute, since a
    # run that is sensitive to rounding takes another path there.
    best = line.confirm(tolerance, tries=4)
    if best is None and land.widened:
        best = across(land.widened).confirm(tolerance, tries=12)
    return (line, "right", best) if best else (line, *line.judge(tolerance))


def _excuse_idle(
    checked: list[tuple[DirectionCheck, Line]], strongest: float, rtol: float
) -> tuple[DirectionCheck, ...]:
    """Accept a slope of zero, which has no relative error, if the function is sharp enough."""
    nearby = [r for _, line in checked for r in line.readings.values() if r.step < line.size / 4]
    effect = max([strongest, *(r.change for r in nearby if math.isfinite(r.change))])

    def is_idle(row: DirectionCheck, line: Line) -> bool:
        return (
            row.verdict == "inconclusive"
            and max(abs(row.claimed), abs(row.measured)) <= row.uncertainty
            and row.uncertainty * line.size < rtol * effect / 10
            and not any(abs(r.slope) > 2 * r.bar for r in line.readings.values())
        )

    return tuple(
        dataclasses.replace(row, verdict="right") if is_idle(row, line) else row
        for row, line in checked
    )
