"""Keep the examples that help a measurement most."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import PyTree, require_share, whole_number
from metagrad._debugging import filtered
from metagrad.attribution import _pooling
from metagrad.attribution._problem import Train
from metagrad.attribution._rounds import Rounds

_OWN_SHARE = 0.05  # of the difference between an example's score and its group's


@filtered
def select(
    train: Train,
    measure: Callable[[PyTree], ArrayLike],
    examples: int,
    *,
    keep: float,
    rounds: int = 3,
    alike: ArrayLike | None = None,
    directory: str | os.PathLike[str] | None = None,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    assume_same: bool = False,
) -> np.ndarray:
    """The numbers, in order, of the share `keep` of the examples that lowers `measure` the most.

    Each round takes the meta-gradient by the weights of the examples that are left, and drops the
    same fraction of them: those that help the least. The others' weights keep their sum.

    Args:
        train: As for `influence`.
        measure: `measure(model)`, a loss. Judge the result on data that it does not read.
        examples: The number of examples.
        keep: The share to keep, above 0 and at most 1.
        rounds: How many meta-gradients to take.
        alike: A number for each example. Those with like numbers share most of their mean score,
            which is far less noisy than their own. To drop wrong labels, pass the training losses.
        directory: Replay each round in a folder here, so that the same call resumes.
        progress: As for `replay`.
        settings: As for `fit`.
        assume_same: As for `fit`.

    >>> import jax.numpy as jnp
    >>> values = jnp.array([1.0, 9.0, 0.0, -7.0, 2.0, 5.0])
    >>> select(lambda w: w @ values**2 / w.sum(), lambda x: x, 6, keep=0.5).tolist()
    [0, 2, 4]
    """
    require_share(keep, "keep")
    kept = np.arange(whole_number(examples, "examples", least=1))
    rounds = whole_number(rounds, "rounds", least=1)
    alike = _pooling.checked(alike, examples)
    run = Rounds(train, measure, examples, directory, progress, settings, assume_same)
    for number in range(1, rounds + 1):
        if (count := max(1, round(examples * keep ** (number / rounds)))) < len(kept):
            weights = np.isin(np.arange(examples), kept) * (examples / len(kept))
            scores = run.at(weights, number, rounds)[1][kept]
            scores = _pooling.pooled(scores, alike[kept], _OWN_SHARE)
            kept = np.sort(kept[np.argsort(scores, kind="stable")[:count]])
    return kept
