"""Time one meta-gradient with metagrad, its PyTorch peers and hand-written JAX."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import platform
from pathlib import Path

from benchmarks.peers import contest, report, workloads
from benchmarks.peers.contest import PEERS, Result

LENGTHS = (10, 100, 1000, 4000, 10_000)
LONGEST_STORED = 1000  # a side that stores every step needs several GB beyond this


def _sides(workload: workloads.Workload, peers: list[str]) -> list[str]:
    sides = ["metagrad", "hand-tuned", "JAX by hand", "training alone"]
    sides += ["metagrad, mixed_mode=False"] * workload.mixed_mode
    # torch.func has no optimizers, so its users take Adam from TorchOpt.
    return sides + [peer for peer in peers if workload.kind == "tasks" or peer != "torch.func"]


def _installed_peers() -> list[str]:
    packages = dict(zip(PEERS, ("higher", "torchopt", "torch"), strict=True))
    if all(map(importlib.util.find_spec, packages.values())):
        return list(packages)
    print('The PyTorch peers are left out. `pip install ".[peers]"` adds them.\n')
    return []


def _environment(peers: list[str]) -> dict[str, object]:
    packages = ["jax", "optax", *(["torch", "higher", "torchopt"] if peers else [])]
    versions = {name: importlib.metadata.version(name) for name in packages}
    return versions | {"python": platform.python_version(), "cores": os.cpu_count()}


def main() -> None:
    names = [*workloads.WORKLOADS, "lengths"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="what to run")
    parser.add_argument("--rounds", type=int, default=7, help="of timing (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to show that it runs")
    parser.add_argument("--large", action="store_true", help="sizes that fill an accelerator")
    others = [*report.SIDES[1:], *report.VARIANTS]
    parser.add_argument(
        "--sides", nargs="*", choices=others, default=others, help="beside metagrad"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), metavar="DIR")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    # The sides are alive together, so none may claim most of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    args.out.mkdir(parents=True, exist_ok=True)
    peers = _installed_peers()
    environment = _environment(peers)
    # In a process of its own, so that this one holds no accelerator memory.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        environment["device"], rate = pool.apply(contest.device_and_rate)
    print(f"{environment}, {rate / 1e9:.0f} GFLOP/s in a matmul\n")
    everything: dict[str, list[Result]] = {}

    def measure(name: str, workload: workloads.Workload, sides: list[str]) -> list[Result]:
        sides = [side for side in sides if side in ("metagrad", *args.sides)]
        everything[name] = contest.run(workload, sides, args.rounds, args.quick)
        print(report.table(name, everything[name], rate), flush=True)
        rows = {name: list(map(dataclasses.asdict, done)) for name, done in everything.items()}
        record = {"environment": environment, "matmul_rate": rate, "results": rows}
        (args.out / "results.json").write_text(json.dumps(record, indent=1))
        tables = [report.table(name, done, rate) for name, done in everything.items()]
        (args.out / "results.md").write_text("\n".join(tables))
        return everything[name]

    size: workloads.Size = "quick" if args.quick else "large" if args.large else "usual"
    chosen = {n: make(size) for n, make in workloads.WORKLOADS.items() if n in args.only}
    if by_name := {n: measure(n, w, _sides(w, peers)) for n, w in chosen.items()}:
        report.plot_workloads(by_name, args.out / "workloads.png")
    if "lengths" in args.only:
        by_length = {}
        for steps in LENGTHS[:2] if args.quick else LENGTHS:
            sides = ["metagrad", "metagrad, checkpoints=32"]
            sides += ["JAX by hand", *peers[:2]] if steps <= LONGEST_STORED else []
            by_length[steps] = measure(f"long, {steps} steps", workloads.long(size, steps), sides)
        report.plot_lengths(by_length, args.out / "lengths.png")
    print(f"Wrote the tables, JSON and plots to {args.out}")
