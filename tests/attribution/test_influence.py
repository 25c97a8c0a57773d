import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import metagrad as mg
from metagrad import attribution
from metagrad._store import manifest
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
        (descend, lambda w: w[None], 60, "`measure`"),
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
        (np.ones((2, 60)), {}, r"of shape \(60,\)"),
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


ROWS = np.arange(60).reshape(10, 6)


def in_two_phases(weights):
    """The weights are in the feed, and act before and after the longest `unroll`."""

    def loss(w, batch, ctx):
        x, y, weight = batch
        return (weight * (jnp.tanh(x * w[None]) - y[:, None]) ** 2).mean()

    learner, batches = mg.Learner(loss, optax.adam(0.1)), (X[ROWS], Y[ROWS], weights[ROWS])
    first = jax.tree.map(lambda x: x[0], batches)
    state, _ = mg.unroll(learner.step, learner.init(jnp.ones(3)), mg.repeat(first, 2))
    state, _ = mg.unroll(learner.step, state, mg.each(batches), until=lambda s: s.step >= 11)
    return state.params * weights[0, 0]


@pytest.mark.parametrize("stored", [{}, {"checkpoints": 2, "group": 3}])
@pytest.mark.costly
def test_many_queries_get_a_score_per_token(stored, tmp_path, capsys):
    options = {"queries": X[:4], "directory": tmp_path if stored else None, "progress": True}
    found = attribution.influence(in_two_phases, jnp.dot, (60, 3), **options, **stored)
    assert "Replaying 10 steps" in capsys.readouterr().err
    measured = finite_difference(jax.jit(lambda w: X[:4] @ in_two_phases(w)), np.ones((60, 3)), X)
    assert_close((found * X[None]).sum((1, 2)), measured, rtol=1e-6)


def from_outputs(weights):
    return mg.unroll(lambda x, w: (x * w + 1, x), 1.0, mg.each(weights))[1][-3:]


@pytest.mark.parametrize("train", [jax.jit(descend), from_outputs, lambda weights: weights[:3]])
def test_training_that_cannot_be_replayed_is_one_program(train, tmp_path):
    found = attribution.influence(train, jnp.sin, 60)
    assert_close(found, jax.jacfwd(lambda weights: jnp.sin(train(weights)))(np.ones(60)))
    with pytest.raises(ValueError, match="Call `unroll` in `train` itself"):
        attribution.influence(train, jnp.sin, 60, directory=tmp_path)


def test_several_measurements_work_under_jit():
    found = jax.jit(lambda probes: attribution.influence(descend, lambda w: probes @ w, 60))
    assert_close(found(np.stack([PROBE, -PROBE])), np.stack([closed_form(), -closed_form()]))


def test_check_reports_per_query_and_sums_the_tokens():
    scores = np.stack([closed_form(), closed_form()])[..., None] * [0.25, 0.75]
    options = {"examples": (60, 2), "queries": np.stack([PROBE, -PROBE])}
    report = attribution.check(lambda w: descend(w.mean(1)), jnp.dot, scores, KEY, **options)
    alone = attribution.check(descend, predict, closed_form(), KEY)
    assert_close(report.actual, np.stack([alone.actual, -alone.actual]))
    assert_close(report.rank_correlations, np.array([1, -1]) * alone.rank_correlation)
    assert "(the mean of 2, from -0.9" in str(report)


def test_check_resumes_and_refuses_another_run(tmp_path, monkeypatch):
    def write(folder, kind, fields, original=manifest.write):
        original(folder, kind, fields)
        written.extend([len(fields["measured"])] if fields["identity"] else [])
        if len(written) == 3:
            raise KeyboardInterrupt

    written, arguments = [], (descend, predict, Y, KEY)
    monkeypatch.setattr(manifest, "write", write)
    with pytest.raises(KeyboardInterrupt):
        attribution.check(*arguments, retrainings=5, directory=tmp_path)
    report = attribution.check(*arguments, retrainings=5, directory=tmp_path)
    assert written == [1, 2, 3, 4, 5, 6]
    assert_close(report.actual, attribution.check(*arguments, retrainings=5).actual, 0, 0)
    with pytest.raises(ValueError, match="reads other data or weights, in `-PROBE @ w`"):
        attribution.check(descend, lambda w: -PROBE @ w, Y, KEY, directory=tmp_path)


@pytest.mark.parametrize(
    ("examples", "fraction", "count"), [(5, 0.05, 5), (7, 0.3, 20), (5, 0.6, 10)]
)
def test_no_subset_is_drawn_twice(examples, fraction, count):
    values = np.arange(examples) + 1.0
    report = attribution.check(lambda w: w @ values, lambda x: x, values, KEY, fraction=fraction)
    assert (
        len({frozenset(rows.tolist()) for rows in report.dropped}) == len(report.dropped) == count
    )


@pytest.mark.parametrize("asked", [None, "high"])
def test_products_have_full_precision_unless_less_is_asked_for(asked):
    def train(weights):
        seen.add(jax.config.values["jax_default_matmul_precision"])
        return weights @ X

    seen = set()
    with jax.default_matmul_precision(asked):
        attribution.check(train, predict, attribution.influence(train, predict, 60), KEY)
    assert seen == {asked or "highest"}
