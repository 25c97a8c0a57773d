"""A replay's directory: stops at any moment, other runs, damage and a full disk."""

import errno
import functools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import metagrad as mg
from metagrad._drivers.replay.programs import Programs
from metagrad._store import records
from tests._drivers.fit.runs import assert_identical, contents
from tests._drivers.replay import problems
from tests.support import assert_close

BATCHES = np.linspace(0, 1, 6)


def small(directory, feed=None, *, meta=0.9, shift=0.1, offsets=np.zeros(3), fn=jnp.sin, **options):  # noqa: B008
    def make(rate):
        return (lambda x, batch: (fn(x + offsets) * rate + shift * batch, None)), jnp.arange(3.0)

    feed = mg.each(BATCHES) if feed is None else feed
    options = {"checkpoints": 2, "group": 2, "progress": False} | options
    return mg.replay(make, meta, feed, lambda x: x, directory=directory, **options)


@pytest.fixture
def work(monkeypatch):
    """Count the steps in either direction, and call `action` before the one numbered `at`."""
    work = types.SimpleNamespace(done=0, at=None, action=None)
    for name in ("advance", "retreat"):

        def counted(*args, original=getattr(Programs, name)):  # noqa: B008
            work.done += 1
            if work.done == work.at:
                work.action()
            return original(*args)

        monkeypatch.setattr(Programs, name, counted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield work
    signal.signal(signal.SIGINT, before)


def interrupted(work, at, *args, **options):
    work.done, work.at, work.action = 0, at, lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        small(*args, **options)


def manifest(directory):
    return json.loads((directory / "replay.json").read_text())


@pytest.mark.parametrize("at", [2, 6, 9, 15, 20])
def test_ctrl_c_in_either_pass_loses_nothing(at, work, tmp_path):
    whole, total = small(None), work.done
    interrupted(work, at, tmp_path, mg.stream(iter(BATCHES), 6))
    assert_identical(small(tmp_path, mg.stream(iter(BATCHES), 6)), whole)
    assert work.done <= total
    assert {path.name for path in tmp_path.iterdir()} == {
        ".lock",
        "replay.json",
        "gradient-0.bin",
        "gradient-1.bin",
    }


def test_a_finished_run_is_read_and_left_as_it_is(work, tmp_path):
    first = small(tmp_path / "[a] run")
    before, work.done = contents(tmp_path), 0
    assert_identical(small(tmp_path / "[a] run", group=1), first)
    assert (work.done, contents(tmp_path)) == (0, before)


@pytest.mark.parametrize("at", [3, 12])
def test_the_budgets_may_change_on_resuming(at, work, tmp_path):
    interrupted(work, at, tmp_path)
    assert_close(small(tmp_path, checkpoints=1, group=3), small(None))


def test_a_stream_that_fails_costs_no_training(work, tmp_path):
    with pytest.raises(ZeroDivisionError):
        small(tmp_path, mg.stream((x if x < 0.7 else 1 / 0 for x in BATCHES), 6, replay=False))
    assert manifest(tmp_path)["batches"] == 4
    assert_identical(small(tmp_path, mg.stream(iter(BATCHES[4:]), 6, replay=False)), small(None))


def test_another_run_is_refused_by_name(work, tmp_path):
    interrupted(work, 9, tmp_path)
    before = contents(tmp_path)
    for options, message in [
        ({"meta": 0.8}, "`meta` holds other values"),
        ({"shift": 0.2}, r"other numbers \(0.2 in place of 0.1\)"),
        ({"fn": jnp.cos}, r"derivative rule has changed, in `fn\(x \+ offsets\)`"),
        ({"offsets": np.ones(3)}, r"other data or weights, in `x \+ offsets`"),
        ({"feed": mg.each(BATCHES[::-1])}, "the feed holds other values"),
        ({"feed": mg.each(BATCHES[:5])}, "the number of steps was 6 and is now 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            small(tmp_path, **options)
    with pytest.raises(ValueError, match="a run of `replay`, so `fit` cannot"):
        mg.fit(lambda x, _: (x + 1, None), 0, mg.repeat(None, 1), directory=tmp_path)
    assert contents(tmp_path) == before


def test_damage_is_named_and_a_lost_state_is_computed_again(work, tmp_path):
    interrupted(work, 9, sample := tmp_path / "sample")
    for name in ["replay.json", *manifest(sample)["files"]]:
        copy = shutil.copytree(sample, tmp_path / name)
        (copy / name).write_bytes((copy / name).read_bytes()[::-1])
        before = contents(copy)
        with pytest.raises(ValueError, match=f"damaged: {name}"):
            small(copy)
        assert contents(copy) == before
    state = sample / f"state-{manifest(sample)['stored'][0]}.bin"
    state.write_bytes(b"\1" + state.read_bytes()[1:])
    with pytest.raises(ValueError, match=f"{state.name} is cut short or altered. Delete that"):
        small(sample)
    state.unlink()
    assert_identical(small(sample), small(None))


def test_the_space_is_checked_before_training(work, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100))
    with pytest.raises(OSError, match="only 100 B of free space on the disk"):
        small(tmp_path)
    assert (work.done, manifest(tmp_path)["identity"]) == (0, None)


@pytest.mark.parametrize("at", [4, 14])
def test_a_disk_that_fills_up_keeps_the_last_save(at, work, tmp_path, monkeypatch):
    def full(path, arrays):
        path.with_suffix(".bin.draft").write_bytes(b"torn")
        raise OSError(errno.ENOSPC, "No space left on device")

    whole, total = small(None), work.done
    monkeypatch.setattr("metagrad._drivers.replay.run._next_save", lambda _: 0)
    with monkeypatch.context() as patch:
        work.done, work.at = 0, at
        work.action = functools.partial(patch.setattr, records, "write", full)
        with pytest.raises(OSError, match=r"is full\. Free some space"):
            small(tmp_path)
    assert_identical(small(tmp_path), whole)
    assert work.done <= total + 2


@pytest.mark.slow
def test_real_kills_at_random_moments_of_both_passes(tmp_path):
    rng, passes = random.Random(0), []
    command = [sys.executable, "-m", "tests._drivers.replay.victim", tmp_path / "run"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    while True:
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            for _ in range(rng.randint(3, 7) if passes else 3):
                process.stdout.readline()  # one for each step in either direction
            time.sleep(rng.uniform(0, 0.02))
            if passes[-1:] != ["ended"]:
                process.kill()
            process.communicate()
        if passes[-1:] == ["ended"]:
            break
        left = manifest(tmp_path / "run")["remaining"]
        passes.append(
            "forward" if min(left) > problems.STEPS else "backward" if max(left) else "ended"
        )
    assert process.returncode == 0
    assert passes.count("forward") >= 1
    assert passes.count("backward") >= 3
    assert_close(problems.replay(tmp_path / "run"), problems.expected())


@pytest.mark.parametrize("place", ["start", "step", "measure"])
def test_another_derivative_of_the_same_values_is_refused(place, tmp_path):
    def run(limit):
        def at(where, x):
            return mg.hooks.map_grad(x, lambda g: g.clip(-limit, limit)) if where == place else x

        def make(rate):
            return lambda w, _: (at("step", w) * rate, None), at("start", rate)

        arguments = make, 2.0, mg.repeat(None, 2), lambda w: at("measure", w)
        return mg.replay(*arguments, directory=tmp_path, progress=False)

    assert run(10.0) == run(10.0) == (8, 12)
    with pytest.raises(ValueError, match="holds another run: it has other numbers"):
        run(0.1)


@pytest.mark.parametrize("at", [3, 12])
def test_a_run_that_now_rounds_otherwise_trains_again(at, work, tmp_path):
    """As after a move to another processor, or a change of tuning."""

    def rounded(by):
        return {"fn": lambda x: jnp.sin(x) * (1 + by * (not mg.config.is_outlining()))}

    interrupted(work, at, tmp_path, **rounded(0.0))
    assert_identical(small(tmp_path, **rounded(1e-15)), small(None, **rounded(1e-15)))


def test_other_options_for_cost_go_on_from_the_stored_states(work, tmp_path):
    def run(directory, mixed_mode):
        def make(rate):
            learner = mg.Learner(
                lambda w, x, _: rate * (w - x) ** 2, optax.sgd(0.25), mixed_mode=mixed_mode
            )
            return learner.step, learner.init(0.0)

        arguments = make, 0.5, mg.each(np.arange(6.0)), lambda state: state.params
        return mg.replay(*arguments, directory=directory, progress=False)

    whole, total = run(None, False), work.done
    work.done, work.at, work.action = 0, 9, lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, False)
    with mg.config.tuning(False):
        assert_close(run(tmp_path, True), whole)
    assert work.done <= total + 4  # a step for each gradient that was not kept


@pytest.mark.parametrize(
    ("fn", "batches", "words"),
    [
        (
            jnp.sin,
            np.where(np.arange(6) == 3, np.nan, BATCHES),
            r"step 4 of 6 \(batch 3.* into state",
        ),
        (jnp.sqrt, BATCHES, r"the derivative of step 2 of 6 \(batch 1"),
    ],
)
def test_a_result_that_is_not_finite_names_the_step(fn, batches, words, tmp_path):
    for directory in (None, tmp_path):
        with pytest.raises(FloatingPointError, match=words):
            small(directory, mg.stream(iter(batches), 6), fn=fn)
    assert np.isnan(small(None, mg.each(batches), fn=fn, check_finite=False)[1][0])
    assert_identical(small(tmp_path), small(None))  # a failed run binds nobody
