"""The first run on a GPU: are the gradients right, does `replay` work, and how fast is it?

It needs no network, and of the peers only PyTorch. Each part has a process of its own, so one that
fails or hangs does not stop the others. Each result goes into `results.jsonl` as it comes.
"""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import contest, workloads

RACES = "transformer", "conv", "long", "residual", "lstm", "sinusoid"
PARTS = "gradients", "replay", *RACES
MOST_ERROR = 1e-3


def gradients(size: workloads.Size) -> dict[str, Any]:
    """Each small workload's meta-gradient, against the CPU's."""
    import jax

    from benchmarks.peers.jax_programs import with_metagrad

    jax.config.update("jax_default_matmul_precision", "highest")
    errors = {}
    for name in RACES[:1] if size == "quick" else RACES:
        workload = workloads.WORKLOADS[name]("quick")
        data = dict(workload.data)
        meta = workload.params | ({"weights": data.pop("weights")} if "weights" in data else {})
        gradient = jax.jit(jax.grad(with_metagrad(workload)))
        devices = jax.devices()[0], jax.devices("cpu")[0]
        found = [jax.device_get(gradient(*jax.device_put((meta, data), x))) for x in devices]
        errors[name] = contest.disagreement(*found)
    is_right = all(error <= MOST_ERROR for error in errors.values())
    return {"ok": is_right, "errors": errors, "device": jax.devices()[0].device_kind}


def replay(size: workloads.Size) -> dict[str, Any]:
    """A Hugging Face model's scores, with recomputed states, against one compiled program."""
    import jax

    import metagrad as mg
    from benchmarks.speed.language import Run, llama

    run = Run(llama(*(4, 16, 64) if size == "quick" else (12, 256, 4096)), 6, 4, 32, lora=4)
    with tempfile.TemporaryDirectory() as folder:
        options = {"directory": folder, "checkpoints": 2}
        found = mg.attribution.influence(
            run.train, run.error, run.count, queries=run.queries(2), **options
        )
    expected = mg.attribution.influence(
        run.train, lambda x: run.error(x, run.queries(1)[0]), run.count
    )
    error = float(np.abs(found[0] - expected).max() / np.abs(expected).max())
    return {"ok": error <= 10 * MOST_ERROR, "error": error, "device": jax.devices()[0].device_kind}


def race(name: str, size: workloads.Size) -> dict[str, Any]:
    """metagrad against what PyTorch can do by itself."""
    workload = workloads.WORKLOADS[name](size)
    peer = "torch.func" if workload.kind == "tasks" else "double backward"
    ours, theirs = contest.run(workload, ["metagrad", peer], 3, size == "quick")
    sides = list(map(dataclasses.asdict, (ours, theirs)))
    return {"ok": True, "times as fast": theirs.median / ours.median, "sides": sides}


def _in_a_process(part: str, flags: list[str], seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.accelerator", "--part", part, *flags]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with the sides of a race
            return {"ok": False, "failure": f"It took more than {seconds:.0f} s."}
    if process.returncode:
        return {"ok": False, "failure": errors[-2000:]}
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to show that it runs")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="what to run")
    parser.add_argument("--minutes", type=float, default=7.5, help="in all (%(default)s)")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator"), metavar="DIR")
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    size: workloads.Size = "quick" if args.quick else "large"
    if args.part:
        check = {"gradients": gradients, "replay": replay}.get(args.part)
        print(json.dumps(check(size) if check else race(args.part, size)))
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the sides share the card
    args.out.mkdir(parents=True, exist_ok=True)
    end, failed = time.monotonic() + 60 * args.minutes, []
    with (args.out / "results.jsonl").open("w") as file:
        for number, part in enumerate(args.only):
            left = max(1.0, end - time.monotonic())
            share = min(left, 2 * left / (len(args.only) - number))
            result = {"part": part} | _in_a_process(part, ["--quick"] * args.quick, share)
            print(json.dumps(result), file=file, flush=True)
            print({name: x for name, x in result.items() if name != "sides"}, flush=True)
            failed += [part] * (not result["ok"])
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
