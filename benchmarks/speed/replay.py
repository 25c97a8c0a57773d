"""What `replay` costs on a language model: alone, against PyTorch, and against bergson.

Times leave out tracing and compiling. Each peak of memory is that of a process of its own.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import metagrad as mg
from benchmarks.speed.language import ADAM, RATE, Run
from benchmarks.timing import peak_bytes, seconds


def scores(run: Run, queries: int, **options: Any) -> np.ndarray:
    def measure(state: mg.State, query: jax.Array) -> jax.Array:
        return run.error(state.params, query)

    options |= {"queries": run.queries(queries), "progress": False}
    return np.asarray(mg.replay(run.make, jnp.ones(run.count), run.feed, measure, **options)[1])


def run_of(args: argparse.Namespace) -> Run:
    return Run(load(args), args.steps, args.batch, args.tokens, lora=args.lora)


def training_of(run: Run) -> Callable[[], object]:
    inputs = jnp.ones(run.count), run.net
    train = jax.jit(run.train).lower(*inputs).compile()
    return lambda: jax.block_until_ready(train(*inputs))


def load(args: argparse.Namespace) -> Any:
    options = {"attn_implementation": "eager"}  # PyTorch's own kernel has no second derivative
    if args.quick:
        config = transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=2, **options)
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32, **options
        )
    if args.what == "bergson":  # whose answer is wrong for tied weights
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def warm(run: Run, queries: int, group: int | None = None) -> tuple[float, float, np.ndarray]:
    """The seconds of a call less those of compiling, those, and the scores."""
    spans, found = [], []

    def note(event: str, start: float, end: float, **_: Any) -> None:
        spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(note)
    options = {"checkpoints": len(run.feed), "group": group or "auto"}
    total = seconds(lambda: found.append(scores(run, queries, **options)))
    jax.monitoring.unregister_event_time_span_listener(note)
    compiling = reached = 0.0
    for start, end in sorted(spans):  # one trace holds another
        compiling, reached = compiling + max(0, end - max(start, reached)), max(reached, end)
    return total - compiling, compiling, found[0]


def cost(args: argparse.Namespace) -> None:
    run = run_of(args)
    train, many = training_of(run), args.queries
    training = min(seconds(train) for _ in range(2))
    one, compiling, _ = warm(run, 1)
    print(f"Training takes {training:.1f} s, and tracing and compiling a replay {compiling:.0f} s.")
    print(f"The first query takes {one / training:.2f} trainings.", flush=True)
    several = warm(run, many, args.group)[0]
    print(f"Each of {many - 1} more takes {(several - one) / (many - 1) / training:.2f}.")


def peak(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scores(run_of(args), 1, directory=folder)
    print(f"With {args.steps} steps, the process peaks at {peak_bytes() / 1e9:.2f} GB.")


def memory(args: argparse.Namespace) -> None:
    for steps in (args.steps, 10 * args.steps):
        flags = [f"--steps={steps}", f"--batch={args.batch}", f"--tokens={args.tokens}"]
        command = [sys.executable, "-m", "benchmarks.speed.replay", "peak", *flags]
        command += [f"--model={args.model}", f"--lora={args.lora}", *["--quick"] * args.quick]
        subprocess.run(command, check=True)


def step(args: argparse.Namespace) -> None:
    """One step back with LoRA: the time that a further step adds to a replay, less training it."""
    model, batch = load(args), (args.batch, args.tokens)
    short, long = (Run(model, steps, *batch, lora=args.lora or 8) for steps in (2, 2 + args.steps))
    trainings = training_of(short), training_of(long)
    peer = _double_backward(load(args), short.rows[: args.batch], args.lora or 8)
    rounds = []
    for _ in range(args.rounds):  # a difference of two times is noisy
        training = (seconds(trainings[1]) - seconds(trainings[0])) / args.steps
        ours = (warm(long, 1)[0] - warm(short, 1)[0]) / args.steps - training
        rounds.append((training, ours, theirs := min(seconds(peer), seconds(peer)), theirs / ours))
    training, ours, theirs, ratio = np.median(rounds, 0)
    print(
        f"A step takes {training:.2f} s and a step back {ours:.2f} s. PyTorch's double backward "
        f"takes {theirs:.2f} s, which is {ratio:.2f} times as long "
        f"({np.min(rounds, 0)[-1]:.2f} to {np.max(rounds, 0)[-1]:.2f})."
    )


def _double_backward(model: Any, rows: np.ndarray, rank: int) -> Callable[[], None]:
    """It leaves out the optimizer, which is to PyTorch's advantage."""
    factors, tokens = [], torch.tensor(rows)
    for layer in model.requires_grad_(False).base_model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            inputs, outputs = layer.weight.shape[:: -1 if isinstance(layer, torch.nn.Linear) else 1]
            down, up = (
                torch.randn(x).div(100).requires_grad_() for x in ((inputs, rank), (rank, outputs))
            )
            layer.register_forward_hook(lambda _, x, y, down=down, up=up: y + x[0] @ down @ up)
            factors += [down, up]

    def transposed() -> None:
        weights = torch.ones(len(rows), requires_grad=True)
        logits = model(tokens[:, :-1], use_cache=False).logits.flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(
            logits, tokens[:, 1:].flatten(), reduction="none"
        )
        loss = (weights * losses.view(len(rows), -1).mean(1)).mean()
        grads = torch.autograd.grad(loss, factors, create_graph=True)
        torch.autograd.grad(grads, [*factors, weights], list(map(torch.ones_like, grads)))

    return transposed


def bergson(args: argparse.Namespace) -> None:
    from benchmarks.peers import bergson_scores

    run = run_of(args)
    ours = {count: warm(run, count) for count in (1, args.queries)}
    theirs, times = bergson_scores.scores(
        load(args), run.rows, run.queries(args.queries), args.batch, RATE, ADAM
    )
    gap = np.abs(ours[args.queries][2] - theirs).max(1) / np.abs(theirs).max(1)
    print(f"The scores differ by at most {gap.max():.1e} of a query's largest.")
    for count, (taken, compiling, _) in ours.items():
        print(
            f"{count} queries: bergson {times[count]:.1f} s, metagrad {taken:.1f} s after "
            f"{compiling:.0f} s of compiling, {times[count] / taken:.2f} times faster."
        )


def main() -> None:
    parts = {part.__name__: part for part in (cost, step, memory, peak, bergson)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts)
    for name, default in {"steps": 8, "batch": 8, "tokens": 16, "queries": 4, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--group", type=int, help="queries that share a step; by default what fits")
    parser.add_argument("--quick", action="store_true", help="on a tiny untrained model")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="(%(default)s)")
    parser.add_argument("--lora", type=int, default=0, help="the adapters' rank; 0 trains all")
    args = parser.parse_args()
    mg.config.use_cores()
    parts[args.what](args)


if __name__ == "__main__":
    main()
