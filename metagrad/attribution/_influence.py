"""The derivative of measurements by each example's weight."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.typing import ArrayLike

from metagrad._checks import PyTree
from metagrad._debugging import filtered
from metagrad._drivers.replay.budget import Budget
from metagrad._drivers.replay.run import Options
from metagrad._jaxpr.arrays import is_staging
from metagrad._jaxpr.program import Program, compiled
from metagrad._phases import announcing
from metagrad._store.store import Saving
from metagrad.attribution._problem import NOTHING_TO_REPLAY, Examples, Problem, Train


@filtered
def influence(
    train: Train,
    measure: Callable[..., ArrayLike],
    examples: Examples,
    *,
    queries: PyTree = None,
    directory: str | os.PathLike[str] | None = None,
    checkpoints: Budget | None = None,
    group: Budget = "auto",
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    assume_same: bool = False,
) -> jax.Array:
    """The derivative of `measure(train(weights))` by each example's weight, where all are 1.

    If `measure` is a loss, an example with a negative influence helps. Dropping a set of examples
    changes the measurement by about minus the sum of their influences.

    With several measurements, a `directory` or `checkpoints`, the longest `unroll` in `train` is
    run by `replay`. For that, `train` must call it outside any jit, without `truncate`, and use
    only its final state. Otherwise all is one program, as under `jax.jacrev`.

    Args:
        train: `train(weights)` runs `unroll` with each example's loss multiplied by its weight,
            and returns the model. Large arrays that it closes over are not baked in. Its feed may
            be a `stream`, which is read once and held in memory.
        measure: `measure(model)`, a scalar such as a held-out loss, or a vector of them.
        examples: The number of examples, or the weights' shape, such as `(examples, tokens)`.
        queries: As for `replay`: a row for each scalar `measure(model, row)`.
        directory: As for `replay`: where to store states, and to resume from.
        checkpoints: As for `replay`: how many states to store, or `"auto"`.
        group: As for `replay`.
        progress: As for `replay`.
        settings: As for `fit`.
        assume_same: As for `fit`.

    Returns:
        An array shaped like the weights, with a leading axis if there are several measurements.

    >>> import jax.numpy as jnp, optax, metagrad as mg
    >>> targets = jnp.array([1.0, 1.0, -1.0])
    >>> def train(weights):
    ...     learner = mg.Learner(lambda w, _, ctx: weights @ (w - targets) ** 2, optax.sgd(0.1))
    ...     return mg.unroll(learner.step, learner.init(0.0), mg.repeat(None, 50))[0].params
    >>> [round(float(x), 2) for x in influence(train, lambda w: (w - 1) ** 2, 3)]
    [-0.3, -0.3, 0.59]
    >>> influence(train, lambda w, goal: (w - goal) ** 2, 3, queries=targets).shape
    (3, 3)
    """
    options = Options("auto" if checkpoints is None else checkpoints, progress, group, True)
    saving = Saving(directory, settings, assume_same)
    with announcing(options.progress):
        problem = Problem(train, measure, examples, queries)
        is_asked = directory is not None or checkpoints is not None
        is_traced = is_staging() or any(
            isinstance(x, jax.core.Tracer) for x in problem.whole.closure
        )
        is_replayed = is_asked or (problem.whole.outputs.ndim and not is_traced)
        if is_replayed and (found := problem.replayed(options, saving)):
            return found[1]
    if is_asked:
        raise ValueError(NOTHING_TO_REPLAY)
    return compiled(_jacobian, problem.whole)(problem.whole, problem.ones)


def _jacobian(whole: Program, weights: jax.Array) -> jax.Array:
    return jax.jacrev(whole)(weights)
