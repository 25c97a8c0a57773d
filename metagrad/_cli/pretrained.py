"""What the commands share that fine-tune a pretrained model on a file of texts."""

import contextlib
import json
import os
import re
import sys
import timeit
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import metagrad as mg
from metagrad import attribution, data

PRECISIONS = {"full": "highest", "tf32": "tensorfloat32", "bfloat16": "bfloat16"}
_LIBRARY_BYTES = 1.2e9  # PyTorch, JAX and the compiler
_STATES_IN_HAND = 12  # copies of what is trained, as states, cotangents and gradients
_SHARE_OF_PEAK = 0.6  # of a large product's speed, which training reaches


def read(train: Path, other: Path, columns: Any) -> tuple[data.Texts, data.Texts]:
    """Both files."""
    return data.texts(train, dict(columns or ())), data.texts(other, columns_of(other, columns))


def columns_of(path: Path, columns: Any) -> dict[str, str]:
    """A further file may have the names that `--train` has for its columns, or the usual ones."""
    if names := dict(columns or ()):
        with contextlib.suppress(ValueError):
            next(data.text_batches(path, names))
            return names
        with contextlib.suppress(ValueError):
            usual = next(data.text_batches(path))
            present = {name.strip().casefold() for row in usual.rows for name in row}
            if present.isdisjoint(x.casefold() for x in names.values() if x not in names):
                return {}
    return names


def groups(texts: data.Texts, column: str, path: Path) -> list[str]:
    """Each row's value in the column of `--by`."""
    names = list(dict.fromkeys(name for row in texts.rows for name in row))
    alike = [name for name in names if name.strip().casefold() == column.casefold()]
    if not alike:
        raise ValueError(f"{path} has no column {column!r} for --by. Choose one of {names[:8]}.")
    cells = (row.get(column if column in alike else alike[0]) for row in texts.rows)
    return ["" if cell is None else str(cell).strip() for cell in cells]


def saving(
    run: Path, files: Mapping[str, tuple[Path, Iterable[data.Texts]]], options: dict[str, Any]
) -> dict[str, Any]:
    """The keywords for a saved run. An edited file is refused by name, before the model loads."""
    saved, settings = mg.settings_of(run), dict[str, Any]()
    for flag, (path, parts) in files.items():
        for texts in parts:
            spelled = json.dumps(
                [texts.text, texts.label, texts.text_pair, texts.prompt], default=str
            )
            settings[flag] = zlib.crc32(spelled.encode(), settings.get(flag, 0))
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


def begin_loading(model: str) -> None:
    """One line of ours, in place of the library's reports and bars."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    say(f"Loading {model}.")


def finetuning(train: Path, texts: data.Texts, options: dict[str, Any]) -> attribution.Finetuning:
    """The training that the flags describe."""
    begin_loading(options["model"])
    with naming(train):
        return attribution.Finetuning(texts=texts, **options)


def encoded(job: attribution.Finetuning, texts: data.Texts, path: Path) -> dict[str, Any]:
    """The rows of the second file, after a word on what will be trained."""
    with naming(path):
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
def naming(path: Path, first: int = 0) -> Iterator[None]:
    """Say which file a faulty row is in, of rows that begin there at `first`."""
    try:
        yield
    except ValueError as error:
        if re.search(r"\b([Rr]ows?|labels?)\b", str(error)) and error.__cause__ is None:
            said = re.sub(r"(?<=[Rr]ow )\d+", lambda x: str(first + int(x[0])), str(error), count=1)
            error.args = (f"{path}: {said}",)
        raise


def on_usable_rows(job: attribution.Finetuning) -> tuple[np.ndarray, Callable[[jax.Array], Any]]:
    """The numbers of the rows that have something to learn, and `train` with a weight for those."""
    usable = np.unique(job.batches[job.batches >= 0])
    return usable, lambda weights: job.train(jnp.zeros(len(job.texts)).at[usable].set(weights))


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


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write JSON Lines, whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (draft := path.with_suffix(".draft")).open("w", encoding="utf-8") as file:
        for row in rows:
            blanks = {name: None for name, cell in row.items() if cell != cell}  # JSON has no NaN
            file.write(json.dumps(row | blanks, default=str) + "\n")
    draft.replace(path)


def write_metrics(out: Path, job: attribution.Finetuning, metrics: Any) -> None:
    """Write `metrics.json`."""
    fields = {"model": job.settings["model"], **metrics, **job.settings, "classes": job.classes}
    (out / "metrics.json").write_text(json.dumps(fields, indent=2) + "\n")
