"""`stop`, `best`, `logger` and `load`."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metagrad as mg
from metagrad._store import files
from tests._drivers.fit.runs import assert_identical, contents, noisy_run

SCORES = {2: 5.0, 4: np.nan, 6: 1.0, 8: 1.0, 10: 3.0, 12: 0.5}


def fit(directory, steps=12, **options):
    def callback(done, *_):
        return {"held_out": SCORES[done]}

    usual = {"save_every": 5, "callback_every": 2, "callback": callback, "progress": False}
    return mg.fit(*noisy_run(steps=steps), directory=directory, **usual | options)


def at_ten(done, numbers):
    return numbers["held_out"] == 3


def after(steps):
    step, state, feed = noisy_run()
    return mg.fit(step, state, mg.each(feed.xs[:steps], feed.load), progress=False)


def test_a_stopped_run_stays_stopped_and_keeps_its_best(tmp_path):
    lines, start = [], noisy_run()[1]
    options = {"stop": at_ten, "best": "held_out", "logger": lambda *line: lines.append(line)}
    assert_identical(fit(tmp_path, **options), after(10))
    before = contents(tmp_path)
    assert_identical(fit(tmp_path, **options), after(10))
    assert contents(tmp_path) == before
    saved = map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines())
    assert lines == list(zip([2, 4, 6, 8, 10], saved, strict=True))
    assert_identical(mg.load(tmp_path, start), after(10)[0])
    assert_identical(mg.load(tmp_path, start, best=True), after(6)[0])

    assert_identical(fit(tmp_path, best="held_out"), after(12))
    assert [path.name for path in tmp_path.glob("state-*")] == ["state-12"]
    with pytest.raises(ValueError, match="by 'held_out', but `best` is 'other'"):
        fit(tmp_path, best="other")


def test_stop_and_logger_need_no_directory():
    seen = []
    assert_identical(fit(None, stop=at_ten, logger=lambda done, _: seen.append(done)), after(10))
    assert seen == [2, 4, 6, 8, 10]


@pytest.mark.costly
def test_the_best_state_and_the_stop_survive_a_kill(tmp_path, monkeypatch):
    live, snapshots, replace = tmp_path / "live", [], files.replace

    def watched(path, text):
        replace(path, text)
        snapshots.append(shutil.copytree(live, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        patch.setattr(files, "replace", watched)
        expected = fit(live, stop=at_ten, best="held_out")
    assert len(snapshots) > 6
    best = after(6)[0]
    for directory in snapshots:
        assert_identical(fit(directory, stop=at_ten, best="held_out"), expected)
        assert_identical(mg.load(directory, best, best=True), best)


def test_load_while_running_and_without_like(tmp_path, monkeypatch):
    seen = []
    options = {"save_every": 4, "callback_every": 4}
    state, _ = fit(tmp_path, 8, callback=lambda *_: seen.append(mg.load(tmp_path)), **options)
    assert [int(loaded["step"]) for loaded in seen] == [4, 8]
    assert_identical(seen[1]["params"], state.params)
    assert_identical(seen[1]["key"], state.key)
    assert_identical(seen[1]["opt_state"]["0"]["mu"]["w"], state.opt_state[0].mu["w"])
    assert_identical(mg.load(tmp_path, jax.eval_shape(lambda: state)), state)

    elsewhere = jax.sharding.SingleDeviceSharding(jax.devices()[-1])
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=elsewhere), state)
    assert mg.load(tmp_path, like).params["w"].sharding == elsewhere

    def overtaken(*args):
        monkeypatch.undo()
        fit(tmp_path, 12, **options)
        return files.read_arrays(*args)

    monkeypatch.setattr(files, "read_arrays", overtaken)
    assert mg.load(tmp_path)["step"] == 12


def test_mistakes(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no run"):
        mg.load(tmp_path)
    with pytest.raises(ValueError, match="`best` keeps a state in `directory`"):
        fit(None, best="held_out")
    with pytest.raises(TypeError, match=r"stop\(steps_done, numbers\)"):
        fit(None, stop=lambda numbers: True)
    with pytest.raises(ValueError, match=r"'loss'.*\['held_out'\]"):
        fit(tmp_path, best="loss")
    with pytest.raises(ValueError, match="no best state"):
        mg.load(tmp_path, best=True)
    with pytest.raises(ValueError, match="`like` is no state of the run"):
        mg.load(tmp_path, {"w": jnp.zeros(3)})
