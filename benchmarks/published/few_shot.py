"""Train each few-shot method on the convolutional network, from scratch, and score it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import optax

import metagrad as mg
from benchmarks.published import experiments
from benchmarks.published.experiments import Experiment, Recipe

VALIDATION, VALIDATION_EPISODES, TEST_EPISODES = 100, 1000, 4000


@dataclasses.dataclass(frozen=True)
class Plan:
    """A recipe, its outer steps, and the episodes that it trains on."""

    recipe: Recipe
    look: int  # the step of a first validation, which shows how much the rest still gained
    steps: int
    ways: int = 5
    queries: int = 1


PLANS = {
    plan.recipe.method: plan
    for plan in [
        Plan(Recipe("fomaml", 0.5, 1, 2, 5e-3, 16), 9000, 12_000),
        Plan(Recipe("reptile", 0.3, 3, 10, 5e-3, 16), 12_000, 16_000),
        Plan(Recipe("anil", 1.0, 1, 1, 5e-3, 16), 5000, 10_000),
        Plan(Recipe("metasgd", 0.5, 1, 1, 5e-3, 16), 8000, 12_000),
        Plan(Recipe("maml++", 0.5, 2, 2, 5e-3, 8), 7500, 10_000),
        Plan(Recipe("imaml", 0.7, 2, 2, 5e-3, 8), 10_000, 15_000, queries=2),
        Plan(Recipe("protonet", 0.0, 0, 0, 5e-3, 1), 12_000, 16_000, ways=60),
    ]
}


def muon(rate: float) -> optax.GradientTransformation:
    """Muon for the wide kernels, with steps as long as Adam's, which takes the other leaves."""

    def axes(path: Any, leaf: jax.Array) -> Any:
        is_wide = leaf.ndim == 4 and leaf.shape[2] > 1 and "rates" not in jax.tree_util.keystr(path)
        return optax.contrib.MuonDimensionNumbers((0, 1, 2), 3) if is_wide else None

    return optax.contrib.muon(
        rate,
        beta=0.9,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(axes, tree),
    )


def run(plan: Plan, scale: float, folder: Path) -> dict[str, Any]:
    """The validation curve and the test scores. The same call resumes from `folder`."""
    splits = mg.data.omniglot(validation=VALIDATION)
    look, steps = (max(1, round(scale * count)) for count in (plan.look, plan.steps))

    def experiment(ways: int, queries: int = 1, *, validate: bool = False) -> Experiment:
        unseen = splits.validation if validate else splits.test
        return experiments.omniglot(plan.recipe, "conv", splits.train, unseen, ways, 1, queries)

    def of_average(held_out: Experiment, episodes: int) -> Any:
        score = held_out.scorer(plan.recipe.test_steps, scale * episodes)
        return lambda both: score(both[0].replace(params=both[1]))

    validate = of_average(experiment(5, validate=True), VALIDATION_EPISODES)
    both, _ = mg.fit(
        *experiment(plan.ways, plan.queries).training(muon(plan.recipe.outer_rate), steps, seed=0),
        directory=folder,
        save_every=look,
        callback=lambda done, both, _: {"validation": validate(both).accuracy},
        progress=False,
    )
    history = [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
    tested = [5, 20] if plan.ways >= 20 else [5]
    scores = {ways: of_average(experiment(ways), TEST_EPISODES)(both) for ways in tested}
    return {
        "plan": dataclasses.asdict(plan) | {"look": look, "steps": steps},
        "seconds": round(history[-1]["seconds"]),
        "validation": [line["callback/validation"] for line in history[-2:]],
        "test": {str(ways): dataclasses.asdict(score) for ways, score in scores.items()},
    }
