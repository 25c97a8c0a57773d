import copy
import pickle
import re
import sys
import traceback

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(2, 3, 5, 2))  # tasks, steps, rows, features


def loss(w, x, ctx):
    noise = jax.random.uniform(ctx.key) + ctx.model_state
    errors = jnp.tanh(x @ w["free"]) * w["frozen"] - noise
    return mg.Loss((errors**2).mean(), count=len(x) ** 2, model_state=noise, aux=errors)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (reversed_gradient(x), None), lambda _, g: (-0.5 * g,))


def with_a_surrogate(w, x, ctx):
    return loss(w | {"free": reversed_gradient(w["free"])}, x, ctx)


def meta_loss(meta, loss=loss, optimizer=optax.adam, loop=None, **options):
    learner = mg.Learner(loss, optimizer(meta["rate"]), trainable=lambda x: x == "free", **options)

    def task(xs):
        state = learner.init(meta["w"], model_state=0.0, key=jax.random.key(0))
        state, info = mg.unroll(learner.step, state, mg.each(xs), **loop or {})
        return learner.evaluate(state, xs[0]).loss + info.loss.sum() + info.aux.std()

    return mg.map_tasks(task, X).mean()


META = {"rate": 0.1, "w": {"free": np.array([0.3, 0.0]), "frozen": 0.7}}


@pytest.mark.costly
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"first_order": True, "optimizer": optax.polyak_sgd},
        {"microbatches": 2},
        {"loss": with_a_surrogate},
        {"optimizer": lambda rate: optax.apply_if_finite(optax.sgd(rate), 9)},
        {"loop": {"truncate": 2}},
        {"loop": {"until": lambda state: state.step >= 2}},
        {"loop": {"until": lambda state: state.step >= 0, "truncate": 9}, "microbatches": 9},
    ],
)
def test_without_jit_the_meta_gradient_is_the_same(options):
    def both():
        found = jax.value_and_grad(meta_loss)(META, **options)
        return jax.tree.map(np.nan_to_num, found) if "until" in options.get("loop", ()) else found

    with jax.disable_jit():
        stepped = both()
    assert_close(stepped, both(), 1e-9)


def test_without_jit_each_step_sees_real_values_once(tmp_path, capsys, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(None))

    def noisy(w, x, ctx):
        print(int(ctx.step), f"{x:.1f}")
        if x > 1:
            breakpoint()
        return (w - x) ** 2

    def over_tasks(w, xs, ctx):
        return mg.map_tasks(lambda x: noisy(w, x, ctx), xs).sum()

    inner, outer = (mg.Learner(x, optax.sgd(0.25)) for x in (noisy, over_tasks))
    with jax.disable_jit():
        state = mg.unroll(inner.step, inner.init(0.0), mg.each(np.array([1.0, 2.0])))[0]
        assert inner.evaluate(state, 0.0).loss == 1.25**2
        feed = mg.stream([np.array([0.0, 1.0]), np.array([2.0, 3.0])], 2)
        state, info = mg.fit(outer.step, outer.init(0.0), feed, progress=False)
        jax.grad(lambda w: inner.step(inner.init(w), 7.0)[0].params)(0.0)
    said = ["0 1.0", "1 2.0", "2 0.0", "0 0.0", "0 1.0", "1 2.0", "1 3.0", "0 7.0"]
    assert (capsys.readouterr().out.splitlines(), len(stops)) == (said, 4)
    assert (state.params, info.loss.tolist()) == (2.5, [1, 8.5])


@pytest.mark.costly
def test_a_saved_run_can_be_stepped_through(tmp_path):
    def inner_loop(w, x, ctx):
        return mg.unroll(lambda w, x: (jnp.sin(w - x), None), w, mg.repeat(x, 2))[0] ** 2

    learner = mg.Learner(inner_loop, optax.adam(0.25))

    def run(steps, **options):
        return mg.fit(learner.step, learner.init(0.0), mg.repeat(1.0, steps), **options)

    run(2, directory=tmp_path)
    with jax.disable_jit():
        stepped = run(4, directory=tmp_path)
    assert_close(stepped, run(4))


