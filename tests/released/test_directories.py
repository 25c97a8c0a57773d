"""What users stored with a release opens whole, and goes on as a fresh run would."""

import json
import shutil
from pathlib import Path

import pytest

from metagrad._cli.main import main
from metagrad._store.arrays import plain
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
