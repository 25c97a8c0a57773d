import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._core.loop.checkpoints import Schedule, checkpointed_scan, levels_within
from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.equations import walk
from metagrad._jaxpr.program import trace
from tests.support import assert_close, random_like, temp_bytes


def wave(gain, xs, checkpoints, width=1):
    def step(x, shift):
        return jnp.sin(gain * x + shift), x[0]

    x, outputs = mg.unroll(step, jnp.ones(width), mg.each(xs), checkpoints=checkpoints)
    return x.mean() + outputs @ xs


def wave_by_hand(gain, xs):
    """The value and the slope, in NumPy's forward mode."""
    x, tangent, value, slope = 1.0, 0.0, 0.0, 0.0
    for shift in xs:
        value, slope = value + x * shift, slope + tangent * shift
        x, tangent = np.sin(gain * x + shift), np.cos(gain * x + shift) * (x + gain * tangent)
    return value + x, slope + tangent


def promised(steps):
    return 2 * math.ceil(math.log2(steps))


@pytest.mark.parametrize("steps", [1, 2, 3, 13, 64, 97, 360, 1009])
@pytest.mark.costly
def test_the_budget_never_changes_the_answer(steps):
    rng = np.random.default_rng(steps)
    xs = rng.normal(size=steps)
    for budget in {promised(steps), int(rng.integers(promised(steps), 2 * steps + 1))}:
        actual = jax.jit(jax.value_and_grad(lambda gain, b=budget: wave(gain, xs, b)))(0.9)
        assert_close(actual, wave_by_hand(0.9, xs))


def test_every_promised_budget_is_met():
    rng = np.random.default_rng(0)
    for steps in [*range(2, 300), *rng.integers(300, 10**7, size=100).tolist()]:
        for budget in (promised(steps), int(rng.integers(promised(steps), 3 * promised(steps)))):
            levels = levels_within(steps, budget)
            assert sum(levels) <= budget
            assert steps <= math.prod(levels) < 2 * steps


@pytest.mark.parametrize(("steps", "budget"), [(1009, 20), (1009, 64), (400, 40)])
def test_memory_follows_the_budget(steps, budget):
    width, xs = 10_000, jnp.ones(steps)
    states = temp_bytes(jax.grad(lambda gain: wave(gain, xs, budget, width)), 0.9) / (8 * width)
    levels = len(levels_within(steps, budget))
    assert states <= budget + 2 * levels + 4  # each level has a carry and a cotangent in hand


@pytest.mark.parametrize("steps", [5, 100, 1009])
def test_an_impossible_budget_names_the_least_that_works(steps):
    def trace(budget):
        return jax.eval_shape(lambda: wave(0.9, jnp.ones(steps), budget))

    with pytest.raises(ValueError, match=r"`checkpoints=1` is too few") as caught:
        trace(1)
    least = int(re.search(r"at least (\d+)", str(caught.value))[1])
    assert least <= promised(steps)
    trace(least)
    with pytest.raises(ValueError, match=f"at least {least}"):
        trace(least - 1)


@pytest.mark.parametrize("value", ["on", -3, 2.0, True, None])
def test_a_bad_setting_is_named(value):
    with pytest.raises((TypeError, ValueError), match="`checkpoints"):
        wave(0.9, jnp.ones(5), value)


def decay(rate, start, steps, optimizer=optax.sgd):
    learner = mg.Learner(lambda w, _, ctx: w @ w / 2, optimizer(rate))
    return mg.unroll(learner.step, learner.init(start), mg.repeat(None, steps))[0].params.sum()


@pytest.mark.parametrize("width", [10, 100_000])
def test_the_program_does_not_grow_with_the_steps(width):
    def size(steps):
        program = jax.jit(jax.grad(lambda rate, w: decay(rate, w, steps, optax.adam)))
        return len(program.lower(0.1, jnp.ones(width)).as_text())

    assert size(50_000) <= 3 * size(500)


@pytest.mark.parametrize("steps", [10**6, 1_000_003])
@pytest.mark.costly
def test_a_million_steps_fit_in_32_megabytes(steps):
    rate, start = 1e-6, jnp.ones(100)
    compiled = jax.jit(jax.grad(lambda r, w: decay(r, w, steps))).lower(rate, start).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32e6
    assert_close(compiled(rate, start), -100 * steps * (1 - rate) ** (steps - 1), rtol=1e-8)


def test_plan_tells_the_choices_and_the_memory_without_running():
    def meta_loss(w, xs):
        def task(x):
            return mg.unroll(lambda w, x: (jnp.sin(w * x), None), w, mg.repeat(x, 10_000))[0].sum()

        return mg.map_tasks(task, xs, chunk=2).sum()

    huge = jax.ShapeDtypeStruct((250_000,), jnp.float32), jax.ShapeDtypeStruct((6,), jnp.float32)
    plan = mg.plan(jax.grad(meta_loss), *huge)
    assert set(plan.choices) == {
        "map_tasks over 6 tasks: 2 at a time, recomputed",
        "unroll of 10000 steps: checkpoints nested 100 x 100, storing 200 states of 1 MB",
    }
    assert 400e6 < plan.working_bytes < 430e6
    assert (plan.argument_bytes, plan.output_bytes) == (1_000_024, 1_000_000)
    assert "MB working, 1 MB of arguments, 1 MB of outputs" in str(plan)


def layer(w, x):
    return w - 0.01 * x.T @ jnp.tanh(x @ w), None


@pytest.mark.parametrize(("product_levels", "runs"), [(0, 3), (1, 2), (2, 1)])
def test_each_level_that_stores_products_spares_a_run_of_them(product_levels, runs):
    def total(w, xs):
        return checkpointed_scan(layer, w, xs, 12, Schedule((4, 3), product_levels))[0].sum()

    gradient = jax.make_jaxpr(jax.grad(total))(jnp.ones((96, 96)), jnp.ones((12, 40, 96)))
    products = [(e, n) for e, n in walk(gradient.jaxpr) if e.primitive is jax.lax.dot_general_p]
    assert sum(n for e, n in products if e.outvars[0].aval.shape == (40, 96)) == 12 * runs


@pytest.mark.parametrize(("rows", "stored"), [(8, 8), (40, 40), (128, 128 + 96)])
def test_a_kernels_gradient_is_stored_only_if_it_sums_many_rows(rows, stored):
    step = trace(layer, jnp.ones((96, 96), "float32"), jnp.ones((rows, 96), "float32"))
    assert measure(step).costly_bytes == 4 * 96 * stored


@pytest.mark.parametrize(
    ("rows", "steps", "is_all"), [(2, 36, True), (2, 37, True), (128, 36, False)]
)
def test_every_steps_products_are_stored_while_they_take_less_than_the_states(rows, steps, is_all):
    w, xs = random_like((jnp.zeros((256, 256)), jnp.zeros((steps, rows, 256))), 0)

    def gradient(scan):
        return jax.jit(jax.grad(lambda w, xs: jnp.sin(scan(w / 16, xs / 16)[0]).sum(), (0, 1)))

    ours = gradient(lambda w, xs: mg.unroll(layer, w, mg.each(xs)))
    (choice,) = mg.plan(ours, w, xs).choices
    assert choice.endswith("large products" + " of every step" * is_all)
    assert_close(ours(w, xs), gradient(lambda w, xs: jax.lax.scan(layer, w, xs))(w, xs))
