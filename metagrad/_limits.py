"""What this process may use. A container or a cluster's job gets less than its machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups: the limit, the use, and the part that is mere cache.
_MEMORY = [
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
]


def total_memory() -> int:
    """The bytes that it may ever have."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    """The bytes that it may take now."""
    rooms = (max(0, limit - used) for limit, used in _memory_limits())
    return min([psutil.virtual_memory().available, *rooms])


def available_cores() -> int:
    """How many cores it may keep busy."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _groups("cpu"):
        first_version = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota, period = _words(group / "cpu.max") or first_version or ["max", ""]
        if quota.isdecimal():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _memory_limits() -> Iterator[tuple[int, int]]:
    for group in _groups("memory"):
        for limit_name, use_name, caches in _MEMORY:
            if (limit := "".join(_words(group / limit_name))).isdecimal():
                words = _words(group / "memory.stat")
                counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cached = sum(counts.get(name, 0) for name in caches)
                yield int(limit), int(_words(group / use_name)[0]) - cached


def _groups(controller: str) -> Iterator[Path]:
    """The folders of its own group and of those around it, each of which may set a limit."""
    for line in _words(_OWN_GROUPS):
        _, controllers, own = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            path = Path(own.lstrip("/"))
            yield from (_GROUPS / controllers / part for part in (path, *path.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
