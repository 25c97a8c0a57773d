"""The command `select`: keep the training rows that help a target."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad import attribution
from metagrad._cli import pretrained
from metagrad._cli.out import require_own

_ROUNDS = 3


def select(train: Path, target: Path, out: Path, keep: float, columns: Any, **options: Any) -> str:
    """Keep the rows that help the target most, and judge them on target rows held out."""
    texts, wanted = pretrained.read(train, target, columns)
    rng = np.random.default_rng(options["seed"])
    shuffled = rng.permutation([number for number, text in enumerate(wanted.text) if text])
    if len(shuffled) < 2:
        raise ValueError(f"{target} needs at least 2 rows: half select, and half judge the result.")
    files = {"--train": (train, texts), "--target": (target, wanted)}
    saving = pretrained.saving(
        min(out.glob("replay/round-*"), default=out / "replay"), files, options
    )
    job = pretrained.finetuning(train, texts, options)
    saving["settings"] |= pretrained.flags_of(job, options) | {"--keep": keep}
    if keep == 1 and (out / "replay").exists():  # which has no round that could refuse it
        raise ValueError(f"{out} holds a run with another --keep. Choose another --out.")
    rows = pretrained.encoded(job, wanted, target)
    if len(shuffled := shuffled[rows["mask"].any(1)[shuffled]]) < 2:
        raise ValueError(f"{target} needs at least 2 rows with an answer. Raise --max-length.")
    halves = np.array_split(shuffled, 2)
    guide, held_out = ({name: column[half] for name, column in rows.items()} for half in halves)
    usable = np.unique(job.batches[job.batches >= 0])
    pretrained.expect(job, 5 * _ROUNDS + 3)

    def train_on(weights: jax.Array) -> Any:
        return job.train(jnp.zeros(len(job.texts)).at[usable].set(weights))

    def judged(chosen: np.ndarray) -> float:
        weights = jnp.zeros(len(usable)).at[chosen].set(len(usable) / len(chosen))
        return float(job.losses(train_on(weights), held_out).mean())

    def guiding_loss(params: Any) -> jax.Array:
        return job.losses(params, guide).mean()

    with pretrained.blaming_the_rate():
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
    pretrained.write_metrics(out, job, losses | counts | others | {"keep": keep})
    return (
        "Loss on {held_out} held-out target rows: {loss_selected:.4f} with the {kept} selected "
        "rows, {loss_all:.4f} with all, {loss_random:.4f} with as many at random, and "
        "{loss_before:.4f} before training.\n"
    ).format(**losses, **counts) + f"Wrote selected.jsonl and metrics.json to {out}"
