"""What a GPU or a TPU is given, read from the lowered programs. None is needed for that."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._core.loop import checkpoints
from metagrad._cpu.loops import Room
from metagrad._cpu.tuning import compiling_for, tuned
from metagrad._drivers.fit import blocks
from metagrad._jaxpr import memory
from metagrad._jaxpr.notes import noted, read_notes
from metagrad._jaxpr.program import trace
from metagrad._jaxpr.traits import Trait
from tests.support import assert_close, python_loop, with_notes

on_each = pytest.mark.parametrize("platform", ["cuda", "tpu"])


@with_notes
def lowered(fn, platform, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,))


def choices(fn, platform, *args):
    return " ".join(read_notes(lowered(fn, platform, *args))["choice"])


def with_card(monkeypatch, gigabytes):
    monkeypatch.setattr(memory, "accelerator_bytes", lambda: gigabytes * 2**30)
    jax.clear_caches()


def trained(w, steps):
    learner = mg.Learner(lambda w, *_: jnp.sin(w).sum(), optax.sgd(0.1))
    return mg.unroll(learner.step, learner.init(w), mg.repeat(None, steps))[0].params.sum()


@on_each
def test_checkpoints_follow_the_memory_of_the_card(platform, monkeypatch, float32):
    gradient, w = jax.grad(lambda w: trained(w, 400)), jax.ShapeDtypeStruct((2**20,), "float32")
    with_card(monkeypatch, 64)
    assert "a checkpoint per step" in choices(gradient, platform, w)
    assert "nested 20 x 20" in choices(gradient, "cpu", w)
    with_card(monkeypatch, 8)
    assert "nested 20 x 20" in choices(gradient, platform, w)


@on_each
def test_a_prime_number_of_steps_needs_no_branch(platform, monkeypatch, float32):
    gradient, w = jax.grad(lambda w: trained(w, 1009)), jax.ShapeDtypeStruct((2**20,), "float32")
    with_card(monkeypatch, 8)

    labelled = with_notes(noted)("a branch")(checkpoints.skip_unless)
    monkeypatch.setattr(checkpoints, "skip_unless", labelled)
    assert "a branch" in choices(gradient, "cpu", w)
    assert "a branch" not in choices(gradient, platform, w)
    assert "and 1 more" in choices(gradient, platform, w)


def test_the_last_steps_in_a_loop_of_their_own_give_the_same_answer():
    def step(w, x):
        return jnp.sin(w * x), w

    def total(run, xs):
        return sum(leaf.sum() for leaf in run(xs))

    def unrolled(xs):
        return mg.unroll(step, 1.0, mg.each(xs), checkpoints=12)

    xs = jnp.linspace(1, 2, 23)
    with mg.config.tuning(False):
        assert "and 2 more" in mg.plan(unrolled, xs).choices[0]
        found = jax.value_and_grad(total, 1)(unrolled, xs)
    assert_close(found, jax.value_and_grad(total, 1)(lambda xs: python_loop(step, 1.0, xs), xs))


def test_loops_without_skips_cover_the_steps_within_the_budget():
    for steps in np.random.default_rng(0).integers(20, 200_000, 200).tolist():
        for budget in 60, 200, 1000:
            found = checkpoints._within(steps, budget, Room.anywhere())
            if found.rest:
                assert np.prod(found.levels) + found.rest == steps
                assert sum(found.levels[:-1]) + max(found.levels[-1], found.rest) <= budget
            else:
                assert np.prod(found.levels) == steps or budget == 60


@on_each
def test_particles_follow_the_memory_of_the_card(platform, monkeypatch, float32):
    smoothed = mg.es.antithetic(lambda w, key: jnp.sin(w).sum(), pairs=32, sigma=0.1)
    args = jax.ShapeDtypeStruct((10**7,), "float32"), jax.random.key(0)
    with_card(monkeypatch, 64)
    assert "64 tasks: all at once" in choices(smoothed, platform, *args)
    assert "64 tasks: 1 at a time" in choices(smoothed, "cpu", *args)
    with_card(monkeypatch, 4)
    assert re.search(r"64 tasks: [2-9] at a time", choices(smoothed, platform, *args))


@on_each
def test_tasks_leave_room_for_their_checkpoints(platform, monkeypatch, float32):
    def gradient(steps):
        return jax.grad(lambda ws: mg.map_tasks(lambda w: trained(w, steps), ws).sum())

    with_card(monkeypatch, 16)
    ws = jax.ShapeDtypeStruct((100, 2**20), "float32")
    assert "all at once" in choices(gradient(4), platform, ws)
    assert re.search(r"[34]\d at a time", choices(gradient(100), platform, ws))


@on_each
def test_fit_writes_over_its_state_in_loops_of_known_length(platform):
    run = blocks.Blocks(lambda w, x: (w + x, x), np.ones(3), mg.repeat(1.0, 99), is_saved=False)
    traced = run._compiled.trace(run.capacity, run._loop, run.initial, None, 0, 0)
    text, on_cpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in (platform, "cpu"))
    assert re.search(r"tensor<3xf64> \{(tf.aliasing_output|jax.buffer_donor)", text)
    assert (text.count("stablehlo.while"), on_cpu.count("stablehlo.while")) == (3, 1)
    assert "callback" not in text


def test_bursts_take_every_step_once():
    xs = np.linspace(1, 2, 203)
    run = lambda w, x: (jnp.sin(w * x), w), 1.0, mg.each(xs)
    with mg.config.tuning(False):
        found = mg.fit(*run, progress=False)
    assert_close(found, mg.unroll(*run))


def minimum(x, solver=None):
    return mg.implicit(lambda w: ((x @ w - 1) ** 2).sum(), 1 / x.diagonal(), solver=solver).sum()


@pytest.mark.costly
def test_the_products_of_a_solve_have_full_precision(float32):
    def precisions(solver):
        """The warning's callback lowers only for a platform that is there."""
        text = lowered(jax.grad(lambda x: minimum(x, solver)), "cpu", jnp.eye(3)).as_text()
        return set(re.findall(r"dot_general.*precision = \[(\w+)", text))

    for solver in mg.solvers.cg(), mg.solvers.minres(), mg.solvers.dense():
        assert precisions(solver) == {"HIGHEST"}
    with jax.default_matmul_precision("high"):
        assert precisions(mg.solvers.cg()) == {"HIGH"}


