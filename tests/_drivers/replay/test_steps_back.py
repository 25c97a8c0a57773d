"""What makes a step back cheap changes no answer: lookups, kept gradients and shared products."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._drivers.replay.programs import Programs
from tests._drivers.replay.problems import by_jacrev
from tests._drivers.replay.test_resume import work  # noqa: F401
from tests.support import assert_close, finite_difference, random_like

ORDER = np.array([[0, 5, 5], [-1, 2, 0], [7, 7, 300], [5, 1, 2]])
USES = {
    "rows": (lambda table, rows: table[rows], 1),
    "twice": (lambda table, rows: table[rows] * table[rows[::-1], :1], 1),
    "a slice": (lambda table, rows: table[rows[0]][None], 1),
    "past the end": (lambda table, rows: table.at[rows].get(mode="fill", fill_value=1), 1),
    "all of it too": (lambda table, rows: table[rows] / table.mean(), 0),
}


@pytest.mark.costly
@pytest.mark.parametrize("name", USES)
def test_a_step_back_touches_only_the_weights_that_it_looks_up(name, monkeypatch):
    def make(table):
        def loss(w, rows, ctx):
            return (USES[name][0](table, rows) * jnp.cos(w + rows[:, None]) ** 2).mean()

        learner = mg.Learner(loss, optax.adam(0.1))
        return learner.step, learner.init(jnp.ones((1, 64)))

    def watched(self, *args, original=Programs.retreat):
        dense = self._parts(self.cotangent_types)[0]
        assert any(x.size >= 256 * 64 for x in dense.values()) != USES[name][1]
        return original(self, *args)

    monkeypatch.setattr(Programs, "retreat", watched)
    run = (
        make,
        1 + random_like(np.ones((256, 64)), 0, 0.1),
        mg.each(ORDER),
        lambda s: s.params[0, :3],
    )
    assert_close(mg.replay(*run, group=2, progress=False), by_jacrev(*run))


def deep(meta):
    def loss(layers, x, ctx):
        y, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, layers)
        return meta[0] * jnp.square(y - 1).mean()

    learner = mg.Learner(loss, optax.adam(0.01, eps=1e-3))
    return learner.step, learner.init(meta[1] * random_like(np.ones((3, 32, 32)), 0, 0.1))


@pytest.mark.parametrize(("group", "checkpoints"), [(1, 1), (2, "auto"), (2, 2)])
def test_a_layered_model_keeps_its_gradients(group, checkpoints, work, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr("metagrad._core.learner.gradients._MIXED_MODE_BYTES", 0)
    feed, meta = mg.each(random_like(np.ones((5, 4, 32)), 1)), np.array([1.0, 1.0])

    def measure(state):
        return state.params[:, 0, 0]

    def replay():
        options = {"group": group, "checkpoints": checkpoints, "directory": tmp_path}
        return mg.replay(deep, meta, feed, measure, progress=False, **options)

    run = jax.jit(lambda meta: measure(mg.unroll(*deep(meta), feed)[0]))
    expected = np.stack([finite_difference(run, meta, unit) for unit in np.eye(2)], 1)
    assert "and the gradients" in str(mg.plan(jax.jacrev(run), meta))
    assert_close(jax.jit(jax.jacrev(run))(meta), expected, 1e-5, 1e-9)
    work.at, work.action = 9, lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        replay()
    assert_close(replay()[1], expected, 1e-5, 1e-9)


@pytest.mark.parametrize(("noise", "is_rounding"), [(2e-7, True), (1e-2, False)])
def test_a_device_that_rounds_anew_each_time(noise, is_rounding, float32, tmp_path, monkeypatch):
    def advance(self, carry, x, original=Programs.advance):
        floats = lambda x: x * np.float32(1 + noise * rng.normal(size=x.shape))  # noqa: E731
        return [floats(x) if x.dtype.kind == "f" else x for x in original(self, carry, x)]

    rng, run = (
        np.random.default_rng(0),
        (deep, np.ones(2), mg.repeat(np.ones((4, 32)), 8), lambda s: s.params.sum()),
    )
    expected = by_jacrev(*run)
    monkeypatch.setattr(Programs, "advance", advance)
    monkeypatch.setattr("metagrad._drivers.replay.repeats.repeats_exactly", lambda _: False)
    if is_rounding:
        assert_close(mg.replay(*run, checkpoints=2, directory=tmp_path), expected, 1e-3)
    else:
        with pytest.raises(RuntimeError, match="does not repeat itself"):
            mg.replay(*run, checkpoints=2, directory=tmp_path)


def test_each_phase_is_named_as_it_begins(capsys):
    mg.replay(lambda a: (lambda x, _: (a * x, None), 1.0), 0.5, mg.repeat(None, 2), jnp.sin)
    words = [line.split()[0] for line in capsys.readouterr().err.splitlines()[:4]]
    assert words == ["Tracing", "Compiling", "Compiling", "Replaying"]
