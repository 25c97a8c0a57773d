"""What `replay` costs on all of distilgpt2's parameters, alone and against bergson.

Times leave out tracing and compiling. Each peak of memory is that of a process of its own.
"""

import argparse
import subprocess
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

import metagrad as mg
from benchmarks.timing import peak_bytes, seconds

ADAM = {"b1": 0.95, "b2": 0.975, "eps": 1e-8, "eps_root": 1e-8}
RATE = 1e-5


class Run:
    """Adam on random tokens, with a weight for each row and a query of one row."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.net = args, mg.models.split(load(args))
        rng, self.count = np.random.default_rng(0), args.steps * args.batch
        self.rows = rng.integers(0, 256, (self.count, args.tokens + 1))
        self.queries = rng.integers(0, 256, (args.queries, 1, args.tokens + 1))
        self.feed = mg.each(np.arange(self.count).reshape(args.steps, args.batch))

    def losses(self, params: Any, tokens: jax.Array) -> jax.Array:
        ctx = mg.Context(0, None, self.net.model_state, False)
        logits = self.net.apply(params, ctx, tokens[:, :-1])[0].logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(1)

    def make(self, weights: jax.Array, params: Any = None) -> tuple[Any, mg.State]:
        def loss(params: Any, rows: jax.Array, ctx: mg.Context) -> jax.Array:
            return (weights[rows] * self.losses(params, jnp.asarray(self.rows)[rows])).mean()

        learner = mg.Learner(loss, optax.adam(RATE, **ADAM))
        return learner.step, learner.init(params or self.net.params)

    def training_seconds(self) -> float:
        train = jax.jit(lambda *args: mg.unroll(*self.make(*args), self.feed)[0].params)
        inputs = jnp.ones(self.count), self.net.params
        return min(seconds(lambda: jax.block_until_ready(train(*inputs))) for _ in range(3))

    def scores(self, queries: int, **options: Any) -> np.ndarray:
        def measure(state: mg.State, tokens: jax.Array) -> jax.Array:
            return self.losses(state.params, tokens)[0]

        options |= {"queries": self.queries[:queries], "progress": False}
        return np.asarray(
            mg.replay(self.make, jnp.ones(self.count), self.feed, measure, **options)[1]
        )


def load(args: argparse.Namespace) -> Any:
    options = {"attn_implementation": "eager"}  # PyTorch's own kernel has no second derivative
    if args.quick:
        config = transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=2, **options)
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config).eval()
    elif args.untrained:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **options)).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "distilbert/distilgpt2", **options
        )
    if args.what == "bergson":  # whose answer is wrong for tied weights
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def warm(run: Run, queries: int) -> tuple[float, float, np.ndarray]:
    """The seconds of a call less those of compiling, those, and the scores."""
    spans, found = [], []

    def note(event: str, start: float, end: float, **_: Any) -> None:
        spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(note)
    options = {"checkpoints": run.args.steps, "group": run.args.group or "auto"}
    total = seconds(lambda: found.append(run.scores(queries, **options)))
    jax.monitoring.unregister_event_time_span_listener(note)
    compiling = reached = 0.0
    for start, end in sorted(spans):  # one trace holds another
        compiling, reached = compiling + max(0, end - max(start, reached)), max(reached, end)
    return total - compiling, compiling, found[0]


def cost(args: argparse.Namespace) -> None:
    run = Run(args)
    training, many = run.training_seconds(), args.queries
    one, compiling, _ = warm(run, 1)
    print(f"Training takes {training:.1f} s, and tracing and compiling a replay {compiling:.0f} s.")
    print(f"The first query takes {one / training:.2f} trainings.", flush=True)
    several = warm(run, many)[0]
    print(f"Each of {many - 1} more takes {(several - one) / (many - 1) / training:.2f}.")


def peak(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Run(args).scores(1, directory=folder)
    print(f"With {args.steps} steps, the process peaks at {peak_bytes() / 1e9:.2f} GB.")


def memory(args: argparse.Namespace) -> None:
    for steps in (args.steps, 10 * args.steps):
        flags = [f"--steps={steps}", f"--batch={args.batch}", f"--tokens={args.tokens}"]
        command = [sys.executable, "-m", "benchmarks.speed.replay", "peak", *flags]
        switches = [f"--{name}" for name in ("quick", "untrained") if getattr(args, name)]
        subprocess.run(command + switches, check=True)


def bergson(args: argparse.Namespace) -> None:
    from benchmarks.peers import bergson_scores

    run = Run(args)
    ours = {count: warm(run, count) for count in (1, args.queries)}
    theirs, times = bergson_scores.scores(load(args), run.rows, run.queries, args.batch, RATE, ADAM)
    gap = np.abs(ours[args.queries][2] - theirs).max(1) / np.abs(theirs).max(1)
    print(f"The scores differ by at most {gap.max():.1e} of a query's largest.")
    for count, (taken, compiling, _) in ours.items():
        print(
            f"{count} queries: bergson {times[count]:.1f} s, metagrad {taken:.1f} s after "
            f"{compiling:.0f} s of compiling, {times[count] / taken:.2f} times faster."
        )


def main() -> None:
    parts = {part.__name__: part for part in (cost, memory, peak, bergson)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts)
    for name, default in {"steps": 8, "batch": 8, "tokens": 16, "queries": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--group", type=int, help="queries that share a step; by default what fits")
    parser.add_argument("--quick", action="store_true", help="on a tiny untrained model")
    parser.add_argument("--untrained", action="store_true", help="distilgpt2's shape; no download")
    args = parser.parse_args()
    parts[args.what](args)


if __name__ == "__main__":
    main()
