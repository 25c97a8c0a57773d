import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from tests._core.problems import (
    loss,
    make_batches,
    make_params,
    row,
    score,
    sgd_by_hand,
    sgd_unrolled,
)
from tests.support import (
    assert_close,
    count_compiles,
    dot,
    finite_difference,
    python_loop,
    random_like,
    temp_bytes,
)


def through(run, **options):
    return lambda meta: score(*run(*meta, **options))


def make_meta(steps, seed=0):
    return make_params(seed), jnp.array(0.1), make_batches(steps, seed=seed + 1)


@pytest.mark.parametrize("seed", range(1, 3))
@pytest.mark.costly
def test_it_equals_a_python_loop_of_any_step(seed):
    rng = np.random.default_rng(seed)
    steps = int(rng.integers(1, 12))
    xs = {"shift": rng.normal(size=(steps, 3)), "count": rng.integers(5, size=steps)}

    def run(loop, gain):
        def step(carry, x):
            value, total, key, constant = carry
            key, noise_key = jax.random.split(key)
            value = jnp.sin(gain * value + x["shift"]) + constant * jax.random.normal(
                noise_key, (3,)
            )
            return (value, total + x["count"], key, constant), {"norm": value @ value, "n": total}

        (value, total, *_), outputs = loop(step, (jnp.ones(3), 0, jax.random.key(seed), gain / 9))
        return value.sum() + outputs["norm"].sum(), (total, outputs)

    def ours(step, start):
        return mg.unroll(step, start, mg.each(xs))

    def plain(step, start):
        return python_loop(step, start, [row(xs, t) for t in range(steps)])

    gradient = jax.value_and_grad(run, 1, has_aux=True)
    assert_close(gradient(ours, 0.8), gradient(plain, 0.8))


@pytest.mark.parametrize("checkpoints", ["auto", "off", 7, 6])
@pytest.mark.costly
def test_grad_and_jvp_equal_a_python_loop(checkpoints):
    meta = make_meta(7)
    direction = random_like(meta, 5)
    ours = through(sgd_unrolled, checkpoints=checkpoints)
    expected = jax.grad(through(sgd_by_hand))(meta)
    assert_close(jax.jit(jax.grad(ours))(meta), expected)
    assert_close(jax.jvp(ours, (meta,), (direction,))[1], dot(expected, direction))


@pytest.mark.parametrize("checkpoints", ["auto", 6])
@pytest.mark.costly
def test_second_order_and_vmap(checkpoints):
    params, rate, batches = make_meta(7)

    def slope(run, rate, **options):
        return jax.grad(lambda rate: score(*run(params, rate, batches, **options)))(rate)

    curvature = jax.grad(lambda rate: slope(sgd_unrolled, rate, checkpoints=checkpoints))
    rates = jnp.array([rate, 2 * rate])
    expected = [finite_difference(lambda r: slope(sgd_by_hand, r), r, 1.0) for r in rates]
    assert_close(jax.jit(jax.vmap(curvature))(rates), jnp.array(expected), rtol=1e-6)


@pytest.mark.parametrize("cut", [0, 2, 7])
@pytest.mark.costly
def test_where_it_is_cut_changes_nothing(cut):
    def run(meta, cuts):
        params, rate, batches = meta

        def noisy(params, batch, ctx):
            return loss(params, batch) * (1 + jax.random.uniform(ctx.key) / (1 + ctx.step))

        learner = mg.Learner(noisy, optax.adam(rate))
        state, losses = learner.init(params, key=jax.random.key(0)), []
        for part in cuts:
            state, info = mg.unroll(learner.step, state, mg.each(row(batches, part)))
            losses.append(info.loss)
        return score(state.params, jnp.concatenate(losses))

    gradient, meta = jax.value_and_grad(run), make_meta(7)
    in_two = jax.jit(lambda meta: gradient(meta, [slice(cut), slice(cut, None)]))(meta)
    assert_close(in_two, jax.jit(lambda meta: gradient(meta, [slice(None)]))(meta))


def test_three_levels_match_finite_differences():
    batches = make_batches(2)

    def top(inner_rate):
        def middle_loss(params, _, ctx):
            return loss(sgd_unrolled(params, inner_rate, batches)[0], row(batches, 0))

        middle = mg.Learner(middle_loss, optax.adam(0.05))
        state, _ = mg.unroll(middle.step, middle.init(make_params()), mg.repeat(None, 3))
        return loss(state.params, row(batches, 1))

    value_and_slope = jax.jit(jax.value_and_grad(top))
    expected = finite_difference(lambda rate: value_and_slope(rate)[0], 0.2, 1.0)
    assert abs(expected) > 1e-3
    assert_close(value_and_slope(0.2)[1], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "feed", [lambda: mg.repeat(jnp.ones(2), 0), lambda: mg.each(jnp.ones((0, 2)))]
)
def test_zero_steps(feed):
    def run(x):
        return mg.unroll(lambda x, batch: (x * batch.sum(), batch), x, feed())

    assert run(3.0)[0] == 3.0
    assert run(3.0)[1].shape == (0, 2)
    assert jax.grad(lambda x: run(x)[0])(3.0) == 1.0


