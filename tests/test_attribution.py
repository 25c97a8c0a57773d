import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import metagrad as mg
from metagrad import attribution
from tests.support import assert_close, finite_difference

rng = np.random.default_rng(0)
X, Y, PROBE = rng.normal(size=(60, 3)), rng.normal(size=60), rng.normal(size=3)
KEY = jax.random.key(0)


def descend(weights):
    def loss(w, _, ctx):
        return weights @ (X @ w - Y) ** 2 / 120

    learner = mg.Learner(loss, optax.sgd(0.7))
    return mg.unroll(learner.step, learner.init(jnp.zeros(3)), mg.repeat(None, 100))[0].params


def least_squares(weights):
    return np.linalg.solve(X.T * weights @ X, X.T * weights @ Y)


def predict(w):
    return PROBE @ w


def closed_form():
    return (Y - X @ least_squares(np.ones(60))) * (X @ np.linalg.solve(X.T @ X, PROBE))


def test_converged_least_squares_has_the_textbook_influence():
    assert_close(attribution.influence(descend, predict, 60), closed_form())


@pytest.mark.parametrize("checkpoints", ["auto", 2])
def test_unconverged_adam_on_batches_agrees_with_finite_differences(checkpoints):
    def train(weights):
        def loss(w, rows, ctx):
            return weights[rows] @ (jnp.tanh(jnp.asarray(X)[rows] @ w) - jnp.asarray(Y)[rows]) ** 2

        learner, feed = mg.Learner(loss, optax.adam(0.1)), mg.each(np.arange(55).reshape(11, 5))
        state, _ = mg.unroll(learner.step, learner.init(jnp.ones(3)), feed, checkpoints=checkpoints)
        return state.params

    found = attribution.influence(train, predict, 60)
    measured = finite_difference(jax.jit(lambda weights: predict(train(weights))), np.ones(60), Y)
    assert_close(found @ Y, measured, rtol=1e-6)
    assert not found[55:].any()  # never seen in training


def test_check_retrains_without_the_rows_that_it_reports():
    report = attribution.check(descend, predict, closed_form(), KEY)
    assert report.dropped.shape == (20, 3)
    assert all(len(set(rows)) == 3 for rows in report.dropped)
    refits = [least_squares(~np.isin(np.arange(60), rows)) for rows in report.dropped]
    assert_close(report.actual, (np.array(refits) - least_squares(np.ones(60))) @ PROBE)
    assert report.rank_correlation == stats.spearmanr(report.predicted, report.actual).statistic
    assert report.rank_correlation > 0.95
    assert "over 20 retrainings that each drop 3 examples" in str(report)


def test_check_tells_bad_scores_from_good():
    assert attribution.check(descend, predict, -closed_form(), KEY).rank_correlation < -0.95
    assert np.isnan(attribution.check(descend, predict, np.zeros(60), KEY).rank_correlation)


@pytest.mark.parametrize(
    ("train", "measure", "examples", "message"),
    [
        (lambda weights: jnp.ones(3), predict, 60, "multiply each example's loss"),
        (descend, lambda w: (w > 0).mean(), 60, "rather than a count"),
        (descend, lambda w: w, 60, "`measure`"),
        (descend, predict, 0, "`examples`"),
        (None, predict, 60, "`train`"),
    ],
)
def test_a_bad_argument_of_influence_is_named(train, measure, examples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attribution.influence(train, measure, examples)


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (np.full(60, np.nan), {}, "one finite number per example"),
        (Y, {"fraction": 5}, "drops all 60 examples"),
        (Y, {"fraction": 0}, "`fraction`"),
        (Y, {"retrainings": 2}, "`retrainings`"),
    ],
)
def test_a_bad_argument_of_check_is_named(scores, options, message):
    with pytest.raises(ValueError, match=message):
        attribution.check(descend, predict, scores, KEY, **options)


def test_a_retraining_that_is_not_finite_is_an_error():
    with pytest.raises(FloatingPointError, match="20 of 20 retrainings"):
        attribution.check(jnp.log, jnp.sum, Y, KEY)
