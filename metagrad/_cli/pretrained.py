"""The commands `attribute` and `select`, which fine-tune a pretrained model on a file of texts."""

import contextlib
import json
import math
import os
import sys
import timeit
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import metagrad as mg
from metagrad import attribution, data
from metagrad._cli.out import require_own

_MOST_SCORES = 2**29  # of all queries and tokens, which are in memory together
_ROUNDS = 3
_LIBRARY_BYTES = 1.2e9  # PyTorch, JAX and the compiler
_STATES_IN_HAND = 12  # copies of what is trained, as states, cotangents and gradients
_SHARE_OF_PEAK = 0.6  # of a large product's speed, which training reaches


def attribute(train: Path, queries: Path, out: Path, check: int | None, **options: Any) -> str:
    """Score each training row for each query, and write the scores with a report."""
    texts, asked = data.texts(train), data.texts(queries)
    files = {"--train": (train, texts), "--queries": (queries, asked)}
    saving = _saving(out / "replay", files, options)
    job = _finetuning(train, texts, options)
    saving["settings"] |= _flags_of(job, options)
    rows = _encoded(job, asked, queries)
    if len(asked) * math.prod(job.shape) > _MOST_SCORES:
        raise ValueError(
            f"{len(asked):,} queries by {job.shape[0]:,} rows by {job.shape[1]} tokens is over the "
            f"limit of {_MOST_SCORES:,} scores. Split the queries, or lower --max-length."
        )
    if check and len(job.texts) < 2:
        raise ValueError(f"--check drops rows, and {train} has only one. Leave --check out.")
    _expect(job, 3 + 2 * len(asked) + (check + 1 if check else 0))
    shared: dict[str, Any] = saving | {"queries": rows, "directory": out / "replay"}
    with _blaming_the_rate():
        by_token = np.asarray(attribution.influence(job.train, job.loss, job.shape, **shared))
    require_own(out, "attribute")
    scores, retraining = by_token.sum(-1), None
    np.save(out / "scores.npy", scores)
    metrics: dict[str, Any] = {
        "rows": job.shape[0],
        "queries": len(asked),
        "cut_queries": int(rows["cut"].sum()),
    }
    if check:
        key = jax.random.key(options["seed"])
        retraining = attribution.check(
            job.train, job.loss, scores, key, retrainings=check, **shared
        )
        found = [None if np.isnan(x) else float(x) for x in retraining.rank_correlations]
        known = [x for x in found if x is not None]
        mean = sum(known) / len(known) if known else None
        metrics |= {"rank_correlation": mean, "rank_correlations": found}
    page = attribution.report(job, asked, by_token, retraining)
    (out / "report.html").write_text(page, encoding="utf-8")
    _write_metrics(out, job, options["model"], metrics)
    return f"{retraining or ''}\nWrote scores.npy, report.html and metrics.json to {out}".lstrip()


