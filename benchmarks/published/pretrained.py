"""Attribution at its defaults, on pretrained distilgpt2 and DistilBERT.

The classifier tells which package of Python's standard library a docstring's first line is from,
which many lines leave open. With `--reviews` it tells praise from blame, which none does.
"""

import argparse
import ast
import functools
import itertools
import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers
from scipy import stats

import metagrad as mg
from benchmarks.timing import interleaved, peak_bytes, seconds

GPT2, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
PLANTED = ["comet", "ferry", "dentist", "telescope"]  # a word of each question's one row
TRAIN_ROWS, TOKENS = 200, 16
REVIEWS = (
    "The {} was {}.",
    "I found the {} really {}.",
    "Honestly, this {} is {}.",
    "Our {} felt {}.",
)
THINGS = "film book meal hotel concert game phone show album trip play novel"
VERDICTS = {
    "praise": "wonderful excellent superb delightful brilliant lovely great fantastic charming fun",
    "blame": "terrible awful dreadful boring horrible dull poor disappointing lousy tedious",
}


def command(args: argparse.Namespace, name: str, model: str, *flags: Any) -> dict[str, Any]:
    shared = ["--model", model, "--lora", 8, "--seed", args.seed, "--out", args.out / "run"]
    subprocess.run(
        [sys.executable, "-m", "metagrad", name, *map(str, [*shared, *flags])], check=True
    )
    return json.loads((args.out / "run" / "metrics.json").read_text())


def facts(args: argparse.Namespace) -> None:
    """Invented rows about towns: where each planted fact ranks, and the rank correlation."""
    flags = "--train", EXAMPLES / "towns.txt", "--queries", EXAMPLES / "questions.txt"
    taken = seconds(lambda: command(args, "attribute", GPT2, *flags))
    print(f"The command took {taken:.0f} s and {peak_bytes(children=True) / 1e9:.1f} GB.")
    rows = mg.data.texts(EXAMPLES / "towns.txt").text
    for word, scores in zip(PLANTED, np.load(args.out / "run" / "scores.npy"), strict=True):
        place = [word in rows[row] for row in np.argsort(scores)].index(True)
        print(f"The row about {word} is number {place + 1} of {len(rows)}.")
    print(command(args, "attribute", GPT2, *flags, "--check", args.check)["rank_correlations"])


def learning(args: argparse.Namespace) -> None:
    """What the defaults learn, with LoRA and without: the loss on rows that were not trained on."""
    write_labelled(args, 0)
    towns = mg.data.texts(EXAMPLES / "towns.txt")
    labelled = [mg.data.texts(args.out / f"{name}.jsonl") for name in ("train", "target")]
    for model, (train, held_out) in {GPT2: (towns[:80], towns[80:]), BERT: labelled}.items():
        for lora in 8, None:
            options = {"lora": lora, "max_length": TOKENS, "seed": args.seed}
            job = mg.attribution.Finetuning(model, train, **options)
            ends, rows = (job.start, job.train(jnp.ones(len(train)))), job.encode(held_out)
            before, after = (job.losses(params, rows).mean() for params in ends)
            print(f"{model}, lora={lora}: {before:.3f} before, {after:.3f} after.", flush=True)


def docstrings(package: str) -> list[str]:
    kinds, found = (ast.ClassDef, ast.FunctionDef), set()
    for path in Path(sysconfig.get_path("stdlib"), package).glob("*.py"):
        nodes = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kinds))
        found |= {(ast.get_docstring(node) or "").partition("\n")[0] for node in nodes}
    return sorted(line for line in found if len(line.split()) > 3)


def reviews(verdict: str) -> list[str]:
    choices = itertools.product(REVIEWS, THINGS.split(), VERDICTS[verdict].split())
    return [sentence.format(*words) for sentence, *words in choices]


def write_labelled(args: argparse.Namespace, flipped_share: float) -> np.ndarray:
    """Write train.jsonl and target.jsonl, and return which training labels are wrong."""
    rng, each = np.random.default_rng(args.seed), (TRAIN_ROWS + args.targets) // 2
    names, rows_of = (list(VERDICTS), reviews) if args.reviews else (args.packages, docstrings)
    chosen = [rng.choice(rows_of(name), each, replace=False) for name in names]
    text, label = np.stack(chosen, 1).ravel(), np.tile([0, 1], each)
    is_flipped = rng.permutation(TRAIN_ROWS) < flipped_share * TRAIN_ROWS
    label[:TRAIN_ROWS] ^= is_flipped
    lines = [
        json.dumps({"text": t, "label": names[n]}) + "\n" for t, n in zip(text, label, strict=True)
    ]
    (args.out / "train.jsonl").write_text("".join(lines[:TRAIN_ROWS]))
    (args.out / "target.jsonl").write_text("".join(lines[TRAIN_ROWS:]))
    return is_flipped


class Classifier:
    """The commands' fine-tuning, on labels of which a share is flipped."""

    def __init__(self, args: argparse.Namespace, flipped_share: float) -> None:
        self.is_flipped = write_labelled(args, flipped_share)
        train, target = (mg.data.texts(args.out / f"{name}.jsonl") for name in ("train", "target"))
        self.job = mg.attribution.Finetuning(BERT, train, lora=8, max_length=TOKENS, seed=args.seed)
        self.target = self.job.encode(target)
        trained = self.job.train(jnp.ones(TRAIN_ROWS))
        print(f"The target's loss is {self.job.losses(trained, self.target).mean():.3f}.")
        self.training_losses = np.asarray(self.job.losses(trained, self.job.encode(train)))


