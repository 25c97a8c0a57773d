"""Saving and resuming."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._drivers.fit.blocks import Blocks
from metagrad._store import files
from tests._drivers.fit.runs import assert_identical, contents, noisy_run
from tests.support import assert_close


def fit(run, directory, **options):
    return mg.fit(*run, directory=directory, **{"save_every": 4, "progress": False} | options)


def history(directory):
    return [json.loads(line) for line in (directory / "history.jsonl").read_text().splitlines()]


def manifest(directory):
    return json.loads((directory / "run.json").read_text())


def edit_manifest(directory, **changes):
    (directory / "run.json").write_text(json.dumps(manifest(directory) | changes))


@pytest.fixture
def expected():
    return mg.fit(*noisy_run(), progress=False)


@pytest.fixture
def saved(tmp_path):
    """A directory with the first 8 of `noisy_run`'s 12 steps."""
    fit(noisy_run(steps=8), tmp_path / "run", settings={"name": "first"})
    return tmp_path / "run"


def assert_refused(directory, run, message, name="first"):
    before = contents(directory)
    with pytest.raises(ValueError, match=message):
        fit(run, directory, settings={"name": name})
    assert contents(directory) == before


def test_a_longer_feed_goes_on_and_a_finished_run_only_loads(saved, expected):
    calls = []
    options = {"callback": lambda done, *_: calls.append(done), "settings": {"name": "first"}}
    assert_identical(fit(noisy_run(), saved, save_every=5, **options), expected)
    before = contents(saved)
    assert_identical(fit(noisy_run(), saved, **options), expected)
    assert calls == [10, 12]
    assert contents(saved) == before
    assert [path.name for path in saved.glob("state-*")] == ["state-12"]
    seconds = [line["seconds"] for line in history(saved)]
    assert seconds[0] < seconds[2] < seconds[3]  # the clock goes on from the save


def test_history(tmp_path):
    def callback(done, state, outputs):
        return {"w": state.params["w"], "bad": float("nan"), "done": done}

    state, outputs = fit(noisy_run(), tmp_path, callback=callback, callback_every=5)
    lines = history(tmp_path)
    assert [line["step"] for line in lines] == [5, 10, 12]
    assert lines[1]["outputs/loss"] == pytest.approx(float(outputs.loss[5:10].mean()))
    assert lines[2]["callback/w"] == state.params["w"].tolist()
    assert (lines[2]["callback/bad"], lines[2]["callback/done"]) == (None, 12)
    assert 0 < lines[0]["seconds"] <= lines[1]["seconds"] <= lines[2]["seconds"]


def test_a_kill_at_any_write_resumes(tmp_path, monkeypatch, expected):
    """The directory is copied as it stands around every write, as a kill would leave it."""
    live, snapshots = tmp_path / "live", {}

    def snapshot():
        sizes = tuple(sorted((path, path.stat().st_size) for path in live.rglob("*")))
        if sizes not in snapshots:
            snapshots[sizes] = shutil.copytree(live, tmp_path / str(len(snapshots)))

    def watched(write):
        return lambda *args: (snapshot(), write(*args), snapshot())

    with monkeypatch.context() as patch:
        for name in ("append", "flush", "write_arrays"):
            patch.setattr(files, name, watched(getattr(files, name)))
        fit(noisy_run(), live, save_every=6, callback_every=3)
    assert len(snapshots) > 15
    for directory in snapshots.values():
        assert_identical(fit(noisy_run(), directory, save_every=6, callback_every=3), expected)
        assert [line["step"] for line in history(directory)] == [3, 6, 9, 12]
        assert sorted(os.listdir(directory)) == sorted(os.listdir(live))


def test_torn_writes_are_dropped(saved, expected):
    for name in ("outputs-0.bin", "history.jsonl", "run.json.draft"):
        files.append(saved / name, b'{"step": 1')
    (saved / "notes.txt").write_text("the user's")
    assert_identical(fit(noisy_run(), saved, settings={"name": "first"}), expected)
    assert [line["step"] for line in history(saved)] == [4, 8, 12]
    assert (saved / "notes.txt").exists()


