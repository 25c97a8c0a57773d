"""What the commands share that fine-tune a pretrained model on a file of texts."""

import contextlib
import json
import os
import re
import sys
import timeit
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import metagrad as mg
from metagrad import attribution, data

PRECISIONS = {"full": "highest", "tf32": "tensorfloat32", "bfloat16": "bfloat16"}
_LIBRARY_BYTES = 1.2e9  # PyTorch, JAX and the compiler
_STATES_IN_HAND = 12  # copies of what is trained, as states, cotangents and gradients
_SHARE_OF_PEAK = 0.6  # of a large product's speed, which training reaches


def read(train: Path, other: Path, columns: Any) -> tuple[data.Texts, data.Texts]:
    """Both files. The second may have the first's names for its columns, or the usual ones."""
    texts, names = data.texts(train, dict(columns or ())), dict(columns or ())
    try:
        return texts, data.texts(other, names)
    except ValueError:
        with contextlib.suppress(ValueError):
            usual = data.texts(other)
            present = {name.strip().casefold() for row in usual.rows for name in row}
            if present.isdisjoint(x.casefold() for x in names.values() if x not in names):
                return texts, usual
        raise


def saving(
    run: Path, files: dict[str, tuple[Path, data.Texts]], options: dict[str, Any]
) -> dict[str, Any]:
    """The keywords for a saved run. An edited file is refused by name, before the model loads."""
    saved, settings = mg.settings_of(run), {}
    for flag, (path, texts) in files.items():
        columns = texts.text, texts.label, texts.text_pair, texts.prompt
        settings[flag] = zlib.crc32(json.dumps(columns, default=str).encode())
        if saved.get(flag, settings[flag]) != settings[flag]:
            raise ValueError(
                f"{path} has other rows than {flag} had when the run in {run} began. Choose "
                "another --out, or put those rows back. The run was left untouched."
            )
    settings["--precision"] = options.pop("precision")
    return {"settings": settings, "assume_same": options.pop("assume_same"), "progress": True}


def flags_of(job: attribution.Finetuning, options: dict[str, Any]) -> dict[str, Any]:
    """The flags of the training, with their defaults filled in."""
    names = options.keys() - {"model"}
    return {f"--{x.replace('_', '-')}": job.settings.get(x, options[x]) for x in sorted(names)}


@contextlib.contextmanager
def blaming_the_rate() -> Iterator[None]:
    """Say in the command's words that a value stopped being finite."""
    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError("Training diverged. Lower --rate.") from error


def finetuning(train: Path, texts: data.Texts, options: dict[str, Any]) -> attribution.Finetuning:
    """The training that the flags describe."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    say(f"Loading {options['model']}.")
    with _naming(train):
        return attribution.Finetuning(texts=texts, **options)


def encoded(job: attribution.Finetuning, texts: data.Texts, path: Path) -> dict[str, Any]:
    """The rows of the second file, after a word on what will be trained."""
    with _naming(path):
        rows: dict[str, Any] = job.encode(texts)
    kind = f"a head of {len(job.classes)} outputs" if job.classes else "a language model"
    plan = "{epochs} epochs, {steps} steps of {batch_size} rows in {microbatches} parts"
    say(f"Fine-tuning {kind} on {len(job.texts):,} rows: {plan.format(**job.settings)}.")
    faults = "{empty} training rows are empty. Cut to {max_length} tokens: {cut} training rows"
    say(f"{faults.format(**job.settings)}, and {rows['cut'].sum()} rows of {path}.")
    lost = job.settings["unanswered"], (~rows["mask"].any(1) & list(map(bool, texts.text))).sum()
    if any(lost):
        say(
            f"{lost[0]} training rows and {lost[1]} rows of {path} have no token of an answer "
            "left, and score zero. Raise --max-length to keep them."
        )
    return rows


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Say which file a faulty row is in."""
    try:
        yield
    except ValueError as error:
        if re.search(r"\b([Rr]ows?|labels?)\b", str(error)) and error.__cause__ is None:
            error.args = (f"{path}: {error}",)
        raise


def expect(job: attribution.Finetuning, trainings: float) -> None:
    """Say what so many trainings' worth of work will take."""
    square = jnp.ones((1024, 1024))
    fastest = min(timeit.repeat(lambda: (square @ square).block_until_ready(), number=1, repeat=5))
    seconds = trainings * job.settings["flops"] * fastest / (2 * 1024**3 * _SHARE_OF_PEAK)
    trained = sum(leaf.nbytes for leaf in jax.tree.leaves(job.start))
    disk = (2 + (job.settings["optimizer"] == "adamw")) * 1.5 * trained * job.settings["steps"]
    time = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{2 + seconds / 60:.0f} minutes"
    memory = _LIBRARY_BYTES + 2 * job.settings["weight_bytes"] + job.settings["step_bytes"]
    memory += _STATES_IN_HAND * trained
    room = f"{memory / 1e9:.1f} GB of memory, and up to {disk / 1e9:.2f} GB of disk"
    say(f"Expect about {time} and {room} while it runs.")


def say(text: str) -> None:
    """A line on standard error."""
    print(text, file=sys.stderr)


def write_metrics(out: Path, job: attribution.Finetuning, metrics: Any) -> None:
    """Write `metrics.json`."""
    fields = {"model": job.settings["model"], **metrics, **job.settings, "classes": job.classes}
    (out / "metrics.json").write_text(json.dumps(fields, indent=2) + "\n")
