"""`fit` with no directory: it is `unroll`, with a bar, callbacks and a check for NaN."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._drivers.fit import blocks, driver
from tests._drivers.fit.runs import assert_identical, noisy_run
from tests.support import assert_close, count_compiles


def add(total, x):
    return total + x, total


@pytest.mark.parametrize("every", [1, 7, 1000])
def test_equals_unroll_wherever_it_is_cut(every):
    run = noisy_run(steps=23)
    cut = mg.fit(*run, callback=lambda *_: None, callback_every=every, progress=False)
    assert_identical(cut, mg.fit(*run, progress=False))
    assert_close(blocks.plain(cut), blocks.plain(mg.unroll(*run)))


def test_any_state_and_outputs():
    def step(state, x):
        key, output_key = jax.random.split(state["key"])
        state = state | {"key": key, "weak": state["weak"] + x, "half": state["half"] * 2}
        return state, (output_key, x > 1, jnp.zeros((0, 2)), 1j * x, None, 3)

    state = {"key": jax.random.key(1), "weak": 0, "half": jnp.ones(2, jnp.bfloat16), "same": 2.0}
    run = step, state, mg.each(np.arange(4, dtype=np.float32))
    assert_identical(mg.fit(*run, progress=False), mg.unroll(*run))


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_no_state_no_output_or_no_steps(steps):
    for run in (lambda _, x: (None, x), None), (lambda total, x: (total + x, None), 0.0):
        feed = mg.repeat(2.0, steps)
        assert_identical(mg.fit(*run, feed, progress=False), mg.unroll(*run, feed))


def test_outputs_larger_than_the_buffer():
    _, outputs = mg.fit(add, np.zeros(20_000), mg.each(np.arange(6.0)), progress=False)
    np.testing.assert_array_equal(outputs[:, -1], [0, 0, 1, 3, 6, 10])


def test_compiles_once_and_bakes_in_no_data():
    def run(table):
        feed = mg.each(np.arange(3001) % 50, lambda index: table[index])
        return mg.fit(add, 0.0, feed, callback=lambda *_: None, callback_every=97, progress=False)

    tables = jnp.ones(50), 2 * jnp.ones(50)
    with count_compiles() as compiles:
        assert run(tables[0])[0].item() == 3001
    assert sum("jit(fit)" in name for name in compiles) == 1
    with count_compiles() as compiles:
        assert run(tables[1])[0].item() == 6002
    assert not compiles


def test_callback_steps_and_arguments():
    calls = []
    mg.fit(add, 0, mg.repeat(1, 8), callback=lambda *a: calls.append(a), save_every=3)
    seen = [(done, int(state), outputs.tolist()) for done, state, outputs in calls]
    assert seen == [(3, 3, [0, 1, 2]), (6, 6, [3, 4, 5]), (8, 8, [6, 7])]


@pytest.mark.parametrize(
    ("seconds_per_step", "steps", "longest"), [(3.0, 5, 1), (1e-4, 20_000, 5000)]
)
def test_blocks_follow_the_clock(monkeypatch, seconds_per_step, steps, longest):
    counts, run = [], blocks.Blocks.run

    def counted(self, carry, start, count, **options):
        counts.append(count)
        return run(self, carry, start, count, **options)

    monkeypatch.setattr(blocks.Blocks, "run", counted)
    monkeypatch.setattr(driver.time, "perf_counter", lambda: sum(counts) * seconds_per_step)
    mg.fit(add, 0, mg.repeat(1, steps), progress=False)
    assert sum(counts) == steps
    assert max(counts) == pytest.approx(longest, rel=0.01)
    assert len(counts) <= 10


def test_bar_moves_and_shows_the_loss(monkeypatch, capsys):
    clock = itertools.count()
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    mg.fit(*noisy_run(steps=23), callback=lambda *_: None, callback_every=7)
    shown = capsys.readouterr().err
    assert {0, 7, 14, 21, 23} <= set(map(int, re.findall(r"(\d+)/23", shown)))
    assert "loss" in shown
    mg.fit(*noisy_run(steps=23), progress=False)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("batch", "bad"), [(0, "NaN"), (1, "inf"), (72, "NaN"), (99, "inf")])
def test_names_the_first_step_that_is_not_finite(batch, bad):
    def step(state, x):
        return {"count": state["count"] + 1, "total": state["total"] + x}, None

    xs = np.ones(100)
    xs[batch] = float(bad)
    run = step, {"count": 0.0, "total": 0.0}, mg.each(xs)
    with pytest.raises(
        FloatingPointError, match=f"step {batch + 1} of 100.*state/total holds {bad}"
    ):
        mg.fit(*run, progress=False)
    assert not np.isfinite(mg.fit(*run, progress=False, check_finite=False)[0]["total"])


def test_an_optimizer_may_keep_its_infinity():
    plateau = optax.contrib.reduce_on_plateau(accumulation_size=100)
    learner = mg.Learner(lambda w, x, ctx: (w - x) ** 2, optax.chain(optax.sgd(0.1), plateau))
    state, _ = mg.fit(learner.step, learner.init(0.0), mg.repeat(1.0, 5), progress=False)
    assert np.isinf(optax.tree.get(state.opt_state, "best_value"))
    with pytest.raises(FloatingPointError, match=r"step 2 .* NaN"):
        mg.fit(add, np.inf, mg.each(np.array([1.0, -np.inf])), progress=False)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
@pytest.mark.parametrize("through", ["state", "feed", "closure"])
def test_refuses_to_be_transformed(transform, through):
    def run(value):
        state, x, scale = (value if through == way else 1.0 for way in ("state", "feed", "closure"))
        return mg.fit(lambda total, x: (total + scale * x, None), state, mg.repeat(x, 3))[0]

    with pytest.raises(TypeError, match="Use `unroll`"):
        transform(run)(jnp.ones(()))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"feed": np.ones(3)}, TypeError, "repeat.*each"),
        ({"save_every": 0}, ValueError, "save_every"),
        ({"callback_every": 1.5}, TypeError, "callback_every"),
        ({"callback": lambda state: None}, TypeError, "steps_done, state, outputs"),
        ({"callback": 3}, TypeError, "steps_done, state, outputs"),
        ({"directory": 3}, TypeError, "must be a path"),
        ({"directory": "gs://bucket/run"}, ValueError, "local"),
        ({"directory": __file__}, ValueError, "is a file"),
        ({"directory": __file__, "settings": {"rate": np.ones(2)}}, TypeError, "JSON"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        mg.fit(**{"step": add, "state": 0.0, "feed": mg.repeat(1.0, 3)} | arguments)
