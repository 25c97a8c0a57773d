"""Run the experiments, and write docs/results.md. All of them take five hours on one core.

Each finished experiment is kept in results.json, so `--only` can redo a part. The few-shot methods
and the distillation for fresh networks resume from runs/results.
"""

import argparse
import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax

import metagrad as mg
from benchmarks.published import distillation, few_shot, fresh_networks, results_page
from benchmarks.published.experiments import (
    GLOROT,
    SMALL,
    Experiment,
    Recipe,
    layers,
    omniglot,
    regressor,
)
from metagrad import data, fewshot

Row = dict[str, Any]

HOUR = 3600
SEEDS = 3  # for a run of three minutes or less


class _OutOfTime(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Lab:
    """Runs experiments, at a share of their full size."""

    scale: float
    runs: Path = Path("runs", "results")
    figures: Path = Path(__file__).parents[2] / "docs" / "figures"

    def train(
        self,
        experiment: Experiment,
        optimizer: Any,
        seed: int,
        *,
        seconds: float = 1e9,
        steps: int = 10**6,
    ) -> tuple[mg.State, mg.State, Row]:
        """The last state, the averaged one, and what they cost, compilation included."""
        began, warm = time.monotonic(), functools.cache(time.monotonic)

        def stop_in_time(steps_done: int, both: Any, outputs: Any) -> None:
            # The limit counts from the first call, so that a slow compilation costs no steps.
            if warm() + self.scale * seconds < time.monotonic():
                raise _OutOfTime(both)

        run = experiment.training(optimizer, max(1, round(self.scale * steps)), seed)
        try:
            (state, average), _ = mg.fit(
                *run, callback=stop_in_time, callback_every=20, progress=False
            )
        except _OutOfTime as stopped:
            state, average = stopped.args[0]
        cost = {"steps": int(state.step), "seconds": round(time.monotonic() - began)}
        return state, state.replace(params=average), cost

    def score(self, experiment: Experiment, trained: mg.State, steps: int, episodes: int) -> Row:
        return dataclasses.asdict(experiment.scorer(steps, self.scale * episodes)(trained))

    def repeated(self, run: Callable[[int], Row], seeds: int = SEEDS) -> Row:
        return {"runs": [run(seed) for seed in range(seeds if self.scale == 1 else 1)]}

    def paper(self, network: str, shots: int, seconds: int, tasks: int, seed: int) -> Row:
        """MAML with the paper's rates and steps."""
        recipe = Recipe("maml", 0.4, 1, 3, 1e-3, tasks)
        splits = data.omniglot()
        experiment = omniglot(recipe, network, splits.train, splits.test, 5, shots, shots)
        adam = optax.adam(recipe.outer_rate)
        _, trained, cost = self.train(experiment, adam, seed, seconds=seconds)
        score = self.score(experiment, trained, recipe.test_steps, 4000)
        return {"recipe": dataclasses.asdict(recipe), **cost, **score}

    def method(self, name: str) -> Row:
        return few_shot.run(few_shot.PLANS[name], self.scale, self.runs / name)

    def sinusoid(self, seed: int, *, ours: bool) -> Row:
        method: fewshot.Method = fewshot.MAML(regressor, optax.squared_error, optax.sgd(0.01))
        optimizer, draw, shots, steps = optax.adam(1e-3), SMALL, 10, 70_000
        if ours:
            method = fewshot.MAMLPlusPlus(
                regressor,
                optax.squared_error,
                rate=0.01,
                steps=4,
                anneal_steps=10**9,
                max_norm=10.0,
            )
            optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(3e-3))
            draw, shots, steps = GLOROT, 5, 40_000
        experiment = Experiment(
            method,
            lambda key: layers(key, [(1, 40), (40, 40), (40, 1)], draw),
            sample=lambda key: data.sinusoids(key, 25, shots=shots),
            sample_unseen=lambda key, tasks: data.sinusoids(key, tasks, shots=5, queries=100),
        )
        last, averaged, cost = self.train(experiment, optimizer, seed, steps=steps)
        trained = averaged if ours else last
        return cost | {"scores": [self.score(experiment, trained, n, 4000) for n in (1, 5, 10)]}

    def distillation(self, steps: int, seeds: int, *, smooth: bool) -> Row:
        """Try each recipe briefly on validation digits, and run the best for the test."""
        trials = distillation.trials(self.scale, smooth=smooth)
        best = max(trials, key=lambda row: row["accuracy"])["recipe"]
        run = functools.partial(
            distillation.distil, max(1, round(self.scale * steps)), smooth=smooth, split="test"
        )
        return self.repeated(lambda seed: run(**best, seed=seed), seeds) | {"trials": trials}

    def fresh_networks(self) -> Row:
        places = self.runs / "fresh-networks", self.figures / "distilled-mnist.npz"
        return fresh_networks.run(self.scale, *places)


def experiments(lab: Lab) -> dict[str, Callable[[], Row]]:
    return {
        "sinusoid-paper": lambda: lab.repeated(functools.partial(lab.sinusoid, ours=False)),
        "sinusoid-ours": lambda: lab.repeated(functools.partial(lab.sinusoid, ours=True)),
        "fc-1-shot": lambda: lab.repeated(functools.partial(lab.paper, "fc", 1, 150, 32)),
        "fc-5-shot": lambda: lab.repeated(functools.partial(lab.paper, "fc", 5, 300, 16), 1),
        "conv-1-shot": lambda: lab.repeated(functools.partial(lab.paper, "conv", 1, HOUR, 8), 1),
        **{name: functools.partial(lab.method, name) for name in few_shot.PLANS},
        "distillation-relu": lambda: lab.distillation(12_000, 1, smooth=False),
        "distillation-tanh": lambda: lab.distillation(3000, SEEDS, smooth=True),
        "distillation-fresh": lab.fresh_networks,
    }


def main() -> None:
    here, names = Path(__file__).parent, list(experiments(Lab(1)))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=names, default=names, help="what to run")
    parser.add_argument("--quick", type=Path, metavar="DIR", help="a tiny run, written into DIR")
    args = parser.parse_args()
    record, page = here / "results.json", here.parents[1] / "docs" / "results.md"
    if args.quick:
        args.quick.mkdir(parents=True, exist_ok=True)
        record, page = args.quick / record.name, args.quick / page.name

    def add(**rows: Row) -> None:
        rows = (json.loads(record.read_text()) if record.exists() else {}) | rows
        record.write_text(json.dumps(rows, indent=1, sort_keys=True) + "\n")
        page.write_text(results_page.render(rows), encoding="utf-8")

    lab = Lab(1e-3, args.quick, args.quick) if args.quick else Lab(1)
    machine = {
        "cores": results_page.core_count(),
        "jax": jax.__version__,
        "processor": results_page.processor(),
    }
    for name in args.only:
        add(**{name: experiments(lab)[name]() | machine})
    add()
    print(f"Wrote {page}")


if __name__ == "__main__":
    main()
