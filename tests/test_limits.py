"""A container or a cluster's job has less than its machine."""

import pytest

from metagrad import _limits

SECOND_VERSION = {
    "own": "0::/job/step\n",
    "job/memory.max": "1000\n",
    "job/memory.current": "700\n",
    "job/memory.stat": "anon 400\nactive_file 100\ninactive_file 200\n",
    "job/step/memory.max": "max\n",
    "job/step/cpu.max": "max 100000\n",
    "job/cpu.max": "250000 100000\n",
}
FIRST_VERSION = {
    "own": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "700\n",
    "memory/memory.stat": "total_inactive_file 300\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [SECOND_VERSION, FIRST_VERSION, {}])
def test_the_limits_of_a_control_group_count(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(_limits, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_limits, "_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    found = _limits.total_memory(), _limits.free_memory(), _limits.available_cores()
    assert found == (1000, 600, 3) if files else (min(found[:2]) > 10**6 and found[2] == 64)
