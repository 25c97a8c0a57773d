import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import metagrad as mg
from metagrad.diagnostics import check_gradient
from tests.support import random_like


@pytest.fixture(params=["float32", "float64"])
def precision(request):
    if request.param == "float32":
        request.getfixturevalue("float32")
    return request.param


def meta_loss(activation):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(40, 3)))
    y = jnp.sin(2 * x[:, 0])

    def error(params, rows):
        hidden = x[rows] @ params["w"] + params["idle"][None]
        hidden = hidden - hidden.mean(0, keepdims=True)  # which cancels the bias
        return ((activation(hidden) @ params["v"] - y[rows]) ** 2).mean()

    def fn(meta):
        def loss(params, batch, ctx):
            return error(params, slice(20)) + meta["decay"] * params["v"] @ params["v"]

        learner = mg.Learner(loss, optax.sgd(meta["rate"], momentum=0.5))
        state, _ = mg.unroll(learner.step, learner.init(meta["params"]), mg.repeat(None, 10))
        return error(state.params, slice(20, None))

    return jax.jit(fn)


def draw(seed):
    params = random_like({"w": np.ones((3, 16)), "idle": np.ones(16), "v": np.ones(16)}, seed, 0.4)
    return {"params": params, "rate": 0.05, "decay": 1e-3, "unused": 1.0}


def wrong_leaves(report):
    return {row.leaf for row in report.directions if row.verdict == "wrong"}


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.relu])
@pytest.mark.costly
def test_a_right_gradient_passes_and_one_faulty_leaf_is_named(precision, activation):
    fn = meta_loss(activation)
    grad = jax.jit(jax.grad(fn))
    for seed in range(2):
        meta = draw(seed)
        report = check_gradient(fn, meta, gradient=grad(meta), seed=seed)
        assert report, report
    faulty = grad(meta)
    faulty["params"]["v"] = faulty["params"]["v"].at[::2].set(0)  # right along its own direction
    report = check_gradient(fn, meta, gradient=faulty)
    assert not report
    assert wrong_leaves(report) == {"meta/params/v"}
    assert str(report).startswith("Wrong: the gradient of meta/params/v disagrees")


def test_catches_a_stop_gradient_in_the_inner_loss(precision):
    def fn(meta):
        def loss(w, batch, ctx):
            return (w - meta["target"]) ** 2 + lax.stop_gradient(meta["decay"]) * w**2

        learner = mg.Learner(loss, optax.sgd(0.1))
        return mg.unroll(learner.step, learner.init(0.5), mg.repeat(None, 5))[0].params

    assert wrong_leaves(check_gradient(fn, {"target": 2.0, "decay": 1e-4})) == {"meta/decay"}


def test_catches_a_custom_rule_that_is_slightly_wrong(precision):
    excess = {"float32": 0.03, "float64": 1e-4}[precision]

    @jax.custom_vjp
    def sine(x):
        return jnp.sin(x)

    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: ((1 + excess) * g * jnp.cos(x),))
    meta = {"big": np.linspace(0, 1, 50), "small": np.linspace(0, 1, 3)}
    report = check_gradient(lambda m: (m["big"] ** 2).sum() + sine(m["small"]).sum() / 10, meta)
    assert wrong_leaves(report) == {"meta/small"}


AWKWARD = {
    "tiny value": (lambda x: 1e-20 * jnp.sin(x), 1.0),
    "huge value": (lambda x: 1e20 * jnp.sin(x), 1.0),
    "tiny point": (jnp.log, 1e-8),
    "tiny point, wide function": (jnp.exp, 1e-8),
    "zero point": (jnp.exp, 0.0),
    "large offset": (lambda x: 1e3 + jnp.sin(x), 1.0),
    "cancellation": (lambda x: jnp.exp(jnp.log(1e3 + x)) - 1001, 1.0),
    "fast ripple": (lambda x: x + jnp.sin(300 * x) / 100, 1.0),
    "near a jump": (lambda x: x + (x > 1.001), 1.0),
    "lost in rounding": (lambda x: jnp.exp(jnp.log(1e6 + x)) - 1e6, 1.0),
    "near a NaN": (lambda x: jnp.sqrt(x - 0.99), 1.0),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_functions_raise_no_alarm_and_hide_no_fault(precision, name):
    fn, x = AWKWARD[name]
    fn, slope = jax.jit(fn), jax.jit(jax.grad(fn))(x)
    assert check_gradient(fn, x, gradient=slope)
    assert not check_gradient(fn, x, gradient=1.05 * slope)
    verdict = check_gradient(fn, x, gradient=0 * slope).verdict
    is_hopeless = (name, precision) == ("lost in rounding", "float32")
    assert verdict == ("inconclusive" if is_hopeless else "wrong")


def test_a_fault_that_averages_out_at_large_steps_does_not_pass(precision):
    assert not check_gradient(lambda x: x + lax.stop_gradient(jnp.sin(1e3 * x) / 1e4), 1.0)
    straight_through = check_gradient(lambda x: x + lax.stop_gradient(jnp.round(x) - x), 1.2)
    assert straight_through.verdict == "wrong"


def test_a_stationary_point_passes(precision):
    assert check_gradient(lambda x: 1 + ((x - 1) ** 2).sum(), np.ones(3))


def test_says_so_when_it_cannot_tell(precision):
    report = check_gradient(lambda x: 1e30 + x, 1.0)
    assert (report.verdict, bool(report)) == ("inconclusive", False)
    assert "float64" in str(report)


def test_float32_alone_raises_no_alarm_on_a_rough_function(float32, monkeypatch):
    def refuse(*args):
        raise TypeError("no float64 here")

    monkeypatch.setattr("metagrad.diagnostics._landscape.in_float64", refuse)
    assert check_gradient(meta_loss(jax.nn.relu), draw(0)).verdict != "wrong"


def test_a_path_through_the_host_that_the_gradient_misses_is_caught(precision):
    def fn(x):
        return x + jax.pure_callback(np.sin, x, lax.stop_gradient(x))

    assert check_gradient(fn, 1.0).verdict == "wrong"


def test_a_nan_gradient_is_wrong():
    report = check_gradient(lambda x: jnp.linalg.norm(x), np.zeros(2))
    assert report.verdict == "wrong"
    assert "not finite" in str(report)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: check_gradient(jnp.sin, np.ones(2)), "`fn` gave.*scalar"),
        (lambda: check_gradient(jnp.log, -1.0), "is nan"),
        (lambda: check_gradient(jnp.sin, 1), "no floating-point"),
        (lambda: check_gradient(jnp.sin, 1.0, directions=0), "directions"),
        (lambda: check_gradient(jnp.sin, 1.0, rtol=0), "rtol"),
        (lambda: check_gradient(sum, [1.0, 2.0], gradient=[1.0]), "structure of `meta`"),
        (lambda: jax.jit(lambda x: check_gradient(jnp.sin, x))(1.0), "outside jit"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