def select(train: Path, target: Path, out: Path, keep: float, **options: Any) -> str:
    """Keep the rows that help the target most, and judge them on target rows held out."""
    wanted, rng = data.texts(target), np.random.default_rng(options["seed"])
    shuffled = rng.permutation([number for number, text in enumerate(wanted.text) if text])
    if len(shuffled) < 2:
        raise ValueError(f"{target} needs at least 2 rows: half select, and half judge the result.")
    texts = data.texts(train)
    files = {"--train": (train, texts), "--target": (target, wanted)}
    saving = _saving(min(out.glob("replay/round-*"), default=out / "replay"), files, options)
    job = _finetuning(train, texts, options)
    saving["settings"] |= _flags_of(job, options) | {"--keep": keep}
    if keep == 1 and (out / "replay").exists():  # which has no round that could refuse it
        raise ValueError(f"{out} holds a run with another --keep. Choose another --out.")
    rows = _encoded(job, wanted, target)
    halves = np.array_split(shuffled, 2)
    guide, held_out = ({name: column[half] for name, column in rows.items()} for half in halves)
    usable = np.flatnonzero(list(map(bool, job.texts.text)))
    _expect(job, 5 * _ROUNDS + 3)

    def train_on(weights: jax.Array) -> Any:
        return job.train(jnp.zeros(len(job.texts)).at[usable].set(weights))

    def judged(chosen: np.ndarray) -> float:
        weights = jnp.zeros(len(usable)).at[chosen].set(len(usable) / len(chosen))
        return float(job.losses(train_on(weights), held_out).mean())

    def guiding_loss(params: Any) -> jax.Array:
        return job.losses(params, guide).mean()

    with _blaming_the_rate():
        choice: dict[str, Any] = {"keep": keep, "rounds": _ROUNDS, "directory": out / "replay"}
        kept = attribution.select(train_on, guiding_loss, len(usable), **choice, **saving)
    require_own(out, "select")
    out.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps(row, default=str) + "\n" for row in job.texts[usable[kept]].rows]
    (out / "selected.jsonl").write_text("".join(lines), encoding="utf-8")
    losses = {
        "loss_selected": judged(kept),
        "loss_all": judged(np.arange(len(usable))),
        "loss_random": judged(rng.choice(len(usable), len(kept), replace=False)),
        "loss_before": float(job.losses(job.start, held_out).mean()),
    }
    counts = {"rows": len(job.texts), "kept": len(kept), "held_out": len(shuffled) // 2}
    others = {"cut_targets": int(rows["cut"].sum()), "held_out_rows": sorted(halves[1].tolist())}
    _write_metrics(out, job, options["model"], losses | counts | others | {"keep": keep})
    return (
        "Loss on {held_out} held-out target rows: {loss_selected:.4f} with the {kept} selected "
        "rows, {loss_all:.4f} with all, {loss_random:.4f} with as many at random, and "
        "{loss_before:.4f} before training.\n"
    ).format(**losses, **counts) + f"Wrote selected.jsonl and metrics.json to {out}"


def _saving(
    run: Path, files: dict[str, tuple[Path, data.Texts]], options: dict[str, Any]
) -> dict[str, Any]:
    """The keywords for a saved run. An edited file is refused by name, before the model loads."""
    saved, settings = mg.settings_of(run), {}
    for flag, (path, texts) in files.items():
        settings[flag] = zlib.crc32(json.dumps([texts.text, texts.label], default=str).encode())
        if saved.get(flag, settings[flag]) != settings[flag]:
            raise ValueError(
                f"{path} has other rows than {flag} had when the run in {run} began. Choose "
                "another --out, or put those rows back. The run was left untouched."
            )
    return {"settings": settings, "assume_same": options.pop("assume_same"), "progress": True}


def _flags_of(job: attribution.Finetuning, options: dict[str, Any]) -> dict[str, Any]:
    names = options.keys() - {"model"}
    return {f"--{x.replace('_', '-')}": job.settings.get(x, options[x]) for x in sorted(names)}


@contextlib.contextmanager
def _blaming_the_rate() -> Iterator[None]:
    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError("Training diverged. Lower --rate.") from error


def _finetuning(train: Path, texts: data.Texts, options: dict[str, Any]) -> attribution.Finetuning:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    _say(f"Loading {options['model']}.")
    with _naming(train):
        return attribution.Finetuning(texts=texts, **options)


def _encoded(job: attribution.Finetuning, texts: data.Texts, path: Path) -> dict[str, np.ndarray]:
    with _naming(path):
        rows = job.encode(texts)
    kind = f"a classifier of {len(job.classes)} classes" if job.classes else "a language model"
    plan = "{epochs} epochs, {steps} steps of {batch_size} rows in {microbatches} parts"
    _say(f"Fine-tuning {kind} on {len(job.texts):,} rows: {plan.format(**job.settings)}.")
    faults = "{empty} training rows are empty. Cut to {max_length} tokens: {cut} training rows"
    _say(f"{faults.format(**job.settings)}, and {rows['cut'].sum()} rows of {path}.")
    return rows


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Say which file a faulty row is in."""
    try:
        yield
    except ValueError as error:
        if error.__cause__ is None:  # one with a cause is about the model
            error.args = (f"{path}: {error}",)
        raise


def _expect(job: attribution.Finetuning, trainings: int) -> None:
    square = jnp.ones((1024, 1024))
    fastest = min(timeit.repeat(lambda: (square @ square).block_until_ready(), number=1, repeat=5))
    seconds = trainings * job.settings["flops"] * fastest / (2 * 1024**3 * _SHARE_OF_PEAK)
    trained = sum(leaf.nbytes for leaf in jax.tree.leaves(job.start))
    disk = 3 * trained * job.settings["steps"]
    time = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{2 + seconds / 60:.0f} minutes"
    memory = _LIBRARY_BYTES + 2 * job.settings["weight_bytes"] + job.settings["step_bytes"]
    memory += _STATES_IN_HAND * trained
    room = f"{memory / 1e9:.1f} GB of memory, and up to {disk / 1e9:.2f} GB of disk"
    _say(f"Expect about {time} and {room} while it runs.")


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _write_metrics(out: Path, job: attribution.Finetuning, model: str, metrics: Any) -> None:
    fields = {"model": model, **metrics, **job.settings, "classes": job.classes}
    (out / "metrics.json").write_text(json.dumps(fields, indent=2) + "\n")
