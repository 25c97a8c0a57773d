import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg

rng = np.random.default_rng(0)
X = rng.normal(size=(140, 3))
CORRUPT = np.arange(0, 40, 4)
Y = X.sum(1) - 9 * np.sign(X.sum(1)) * np.isin(np.arange(140), CORRUPT)


def train(weights):
    learner = mg.Learner(lambda w, _, ctx: weights @ (X[:40] @ w - Y[:40]) ** 2, optax.sgd(0.002))
    return mg.unroll(learner.step, learner.init(jnp.zeros(3)), mg.repeat(None, 20))[0].params


def target_loss(w):
    return ((X[40:] @ w - Y[40:]) ** 2).mean()


def test_corrupt_examples_go_and_a_directory_changes_nothing(tmp_path):
    kept = mg.attribution.select(train, target_loss, 40, keep=0.5)
    assert len(kept) == 20
    assert not np.isin(CORRUPT, kept).any()
    for _ in range(2):
        assert (
            mg.attribution.select(train, target_loss, 40, keep=0.5, directory=tmp_path) == kept
        ).all()


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep": 50}, {"keep": 0.5, "rounds": 0}])
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"`{[*options][-1]}"):
        mg.attribution.select(train, target_loss, 40, **options)


def test_examples_that_are_alike_share_their_noisy_scores():
    is_bad, rng = np.arange(1000) % 5 == 0, np.random.default_rng(0)
    scores, alike = 2 * is_bad + 3 * rng.normal(size=1000), is_bad + rng.random(1000)
    given = lambda weights: weights @ scores, lambda x: x, 1000
    assert is_bad[mg.attribution.select(*given, keep=0.8, rounds=1)].sum() > 100
    assert not is_bad[mg.attribution.select(*given, keep=0.8, rounds=1, alike=alike)].any()
    with pytest.raises(ValueError, match="`alike` has the shape"):
        mg.attribution.select(*given, keep=0.8, alike=alike[1:])