def test_loaded_batches_are_never_stored():
    def run(x, steps):
        keys = jax.random.split(jax.random.key(0), steps)
        feed = mg.each(keys, lambda key: jax.random.normal(key, (10_000,)))
        return mg.unroll(lambda x, batch: (jnp.sin(x * batch).mean(), None), x, feed)[0]

    short, long = (temp_bytes(jax.grad(lambda x, n=n: run(x, n)), 1.0) for n in (10, 1000))
    assert long - short < 80_000


@pytest.mark.parametrize(
    "options", [{"checkpoints": 16}, {}, {"until": lambda state: state.params["head"][0] > 9}]
)
@pytest.mark.costly
def test_a_frozen_body_adds_nothing_per_stored_state(options):
    params = {"body": jnp.ones((3000, 40)), "head": jnp.ones(40)}
    batch = jnp.ones((1, 3000)), jnp.ones(1)

    def memory(steps, trainable):
        def run(params):
            learner = mg.Learner(loss, optax.adam(0.1), trainable=trainable)
            state, _ = mg.unroll(
                learner.step, learner.init(params), mg.repeat(batch, steps), **options
            )
            return learner.evaluate(state, batch).loss

        return temp_bytes(jax.grad(run), params)

    def per_state(trainable):
        return (memory(16, trainable) - memory(8, trainable)) / 8

    assert per_state({"body": False, "head": True}) < 10 * params["head"].nbytes  # 0.3% of the body
    if "checkpoints" in options:
        assert per_state(None) > 3 * params["body"].nbytes


def test_ten_learning_rates_trace_once():
    traces = []

    @jax.jit
    @jax.grad
    def meta_gradient(rate):
        traces.append(rate)
        return score(*sgd_unrolled(make_params(), rate, make_batches(3)))

    slopes = {float(meta_gradient(rate)) for rate in np.linspace(0.01, 0.1, 10)}
    assert (len(traces), len(slopes)) == (1, 10)


def test_outside_jit_the_same_step_compiles_once():
    learner, batches = mg.Learner(loss, optax.adam(0.1)), make_batches(3)
    batch, state = row(batches, 0), learner.init(make_params(), key=jax.random.key(0))
    with count_compiles() as first:
        state, _ = mg.unroll(learner.step, learner.step(state, batch)[0], mg.each(batches))
    with count_compiles() as later:
        for _ in range(3):
            state, _ = mg.unroll(learner.step, learner.step(state, batch)[0], mg.each(batches))
    assert first
    assert not later
    assert state.step == 16


def test_outside_jit_a_step_of_ones_own_compiles_once():
    def step(w, x):
        def value(w):
            return jax.lax.scan(lambda h, _: (jax.nn.relu(h @ w), None), x, length=2)[0].sum()

        return w - 0.1 * jax.grad(value)(w), None

    w, feed = jnp.eye(2), mg.repeat(jnp.ones(2), 3)
    mg.unroll(step, w, feed)
    with count_compiles() as later:
        mg.unroll(step, w, feed)
    assert not later


def test_a_rebound_variable_is_seen():
    def step(x, batch):
        return jax.nn.relu(x * gain) * batch, None

    def load(index):
        return gain + index

    def run(new_gain):
        nonlocal gain
        gain = new_gain
        x, _ = mg.unroll(step, 1.0, mg.each(jnp.zeros(2), load))
        return x * mg.map_tasks(load, jnp.zeros(1))[0]

    gain = None
    assert [run(1.0), run(2.0), jax.grad(run)(3.0)] == [1, 2**5, 5 * 3**4]


def test_steps_that_differ_only_in_a_custom_rule_are_told_apart():
    def slope(factor):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda x, t: (x[0], factor * t[0]))
        return jax.grad(
            lambda x: mg.unroll(lambda x, _: (same(x), None), x, mg.repeat(None, 2))[0]
        )(1.0)

    assert [slope(2.0), slope(3.0)] == [4, 9]


def test_a_checkpointed_step_still_stores_no_frozen_leaf():
    def run(body):
        step = jax.checkpoint(lambda state, _: ((state[0], jnp.sin(state[0][0] * state[1])), None))
        return mg.unroll(step, (body, 1.0), mg.repeat(None, 16))[0][1]

    assert temp_bytes(jax.grad(run), jnp.ones(100_000)) < 3 * 800_000