def test_an_optimizer_sees_real_values_too(capsys):
    def update(grads, params):
        print(grads)
        return -grads if grads > 1 else 0 * grads

    learner = mg.Learner(lambda w, x, ctx: w**2, optax.stateless(update))
    with jax.disable_jit():
        assert learner.step(learner.init(3.0), None)[0].params == -3
    assert capsys.readouterr().out == "6.0\n"


@pytest.mark.costly
def test_what_needs_a_trace_refuses_code_that_reads_values(tmp_path):
    def reading(w, x, ctx):
        return float(x[0, 0]) and with_a_surrogate(w, x, ctx)

    with jax.disable_jit():
        with pytest.raises(ValueError, match="has a custom derivative rule"):
            jax.grad(meta_loss)(META, reading)
        with pytest.raises(ValueError, match="Leave `directory` out"):
            mg.fit(lambda s, x: (s + float(x), None), 0.0, mg.repeat(1.0, 2), directory=tmp_path)


def goes_bad(w, x, ctx):
    root = jnp.sqrt(x - w)
    return root**3


def fit_badly(loss=goes_bad):
    learner = mg.Learner(loss, optax.sgd(0.1))
    mg.fit(learner.step, learner.init(0.0), mg.each(np.array([1.0, 1, -1, 1])), progress=False)


def test_a_nan_is_traced_to_its_line():
    with pytest.raises(FloatingPointError, match=r"step 3 .*`jnp.sqrt\(x - w\)` at .*debugging.py"):
        fit_badly()
    with jax.disable_jit(), jax.debug_nans(), pytest.raises(FloatingPointError) as caught:
        fit_badly()
    assert caught.traceback[-1].name == "goes_bad"


def test_a_traceback_shows_the_users_frames():
    def frames():
        with pytest.raises(TypeError, match="incompatible shapes") as caught:
            fit_badly(lambda w, x, ctx: mg.map_tasks(lambda y: y + jnp.ones(2), X[0, 0, :, :1].T))
        return [frame.filename for frame in traceback.extract_tb(caught.tb)]

    assert [path == __file__ for path in frames()] == [True] * 4
    jax.config.update("jax_traceback_filtering", "off")
    try:
        assert sum("metagrad/_core" in path.replace("\\", "/") for path in frames()) > 5
    finally:
        jax.config.update("jax_traceback_filtering", "auto")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(cloudpickle.dumps(x))])
def test_a_used_learner_can_be_copied_and_sent(clone):
    learner = mg.Learner(
        lambda w, x, ctx: (w - x) ** 2, mg.optim.gated(optax.adam, learning_rate=1)
    )
    expected = learner.step(state := learner.init(0.0), 1.0)
    other, state = clone((learner, state))
    assert_close(other.step(state, 1.0), expected)


def test_a_profile_has_only_the_phases_of_a_step():
    text = jax.jit(jax.grad(meta_loss)).lower(META).as_text(debug_info=True)
    names = set(re.findall(r'loc\("([^"]*/[^"]*)"\(', text))
    assert any("gradient" in name for name in names)
    assert any("update" in name for name in names)
    assert not [name for name in names if re.search(r"metagrad|rewritten|jit\(_step", name)]


def test_a_tuned_convolution_adds_no_name_to_a_profile():
    def loss(w, x, ctx):
        return jnp.sin(jax.lax.conv(x, w, [1, 1], "SAME")).sum()

    def after_two_steps(w, x):
        learner = mg.Learner(loss, optax.sgd(0.1))
        return mg.unroll(learner.step, learner.init(w), mg.repeat(x, 2))[0].params.sum()

    lowered = jax.jit(jax.grad(after_two_steps)).lower(np.ones((8, 8, 3, 3)), np.ones((2, 8, 6, 6)))
    names = set(re.findall(r"jit\((\w+)\)", lowered.as_text(debug_info=True)))
    assert names <= {"after_two_steps", "step", "unroll", "apply_updates"}  # the last is optax's
