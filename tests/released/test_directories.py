"""What users stored with a release opens whole, and goes on as a fresh run would."""

import functools
import json
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import metagrad as mg
from metagrad._cli.main import main
from metagrad._store.arrays import plain
from tests._drivers.fit.runs import contents
from tests.released import runs
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float32")


def saved(name):
    return [pytest.param(path, id=path.parent.name) for path in Path(__file__).parent.glob(name)]


def history(directory):
    return [json.loads(line) for line in (directory / "history.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("sample", saved("*/fit"))
def test_a_fit_directory_resumes(sample, tmp_path):
    directory = shutil.copytree(sample, tmp_path / "run")
    assert_close(*(plain(runs.fit_adam(path, 7)) for path in (directory, None)), 1e-5, 1e-6)
    assert history(directory)[:2] == history(sample)
    assert [line["step"] for line in history(directory)] == [2, 4, 6, 7]


@pytest.mark.slow
@pytest.mark.parametrize("sample", saved("*/sinusoid"))
def test_a_commands_run_opens_and_extends(sample, tmp_path):
    directory = shutil.copytree(sample, tmp_path / "run")
    flags = [*runs.SINUSOID_FLAGS, "--out", str(directory), "--steps"]
    assert main([*flags, "3"]) == 0
    was, now = (json.loads((path / "metrics.json").read_text()) for path in (sample, directory))
    for name, value in was.items():
        assert now[name] == (pytest.approx(value, rel=1e-4) if "mse" in name else value)
    assert main([*flags, "5"]) == 0
    assert [line["step"] for line in history(directory)] == [3, 5]


RELEASE = Path(__file__).with_name("2cbd6ca")
CALLS = {
    "fit": lambda directory, **options: runs.fit_best(directory, 8, **options),
    "replay": runs.replay,
    "check": lambda directory, **options: runs.check(directory, **options).actual,
    "tune": lambda directory, **options: runs.tune(directory, **options).history,
}
STAGES = "finished", "half-way"
SAMPLES = [f"{stage}/{name}" for stage in STAGES for name in CALLS] + ["half-way/replay-forward"]


def call_of(sample):
    return CALLS[Path(sample).name.partition("-")[0]]


@functools.cache
def unbroken(call):
    return call(None)


@pytest.mark.parametrize("assume_same", [False, True])
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.costly
def test_a_run_ends_as_an_unbroken_one(sample, assume_same, tmp_path, capsys):
    directory, call = shutil.copytree(RELEASE / sample, tmp_path / "run"), call_of(sample)
    assert_close(call(directory, assume_same=assume_same), unbroken(call), 1e-3, 1e-5)
    assert ("an earlier release" in capsys.readouterr().err) != assume_same
    before = contents(directory)
    assert_close(call(directory), unbroken(call), 1e-3, 1e-5)
    assert (contents(directory), capsys.readouterr().err.count("again")) == (before, 0)


@pytest.mark.parametrize("sample", SAMPLES)
def test_another_run_is_refused(sample, tmp_path):
    directory = shutil.copytree(RELEASE / sample, tmp_path / "run")
    before, change = (
        contents(directory),
        {"penalty": 1.0} if "fit" in sample else {"activation": jnp.exp},
    )
    with pytest.raises(ValueError, match="holds another run: computed again"):
        call_of(sample)(directory, **change)
    assert contents(directory) == before


@pytest.mark.parametrize("stage", STAGES)
def test_the_best_state_and_the_history_stay(stage, tmp_path):
    directory = shutil.copytree(sample := RELEASE / stage / "fit", tmp_path / "run")
    with pytest.raises(ValueError, match="error of its best state was"):
        runs.fit_best(directory, 10, goal=2.0)
    runs.fit_best(directory, 10)
    assert history(directory)[: len(history(sample))] == history(sample)
    assert_close(mg.load(directory, best=True), mg.load(sample, best=True), 0, 0)
    assert mg.load(sample, best=True)["step"] < mg.load(sample)["step"]


def results(out):
    """The numbers that a command wrote, and its other findings."""
    found = json.loads((out / "metrics.json").read_text())
    numbers = {k: found.pop(k) for k in list(found) if re.search("mse|accuracy|loss", k)}
    if (out / "scores.npy").exists():
        scores = np.load(out / "scores.npy")
        numbers["scores"] = scores / np.abs(scores).max()
    found["selected"] = [path.read_text() for path in out.glob("selected.jsonl")]
    return numbers, {k: found.get(k) for k in ("selected", "steps", "best_step", "test_steps")}


@pytest.fixture
def among_the_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "inputs", tmp_path / "inputs"))


@pytest.mark.slow
@pytest.mark.usefixtures("among_the_inputs")
@pytest.mark.parametrize("command", ["sinusoid", "images", "attribute", "select"])
def test_a_command_ends_as_it_did_in_the_release(command, tmp_path):
    if command in ("attribute", "select"):
        pytest.importorskip("transformers", reason="needs the `torch` extra")
    expected = RELEASE / "finished" / command
    for sample in {expected, *RELEASE.glob(f"*/{command}")}:
        out = shutil.copytree(sample, tmp_path / sample.parent.name)
        assert main([*runs.COMMANDS[command], f"--out={out}"]) == 0
        numbers = results(expected)[0]
        assert_close({name: results(out)[0][name] for name in numbers}, numbers, 1e-3, 1e-3)
        assert results(out)[1] == results(expected)[1]


@pytest.mark.slow
def test_omniglot_goes_on_with_the_training_that_it_began(tmp_path, monkeypatch):
    """From its second step on, XLA's flags alone move the loss by 0.7%, in the release too."""
    monkeypatch.setattr(mg.data, "omniglot", runs.characters)
    out = shutil.copytree(sample := RELEASE / "half-way" / "omniglot", tmp_path / "run")
    assert main([*runs.COMMANDS["omniglot"], f"--out={out}"]) == 0
    assert (history(out)[:1], mg.load(out)["0"]["step"]) == (history(sample), 4)
    assert main([*runs.COMMANDS["omniglot"], "--steps=2", f"--out={tmp_path / 'fresh'}"]) == 0
    firsts = (np.fromfile(x / "outputs-0.bin", np.float32)[0] for x in (tmp_path / "fresh", sample))
    assert_close(*firsts, 1e-5)
