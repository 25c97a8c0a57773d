"""The command `attribute`: score each training row for each query, and keep the run."""

import functools
import json
import math
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad import attribution, data
from metagrad._cli import pretrained, trial
from metagrad._cli.out import require_own

_MOST_SCORES = 2**29  # of all queries and tokens, which are in memory together


def attribute(
    train: Path,
    queries: Path,
    out: Path,
    *,
    columns: Any,
    check: int | None,
    mean: bool,
    by: str | None,
    **options: Any,
) -> str:
    """Write the scores, the trained model and a report."""
    texts, asked = pretrained.read(train, queries, columns)
    groups = None if by is None else pretrained.groups(texts, by, train)
    # Format 1 kept no states, and belongs to its queries.
    is_kept = not (out / "replay" / "replay.json").exists()
    folder = out / ("kept" if is_kept else "replay")
    saving = pretrained.saving(folder, {"--train": (train, [texts])}, options)
    job = pretrained.finetuning(train, texts, options)
    saving["settings"] |= pretrained.flags_of(job, options)
    rows, count = pretrained.encoded(job, asked, queries), 1 if mean else len(asked)
    _require_possible(job, count, check, train)
    shares = jnp.asarray((is_scored := rows["mask"].any(1)) / is_scored.sum())

    def losses(params: Any) -> jax.Array:
        found = job.losses(params, rows)
        return (shares @ found)[None] if mean else found

    each = job.encode(asked, to_max_length=is_kept)
    measure, question = (losses, None) if mean else (job.loss, each)
    first, further = (3.5, 1.3) if job.settings["lora"] else (5.5, 2.3)
    measuring = 1 / job.settings["epochs"]  # each row's loss, before and after
    pretrained.expect(job, first + further * (count - 1) + measuring + (check + 1 if check else 2))
    with pretrained.blaming_the_rate():
        if is_kept:
            run = attribution.KeptRun(job.train, job.shape, folder, **saving)
            by_token, params = run.influence(measure, queries=question), run.model
        else:
            saved: Any = saving | {"directory": folder}
            by_token = attribution.influence(
                job.train, measure, job.shape, queries=question, **saved
            )
            params = job.train(jnp.ones(len(texts)))
    require_own(out, "attribute")
    scores, retraining = np.asarray(by_token).sum(-1), None
    np.save(out / "scores.npy", scores)
    np.save(out / "token_scores.npy", by_token)
    _write_model(out, job, params)
    once = functools.partial(_once, folder / "notes.json", _checksum(jax.tree.leaves(params)))
    _write_rows(out, job, scores, once("losses", lambda: _training_losses(job, params)))
    _write_sources(out / "sources.json", groups, scores)
    before, after = (np.asarray(losses(x)) for x in (job.start, params))
    metrics: dict[str, Any] = {"rows": len(texts), "queries": count}
    metrics |= {
        "cut_queries": int(rows["cut"].sum()),
        "precision": saving["settings"]["--precision"],
    }
    metrics |= {"loss_before": before.tolist(), "loss_after": after.tolist()}
    asking, verdict = _checksum([*rows.values(), np.array(mean)]), ""
    if check:
        own = folder / f"checks/{asking:08x}" if is_kept else folder
        shared: Any = saving | {"queries": question, "directory": own, "retrainings": check}
        key = jax.random.key(options["seed"])
        retraining = attribution.check(job.train, measure, scores, key, **shared)
        metrics |= _correlations(retraining)
    else:
        asked_then, found = once("trial", lambda: [asking, trial.run(job, losses, scores)])
        metrics["trial"] = found and found | {"on_these_queries": asked_then == asking}
        verdict = trial.verdict(metrics["trial"], job.settings)
    shown = data.Texts([f"The mean over the {len(asked):,} rows of {queries}"]) if mean else asked
    extras: Any = {"losses": (before, after), "groups": groups, "note": verdict}
    page = attribution.report(job, shown, by_token, retraining, **extras)
    (out / "report.html").write_text(page, encoding="utf-8")
    pretrained.write_metrics(out, job, metrics)
    lines = [retraining or verdict, f"Wrote report.html, scores.jsonl and model/ to {out}."]
    if is_kept:
        lines.append(
            f"{folder} takes {run.size / 1e6:,.0f} MB, so that new --queries need no training. "
            "Delete that folder to free it."
        )
    return "\n".join(map(str, filter(None, lines)))