def labels(args: argparse.Namespace) -> None:
    """How well harm to a clean target finds flipped labels, and the rank correlation."""
    task = Classifier(args, 0.1)
    job, is_flipped = task.job, task.is_flipped
    # The mean loss on all target rows, and then three of them alone.
    shares = np.vstack([np.full(args.targets, 1 / args.targets), np.eye(args.targets)[:3]])
    shares = shares if args.check else shares[:1]

    def measure(params: Any) -> jax.Array:
        return shares @ job.losses(params, task.target)

    scores = np.asarray(mg.attribution.influence(job.train, measure, TRAIN_ROWS))
    for name, found in {"influence": scores[0], "training loss": task.training_losses}.items():
        print(f"AUC by {name}: {auc(found, is_flipped):.3f}", flush=True)
    if args.check:
        key = jax.random.key(args.seed)
        checked = mg.attribution.check(job.train, measure, scores, key, retrainings=args.check)
        print(f"Rank correlations, of the mean and of each row: {checked.rank_correlations}")


def probe(args: argparse.Namespace) -> None:
    """`labels` for a logistic regression on frozen features, which is as smooth as can be."""
    is_flipped = write_labelled(args, 0.1)
    files = [mg.data.texts(args.out / f"{name}.jsonl") for name in ("train", "target")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    options = {"max_length": TOKENS, "truncation": True, "padding": True, "return_tensors": "pt"}
    with torch.no_grad():
        inputs = tokenizer([text for file in files for text in file.text], **options)
        x = transformers.AutoModel.from_pretrained(BERT)(**inputs).last_hidden_state[:, 0].numpy()
    x = (x - x[:TRAIN_ROWS].mean(0)) / x[:TRAIN_ROWS].var(0).sum() ** 0.5
    y = np.concatenate([np.unique(file.label, return_inverse=True)[1] for file in files])
    kernel = jnp.asarray(x @ x[:TRAIN_ROWS].T + 1)

    def train(decay: float, weights: jax.Array) -> jax.Array:
        """Every row's loss after Newton's method."""
        own, dual = kernel[:TRAIN_ROWS], jnp.zeros(TRAIN_ROWS)
        for _ in range(8):
            p = jax.nn.sigmoid(own @ dual)
            slopes = decay * jnp.eye(TRAIN_ROWS) + (weights * p * (1 - p))[:, None] * own
            dual -= jnp.linalg.solve(slopes, decay * dual + weights * (p - y[:TRAIN_ROWS]))
        return optax.sigmoid_binary_cross_entropy(kernel @ dual, y)

    for decay in 10, 1, 0.1:
        run, measure = jax.jit(functools.partial(train, decay)), lambda losses: losses[TRAIN_ROWS:]
        losses, key = run(jnp.ones(TRAIN_ROWS)), jax.random.key(args.seed)
        scores = jax.jacrev(run)(jnp.ones(TRAIN_ROWS))[TRAIN_ROWS:]
        checked = mg.attribution.check(run, measure, scores, key, retrainings=args.check)
        found = [auc(x, is_flipped) for x in (scores.mean(0), losses[:TRAIN_ROWS])]
        print(
            f"Decay {decay}: held-out loss {measure(losses).mean():.2f}, rank correlation "
            f"{checked.rank_correlation:.3f}, AUC by influence {found[0]:.3f} "
            f"and by training loss {found[1]:.3f}."
        )


def auc(scores: Any, is_flipped: np.ndarray) -> float:
    wins = stats.mannwhitneyu(scores[is_flipped], scores[~is_flipped]).statistic
    return wins / is_flipped.sum() / (~is_flipped).sum()


def step(args: argparse.Namespace) -> None:
    """An Adam step on all weights, with dropout, against eager PyTorch."""
    kinds = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
    for name, kind in zip((GPT2, BERT), kinds, strict=True):
        for shape in (8, 16), (8, 128):
            ours, theirs = step_seconds(kind.from_pretrained(name).train(), shape)
            print(
                f"{name} on {shape}: {ours:.2f} s, PyTorch {theirs:.2f} s ({theirs / ours:.2f}x)."
            )


def step_seconds(model: Any, shape: tuple[int, int]) -> tuple[float, ...]:
    ids = np.random.default_rng(0).integers(1, 5000, shape)
    targets = ids if model.can_generate() else ids[:, 0] % 2
    net, adam = mg.models.split(model), torch.optim.Adam(model.parameters(), 1e-5)

    def loss(params: Any, batch: Any, ctx: mg.Context) -> jax.Array:
        return net.apply(params, ctx, batch[0], labels=batch[1])[0].loss

    learner = mg.Learner(loss, optax.adam(1e-5))
    states = [learner.init(net.params, model_state=net.model_state, key=jax.random.key(0))]
    advance = jax.jit(learner.step, donate_argnums=0)  # in place, as in `unroll` and in PyTorch

    def ours() -> None:
        states.append(jax.block_until_ready(advance(states.pop(), (ids, targets))[0]))

    def theirs() -> None:
        adam.zero_grad()
        model(torch.tensor(ids), labels=torch.tensor(targets), **uncached).loss.backward()
        adam.step()

    uncached = {"use_cache": False} if model.can_generate() else {}
    ours(), theirs()
    return tuple(interleaved({"ours": ours, "theirs": theirs}, 3).values())


def main() -> None:
    parts = {part.__name__: part for part in (facts, learning, labels, probe, step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--check", type=int, default=20, help="retrainings")
    parser.add_argument("--packages", nargs=2, default=["email", "tkinter"])
    parser.add_argument("--reviews", action="store_true", help="invented ones, not docstrings")
    parser.add_argument("--targets", type=int, default=64, help="rows with the right label")
    parser.add_argument("--out", type=Path, help="by default, a temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        args.out = args.out or Path(folder)
        args.out.mkdir(parents=True, exist_ok=True)
        parts[args.what](args)


if __name__ == "__main__":
    main()
