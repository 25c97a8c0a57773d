import jax.numpy as jnp
import numpy as np
import pytest

import metagrad as mg
from metagrad.diagnostics import smoothness


def bowl(meta):
    return (meta["x"] ** 2).sum() * meta["n"]


META = {"x": np.array([3.0, 4.0]), "n": 2}


def test_a_quadratic_has_the_known_ratio_and_reach():
    report = smoothness(bowl, META)  # the ratio is 1 - length / 10
    assert (report.step_length, report.ratio) == pytest.approx((0.05, 0.995))
    assert report
    overshoot = smoothness(bowl, META, update={"x": -3 * META["x"], "n": None})
    assert (overshoot.ratio, overshoot.reach) == pytest.approx((-0.5, 3.75))
    assert not overshoot
    assert "only up to a length of 3.75" in str(overshoot)


@pytest.mark.parametrize(("rate", "is_smooth"), [(2.8, True), (3.9, False)])
def test_tells_a_settled_logistic_map_from_a_chaotic_one(float32, rate, is_smooth):
    def last(rate):
        return mg.unroll(lambda x, _: (rate * x * (1 - x), None), 0.3, mg.repeat(None, 60))[0]

    report = smoothness(last, rate)
    assert bool(report) == is_smooth
    assert report.reach > 0.1 if is_smooth else report.reach < 1e-5
    assert str(report).startswith("Smooth" if is_smooth else "Not predictive")


def test_a_step_lost_in_rounding_is_not_called_rough(float32):
    report = smoothness(lambda x: 1e6 + x, 1.0)
    assert not report
    assert str(report).startswith("Too small to tell")


def test_judges_a_gradient_from_another_estimator():
    def rippled(x):
        return x + jnp.sin(1e6 * x) / 1e4

    assert not smoothness(rippled, 1.0)
    assert smoothness(rippled, 1.0, gradient=1.0)
    assert smoothness(rippled, 1.0, gradient=-1.0).ratio == pytest.approx(-1, abs=0.03)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (jnp.floor, {}, "gradient is zero"),
        (lambda x: jnp.sqrt(x - 1), {}, "trajectory"),
        (jnp.sin, {"update": 0.0}, "`update` has length 0"),
        (jnp.sin, {"update": np.ones(2)}, "`update`.*shape"),
    ],
)
def test_mistakes_are_named(fn, options, message):
    with pytest.raises(ValueError, match=message):
        smoothness(fn, 1.0, **options)
