"""The command `select`: keep the training rows that help a target."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from metagrad import attribution
from metagrad._cli import pool as from_pool
from metagrad._cli import pretrained
from metagrad._cli.out import begin_results
from metagrad._cli.target import Target, means, require_two

_ROUNDS = 3
_OF_TRAIN = "replay", "pooled", "selected.jsonl"


def select(out: Path, pool: Path | None, temperature: float | None, **flags: Any) -> str:
    """Choose among the rows of `--pool`, or without one among those of `--train`."""
    is_of_pool = (out / "pool" / "pool.json").exists()
    is_begun = is_of_pool or any((out / name).exists() for name in _OF_TRAIN)
    if is_begun and is_of_pool != bool(pool):
        had = "with" if is_of_pool else "without"
        raise ValueError(f"{out} holds a run of select {had} --pool. Choose another --out.")
    if pool:
        return from_pool.select(out, pool, 1.0 if temperature is None else temperature, **flags)
    if temperature is not None:
        raise ValueError("--temperature is for the draw from a --pool. Give one, or leave it out.")
    return _from_train(out, **flags)


def _from_train(
    out: Path, train: Path, target: Path, keep: float, columns: Any, **options: Any
) -> str:
    texts, wanted = pretrained.read(train, target, columns)
    require_two(wanted, target)
    files = {"--train": (train, [texts]), "--target": (target, [wanted])}
    first = min([*out.glob("replay/round-*"), *out.glob("pooled/round-*")], default=out / "replay")
    saving = pretrained.saving(first, files, options)
    job = pretrained.finetuning(train, texts, options)
    saving["settings"] |= pretrained.flags_of(job, options) | {"--keep": keep}
    if keep == 1 and first.exists():  # which has no round that could refuse it
        raise ValueError(f"{out} holds a run with another --keep. Choose another --out.")
    goal, (usable, train_on) = Target(job, wanted, target), pretrained.on_usable_rows(job)
    pretrained.expect(job, 5 * _ROUNDS + 3)

    def judged(chosen: np.ndarray) -> np.ndarray:
        weights = jnp.zeros(len(usable)).at[chosen].set(len(usable) / len(chosen))
        return goal.losses(train_on(weights))

    choice: dict[str, Any] = {"keep": keep, "rounds": _ROUNDS, "directory": out / "replay"}
    pretrained.say("Training on all rows.")
    whole = train_on(jnp.ones(len(usable)))
    if job.classes and not (out / "replay").exists():  # a run there pools no scores
        own = job.losses(whole, job.encode(texts[usable]))
        choice |= {"alike": np.asarray(own), "directory": out / "pooled"}
    with pretrained.blaming_the_rate():
        kept = attribution.select(train_on, goal.guiding_loss, len(usable), **choice, **saving)
    begin_results(out, "select")
    pretrained.write_rows(out / "selected.jsonl", job.texts[usable[kept]].rows)
    pretrained.say("Training twice, to judge the result.")
    losses = {
        "selected": judged(kept),
        "all": goal.losses(whole),
        "random": judged(goal.rng.choice(len(usable), len(kept), replace=False)),
        "before": goal.losses(job.start),
    }
    metrics = means(losses) | goal.metrics | {"rows": len(texts), "kept": len(kept), "keep": keep}
    pretrained.write_metrics(out, job, metrics)
    figures = (
        "Loss on {held_out} held-out target rows: {loss_selected:.4f} with the {kept} selected "
        "rows, {loss_all:.4f} with all, {loss_random:.4f} with as many at random, and "
        "{loss_before:.4f} before training."
    ).format(**metrics)
    verdict = goal.verdict(losses["selected"], losses["random"], "a random choice")
    return f"{figures}\n{verdict}\nWrote selected.jsonl and metrics.json to {out}"
