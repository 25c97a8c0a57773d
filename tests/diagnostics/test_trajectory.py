import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad.diagnostics import NonFinite, trajectory
from tests.support import assert_close


def final(state, outputs):
    return state


def test_norms_match_differentiating_the_rest_of_a_plain_loop():
    def loss(params, x, ctx):
        return jnp.cos(params["w"] @ x + params["b"] + jax.random.normal(ctx.key))

    def load(i):
        return jnp.sin(i + jnp.arange(2.0))

    learner = mg.Learner(loss, optax.sgd(0.3, momentum=0.9))
    start = learner.init({"w": jnp.array([0.5, -1.0]), "b": 0.2}, key=jax.random.key(0))

    def rest(params, state, done):
        state, total = state.replace(params=params), 0.0
        for i in range(done, 3):
            state, info = learner.step(state, load(i))
            total += info.loss
        return state.params["w"].sum() + total

    @jax.jit
    def expected(state):
        grads = []
        for done in range(4):
            grads.append(jax.grad(rest)(state.params, state, done))
            state, _ = learner.step(state, load(done))
        return jnp.array([(optax.tree.norm(grad), jnp.abs(grad["b"])) for grad in grads]).T

    feed = mg.each(np.arange(3), load)
    report = trajectory(learner.step, start, feed, lambda s, i: s.params["w"].sum() + i.loss.sum())
    assert_close(np.stack([report.norms, report.cotangents["state/params/b"]]), expected(start))
    assert report.values["state/params/b"][0] == 0.2
    assert report.nonfinite is None
    assert str(report).startswith("Stable")


@pytest.mark.parametrize(
    ("factor", "explodes", "vanishes", "word"),
    [(3, 54, None, "Explodes"), (1 / 3, None, 54, "=7`")],
)
def test_growth_and_decay_are_located_beyond_where_squares_fit(
    float32, factor, explodes, vanishes, word
):
    def step(x, _):
        return factor * x, None

    report = trajectory(step, 0.0, mg.repeat(None, 61), final, checkpoints=12)
    assert_close(report.norms, float(factor) ** np.arange(61, -1, -1), 1e-4, 0)
    assert (report.explodes_at, report.vanishes_at, report.nonfinite) == (explodes, vanishes, None)
    assert word in str(report)


def test_a_loss_summed_over_many_steps_is_no_explosion():
    report = trajectory(lambda x, _: (x, x), 1.0, mg.repeat(None, 5000), lambda _, xs: xs.sum())
    assert report.norms.tolist() == list(range(5000, -1, -1))
    assert (report.explodes_at, report.vanishes_at) == (None, None)


def test_until_ends_the_report_and_zero_steps_are_valid():
    def step(x, batch):
        return batch * x, None

    report = trajectory(step, 1, mg.repeat(2.0, 9), final, until=lambda x: x > 5)
    assert report.norms.tolist() == [8, 4, 2, 1]
    assert report.values["state"].tolist() == [1, 2, 4, 8]
    assert trajectory(step, 1.0, mg.repeat(2.0, 0), final).norms.tolist() == [1]


def root_step(state, x):
    following = {
        "best": jnp.minimum(state["best"], jnp.where(x > 5, x, jnp.inf)),
        "rate": state["rate"],
        "sum": state["sum"] + jnp.sqrt(state["rate"] * x),
    }
    return following, None


@pytest.mark.parametrize(
    ("xs", "start", "scale", "expected"),
    [
        ([1, 2, 6, 1], 0, 1, None),  # `best` starts at infinity on purpose
        ([1, 2, -1, 1], 0, 1, NonFinite("value", 2, ("state/sum",))),
        ([1, np.nan, 1, 1], 0, 1, NonFinite("value", 1, ("batch", "state/sum"))),
        ([1, 2, 3, 1], np.nan, 1, NonFinite("value", -1, ("state/sum",))),
        ([1, 2, 3, 1], 0, np.inf, NonFinite("value", 4, ("loss",))),
        ([0, 2, 0, 1], 0, 1, NonFinite("cotangent", 2, ("state/rate",))),
    ],
)
def test_the_first_non_finite_step_and_leaf_are_named(xs, start, scale, expected):
    state = {"best": np.inf, "rate": 1.0, "sum": float(start)}
    report = trajectory(root_step, state, mg.each(np.float64(xs)), lambda s, _: scale * s["sum"])
    assert report.nonfinite == expected
    assert str(report).startswith("Not finite") == (expected is not None)
    assert expected is None or expected.leaf in str(report)


@pytest.mark.parametrize(
    ("state", "feed", "loss", "message"),
    [
        (1.0, np.ones(3), final, "`repeat"),
        (1.0, mg.repeat(None, 3), lambda s, outputs: outputs, "`loss` gave.*scalar"),
        (1.0, mg.repeat(None, 3), None, "`loss` is a NoneType"),
        (1, mg.repeat(None, 3), final, "no float leaf"),
    ],
)
def test_mistakes_are_named(state, feed, loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trajectory(lambda x, _: (x, x), state, feed, loss)
