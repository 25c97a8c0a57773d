"""Run the sides of one workload, each in a process of its own, and time them in turn."""

import dataclasses
import multiprocessing
import statistics
import time
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.peers.workloads import Arrays, Workload
from benchmarks.timing import Facts, sample, seconds

PEERS = ("higher", "TorchOpt", "torch.func")
# Float32 rounding moves a few ReLU and max-pool decisions, and that moves a gradient this much.
MOST_DISAGREEMENT = 0.02


@dataclasses.dataclass(frozen=True)
class Result:
    """One side on one workload. `seconds` has an entry per round."""

    side: str
    seconds: list[float]
    flops: float
    compile_seconds: float | None
    memory_bytes: int
    disagreement: float | None
    device: str
    remark: str

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def _serve(side: str, workload: Workload, pipe: Connection) -> None:
    try:
        if side in (*PEERS, "double backward"):
            warnings.simplefilter("ignore", FutureWarning)  # the peers use old parts of PyTorch
            from benchmarks.peers.torch_programs import build
        else:
            from benchmarks.peers.jax_programs import build
        pipe.send(None)
        pipe.recv()
        compiled = build(side, workload)
        pipe.send(compiled.facts)
        while True:
            pipe.send(sample(compiled.run, pipe.recv()))
    except Exception:
        pipe.send(RuntimeError(f"{side} failed:\n{traceback.format_exc()}"))


def _receive(pipe: Connection) -> Any:
    if isinstance(answer := pipe.recv(), Exception):
        raise answer
    return answer


def disagreement(gradient: Arrays, reference: Arrays) -> float:
    """The distance between two gradients as a share of the length, example weights apart."""
    groups = [[name for name in reference if (name == "weights") == flag] for flag in (False, True)]

    def flat(arrays: Arrays, names: list[str]) -> np.ndarray:
        return np.concatenate([arrays[name].ravel() for name in names]).astype(np.float64)

    pairs = [(flat(gradient, names), flat(reference, names)) for names in groups if names]
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def run(workload: Workload, sides: Sequence[str], rounds: int, quick: bool) -> list[Result]:
    """Check that every side has the gradient of the first, and only then time them."""
    context, processes, pipes = multiprocessing.get_context("spawn"), [], {}
    facts: dict[str, Facts] = {}
    errors: dict[str, float] = {}
    try:
        for side in sides:
            pipes[side], theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(side, workload, theirs)))
            processes[-1].start()
            theirs.close()
        for pipe in pipes.values():  # until all have imported their library
            _receive(pipe)
        for side in sides:  # one after another, so that compile times are undisturbed
            pipes[side].send(None)
            facts[side] = _receive(pipes[side])
            gradient, reference = facts[side].gradient, facts[sides[0]].gradient
            if gradient is not None and reference is not None:
                errors[side] = disagreement(gradient, reference)
                if not errors[side] <= MOST_DISAGREEMENT:
                    raise RuntimeError(f"{side} differs from {sides[0]} by {errors[side]:.1e}.")
        times: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(rounds):
            for side, pipe in pipes.items():
                time.sleep(0 if quick else 0.1)  # the last side's threads spin for a while
                pipe.send(0 if quick else 0.3)
                times[side].append(_receive(pipe))
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [
        Result(
            side=side,
            seconds=times[side],
            flops=workload.flops(differentiated=fact.gradient is not None),
            compile_seconds=fact.compile_seconds,
            memory_bytes=fact.memory_bytes,
            disagreement=errors.get(side),
            device=fact.device,
            remark=fact.remark,
        )
        for side, fact in facts.items()
    ]


def device_and_rate() -> tuple[str, float]:
    """JAX's device, and its floating-point operations a second in a large float32 product."""
    import jax

    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size))
    multiply = jax.jit(lambda x: jax.numpy.matmul(x, x, precision="highest"))
    least = min(seconds(lambda: multiply(x).block_until_ready()) for _ in range(20))
    return jax.devices()[0].device_kind, 2 * size**3 / least
