import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad.attribution import Mixture, mixture
from tests.support import assert_close, count_compiles

SOURCES = np.repeat(["a", "b", "junk"], [2, 10, 8])
POINTS = np.eye(3)[np.repeat([0, 1, 2], [2, 10, 8])]
WANTED = np.array([0.7, 0.3, 0])


def train(weights):
    """It ends at the weighted mean of the points, which is the shares."""
    learner = mg.Learner(lambda w, x, ctx: weights @ ((w[None] - x) ** 2).sum(1), optax.sgd(0.025))
    return mg.unroll(learner.step, learner.init(jnp.zeros(3)), mg.repeat(POINTS, 3))[0].params


@pytest.mark.costly
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_best_shares_are_found_at_any_scale_of_the_loss(scale):
    found = mixture(train, lambda w: scale * ((w - WANTED) ** 2).sum(), SOURCES, rounds=16)
    assert list(found.shares.values()) == pytest.approx(WANTED, abs=0.02)
    assert_close(found.history[0], np.array([0.1, 0.5, 0.4]))
    assert_close(found.measured, scale * ((found.history - WANTED) ** 2).sum(1), 1e-6)


@pytest.mark.costly
@pytest.mark.parametrize("is_mixture", [True, False])
def test_rounds_compile_once_and_resume(is_mixture, tmp_path, capsys):
    def run(rounds, **options):
        given = train, lambda w: ((w - WANTED) ** 2).sum()
        if is_mixture:
            return mixture(*given, SOURCES, rounds=rounds, **options).history
        return mg.attribution.select(*given, 20, keep=0.8**rounds, rounds=rounds, **options)

    run(2), run(2, directory=tmp_path)
    with count_compiles() as compiled:
        assert_close(run(4, directory=tmp_path, progress=True), run(4))
    assert not compiled
    assert capsys.readouterr().err.count("Replaying") == 2


def test_a_sample_has_the_shares_and_repeats_no_row_early():
    found = Mixture({"a": 0.5, "b": 0.5, "junk": 0.0}, None, None)
    counts = np.bincount(found.sample(SOURCES, 14, seed=0), minlength=20)
    assert (sorted(counts[:2]), sorted(counts[2:12])) == ([3, 4], [0] * 3 + [1] * 7)
    assert not counts[12:].any()
    with pytest.raises(ValueError, match="has no 'a'"):
        found.sample(["b"], 4, seed=0)


def test_one_source_is_no_mixture():
    with pytest.raises(ValueError, match="needs two or more"):
        mixture(train, jnp.sum, ["a"] * 20)
