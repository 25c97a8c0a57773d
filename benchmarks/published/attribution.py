"""Attribute a held-out loss to the training data, and check the result by retraining.

`language` fine-tunes all of a pretrained GPT-2 on a text. `mnist` trains a classifier.
"""

import argparse
import dataclasses
import functools
import re
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import metagrad as mg
from benchmarks.timing import peak_bytes

HELD_OUT_PASSAGES = 16


@dataclasses.dataclass(frozen=True)
class Problem:
    """A training run and a measurement."""

    losses: Callable[[Any, Any], jax.Array]  # one per example of a batch
    optimizer: optax.GradientTransformation
    params: Any
    examples: Any
    order: np.ndarray  # a row of example indices per step
    held_out: Any
    show: Callable[[int], str]  # an example, by its index
    checkpoints: Any = None  # for `replay`; None for one program

    def train(self, params: Any, examples: Any, weights: jax.Array) -> Any:
        def loss(params: Any, rows: jax.Array, ctx: mg.Context) -> jax.Array:
            batch = jax.tree.map(lambda leaf: leaf[rows], examples)
            return (weights[rows] * self.losses(params, batch)).mean()

        learner = mg.Learner(loss, self.optimizer)
        start, feed = learner.init(params), mg.each(self.order)
        return mg.unroll(learner.step, start, feed)[0].params

    def measure(self, params: Any) -> jax.Array:
        return self.losses(params, self.held_out).mean()


def smooth_adam(peak: float, steps: int, eps_root: float) -> optax.GradientTransformation:
    """Without `eps_root`, entries whose gradients are near zero would make the whole derivative.

    The warm-up matters too: Adam's first steps hardly depend on the gradient's size.
    """
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, steps // 4, steps)
    return optax.adam(schedule, b2=0.99, eps_root=eps_root)


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n\n".join(topics.values())
    try:
        content = path.read_bytes()
        return content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Pass a text file in UTF-8.") from error


