"""Format 1 of the directories of `replay` and `check`. Never rewrite the samples.

Their arithmetic is exact in float32, so that every processor repeats it.
"""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import metagrad as mg
from tests.support import assert_close

SAMPLE = Path(__file__).with_name("format_1")
BATCHES = np.arange(18, dtype=np.float32).reshape(6, 3) / 4

pytestmark = pytest.mark.usefixtures("float32")


def make(rate):
    return (lambda state, x: ((state[0] * rate + x, state[1] + 1), None)), (jnp.ones(3), 0)


def replay(directory):
    options = {"directory": directory, "checkpoints": 2, "group": 2, "progress": False}
    return mg.replay(make, 0.5, mg.stream(BATCHES, 6), lambda state: state[0], **options)


def check(directory, retrainings):
    def train(weights):
        return weights[:, None] * BATCHES

    arguments = train, lambda rows: rows.sum(0), BATCHES.T, jax.random.key(0)
    return mg.attribution.check(*arguments, retrainings=retrainings, directory=directory)


def test_a_replay_that_stopped_in_its_backward_pass_resumes(tmp_path):
    assert 0 < min(json.loads((SAMPLE / "replay.json").read_text())["remaining"]) < 6
    powers = np.arange(5, -1, -1)
    value = 0.5**6 + 0.5**powers @ BATCHES
    slope = 6 * 0.5**5 + (powers * 0.5 ** (powers - 1)) @ BATCHES
    assert_close(replay(shutil.copytree(SAMPLE, tmp_path / "run")), (value, slope), 0, 0)


def test_a_check_keeps_its_retrainings(tmp_path):
    directory = shutil.copytree(SAMPLE, tmp_path / "run")
    report = check(directory, 3)
    assert_close(report.actual, -BATCHES[report.dropped[:, 0]].T, 0, 0)
    saved, now = ((path / "check" / "check.json").read_text() for path in (SAMPLE, directory))
    assert json.loads(saved)["measured"].items() <= json.loads(now)["measured"].items()
