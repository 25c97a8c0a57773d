"""Choose Banking77's rows and mix its sources, with a pretrained MiniLM, against the usual ways.

`pool` fine-tunes as the command does. The other parts train a head on frozen features, so that they
can afford all rows and a random search. `$METAGRAD_DATA` must hold `banking77/{train,test}.csv`.
"""

import argparse
import collections
import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers
from jax.flatten_util import ravel_pytree

import metagrad as mg
from benchmarks.published.real_text import bm25
from metagrad import attribution

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = "top_up", "transfer", "cash", "payment", "card", ""  # a class has the first in its name
STEPS, BATCH = 100, 200
# A method's name, the seconds that it took to choose, and the loss and accuracy that it led to.
Results = Iterator[tuple[str, float, float, float]]


class Bank:
    """The official test rows are split once: to guide, to choose settings on, and to test."""

    def __init__(self, args: argparse.Namespace) -> None:
        files = (args.data / "banking77" / f"{name}.csv" for name in ("train", "test"))
        self.train, test = (mg.data.texts(path, {"label": "category"}) for path in files)
        order = np.random.default_rng(0).permutation(len(test))
        self.guide = test[np.r_[order[:500], order[1000:1500]]]
        self.test = test[order[500:1000] if args.validate else order[1500:]]
        self.classes, self.labels = np.unique(self.train.label, return_inverse=True)

    @functools.cached_property
    def frozen(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The features and labels of the training, guiding and test rows."""
        parts = self.train, self.guide, self.test
        return [(features(x.text), np.searchsorted(self.classes, x.label)) for x in parts]


def features(texts: Any) -> np.ndarray:
    """The mean of the tokens' last states."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model, order = transformers.AutoModel.from_pretrained(MODEL), np.argsort(list(map(len, texts)))
    found = np.zeros((len(texts), model.config.hidden_size), np.float32)
    for part in np.array_split(order, -(-len(order) // 128)):
        inputs = tokenizer([texts[n] for n in part], padding=True, return_tensors="pt")
        with torch.no_grad():
            mask = inputs["attention_mask"][..., None]
            found[part] = (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
    return found


def timed(choose: Callable[[], Any], clock: Any = time.perf_counter) -> tuple[Any, float]:
    began = clock()
    return jax.block_until_ready(choose()), clock() - began


cpu_timed = functools.partial(timed, clock=time.process_time)


def pool(bank: Bank, seed: int) -> Results:
    """A tenth of 5,000 clean rows, added to four rows of each class. Seconds are the CPU's."""
    order = np.random.default_rng(seed).permutation(len(bank.train))
    first = np.concatenate([order[bank.labels[order] == n][:4] for n in range(len(bank.classes))])
    texts, rows = bank.train[first], bank.train[order[~np.isin(order, first)][:5000]]
    job = attribution.Finetuning(MODEL, texts, lora=8, max_length=24, seed=seed)
    guide, test, encoded = map(job.encode, (bank.guide[:500], bank.test, rows))
    numbers, batches = zip(*job.by_length(rows), strict=True)

    def in_order(found: Any) -> np.ndarray:
        places = np.concatenate(numbers)
        return np.asarray(found)[places >= 0][np.argsort(places[places >= 0])]

    def guiding_loss(params: Any) -> jax.Array:
        return job.losses(params, guide).mean()

    def by_words() -> np.ndarray:
        """Each guiding row takes its best matches in turn."""
        words = [text.lower().split() for text in rows.text]
        matches = np.array([bm25(words, x.lower().split()) for x in bank.guide[:500].text])
        return ((-matches).argsort(1).argsort(1) - matches / (1 + matches.max())).min(0)

    def by_cosine() -> np.ndarray:
        def learned(grads: Any) -> jax.Array:
            pairs = jax.tree.leaves_with_path(grads)
            return ravel_pytree([x for path, x in pairs if path[-1].key != "down"])[0]

        def cosine(params: Any, direction: jax.Array, row: Any) -> jax.Array:
            gradient = learned(jax.grad(job.loss)(params, row))
            return -gradient @ direction / jnp.linalg.norm(gradient)

        each = jax.jit(jax.vmap(cosine, (None, None, 0)))
        direction = learned(jax.grad(guiding_loss)(model))
        return in_order(np.concatenate([each(model, direction, batch) for batch in batches]))

    def with_pick(scores: Any, temperature: float) -> Any:
        draw: Any = {"texts": rows.text, "alike": own_losses, "classes": encoded["label"]}
        draw = draw | {"wanted": guide["label"]} if temperature else {}
        kept = attribution.pick(scores, 0.1, temperature=temperature, seed=seed, **draw)
        return job.with_texts(texts + rows[kept]).train(jnp.ones(len(texts) + len(kept)))

    training = job.train, guiding_loss, len(texts)
    model, to_train = cpu_timed(lambda: job.train(jnp.ones(len(texts))))
    found, seconds = cpu_timed(lambda: attribution.candidates(*training, job.added, batches))
    ours, own_losses = map(in_order, found)
    cosines, for_cosines = cpu_timed(by_cosine)
    losses, for_losses = cpu_timed(lambda: job.losses(model, encoded))
    methods = {
        "metagrad": (ours, seconds, 1),
        "random": (np.random.default_rng(seed).random(len(rows)), 0, 0),
        "BM25": (*cpu_timed(by_words), 0),
        "lowest loss": (losses, to_train + for_losses, 0),
        "gradients' cosine": (cosines, to_train + for_cosines, 0),
        "gradients' cosine, drawn by `pick`": (cosines, to_train + for_cosines, 1),
    }
    yield "no row of the pool", 0, job.losses(model, test).mean(), np.nan
    for name, (scores, seconds, temperature) in methods.items():
        params, to_judge = cpu_timed(functools.partial(with_pick, scores, temperature))
        if name == "metagrad":  # as the command does, on the guiding rows
            easy = np.where(own_losses <= np.median(own_losses), scores, np.nan)
            other, to_try = cpu_timed(functools.partial(with_pick, easy, temperature))
            params, seconds = min(params, other, key=guiding_loss), seconds + to_judge + to_try
        yield name, seconds, job.losses(params, test).mean(), np.nan


def row_losses(head: jax.Array, rows: Any, ctx: Any = None) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(rows[0] @ head, rows[1])


@jax.jit
def trained(rows: Any, weights: jax.Array, key: jax.Array) -> jax.Array:
    """A linear head after `STEPS` steps, in passes over the rows."""
    keys = jax.random.split(key, -(-STEPS * BATCH // len(weights)))
    order = jax.vmap(lambda key: jax.random.permutation(key, len(weights)))(keys)
    return head_after(rows, weights, order.ravel()[: STEPS * BATCH].reshape(STEPS, BATCH))


def head_after(rows: Any, weights: jax.Array, batches: Any) -> jax.Array:
    def loss(head: jax.Array, numbers: jax.Array, ctx: mg.Context) -> jax.Array:
        return (weights[numbers] * row_losses(head, [jnp.asarray(x)[numbers] for x in rows])).mean()

    learner = mg.Learner(loss, mg.optim.smooth(optax.linear_schedule(0.04, 0, len(batches))))
    start = learner.init(jnp.zeros((rows[0].shape[1], 77)))
    return mg.unroll(learner.step, start, mg.each(batches))[0].params


def judged(bank: Bank, rows: Any, numbers: np.ndarray, seed: int) -> tuple[float, float]:
    """The test loss and accuracy after as many steps on these rows alone."""
    head = trained([x[numbers] for x in rows], jnp.ones(len(numbers)), jax.random.key(seed + 1))
    x, y = bank.frozen[2]
    return row_losses(head, (x, y)).mean(), ((x @ head).argmax(1) == y).mean()


def with_flips(labels: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    is_flipped = rng.permutation(len(labels)) < share * len(labels)
    return (labels + is_flipped * rng.integers(1, 77, len(labels))) % 77


def half(bank: Bank, seed: int, sizes: tuple[int, ...] = (1000,), flipped: float = 0.2) -> Results:
    """Half of all 10,003 rows, of which a fifth have a wrong label."""
    (x, y), guide, _ = bank.frozen
    rng, count = np.random.default_rng(seed), len(y)
    rows = x, with_flips(y, flipped, rng)
    train = functools.partial(trained, rows, key=jax.random.key(seed))

    def losses() -> jax.Array:
        return row_losses(train(jnp.ones(count)), rows)

    def selected(size: int, pools: bool = True) -> np.ndarray:
        some = [column[np.random.default_rng(seed).permutation(1000)[:size]] for column in guide]
        given = train, lambda head: row_losses(head, some).mean(), count
        return attribution.select(*given, keep=0.5, alike=losses() if pools else None)

    methods = {f"metagrad, {n} guiding rows": functools.partial(selected, n) for n in sizes} | {
        "metagrad without `alike`": lambda: selected(1000, pools=False),
        "all rows": lambda: np.arange(count),
        "random": lambda: rng.permutation(count)[: count // 2],
        "lowest loss": lambda: np.argsort(losses())[: count // 2],
    }
    for name, choose in methods.items():
        kept, seconds = timed(choose)
        yield name, seconds, *judged(bank, rows, np.asarray(kept), seed)


def clean(bank: Bank, seed: int) -> Results:
    """`half`, with no wrong labels."""
    return half(bank, seed, flipped=0)


def targets(bank: Bank, seed: int) -> Results:
    """`half`, by the number of guiding rows."""
    return half(bank, seed, (2, 8, 32, 128, 512))


def steps(bank: Bank, seed: int) -> Results:
    """`pool` on frozen features, by the steps that are scored and by the draw's temperature."""
    rows, guide, _ = bank.frozen
    rng = np.random.default_rng(seed)
    first, rest = np.split(rng.permutation(len(rows[1]))[:5500], [500])
    batches = np.concatenate([rng.permutation(500) for _ in range(STEPS // 2)]).reshape(STEPS, -1)
    train = functools.partial(head_after, [x[first] for x in rows], batches=batches)
    given = train, lambda w: row_losses(w, guide).mean(), 500, row_losses, [[x[rest] for x in rows]]
    turns: Any = {"classes": rows[1][rest], "wanted": guide[1], "seed": seed}
    yield "random", 0, *judged(bank, rows, np.r_[first, rest[:500]], seed)
    by_class = rest[attribution.pick(np.zeros(len(rest)), 0.1, **turns)]
    yield "random, with the classes in turn", 0, *judged(bank, rows, np.r_[first, by_class], seed)
    for at in [0], [STEPS // 3], [2 * STEPS // 3], [STEPS - 1], list(range(0, STEPS, STEPS // 5)):
        (scores, own), seconds = timed(functools.partial(attribution.candidates, *given, steps=at))
        for temperature in (0, 0.5, 1, 2) if at == [STEPS // 3] else (1,):
            kept = rest[attribution.pick(scores, 0.1, alike=own, temperature=temperature, **turns)]
            found = judged(bank, rows, np.r_[first, kept], seed)
            yield f"steps {at}, temperature {temperature}", seconds, *found


def mix(bank: Bank, seed: int) -> Results:
    """Six topics, a source with most labels wrong, and one that has only each row's first words."""
    (x, y), guide, _ = bank.frozen
    rng, count, (x, y) = np.random.default_rng(seed), len(y), (x.copy(), y.copy())
    topics = [next(t or "other" for t in TOPICS if t in name.lower()) for name in bank.classes]
    sources = np.array(topics, object)[y]
    wrong, short = rng.permutation(count)[:3000].reshape(2, -1)
    y[wrong], sources[wrong], sources[short] = with_flips(y[wrong], 0.6, rng), "flipped", "short"
    x[short] = features([" ".join(text.split()[:3]) for text in bank.train[short].text])
    rows, sources, key = (jnp.asarray(x), jnp.asarray(y)), sources.astype(str), jax.random.key(seed)

    def guiding_loss(head: jax.Array) -> jax.Array:
        return row_losses(head, guide).mean()

    def drawn(shares: Any) -> np.ndarray:
        named = dict(zip(found.shares, shares, strict=True))
        return dataclasses.replace(found, shares=named).sample(sources, count, seed=seed)

    train = functools.partial(trained, rows, key=key)
    found, seconds = timed(lambda: attribution.mixture(train, guiding_loss, sources))
    print({name: round(share, 3) for name, share in found.shares.items()})
    yield "metagrad", seconds, *judged(bank, rows, drawn(found.shares.values()), seed)
    yield "equal", 0, *judged(bank, rows, drawn(np.ones(len(found.shares))), seed)
    yield "natural", 0, *judged(bank, rows, np.arange(count), seed)
    # Five times our time, and at least five times our work, which is four trainings a round.
    tried, began = [], time.perf_counter()
    while time.perf_counter() - began < 5 * seconds or len(tried) < 5 * 4 * len(found.history):
        numbers = drawn(rng.dirichlet(np.ones(len(found.shares))))
        head = trained([column[numbers] for column in rows], jnp.ones(count), key)
        tried.append((float(guiding_loss(head)), numbers))
    print(f"The random search tried {len(tried)} mixtures.")
    best = min(tried, key=lambda pair: pair[0])[1]
    yield "random search", time.perf_counter() - began, *judged(bank, rows, best, seed)


def main() -> None:
    parts = {part.__name__: part for part in (pool, half, clean, mix, steps, targets)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts, nargs="+")
    parser.add_argument("--data", type=Path, default=os.environ.get("METAGRAD_DATA", "."))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true", help="score on validation rows")
    args = parser.parse_args()
    mg.config.use_cores()
    bank = Bank(args)
    for what in args.what:
        table = collections.defaultdict(list)
        for seed in args.seeds:
            for name, *figures in parts[what](bank, seed):
                table[name].append(figures)
                print(f"Seed {seed}, {name}: {figures[1]:.3f}", file=sys.stderr)
        print(f"\n| {what} | loss | by seed | accuracy | seconds |\n|---|--:|---|--:|--:|")
        for name, rows in table.items():
            seconds, loss, accuracy = np.mean(rows, 0)
            each = ", ".join(f"{row[1]:.3f}" for row in rows)
            print(f"| {name} | {loss:.3f} | {each} | {accuracy:.1%} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