KILLED_INSIDE_ORBAX = """
import os, signal, sys
import jax, orbax.checkpoint as ocp, metagrad as mg
from tests._drivers.fit.runs import noisy_run
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
def arm(*_):
    ocp.PyTreeCheckpointHandler.finalize = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
mg.fit(*noisy_run(), directory=sys.argv[1], save_every=4, callback=arm)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.costly
def test_a_real_kill_while_saving(tmp_path, expected):
    command = [sys.executable, "-c", KILLED_INSIDE_ORBAX, tmp_path]
    child = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert child.returncode == -signal.SIGKILL, child.stderr
    assert len(list(tmp_path.glob("state-*"))) == 2
    assert_identical(fit(noisy_run(), tmp_path), expected)
    assert len(list(tmp_path.glob("state-*"))) == 1


def test_ctrl_c_saves_first(tmp_path, monkeypatch, expected):
    run = Blocks.run

    def interrupted(self, carry, start, count, **options):
        if (start, count) == (0, 1) and signal.getsignal(signal.SIGINT) is not default:
            signal.raise_signal(signal.SIGINT)
        return run(self, carry, start, count, **options)

    default = signal.default_int_handler
    original = signal.signal(signal.SIGINT, default)  # a background job starts with it ignored
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Blocks, "run", interrupted)
            with pytest.raises(KeyboardInterrupt):
                fit(noisy_run(), tmp_path)
        assert manifest(tmp_path)["step"] == 1
        assert_identical(fit(noisy_run(), tmp_path), expected)
        assert signal.getsignal(signal.SIGINT) is default
    finally:
        signal.signal(signal.SIGINT, original)


def test_a_failed_callback_loses_nothing_and_is_called_again(tmp_path, expected):
    with pytest.raises(TypeError, match="callback"):
        fit(noisy_run(), tmp_path, callback=lambda *_: "not a number", callback_every=3)
    assert manifest(tmp_path)["step"] == 3
    assert_identical(
        fit(noisy_run(), tmp_path, callback=lambda done, *_: done, callback_every=3), expected
    )
    assert [line["callback"] for line in history(tmp_path)] == [3, 6, 9, 12]


def test_nan_never_replaces_a_good_save(tmp_path):
    xs = np.arange(12.0)
    run = lambda total, x: (total + x, total), 0.0
    with pytest.raises(FloatingPointError, match="step 8 "):
        fit((*run, mg.each(np.where(xs == 7, np.nan, xs))), tmp_path)
    assert manifest(tmp_path)["step"] == 4
    assert fit((*run, mg.each(xs)), tmp_path)[0] == xs.sum()  # the mended batch was yet to come


def test_a_run_that_saved_nothing_binds_nobody(tmp_path, expected):
    with pytest.raises(FloatingPointError):
        fit(noisy_run(rate=np.inf), tmp_path)
    assert_identical(fit(noisy_run(), tmp_path), expected)


@pytest.mark.parametrize("empty", [False, True])
def test_every_kind_of_leaf_comes_back(tmp_path, empty):
    def step(state, _):
        state = jax.tree.map(lambda x: x if x.dtype == bool else x + x, state)
        return state, (state, jax.random.key(3, impl="rbg"))

    leaves = [jnp.ones(2, jnp.bfloat16), 1j, True, np.int8(1), np.inf, 1.0]
    state = [np.zeros((0, 3)), *([] if empty else leaves)]
    fit((step, state, mg.repeat(None, 2)), tmp_path)
    run = step, state, mg.repeat(None, 5)
    assert_identical(fit(run, tmp_path), mg.unroll(*run))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": (2,)}, r"state/params/w was float64\[3\] and is now float64\[3, 2\]"),
        ({"rate": 0.101}, r"other numbers \(.*0.101"),
        ({"start": 0.1}, "initial state/params"),
        ({"seed": 1}, "initial state/key"),
        ({"data_seed": 2}, "the feed"),
        ({"steps": 7}, "taken 8 steps, but only 7"),
    ],
)
def test_another_run_is_refused(saved, changes, message):
    assert_refused(saved, noisy_run(**changes), message)


def test_other_settings_are_refused(saved):
    assert_refused(saved, noisy_run(), "name was first and is now second", name="second")


def scheduled(peak=0.1, decay=1e-4, table=None, power=2):
    """Neither its first nor its last step shows any of these settings."""
    rate = optax.warmup_cosine_decay_schedule(0, peak, 2, 7)
    table = np.ones(8) if table is None else table
    learner = mg.Learner(
        lambda w, row, ctx: (w - jnp.asarray(table)[row]) ** power,
        optax.adamw(rate, weight_decay=decay),
    )
    return learner.step, learner.init(0.0), mg.each(np.arange(8))


def test_any_change_of_the_program_is_refused_by_name(tmp_path):
    fit(scheduled(), tmp_path, settings={"name": "first"})
    for changes, message in [
        ({"peak": 0.1000001}, "it has other numbers"),
        ({"decay": 2e-4}, r"0.0002 in place of 0.0001"),
        (
            {"table": np.ones(8) + (np.arange(8) == 4)},
            r"other data or weights, in .*table.*directory.py",
        ),
        ({"power": 4}, "optimizer or a derivative rule has changed"),
    ]:
        assert_refused(tmp_path, scheduled(**changes), message)
    with jax.default_matmul_precision("highest"):
        assert_refused(tmp_path, scheduled(peak=0.2), "other numbers")
    with mg.config.tuning(False):
        assert_refused(tmp_path, scheduled(power=4), "optimizer or a derivative rule has changed")


def test_a_small_part_of_the_initial_state_counts(tmp_path):
    def run(rate, second):
        state = {"p": {"w": np.ones(2**18), "rate": rate}}
        state["p"]["w"][1] = second
        return lambda state, _: (jax.tree.map(jnp.sin, state), None), state, mg.repeat(None, 1)

    fit(run(1e-3, 1.0), tmp_path, settings={"name": "first"})
    assert_refused(tmp_path, run(2e-3, 1.0), "initial state/p/rate")
    assert_refused(tmp_path, run(1e-3, 2.0), "initial state/p/w")
    fit(run(1e-3, 1 + 1e-7), tmp_path, settings={"name": "first"})  # as another processor rounds


def test_precision_and_cost_options_make_no_other_run(tmp_path):
    def run(steps, **costs):
        def loss(w, x, ctx):
            inner = mg.Learner(lambda w, x, ctx: jnp.sin(x @ w), optax.sgd(0.1))

            def adapted(x):
                return mg.unroll(inner.step, inner.init(w), mg.repeat(x, 4), **costs)[0]

            return mg.map_tasks(lambda x: adapted(x).params @ x, x, chunk=1 + len(costs)).sum()

        outer = mg.Learner(loss, optax.sgd(0.1))
        return outer.step, outer.init(np.ones(2)), mg.repeat(np.eye(2), steps)

    fit(run(2), tmp_path)
    with jax.default_matmul_precision("highest"), mg.config.tuning(False):
        resumed = fit(run(4, checkpoints=2), tmp_path)
    assert_close(resumed, fit(run(4), None))


@pytest.mark.parametrize("name", ["hidden=[64, 64]", "a b*?#%20", "猫 é"])
def test_any_name_of_a_folder(tmp_path, name, expected):
    fit(noisy_run(steps=4), tmp_path / name / "run")
    assert_identical(fit(noisy_run(), tmp_path / name / "run"), expected)


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run"), "file:///run"])
def test_a_url_is_no_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: fit(noisy_run(), url), lambda: mg.load(url), lambda: mg.data.images(url)):
        with pytest.raises(ValueError, match="URL"):
            call()
    assert not os.listdir()


def test_a_run_that_does_not_repeat_itself_resumes_on_the_users_word(tmp_path):
    rng = np.random.default_rng(0)

    def run(rate, steps):
        def step(w, _):
            return w + jax.pure_callback(lambda w: rng.normal(rate, 0.01, w.shape), w, w), None

        return step, np.zeros(100), mg.repeat(None, steps)

    fit(run(1.0, 4), tmp_path, settings={"name": "first"})
    for rate in (2.0, 1.0):
        assert_refused(tmp_path, run(rate, 8), "computed again, state has .*assume_same=True")
    state, _ = fit(run(1.0, 8), tmp_path, settings={"name": "first"}, assume_same=True)
    np.testing.assert_allclose(state, 8, rtol=0.02)


def test_damage_to_any_file_is_refused(saved):
    run = noisy_run()
    files = contents(saved)
    assert len(files) > 6
    for path, (good, _) in files.items():
        for bad in (good[:5], good[:9] + bytes([good[9] ^ 1]) + good[10:], None):
            path.unlink() if bad is None else path.write_bytes(bad)
            assert_refused(saved, run, "damaged")
        path.write_bytes(good)
    edit_manifest(saved, step=4)
    assert_refused(saved, run, "damaged")
    edit_manifest(saved, format=4)
    assert_refused(saved, run, "format 4.*Upgrade")


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_one_run_at_a_time(tmp_path):
    with pytest.raises(ValueError, match="Another run is using"):
        fit(noisy_run(), tmp_path, callback=lambda *_: fit(noisy_run(), tmp_path))


def sample_run(steps):
    learner = mg.Learner(lambda w, x, ctx: ((w - x) ** 2).sum() / 2, optax.sgd(0.25, momentum=0.5))
    state = learner.init(np.array([1.0, -2.0]), key=jax.random.key(7))
    return learner.step, state, mg.each(np.arange(float(steps)))


@pytest.mark.parametrize("sample", ["format_1", "format_2"])
def test_an_older_format_keeps_opening(tmp_path, sample):
    """Never rewrite the samples, which hold the first 3 steps: users have runs like them."""
    directory = shutil.copytree(Path(__file__).with_name(sample), tmp_path / "run")
    calls = []
    state, outputs = fit(sample_run(5), directory, callback=lambda done, *_: calls.append(done))
    w, velocity, losses = np.array([1.0, -2.0]), 0.0, []
    for x in range(5):
        losses.append(((w - x) ** 2).sum() / 2)
        velocity = 0.5 * velocity + (w - x)
        w = w - 0.25 * velocity
    assert_close((state.params, outputs.loss), (w, np.array(losses)))
    assert [line["step"] for line in history(directory)] == [3, *calls] == [3, 4, 5]
