"""Two real processes on this machine, with two devices each."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests._drivers.fit import host
from tests.support import assert_close


def launch(scenario, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return [
        subprocess.Popen(
            [sys.executable, host.__file__, scenario, str(port), str(rank), folder],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]


def end(processes):
    for process in processes:
        process.kill()
        process.communicate()


def saved_step(directory):
    return json.loads(Path(directory, "run.json").read_text())["step"]


@pytest.mark.slow
def test_two_processes_agree_with_one_and_survive_a_kill(tmp_path):
    processes = launch("kill", tmp_path)
    try:
        _, errors = processes[1].communicate(timeout=240)
        assert processes[1].returncode == -signal.SIGKILL, errors
    finally:
        end(processes)  # as a scheduler ends the survivors
    assert saved_step(tmp_path / "killed") == 8

    processes = launch("restart", tmp_path)
    try:
        outputs, errors = zip(*(p.communicate(timeout=240) for p in processes), strict=True)
    finally:
        end(processes)
    assert [process.returncode for process in processes] == [0, 0], errors
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)

    alone = host.run(jax.devices()[:1], None, steps=16)
    assert_close(first["whole"][4:], alone[4:16])
    assert first["whole"] == second["whole"] == first["resumed"] == second["resumed"]
    assert first["calls"] == second["calls"] in ([12], [8, 12])
    assert ["12/12" in text for text in errors] == [True, False]
    lines = (tmp_path / "killed" / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [4, 8, 12]
    # What two processes saved, one device takes further.
    assert_close(host.run(jax.devices()[:1], tmp_path / "whole", steps=16), alone)

    assert first["interrupted"] == second["interrupted"] == "KeyboardInterrupt()"
    assert "failed in process 1" in first["callback"]
    assert "ZeroDivisionError" in second["callback"]
    assert saved_step(tmp_path / "interrupted") == saved_step(tmp_path / "callback") == 8
    for results in (first, second):
        assert "different states, data or options" in results["data"]
        assert "different batches" in results["stream"]
    assert "file system that all hosts share" in second["unshared"]

    assert first["replay stopped"] == second["replay stopped"] == "KeyboardInterrupt()"
    assert first["replay"] == second["replay"] == first["replay resumed"]
    assert_close(first["replay"], host.replay(jax.devices()[:1], None))