@on_each
def test_a_quiet_solver_never_calls_the_host(platform, float32):
    def text(solver, platform):
        return lowered(jax.grad(lambda x: minimum(x, solver)), platform, jnp.eye(3)).as_text()

    assert re.search("callback|send", text(mg.solvers.cg(), "cpu"))
    assert not re.search("callback|send", text(mg.solvers.cg(rtol=None), platform))


def test_a_residual_that_stalls_on_rounding_says_so(float32):
    def rounded(v):  # as a TPU does by default
        return jnp.linspace(1, 9, 50) * jax.lax.reduce_precision(v, 8, 7)

    with pytest.warns(mg.solvers.ConvergenceWarning, match="default_matmul_precision") as caught:
        jax.block_until_ready((mg.solvers.cg()(rounded, jnp.ones(50)), jax.effects_barrier()))
    assert "max_steps" not in str(caught[0].message)


def test_the_warning_needs_no_cpu_device(monkeypatch):
    monkeypatch.setattr("metagrad._rules.host._has_cpu", lambda: False)
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: minimum(x, mg.solvers.cg(max_steps=1)))))
    xs = jnp.diag(jnp.array([1.0, 2.0, 4.0]))[None]
    assert "host_call" in str(gradient.trace(xs).jaxpr)
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.block_until_ready((gradient(xs), jax.effects_barrier()))
    assert "Raise `max_steps` from 1" in str(caught[0].message)


@pytest.mark.parametrize(("platform", "is_tuned"), [("cpu", True), ("gpu", False)])
def test_a_known_platform_gets_only_its_own_form_traced(platform, is_tuned):
    x = np.ones((1, 2, 4, 4))
    program = trace(lambda x: jax.lax.conv(x, x[..., :2, :2], [1, 1], "SAME"), x)
    with compiling_for(platform):
        found = trace(lambda x: tuned(lambda program: program(x), program), x)
    assert not found.has(Trait.PLATFORM_CHOICE)
    assert ("convolution_product" in str(found.code.jaxpr)) == is_tuned
