"""`select --pool`: choose among rows that were never trained on. The pool is never held whole."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from metagrad import attribution, data
from metagrad._cli import pretrained
from metagrad._cli.out import begin_results
from metagrad._cli.target import Target, means, require_two

_MOST_JUDGED = 2000  # rows of the pool that a judging training gets
_MOST_LABELS = 1000  # that are tried before training


@dataclasses.dataclass
class _Pool:
    path: Path
    columns: dict[str, str]
    rows: int = 0
    labels: dict[str, tuple[int, data.Texts]] = dataclasses.field(default_factory=dict)
    characters: int = 0

    def __iter__(self) -> Iterator[tuple[int, data.Texts]]:
        """Each part, with the number of its first row."""
        begin = 0
        for part in data.text_batches(self.path, self.columns):
            yield begin, part
            begin += len(part)
        if self.rows and begin != self.rows:
            raise ValueError(f"{self.path} changed while it was read. Run the command again.")

    def surveyed(self, train: data.Texts) -> Iterator[data.Texts]:
        """The parts, of which it notes the size and a row for each label."""
        pretrained.say(f"Reading {self.path}.")
        for begin, part in self:
            with pretrained.naming(self.path):
                train[:1] + part[:1]
            self.characters += sum(map(len, part.text))
            for number, label in enumerate(part.label or [None] * len(part)):
                is_new = str(label) not in self.labels and len(self.labels) < _MOST_LABELS
                if is_new and part.text[number]:
                    self.labels[str(label)] = begin + number, part[[number]]
            yield part
        self.rows = begin + len(part)
        if not self.characters:
            raise ValueError(f"No row of {self.path} has any text. Check its columns.")

    def among(self, numbers: np.ndarray) -> Iterator[data.Texts]:
        """The rows with these sorted numbers, in parts."""
        for begin, part in self:
            first, last = np.searchsorted(numbers, [begin, begin + len(part)])
            if first < last:
                yield part[numbers[first:last] - begin]


def select(
    out: Path,
    path: Path,
    temperature: float,
    *,
    train: Path,
    target: Path,
    keep: float,
    columns: Any,
    **options: Any,
) -> str:
    """Train on `--train`, score the pool, and judge the selection on target rows held out."""
    texts, wanted = pretrained.read(train, target, columns)
    require_two(wanted, target)
    pool = _Pool(path, pretrained.columns_of(path, columns))
    files: Any = {"--train": (train, [texts]), "--target": (target, [wanted])}
    files["--pool"] = path, pool.surveyed(texts)
    saving = pretrained.saving(out / "pool", files, options)
    job = pretrained.finetuning(train, texts, options)
    saving["settings"] |= pretrained.flags_of(job, options)
    for number, row in pool.labels.values():
        with pretrained.naming(path, number):
            list(job.by_length(row))
    goal = Target(job, wanted, target)
    size = pool.characters / sum(map(len, texts.text))
    judged = min(keep, _MOST_JUDGED / pool.rows) * size
    pretrained.expect(job, 9 + 3 * judged + size / job.settings["epochs"])

    scores, own_losses, labels = _scores(job, goal, pool, saving | {"directory": out / "pool"})

    def added(numbers: np.ndarray, what: str) -> Any:
        some = np.sort(goal.rng.choice(numbers, min(count, _MOST_JUDGED), replace=False))
        joined = functools.reduce(operator.add, pool.among(some), texts)
        return goal.trained_on(joined, f"--train with {what}")

    count = min(max(1, round(keep * pool.rows)), int((~np.isnan(scores)).sum()))
    draw: Any = {"examples": _spelled(wanted), "temperature": temperature, "seed": options["seed"]}
    if job.classes:
        draw["alike"] = own_losses
    if job.classes and goal.labels.ndim == 1:
        draw |= {"classes": labels, "wanted": goal.labels}
    # Junk does its harm at second order, which no score shows and a real training does.
    offered = {"all rows": scores}
    if 2 * count <= (is_easy := own_losses <= np.nanmedian(own_losses)).sum() and job.classes:
        offered["the half of lowest loss"] = np.where(is_easy, scores, np.nan)
    tried = {}
    for name, among in offered.items():
        pretrained.say(f"Drawing from {name}, without near-copies.")
        spelled = (text for _, part in pool for text in _spelled(part))
        kept = attribution.pick(among, keep, texts=spelled, **draw)
        params = added(kept, "rows of that draw")
        tried[name] = float(goal.guiding_loss(params)), kept, goal.losses(params)
    source = min(tried, key=lambda name: np.nan_to_num(tried[name][0], nan=np.inf))
    _, kept, selected = tried[source]
    begin_results(out, "select")
    np.save(out / "pool_scores.npy", scores)
    rows = (row for part in pool.among(kept) for row in part.rows)
    pairs = zip(rows, scores[kept].tolist(), strict=True)
    pretrained.write_rows(out / "selected.jsonl", (_scored(*pair) for pair in pairs))
    losses = {
        "selected": selected,
        "random": goal.losses(added(np.flatnonzero(~np.isnan(scores)), "random rows")),
        "train": goal.losses(job.train(jnp.ones(len(texts)))),
        "before": goal.losses(job.start),
    }
    metrics = means(losses) | goal.metrics | {"rows": len(texts), "pool": pool.rows, "keep": keep}
    metrics |= {"kept": len(kept), "judged": min(len(kept), _MOST_JUDGED)}
    metrics |= {"unscored": int(np.isnan(scores).sum()), "temperature": temperature}
    metrics["drawn_from"] = source
    pretrained.write_metrics(out, job, metrics)
    figures = (
        "Kept {kept:,} of {pool:,} rows, drawn from {drawn_from}; {unscored:,} teach nothing.\n"
        "Loss on {held_out} held-out target rows: {loss_selected:.4f} with {judged:,} selected "
        "rows added, {loss_random:.4f} with as many at random, {loss_train:.4f} with none, and "
        "{loss_before:.4f} before training."
    ).format(**metrics)
    verdict = goal.verdict(losses["selected"], losses["random"], "a random choice")
    return f"{figures}\n{verdict}\nWrote selected.jsonl, pool_scores.npy and metrics.json to {out}"


def _scores(job: attribution.Finetuning, goal: Target, pool: _Pool, saving: Any) -> np.ndarray:
    """The scores, the losses and the classes, with NaN for a row with nothing to learn."""
    places, labels = [], []

    def batches() -> Iterator[Any]:
        for begin, part in pool:
            with pretrained.naming(pool.path, begin):
                for numbers, rows in job.by_length(part):
                    places.append(np.where(numbers < 0, -1, begin + numbers))
                    labels.append(rows["label"] if rows["label"].ndim == 1 else 0 * numbers)
                    yield rows
        if not places:
            raise ValueError(f"No row of {pool.path} has an answer left. Raise --max-length.")

    with pretrained.blaming_the_rate():
        training = job.train, goal.guiding_loss, len(job.texts)
        found = attribution.candidates(*training, job.added, batches(), rows=pool.rows, **saving)
    scores = np.full((3, pool.rows + 1), np.nan)
    scores[:, np.concatenate(places)] = *found, np.concatenate(labels)
    return scores[:, :-1]


def _spelled(texts: data.Texts) -> list[str]:
    pairs = zip(texts.text, texts.text_pair or [""] * len(texts), strict=True)
    return [" ".join(pair) for pair in pairs]


def _scored(row: dict[str, Any], score: float) -> dict[str, Any]:
    return row | {"metagrad_score" if "score" in row else "score": score}
