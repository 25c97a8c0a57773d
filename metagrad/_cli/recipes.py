"""The settings of a run, and the method that they describe."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from metagrad import fewshot, solvers
from metagrad._cli import networks


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Each field but the last is a flag."""

    method: str
    inner_rate: float
    inner_steps: int
    test_steps: int
    outer_rate: float
    tasks: int = 32
    is_revised: bool = False  # Reptile has a batch for each step, and iMAML a weak pull

    def settings(self) -> dict[str, Any]:
        """What a run records. One that was not revised records what format 1 did."""
        return {k: v for k, v in dataclasses.asdict(self).items() if v is not False}


def _by_method(*recipes: Recipe) -> dict[str, Recipe]:
    return {recipe.method: recipe for recipe in recipes}


# MAML's is the paper's. The others won short trials on validation characters.
CLASSIFICATION = _by_method(
    Recipe("maml", 0.4, 1, 3, 1e-3),
    Recipe("fomaml", 0.1, 1, 3, 0.001, 16),
    Recipe("reptile", 0.3, 3, 10, 0.001, 16, is_revised=True),
    Recipe("anil", 0.4, 1, 3, 0.004, 16),
    Recipe("metasgd", 0.1, 1, 1, 0.001, 16),
    Recipe("maml++", 0.1, 2, 2, 0.001, 16),
    Recipe("imaml", 0.7, 2, 2, 0.001, 16, is_revised=True),
    Recipe("protonet", 0.0, 0, 0, 0.0003, 16),
)
_UNREVISED = _by_method(
    Recipe("reptile", 0.4, 5, 10, 0.001, 16), Recipe("imaml", 0.1, 4, 8, 0.001, 16)
)
REGRESSION = _by_method(
    Recipe("maml", 0.01, 3, 3, 3e-3, 25),
    Recipe("fomaml", 0.01, 3, 3, 3e-3, 25),
    Recipe("reptile", 0.01, 10, 10, 3e-3, 25),
    Recipe("anil", 0.01, 3, 3, 3e-3, 25),
    Recipe("metasgd", 0.01, 1, 1, 3e-3, 25),
    Recipe("maml++", 0.01, 3, 3, 3e-3, 25),
    Recipe("imaml", 0.01, 16, 16, 3e-3, 25),
)


def for_classes(network: str, saved_settings: dict[str, Any]) -> dict[str, Recipe]:
    """The network's defaults, or those that a saved run began with."""
    if saved_settings.get("method") in _UNREVISED and "is_revised" not in saved_settings:
        return CLASSIFICATION | _UNREVISED
    # The small kernels of `fc` cannot take the long inner steps of the revised iMAML.
    return CLASSIFICATION | {"imaml": _UNREVISED["imaml"]} if network == "fc" else CLASSIFICATION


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
        case "imaml":
            # A few steps end short of a minimum, where the Hessian needs this much damping.
            strength, products = (0.1, 2) if recipe.is_revised else (2.0, 5)
            solver = solvers.cg(products, damping=1 / rate, rtol=None)
            return fewshot.IMAML(
                model, criterion, sgd, strength=strength, steps=steps, solver=solver
            )
        case "protonet" if ways:
            return fewshot.ProtoNet(model, criterion, ways=ways)
    raise ValueError(f"The method {recipe.method!r} does not suit this problem.")