def test_outside_jit_steps_that_differ_only_in_a_value_are_told_apart():
    def power(gain):
        return mg.unroll(lambda x, _: (x * gain, None), 1.0, mg.repeat(None, 3))[0]

    assert [power(gain) for gain in (2.0, 3.0, jnp.array(4.0), jnp.array(5.0))] == [8, 27, 64, 125]


@pytest.mark.parametrize("checkpoints", ["auto", "off", 6])
def test_a_stopped_task_stays_put_and_gives_no_nan(checkpoints):
    def step(x, rate):
        return x - rate * jnp.sqrt(x), jnp.log(x)  # NaN once x is negative

    def ours(x, rate):
        feed = mg.repeat(rate, 7)
        x, logs = mg.unroll(step, x, feed, until=lambda x: x < 0, checkpoints=checkpoints)
        return x + logs.sum(), logs

    def plain(x, rate):
        logs = []
        while len(logs) < 7 and x >= 0:
            x, log = step(x, rate)
            logs.append(log)
        return x + sum(logs), jnp.array(logs + [0.0] * (7 - len(logs)))

    starts = jnp.array([-1.0, 0.2, 2.0, 50.0])
    gradient = jax.value_and_grad(ours, (0, 1), has_aux=True)
    together = jax.jit(jax.vmap(gradient, (0, None)))(starts, 0.7)
    for index, start in enumerate(starts):
        expected = jax.value_and_grad(plain, (0, 1), has_aux=True)(start, 0.7)
        assert_close(row(together, index), expected)
        assert_close(gradient(start, 0.7), expected)


@pytest.mark.parametrize("kept", [0, 2, 5, 9])
@pytest.mark.costly
def test_truncate_makes_the_earlier_state_a_constant(kept):
    meta, cut = make_meta(5), max(0, 5 - kept)

    def plain(params, rate, batches):
        early = jnp.zeros(0)
        if cut:
            params, early = jax.lax.stop_gradient(
                sgd_by_hand(params, rate, row(batches, slice(cut)))
            )
        params, late = sgd_by_hand(params, rate, row(batches, slice(cut, None)))
        return params, jnp.concatenate([early, late])

    ours = jax.jit(jax.value_and_grad(through(sgd_unrolled, truncate=kept)))(meta)
    assert_close(ours, jax.value_and_grad(through(plain))(meta))


def test_with_truncate_memory_ignores_the_prefix():
    def memory(steps, truncate):
        def run(gain):
            feed = mg.repeat(None, steps)
            start = jnp.ones(1000)
            return mg.unroll(
                lambda x, _: (jnp.sin(gain * x), None), start, feed, truncate=truncate
            )[0].sum()

        return temp_bytes(jax.grad(run), 1.0)

    assert memory(100_000, 5) == memory(50, 5) < memory(50, None) / 3


def identity(state, batch):
    return state, None


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mg.unroll(identity, 0.0, jnp.ones(3)), TypeError, "an array.*repeat.*each"),
        (lambda: mg.unroll(identity, 0.0, (1, 2)), TypeError, "a tuple.*repeat.*each"),
        (lambda: mg.repeat(None, -1), ValueError, "`steps` is -1"),
        (lambda: mg.repeat(None, 2.5), TypeError, "`steps` must be an int"),
        (lambda: jax.jit(lambda n: len(mg.repeat(None, n)))(3), TypeError, "`steps`.*static"),
        (
            lambda: mg.each({"x": jnp.ones(3), "y": jnp.ones(4)}),
            ValueError,
            "xs/x has 3, xs/y has 4",
        ),
        (lambda: mg.each({"x": jnp.ones(3), "y": 1.0}), ValueError, "xs/y is a scalar"),
        (lambda: mg.each(jnp.ones(3), jnp.ones(3)), TypeError, r"`load`.*each\(\(x, y\)\)"),
        (lambda: mg.unroll(None, 0.0, mg.repeat(None, 1)), TypeError, "learner.step"),
        (lambda: mg.unroll(lambda x, _: x, 0.0, mg.repeat(None, 1)), TypeError, "a pair"),
        (
            lambda: mg.unroll(identity, {"name": "a"}, mg.repeat(None, 1)),
            TypeError,
            "state/name is a str",
        ),
        (
            lambda: mg.unroll(
                lambda s, _: ({"a": s["a"][:1]}, None), {"a": jnp.ones(2)}, mg.repeat(None, 2)
            ),
            TypeError,
            "shape of state/a changes",
        ),
        (
            lambda: mg.unroll(identity, 0.0, mg.repeat(None, 3), truncate=-1),
            ValueError,
            "`truncate`",
        ),
        (
            lambda: mg.unroll(identity, 0.0, mg.repeat(None, 3), until=2),
            TypeError,
            "`until`.*function",
        ),
        (
            lambda: mg.unroll(identity, 0.0, mg.repeat(None, 3), until=jnp.sin),
            TypeError,
            "one bool",
        ),
    ],
)
def test_mistakes_are_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()
