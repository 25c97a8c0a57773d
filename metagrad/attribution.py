"""How much each training example moves a measurement, and whether that predicts retraining.

The derivative by each example's weight is exact. It predicts the effect of dropping a few percent
of the data if training is smooth and repeats itself (Ilyas and Engstrom 2025, arXiv 2504.16430).
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import (
    PyTree,
    describe,
    real_scalar,
    require_function,
    require_positive,
    whole_number,
)
from metagrad._jaxpr.program import Program, trace

__all__ = ["Retraining", "check", "influence"]


def influence(
    train: Callable[[jax.Array], PyTree], measure: Callable[[PyTree], ArrayLike], examples: int
) -> jax.Array:
    """The derivative of `measure(train(weights))` by each example's weight, where all are 1.

    If `measure` is a loss, an example with a negative influence helps. Dropping a set of examples
    changes the measurement by about minus the sum of their influences.

    Args:
        train: `train(weights)` runs `unroll` with each example's loss multiplied by its weight,
            and returns the model. Large arrays that it closes over are not baked in.
        measure: `measure(model)`, a scalar such as a held-out loss.
        examples: The number of examples.

    >>> import optax, metagrad as mg
    >>> targets = jnp.array([1.0, 1.0, -1.0])
    >>> def train(weights):
    ...     learner = mg.Learner(lambda w, _, ctx: weights @ (w - targets) ** 2, optax.sgd(0.1))
    ...     return mg.unroll(learner.step, learner.init(0.0), mg.repeat(None, 50))[0].params
    >>> [round(float(x), 2) for x in influence(train, lambda w: (w - 1) ** 2, 3)]
    [-0.3, -0.3, 0.59]
    """
    ones = jnp.ones(whole_number(examples, "examples", least=1))
    program = _trace(train, measure, ones)
    return jax.jit(jax.grad(Program.__call__, argnums=1))(program, ones)


@dataclasses.dataclass(frozen=True, eq=False)
class Retraining:
    """What `check` found. Print it for a summary.

    Attributes:
        rank_correlation: Spearman's, between `predicted` and `actual`. NaN if either is constant.
        predicted: For each retraining, the change in the measurement that the influences predict.
        actual: The change that retraining gave.
        dropped: For each retraining, the indices of the examples left out.

    >>> report = check(lambda w: w, lambda w: w @ jnp.arange(40), jnp.arange(40), jax.random.key(0))
    >>> report.dropped.shape, bool((report.predicted == report.actual).all())
    ((20, 2), True)
    """

    rank_correlation: float
    predicted: np.ndarray
    actual: np.ndarray
    dropped: np.ndarray

    def __str__(self) -> str:
        retrainings, each = self.dropped.shape
        return (
            f"Rank correlation {self.rank_correlation:.3f} over {retrainings} retrainings that "
            f"each drop {each} examples.\nThe change in the measurement was "
            f"{self.actual.mean():.3g} ± {self.actual.std():.3g}, and the prediction "
            f"{self.predicted.mean():.3g} ± {self.predicted.std():.3g}."
        )


def check(
    train: Callable[[jax.Array], PyTree],
    measure: Callable[[PyTree], ArrayLike],
    influences: ArrayLike,
    key: jax.Array,
    *,
    fraction: float = 0.05,
    retrainings: int = 20,
) -> Retraining:
    """Drop random subsets, retrain without them, and compare with what `influences` predict.

    It runs on the host, outside jit. A dropped example keeps its place in its batch, with weight 0.

    Args:
        train: As for `influence`.
        measure: As for `influence`.
        influences: One score per example, from `influence` or any other method.
        key: Draws the subsets.
        fraction: The share of the examples that each retraining drops, but at least one.
        retrainings: The number of subsets. One more run, with all the data, is the baseline.

    >>> def train(weights):
    ...     return weights @ jnp.linspace(0, 1, 200) ** 2 / weights.sum()
    >>> scores = influence(train, jnp.square, 200)
    >>> round(check(train, jnp.square, scores, jax.random.key(0)).rank_correlation, 2)
    1.0
    """
    from scipy import stats

    scores = np.asarray(influences, np.float64)
    if scores.ndim != 1 or not np.isfinite(scores).all():
        raise ValueError(
            f"`influences` is {describe(scores)}, but it must be one finite number per example. "
            "Pass what `influence` returns; `diagnostics.trajectory` finds where a NaN began."
        )
    require_positive(fraction, "fraction")
    examples, each = len(scores), max(1, round(fraction * len(scores)))
    if each >= examples:
        raise ValueError(
            f"`fraction={fraction}` drops all {examples} examples. Pass a share such as 0.05."
        )
    keys = jax.random.split(key, whole_number(retrainings, "retrainings", least=3))
    dropped = np.stack([jax.random.choice(key, examples, (each,), replace=False) for key in keys])
    ones = jnp.ones(examples)
    program, run = _trace(train, measure, ones), jax.jit(Program.__call__)
    baseline = float(run(program, ones))
    actual = np.array([float(run(program, ones.at[rows].set(0))) - baseline for rows in dropped])
    if not np.isfinite(actual).all():
        raise FloatingPointError(
            f"The measurement is not finite in {(~np.isfinite(actual)).sum()} of {len(keys)} "
            "retrainings. A batch may lose all its examples, so divide its loss by its size, not "
            "by the sum of its weights."
        )
    predicted = -scores[dropped].sum(1)
    varies = np.ptp(predicted) > 0 and np.ptp(actual) > 0
    correlation = stats.spearmanr(predicted, actual).statistic if varies else np.nan
    return Retraining(float(correlation), predicted, actual, dropped)


def _trace(
    train: Callable[[jax.Array], PyTree], measure: Callable[[PyTree], ArrayLike], ones: jax.Array
) -> Program:
    require_function(train, "train", "train(weights) -> model")
    require_function(measure, "measure", "measure(model) -> scalar")
    program = trace(lambda weights: real_scalar(measure(train(weights)), "measure"), ones)
    if not program.code.reached_from([len(program.closure)]):
        raise ValueError(
            "The measurement has no derivative by the weights. In `train`, multiply each example's "
            "loss by its weight; in `measure`, use a loss rather than a count such as accuracy."
        )
    return program