def passages(text: str, tokenizer: Any, length: int) -> np.ndarray:
    """Rows of tokens. A repeated paragraph is kept once, so that none is in both splits."""
    paragraphs = re.split(r"\n\s*\n", "\n".join(unicodedata.normalize("NFC", text).splitlines()))
    distinct = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokens = np.array(tokenizer.encode("\n".join(filter(None, distinct)), verbose=False), np.int32)
    return tokens[: len(tokens) // length * length].reshape(-1, length)


def load(args: argparse.Namespace) -> tuple[mg.models.SplitModel, Any]:
    import torch
    import transformers as hf

    if args.quick:  # one narrow, untrained layer, whose tokens are bytes
        torch.manual_seed(0)
        config = hf.GPT2Config(
            vocab_size=259, n_embd=16, n_layer=1, n_head=2, initializer_range=0.1
        )
        return mg.models.split(hf.GPT2LMHeadModel(config)), hf.ByT5Tokenizer(extra_ids=0)
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    return mg.models.split(model), hf.AutoTokenizer.from_pretrained(args.model)


def language(args: argparse.Namespace) -> Problem:
    text, (net, tokenizer) = read_text(args.text), load(args)
    rows = passages(text, tokenizer, args.tokens + 1)
    count = args.steps * args.batch
    if len(rows) < count + HELD_OUT_PASSAGES:
        raise SystemExit(
            f"The text has {len(rows)} passages, but the run needs {count + HELD_OUT_PASSAGES}. "
            "Pass a longer text, or lower --steps, --batch or --tokens."
        )
    held_out = (len(rows) - HELD_OUT_PASSAGES) // 2 + np.arange(HELD_OUT_PASSAGES)
    chosen = np.random.default_rng(args.seed).permutation(np.delete(rows, held_out, 0))[:count]
    print(f"Held out: {tokenizer.decode(rows[held_out].ravel().tolist())!r}")

    def losses(params: Any, tokens: jax.Array) -> jax.Array:
        ctx = mg.Context(0, None, net.model_state, training=False)
        logits = net.apply(params, ctx, tokens[:, :-1])[0].logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(-1)

    return Problem(
        losses,
        smooth_adam(args.rate, args.steps, args.eps_root),
        net.params,
        jnp.asarray(chosen),
        np.arange(count).reshape(args.steps, args.batch),
        jnp.asarray(rows[held_out]),
        show=lambda index: repr(tokenizer.decode(chosen[index].tolist())),
        checkpoints=args.checkpoints,
    )


def mnist(args: argparse.Namespace) -> Problem:
    splits = mg.data.mnist()
    images, labels = splits.train

    def losses(params: Any, batch: Any) -> jax.Array:
        hidden = jax.nn.gelu(batch[0].reshape(-1, 784) @ params["hidden"] + params["bias"])
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ params["head"], batch[1])

    rng = np.random.default_rng(args.seed)
    hidden, head = (rng.normal(0, n**-0.5, (n, m)) for n, m in [(784, 128), (128, 10)])
    count = args.steps * args.batch
    epochs = [rng.permutation(len(labels)) for _ in range(-(-count // len(labels)))]
    return Problem(
        losses,
        smooth_adam(args.rate, args.steps, args.eps_root),
        jax.tree.map(jnp.float32, {"hidden": hidden, "bias": np.zeros(128), "head": head}),
        (images, labels),
        np.concatenate(epochs)[:count].reshape(args.steps, args.batch),
        splits.test,
        show=lambda index: f"digit {index}, labelled {labels[index]}",
    )


def report(problem: Problem, args: argparse.Namespace) -> float:
    """Print the influences with their cost, and return the rank correlation."""
    count = len(jax.tree.leaves(problem.examples)[0])
    inputs = problem.params, problem.examples, jnp.ones(count)
    run = jax.jit(lambda *inputs: problem.measure(problem.train(*inputs))).lower(*inputs).compile()
    began = time.perf_counter()
    after, training = float(run(*inputs)), time.perf_counter() - began
    size = sum(leaf.size for leaf in jax.tree.leaves(problem.params))
    print(f"{size:,} parameters, {count:,} examples, {args.steps:,} steps in {training:.1f} s.")
    print(f"The held-out loss falls from {jax.jit(problem.measure)(inputs[0]):.3f} to {after:.3f}.")

    state = jax.eval_shape(lambda params: (params, problem.optimizer.init(params)), inputs[0])
    stored = args.steps * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    print(f"Storing every step's state would take {stored / 1e9:.1f} GB.", flush=True)

    train, began = functools.partial(problem.train, *inputs[:2]), time.perf_counter()
    budget = {"checkpoints": problem.checkpoints}
    influence = np.asarray(mg.attribution.influence(train, problem.measure, count, **budget))
    cost = time.perf_counter() - began
    print(f"The influences took {cost:.1f} s with compiling, or {cost / training:.1f} trainings.")
    print(f"The process peaked at {peak_bytes() / 1e9:.1f} GB.")
    ranked = np.argsort(influence).tolist()
    for title, indices in [("helpful", ranked[:5]), ("harmful", ranked[:-6:-1])]:
        print(f"Most {title}:")
        for index in indices:
            print(f"  {influence[index]:+.1e}  {problem.show(index)}", flush=True)
    key = jax.random.key(args.seed)
    checked = mg.attribution.check(
        train, problem.measure, influence, key, retrainings=args.retrainings
    )
    print(checked)
    return checked.rank_correlation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    settings = {language: (64, 8, 5e-5, 1e-5), mnist: (2000, 64, 3e-3, 1e-6)}
    for problem, (steps, batch, rate, eps_root) in settings.items():
        command = commands.add_parser(problem.__name__)
        command.set_defaults(problem=problem)
        command.add_argument("--steps", type=int, default=steps)
        command.add_argument("--batch", type=int, default=batch, help="examples per step")
        command.add_argument("--rate", type=float, default=rate, help="Adam's peak rate")
        command.add_argument("--eps-root", type=float, default=eps_root)
        command.add_argument("--retrainings", type=int, default=20)
        command.add_argument("--seed", type=int, default=0)
        command.add_argument("--quick", action="store_true", help="a tiny run that must reach 0.9")
        if problem is language:
            command.add_argument("--text", type=Path, help="by default, Python's reference")
            command.add_argument("--model", default="distilbert/distilgpt2", help="or a folder")
            command.add_argument("--tokens", type=int, default=16, help="per passage")
            command.add_argument("--checkpoints", type=int, default=6)
    args = parser.parse_args()
    if args.quick:  # a tiny, untrained model has noisier gradients, and so needs more smoothing
        args.steps, args.eps_root = min(args.steps, 32), max(args.eps_root, 1e-3)
    correlation = report(args.problem(args), args)
    if args.quick and not correlation >= 0.9:
        raise SystemExit("The influences do not predict retraining.")


if __name__ == "__main__":
    main()
