"""Run the experiments, and write docs/results.md. All of them take over two hours.

Each finished experiment is kept in results.json, so `--only` can redo a part.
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
from benchmarks.published import distillation, results_page
from metagrad import data, fewshot
from metagrad._cli import classify, networks, recipes, sinusoid
from metagrad._cli.recipes import Recipe
from metagrad._cli.training import Experiment

Row = dict[str, Any]

TUNING_SECONDS, FINAL_SECONDS, HOUR = 10, 75, 3600
OUTER_RATES = (1e-3, 4e-3)
# Per method: the inner rate, the inner steps in meta-training, and those at test.
INNER = {
    "maml": [(0.4, 1, 3), (0.1, 1, 3)],
    "fomaml": [(0.4, 1, 3), (0.1, 1, 3)],
    "reptile": [(0.1, 5, 10), (0.4, 5, 10)],
    "anil": [(0.4, 1, 3), (0.1, 5, 10)],
    "metasgd": [(0.4, 1, 1), (0.1, 1, 1)],
    "maml++": [(0.4, 2, 2), (0.1, 2, 2)],
    "imaml": [(0.1, 4, 8), (0.03, 4, 8)],
    "protonet": [(0.0, 0, 0)],
}


class _OutOfTime(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Lab:
    """Runs experiments, at a share of their full size."""

    scale: float

    def train(
        self, experiment: Experiment, optimizer: Any, *, seconds: float = 1e9, steps: int = 10**6
    ) -> tuple[mg.State, mg.State, Row]:
        """The last state, the averaged one, and what they cost, compilation included."""
        began, warm = time.monotonic(), functools.cache(time.monotonic)

        def stop_in_time(steps_done: int, both: Any, outputs: Any) -> None:
            # The limit counts from the first call, so that a slow compilation costs no steps.
            if warm() + self.scale * seconds < time.monotonic():
                raise _OutOfTime(both)

        run = experiment.training(optimizer, max(1, round(self.scale * steps)), seed=0)
        try:
            (state, average), _ = mg.fit(
                *run, callback=stop_in_time, callback_every=20, progress=False
            )
        except _OutOfTime as stopped:
            state, average = stopped.args[0]
        cost = {
            "steps": int(state.step),
            "seconds": round(time.monotonic() - began),
            "cores": results_page.core_count(),
        }
        return state, state.replace(params=average), cost

    def score(self, experiment: Experiment, trained: mg.State, steps: int, episodes: int) -> Row:
        feed = experiment.held_out(max(2, round(self.scale * episodes)), seed=0)
        return dataclasses.asdict(fewshot.evaluate(experiment.method, trained, feed, steps=steps))

    def omniglot(
        self, recipe: Recipe, network: str, shots: int, seconds: int, *, validate: bool
    ) -> Row:
        problem = classify.Problem(network, 5, shots, None, validate)
        experiment = classify.prepare(recipe, problem, _omniglot(validate), rotate=True)
        try:
            _, trained, cost = self.train(
                experiment, optax.adam(recipe.outer_rate), seconds=seconds
            )
        except FloatingPointError:
            return {"recipe": dataclasses.asdict(recipe), "accuracy": 0.0, "diverged": True}
        score = self.score(experiment, trained, recipe.test_steps, 1024 if validate else 4000)
        row = {"recipe": dataclasses.asdict(recipe), **cost, **score}
        print(row, flush=True)
        return row

    def tuned(self, method: str) -> Row:
        """Try four recipes on the validation characters, and train the best for the test."""
        rates = OUTER_RATES if len(INNER[method]) > 1 else (3e-4, *OUTER_RATES, 1e-2)
        grid = [Recipe(method, *inner, rate, 16) for inner in INNER[method] for rate in rates]
        trials = [self.omniglot(recipe, "fc", 1, TUNING_SECONDS, validate=True) for recipe in grid]
        best = Recipe(**max(trials, key=lambda row: row["accuracy"])["recipe"])
        return self.omniglot(best, "fc", 1, FINAL_SECONDS, validate=False) | {"trials": trials}

    def paper(self, network: str, shots: int, seconds: int, tasks: int) -> Row:
        """MAML with the paper's rates and steps."""
        return self.omniglot(
            Recipe("maml", 0.4, 1, 3, 1e-3, tasks), network, shots, seconds, validate=False
        )

    def sinusoid(self, *, ours: bool) -> Row:
        method: fewshot.Method = fewshot.MAML(networks.mlp, optax.squared_error, optax.sgd(0.01))
        small = jax.nn.initializers.truncated_normal(0.01)
        init = functools.partial(networks.init_layers, widths=[1, 40, 40, 1], draw=small)
        optimizer, shots, steps = optax.adam(1e-3), 10, 70_000
        if ours:
            method = fewshot.MAMLPlusPlus(
                networks.mlp,
                optax.squared_error,
                rate=0.01,
                steps=4,
                anneal_steps=10**9,
                max_norm=10.0,
            )
            optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(3e-3))
            init, shots, steps = sinusoid.init, 5, 40_000
        experiment = Experiment(
            method,
            init,
            sample=lambda key: data.sinusoids(key, 25, shots=shots),
            sample_unseen=lambda key, tasks: data.sinusoids(key, tasks, shots=5, queries=100),
        )
        last, averaged, cost = self.train(experiment, optimizer, steps=steps)
        trained = averaged if ours else last
        return cost | {"scores": [self.score(experiment, trained, n, 4000) for n in (1, 5, 10)]}

    def distillation(self, *, smooth: bool) -> Row:
        row = distillation.distil(round(self.scale * 12_000), smooth=smooth)
        return row | {"cores": results_page.core_count()}


@functools.cache
def _omniglot(validate: bool) -> data.Splits:
    return data.omniglot(validation=100 if validate else 0)


def experiments(lab: Lab) -> dict[str, Callable[[], Row]]:
    return {
        "sinusoid-paper": lambda: lab.sinusoid(ours=False),
        "sinusoid-ours": lambda: lab.sinusoid(ours=True),
        "fc-1-shot": lambda: lab.paper("fc", 1, 150, 32),
        "fc-5-shot": lambda: lab.paper("fc", 5, 300, 16),
        "conv-1-shot": lambda: lab.paper("conv", 1, HOUR, 8),
        **{method: functools.partial(lab.tuned, method) for method in recipes.CLASSIFICATION},
        "distillation-relu": lambda: lab.distillation(smooth=False),
        "distillation-tanh": lambda: lab.distillation(smooth=True),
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

    for name in args.only:
        row = experiments(Lab(1e-3 if args.quick else 1))[name]()
        add(**{name: row | {"jax": jax.__version__, "processor": results_page.processor()}})
    add()
    print(f"Wrote {page}")


if __name__ == "__main__":
    main()
