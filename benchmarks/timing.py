"""Time calls against each other in interleaved rounds, so that drift hits all alike."""

import dataclasses
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Name = TypeVar("Name")


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known of a program before it is timed."""

    gradient: dict[str, Any] | None  # None if it computes no meta-gradient
    compile_seconds: float | None
    memory_bytes: int
    device: str
    remark: str = ""


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A warm program. `run` returns once the device has finished."""

    run: Callable[[], object]
    facts: Facts


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def sample(action: Callable[[], object], least_seconds: float = 0.3) -> float:
    """The median time of as many calls as fill `least_seconds`."""
    times = [seconds(action)]
    while sum(times) < least_seconds:
        times.append(seconds(action))
    return statistics.median(times)


def interleaved(actions: Mapping[Name, Callable[[], object]], rounds: int) -> dict[Name, float]:
    """The median time of each action, within this process."""
    samples = [[sample(action, 0.1) for action in actions.values()] for _ in range(rounds)]
    return dict(zip(actions, map(statistics.median, zip(*samples, strict=True)), strict=True))


def peak_bytes(*, children: bool = False) -> int:
    """The most memory that this process, or any that it has waited for, has held."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
