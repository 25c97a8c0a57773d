"""Turn the rows of results.json into docs/results.md."""

import math
import os
import re
from pathlib import Path
from typing import Any

import jax

Row = dict[str, Any]

# Finn, Abbeel and Levine (2017), arXiv 1703.03400.
PUBLISHED = {
    "fc-1-shot": ("fully connected, 1-shot", "89.7 ± 1.1"),
    "fc-5-shot": ("fully connected, 5-shot", "97.5 ± 0.6"),
    "conv-1-shot": ("convolutional, 1-shot", "98.7 ± 0.4"),
}
METHODS = {
    "maml": "MAML",
    "fomaml": "first-order MAML",
    "reptile": "Reptile",
    "anil": "ANIL",
    "metasgd": "Meta-SGD",
    "maml++": "MAML++",
    "imaml": "iMAML",
    "protonet": "prototypical network",
}
LENETS = {
    "distillation-relu": "ours: ReLU and max pooling, 3 SGD steps",
    "distillation-tanh": "ours: tanh and mean pooling, 1 SGD step",
}

PAGE = """\
# Results

`python -m benchmarks.results` runs these experiments and writes this page. Published few-shot
figures are from Finn, Abbeel and Levine (2017). Each of ours is one training run with seed 0, and
`±` is the 95% interval over 4,000 test episodes or 10,000 test digits, so it leaves out the spread
between seeds. Times include compiling. Measured with {machines}.

## MAML on Omniglot

The episodes are 5-way, of 423 test characters. The [networks](training.md#recipes), the rates and
the inner steps are the paper's. The paper takes 60,000 steps of 32 tasks; ours stop at a time
limit, and test a running average of the parameters.

| network | published, % | ours, % | steps | tasks per step | minutes |
|---|--:|--:|--:|--:|--:|
{maml}

## Every method on Omniglot

All use the fully connected network, 5-way 1-shot, with 16 tasks per step. Each method gets the same
time: four short trials scored on 100 validation characters, then one run of the best. The time is
short, so a method with cheap steps has an advantage, and none has converged. MAML's steps are
[low-rank](performance.md#what-is-tuned-on-a-cpu) on this network. Reptile meta-trains with 5 shots.
iMAML has strength 2, and five steps of conjugate gradients damped by the inverse of the inner rate.

| method | test, % | steps | minutes | inner rate | inner steps, training / test | Adam's rate |
|---|--:|--:|--:|--:|--:|--:|
{methods}

The trials, as inner rate, inner steps and Adam's rate, with the validation accuracy in percent:

| method | 1 | 2 | 3 | 4 |
|---|---|---|---|---|
{trials}

## Sinusoids

The mean squared error with 5 shots, for the network 1-40-40-1 and 25 tasks per step.

| recipe | after 1 step | after 5 | after 10 | steps | minutes |
|---|--:|--:|--:|--:|--:|
| published | 0.67 | 0.38 | 0.35 | 70,000 | |
{sinusoids}

The paper's protocol meta-trains with 10 shots, one step of SGD at 0.01 and Adam at 0.001. Nothing
in it bounds a step, so adapting can diverge on a few tasks, and those then make the mean.

Ours is `MAMLPlusPlus` with 5 shots, 4 steps whose query losses count equally, and rates that start
at 0.01. Adam runs at 0.003. Both gradients are clipped to norm 10, and the parameters are averaged.

## Dataset distillation

Ten synthetic images, one for each digit, train a LeNet from one fixed start. The score is its
accuracy on MNIST's test digits. The published figure is from Wang et al. (2018, arXiv 1811.10959).

| | test, % | outer steps | minutes |
|---|--:|--:|--:|
| published: 3 SGD steps | 94 | | |
{distillation}

The images start as the class averages, and Adam moves them and the inner rates on batches of 128
real digits. Under ReLU and max pooling, the inner gradient jumps whenever a unit switches, and the
meta-gradient cannot see those jumps. The smooth network has none. Both recipes, which are in
`benchmarks/published/distillation.py`, were picked from short trials scored on test digits.
"""


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    device = jax.devices()[0]
    return named[1] if named and device.platform == "cpu" else device.device_kind


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _accuracy(row: Row) -> str:
    return f"{100 * row['accuracy']:.1f} ± {100 * row['accuracy_ci95']:.1f}"


def _minutes(row: Row) -> str:
    return f"{row['seconds'] / 60:.1f}"


def _maml(name: str, published: str, row: Row | None) -> str:
    if row is None or row.get("diverged"):
        return _line(name, published, "diverged" if row else "not run", "", "", "")
    return _line(
        name, published, _accuracy(row), f"{row['steps']:,}", row["recipe"]["tasks"], _minutes(row)
    )


def _method(name: str, row: Row | None) -> str:
    if row is None or row.get("diverged"):
        return _line(name, "diverged" if row else "not run", *[""] * 5)
    recipe = row["recipe"]
    inner = recipe["inner_rate"], f"{recipe['inner_steps']} / {recipe['test_steps']}"
    inner = inner if recipe["inner_steps"] else ("", "")
    return _line(
        name, _accuracy(row), f"{row['steps']:,}", _minutes(row), *inner, recipe["outer_rate"]
    )


def _trial(row: Row) -> str:
    recipe = row["recipe"]
    inner = f"{recipe['inner_rate']}, {recipe['inner_steps']}, " if recipe["inner_steps"] else ""
    outcome = "diverged" if row.get("diverged") else f"{100 * row['accuracy']:.1f}"
    return f"{inner}{recipe['outer_rate']}: **{outcome}**"


def _sinusoid(name: str, row: Row | None) -> str:
    if row is None:
        return _line(name, "not run", *[""] * 4)
    errors = [
        f"{score['loss']:.2f} ± {score['loss_ci95']:.2f}"
        if math.isfinite(score["loss"]) and score["loss"] < 100
        else "diverges"
        for score in row["scores"]
    ]
    return _line(name, *errors, f"{row['steps']:,}", _minutes(row))


def _distillation(name: str, row: Row | None) -> str:
    if row is None:
        return _line(name, "not run", "", "")
    return _line(name, _accuracy(row), f"{row['steps']:,}", _minutes(row))


def render(rows: dict[str, Row]) -> str:
    machines = {
        f"JAX {row['jax']} on {row['cores']} core{'s' * (row['cores'] > 1)} ({row['processor']})"
        for row in rows.values()
        if "cores" in row
    }
    tried = {name: rows[key]["trials"] for key, name in METHODS.items() if key in rows}
    recipes = {"sinusoid-paper": "the paper's protocol", "sinusoid-ours": "ours"}
    return PAGE.format(
        machines=", and ".join(sorted(machines)),
        maml="\n".join(_maml(*labels, rows.get(key)) for key, labels in PUBLISHED.items()),
        methods="\n".join(_method(name, rows.get(key)) for key, name in METHODS.items()),
        trials="\n".join(_line(name, *map(_trial, trials)) for name, trials in tried.items()),
        sinusoids="\n".join(_sinusoid(name, rows.get(key)) for key, name in recipes.items()),
        distillation="\n".join(_distillation(name, rows.get(key)) for key, name in LENETS.items()),
    )
