"""The settings of a run, and the method that they describe."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from metagrad import fewshot, solvers
from metagrad._cli import networks


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The fields up to `tasks` are flags."""

    method: str
    inner_rate: float
    inner_steps: int
    test_steps: int
    outer_rate: float
    tasks: int = 32
    strength: float | None = None  # of iMAML's pull towards the start
    solver_steps: int | None = None  # iMAML's
    least_shots: int | None = None  # that Reptile meta-trains on
    batches: int | None = None  # of those shots, if not one for each inner step

    def settings(self) -> dict[str, Any]:
        """What a run records."""
        return {k: v for k, v in dataclasses.asdict(self).items() if v is not None}


def _by_method(*recipes: Recipe) -> dict[str, Recipe]:
    return {recipe.method: recipe for recipe in recipes}


# MAML's is the paper's. Ridge has ProtoNet's. The others won trials on validation characters.
CLASSIFICATION = _by_method(
    Recipe("maml", 0.4, 1, 3, 1e-3),
    Recipe("fomaml", 0.1, 1, 3, 0.001, 16),
    Recipe("reptile", 0.3, 3, 10, 0.001, 16),
    Recipe("anil", 0.4, 1, 3, 0.004, 16),
    Recipe("metasgd", 0.1, 1, 1, 0.001, 16),
    Recipe("maml++", 0.1, 2, 2, 0.001, 16),
    Recipe("imaml", 0.7, 2, 2, 0.001, 16, strength=0.1, solver_steps=2),
    Recipe("protonet", 0.0, 0, 0, 0.0003, 16),
    Recipe("ridge", 0.0, 0, 0, 0.0003, 16),
)
ON_EMBEDDINGS = "protonet", "ridge"  # which take any number of classes
# The small kernels of `fc` cannot take long inner steps.
_FOR_FC = _by_method(Recipe("imaml", 0.1, 4, 8, 0.001, 16, strength=2.0, solver_steps=5))
REGRESSION = _by_method(
    Recipe("maml", 0.01, 3, 3, 3e-3, 25),
    Recipe("fomaml", 0.01, 3, 3, 3e-3, 25),
    Recipe("reptile", 0.01, 10, 10, 3e-3, 25),
    Recipe("anil", 0.01, 3, 3, 3e-3, 25),
    Recipe("metasgd", 0.01, 1, 1, 3e-3, 25),
    Recipe("maml++", 0.01, 3, 3, 3e-3, 25),
    Recipe("imaml", 0.01, 16, 16, 3e-3, 25, strength=2.0, solver_steps=5),
)


def for_classes(network: str, saved_settings: dict[str, Any]) -> dict[str, Recipe]:
    """The network's defaults, or those that a saved run began with."""
    recipes = CLASSIFICATION | (_FOR_FC if network == "fc" else {})
    if own := saved_settings.get("defaults"):
        recipes |= _by_method(dataclasses.replace(recipes[saved_settings["method"]], **own))
    return recipes


def from_flags(defaults: dict[str, Recipe], flags: dict[str, Any]) -> Recipe:
    """Take a recipe's fields out of `flags`. Those that are None keep the method's default."""
    given = {field.name: flags.pop(field.name, None) for field in dataclasses.fields(Recipe)}
    given = {name: value for name, value in given.items() if value is not None}
    recipe = dataclasses.replace(defaults[given["method"]], **given)
    if "test_steps" not in given and recipe.test_steps < recipe.inner_steps:
        return dataclasses.replace(recipe, test_steps=recipe.inner_steps)
    return recipe


def build(
    recipe: Recipe,
    model: Callable[..., Any],
    criterion: Callable[..., Any],
    ways: int | None,
    batches: int = 1,
) -> fewshot.Method:
    """The method, for one of the networks in `networks`. `ways` is None for regression."""
    rate, steps = recipe.inner_rate, recipe.inner_steps
    # In regression, unclipped adaptation overshoots on the rare task with a steep loss.
    max_norm = None if ways else 10.0
    sgd = (
        optax.chain(optax.clip_by_global_norm(max_norm), optax.sgd(rate))
        if max_norm
        else optax.sgd(rate)
    )
    match recipe.method:
        case "maml":
            return fewshot.MAML(model, criterion, sgd, steps=steps)
        case "fomaml":
            return fewshot.FirstOrderMAML(model, criterion, sgd, steps=steps)
        case "reptile":
            return fewshot.Reptile(model, criterion, sgd, steps=steps, batches=batches)
        case "anil":
            return fewshot.ANIL(
                model, criterion, sgd, head={"body": False, "head": True}, steps=steps
            )
        case "metasgd":
            return fewshot.MetaSGD(model, criterion, rate=rate, steps=steps, max_norm=max_norm)
        case "maml++":
            norms = networks.is_norm if ways else False
            return fewshot.MAMLPlusPlus(
                model,
                criterion,
                rate=rate,
                steps=steps,
                norms=norms,
                anneal_steps=1000,
                max_norm=max_norm,
            )
        case "imaml" if recipe.strength and recipe.solver_steps:
            # A few steps end short of a minimum, where the Hessian needs this much damping.
            solver = solvers.cg(recipe.solver_steps, damping=1 / rate, rtol=None)
            return fewshot.IMAML(
                model, criterion, sgd, strength=recipe.strength, steps=steps, solver=solver
            )
        case "protonet" if ways:
            return fewshot.ProtoNet(model, criterion, ways=ways)
        case "ridge" if ways:
            return fewshot.Ridge(model, criterion, ways=ways)
    raise ValueError(f"The method {recipe.method!r} does not suit this problem.")
