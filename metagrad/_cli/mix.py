"""The command `mix`: learn the share of training that each source should get."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from metagrad import attribution, plot
from metagrad._cli import pretrained
from metagrad._cli.out import begin_results
from metagrad._cli.target import Target, means, require_two

_MOST_SOURCES, _MOST_NAMED = 1000, 8


def mix(
    train: Path, target: Path, out: Path, by: str, rounds: int, columns: Any, **options: Any
) -> str:
    """Write the shares, and judge them by training on rows that are really drawn by them."""
    from matplotlib.figure import Figure

    texts, wanted = pretrained.read(train, target, columns)
    require_two(wanted, target)
    sources = np.array(pretrained.groups(texts, by, train))
    _require_several(sources[list(map(bool, texts.text))], train, by)
    files = {"--train": (train, [texts]), "--target": (target, [wanted])}
    saving = pretrained.saving(out / "rounds" / "round-1", files, options)
    job = pretrained.finetuning(train, texts, options)
    saving["settings"] |= pretrained.flags_of(job, options) | {"--by": by}
    goal, (usable, train_on) = Target(job, wanted, target), pretrained.on_usable_rows(job)
    _require_several(sources := sources[usable], train, by)
    pretrained.expect(job, 5 * rounds + 3)
    with pretrained.blaming_the_rate():
        choice: Any = {"rounds": rounds, "directory": out / "rounds"}
        found = attribution.mixture(train_on, goal.guiding_loss, sources, **choice, **saving)
    begin_results(out, "mix")
    spelled = json.dumps(found.shares, indent=2, ensure_ascii=False)
    (out / "weights.json").write_text(spelled + "\n", encoding="utf-8")
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    plot.mixture(found, figure.subplots())
    figure.savefig(out / "mix.png", dpi=120)

    def drawn(mixture: attribution.Mixture, what: str) -> np.ndarray:
        numbers = mixture.sample(sources, len(usable), seed=options["seed"])
        return goal.losses(goal.trained_on(texts[usable[numbers]], f"rows drawn by {what} shares"))

    equal = dataclasses.replace(found, shares=dict.fromkeys(found.shares, 1.0))
    losses = {
        "learned": drawn(found, "the learned"),
        "equal": drawn(equal, "equal"),
        "natural": goal.losses(job.train(jnp.ones(len(texts)))),
        "before": goal.losses(job.start),
    }
    metrics: dict[str, Any] = (
        means(losses) | goal.metrics | {"rows": len(texts), "by": by, "rounds": rounds}
    )
    metrics |= {"guiding_losses": found.measured.tolist(), "history": found.history.tolist()}
    pretrained.write_metrics(out, job, metrics)
    largest = sorted(found.shares.items(), key=lambda pair: -pair[1])[:_MOST_NAMED]
    shares = ", ".join(f"{name!r} {share:.1%}" for name, share in largest)
    figures = (
        "Loss on {held_out} held-out target rows: {loss_learned:.4f} with the learned shares, "
        "{loss_equal:.4f} with equal ones, {loss_natural:.4f} with the file's own, and "
        "{loss_before:.4f} before training."
    ).format(**metrics)
    rival = min(("equal", "natural"), key=lambda name: losses[name].mean())
    verdict = goal.verdict(losses["learned"], losses[rival], f"{rival} shares")
    wrote = f"Wrote weights.json, mix.png and metrics.json to {out}"
    return f"The largest shares: {shares}.\n{figures}\n{verdict}\n{wrote}"


def _require_several(sources: np.ndarray, train: Path, by: str) -> None:
    if not 2 <= (count := len(set(sources))) <= _MOST_SOURCES:
        raise ValueError(
            f"The rows to learn in {train} have {count:,} distinct {by!r}, but a mixture has from "
            f"2 to {_MOST_SOURCES:,} sources. Choose another column for --by."
        )
