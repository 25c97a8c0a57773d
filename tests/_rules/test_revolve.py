import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._rules.revolve import first_leg, step_evaluations
from tests._core import problems
from tests.support import assert_close, temp_bytes


@functools.cache
def fewest_advances(steps, slots):
    """The optimum by exhaustive search: run some way, reverse the rest, then reverse the start."""
    if steps == 1 or slots == 1:
        return steps * (steps - 1) // 2
    return min(
        leg + fewest_advances(steps - leg, slots - 1) + fewest_advances(leg, slots)
        for leg in range(1, steps)
    )


def test_every_split_is_optimal():
    assert fewest_advances(10, 3) == 15  # the example in Griewank and Walther's paper
    steps, slots = np.mgrid[2:120, 2:12].reshape(2, -1).astype(np.int32)
    legs = jax.jit(jax.vmap(first_leg))(steps, slots).tolist()
    for n, s, leg in zip(steps.tolist(), slots.tolist(), legs, strict=True):
        best = fewest_advances(n, s)
        assert leg + fewest_advances(n - leg, s - 1) + fewest_advances(leg, s) == best
        assert step_evaluations(n, s) == best + n + 1


@pytest.mark.parametrize(("steps", "budget"), [(3, 2), (10, 3), (37, 2), (64, 6), (101, 11)])
def test_the_step_runs_as_often_as_the_optimum_says(steps, budget):
    runs = []

    def power(gain):
        def step(x, _):
            jax.debug.callback(lambda: runs.append(1))
            return x * gain, None

        return mg.unroll(step, 1.0, mg.repeat(None, steps), checkpoints=budget)[0]

    actual = jax.jit(jax.value_and_grad(power))(1.01)
    jax.effects_barrier()
    assert_close(actual, (1.01**steps, steps * 1.01 ** (steps - 1)))
    # Each step runs once more to be differentiated, and the last also once for the result.
    assert len(runs) == fewest_advances(steps, budget) + steps + 1


def unrolled(params, rate, batches, flags=None):
    return problems.score(*problems.sgd_unrolled(params, rate, batches, flags, checkpoints=2))


def by_hand(params, rate, batches):
    return problems.score(*problems.sgd_by_hand(params, rate, batches))


@pytest.mark.parametrize("flags", [None, {"mixed_mode": True}])
def test_gradients_reach_the_start_the_closure_and_the_data(flags):
    args = problems.make_params(), 0.1, problems.make_batches(5)
    actual = jax.jit(jax.grad(functools.partial(unrolled, flags=flags), (0, 1, 2)))(*args)
    assert_close(actual, jax.jit(jax.grad(by_hand, (0, 1, 2)))(*args))


def wave(gain, **options):
    def step(carry, shift):
        x, count, key = carry
        key, noise = jax.random.split(key)
        x = jnp.sin(gain * x + shift + jax.random.uniform(noise))
        return (x, count + 1, key), (x, count)

    start, feed = (1.0, 0, jax.random.key(0)), mg.each(jnp.arange(9.0))
    (x, _, _), (outputs, _) = mg.unroll(step, start, feed, **options)
    return x + outputs @ jnp.arange(9)


def in_chunks(fn):
    return jax.grad(lambda x: mg.map_tasks(fn, x * jnp.arange(3), chunk=2).sum())


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        jax.hessian,
        in_chunks,
        lambda fn: lambda x: jax.vmap(jax.grad(fn))(x * jnp.arange(3)),
        lambda fn: jax.grad(lambda x: jax.vmap(fn)(x * jnp.arange(3)).sum()),
        lambda fn: jax.grad(functools.partial(fn, truncate=7, until=lambda carry: carry[1] >= 8)),
    ],
)
@pytest.mark.costly
def test_transformations_agree_with_a_plain_scan(transform):
    actual, expected = (
        jax.jit(transform(functools.partial(wave, checkpoints=budget)))(0.7)
        for budget in (3, "off")
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
@pytest.mark.costly
def test_reverse_mode_of_a_derivative_names_the_budget_that_restores_it(inner):
    def second(budget):
        return jax.jit(jax.grad(inner(functools.partial(wave, checkpoints=budget))))(0.7)

    with pytest.raises(ValueError, match="cannot be differentiated again") as caught:
        second(3)
    least = int(re.search(r"at least `checkpoints=(\d+)`", str(caught.value))[1])
    assert_close(second(least), second("off"))
    with pytest.raises(ValueError, match=f"checkpoints={least}"):
        second(least - 1)


def test_what_has_no_derivative_or_is_not_used_does_no_harm():
    def final(gain):
        def step(carry, _):
            x, clock = carry
            clock = jax.pure_callback(lambda clock: clock + 1, clock, clock)
            return (gain * x, clock), jnp.sqrt(x - x)

        return mg.unroll(step, (1.0, jnp.zeros(())), mg.repeat(None, 6), checkpoints=2)[0][0]

    assert_close(jax.grad(final)(2.0), 6 * 2.0**5)


def test_a_hook_fires_once_per_step():
    seen = []
    hook = mg.hooks.GradHook(seen.append)

    def final(x):
        return mg.unroll(lambda x, _: (2 * hook(x), None), x, mg.repeat(None, 6), checkpoints=2)[0]

    jax.jit(jax.grad(final))(1.0)
    jax.effects_barrier()
    assert sorted(map(float, seen)) == [2, 4, 8, 16, 32, 64]


def test_memory_follows_the_budget_and_the_program_does_not_grow():
    def gradient(steps, budget):
        def final(rate, w):
            learner = mg.Learner(lambda w, _, ctx: jnp.cos(w).sum(), optax.sgd(rate))
            feed = mg.repeat(None, steps)
            return mg.unroll(learner.step, learner.init(w), feed, checkpoints=budget)[
                0
            ].params.sum()

        return jax.grad(final)

    w = jnp.ones(10_000)
    few, more = (temp_bytes(gradient(1000, budget), 0.1, w) / w.nbytes for budget in (2, 12))
    assert few < 2 + 7
    assert more - few == pytest.approx(10, abs=0.1)
    short, long = (jax.jit(gradient(n, 4)).lower(0.1, w).as_text() for n in (10, 10**6))
    assert len(long) < 1.01 * len(short)
    assert mg.plan(gradient(10, 3), 0.1, w).choices == (
        "unroll of 10 steps: binomial, storing 3 states of 80 kB, running each step 2.6 times",
    )