def _require_possible(job: attribution.Finetuning, queries: int, check: Any, train: Path) -> None:
    if queries * math.prod(job.shape) > _MOST_SCORES:
        raise ValueError(
            f"{queries:,} queries by {job.shape[0]:,} rows by {job.shape[1]} tokens is over the "
            f"limit of {_MOST_SCORES:,} scores. Split the queries, pass --mean, or lower "
            "--max-length."
        )
    if check and len(job.texts) < 2:
        raise ValueError(f"--check drops rows, and {train} has only one. Leave --check out.")


def _checksum(arrays: list[Any]) -> int:
    return functools.reduce(lambda crc, x: zlib.crc32(np.asarray(x).tobytes(), crc), arrays, 0)


def _once(path: Path, model: int, name: str, compute: Callable[[], Any]) -> Any:
    """What depends on the trained model alone is noted beside the run, with its checksum."""
    notes = json.loads(path.read_bytes()) if path.exists() else {}
    notes = notes if notes.get("model") == model else {"model": model}
    if name not in notes:
        notes[name] = compute()
        (draft := path.with_suffix(".draft")).write_text(json.dumps(notes))
        draft.replace(path)
    return notes[name]


def _training_losses(job: attribution.Finetuning, params: Any) -> list[list[float | None]]:
    pretrained.say("Measuring each training row's loss, before and after.")
    rows = job.encode(job.texts)
    both = np.transpose([job.losses(x, rows) for x in (job.start, params)]).tolist()
    return [
        pair if mask.any() else [None] * 2 for pair, mask in zip(both, rows["mask"], strict=True)
    ]


def _write_model(out: Path, job: attribution.Finetuning, params: Any) -> None:
    """Whole, since an adapter that an earlier run left would be loaded on top of a model."""
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        job.save(params, Path(scratch, "new"))
        if (out / "model").exists():
            (out / "model").rename(Path(scratch, "old"))
        Path(scratch, "new").rename(out / "model")


def _write_rows(out: Path, job: attribution.Finetuning, scores: np.ndarray, losses: Any) -> None:
    own = set().union(*job.texts.rows)
    names = ["metagrad_" * (x in own) + x for x in ("scores", "loss_before", "loss_after")]
    added = ((found.tolist(), *pair) for found, pair in zip(scores.T, losses, strict=True))
    pairs = zip(job.texts.rows, added, strict=True)
    rows = (row | dict(zip(names, cells, strict=True)) for row, cells in pairs)
    pretrained.write_rows(out / "scores.jsonl", rows)


def _write_sources(path: Path, groups: list[str] | None, scores: np.ndarray) -> None:
    if groups is None:
        return path.unlink(missing_ok=True)  # it was for other queries
    names, members = np.unique(groups, return_inverse=True)
    sums = np.transpose([np.bincount(members, own) for own in scores]).tolist()
    found = zip(names.tolist(), np.bincount(members).tolist(), sums, strict=True)
    sources = {name: {"rows": rows, "scores": own} for name, rows, own in found}
    path.write_text(json.dumps(sources, indent=2) + "\n")


def _correlations(retraining: attribution.Retraining) -> dict[str, Any]:
    found = [None if np.isnan(x) else float(x) for x in retraining.rank_correlations]
    known = [x for x in found if x is not None]
    mean = sum(known) / len(known) if known else None
    return {"rank_correlation": mean, "rank_correlations": found}
