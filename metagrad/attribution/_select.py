"""Keep the examples that help a measurement most."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import PyTree, local_path, real_scalar, require_positive, whole_number
from metagrad.attribution._influence import influence
from metagrad.attribution._problem import Train


def select(
    train: Train,
    measure: Callable[[PyTree], ArrayLike],
    examples: int,
    *,
    keep: float,
    rounds: int = 3,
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
        directory: Replay each round in a folder here, so that the same call resumes.
        progress: As for `replay`.
        settings: As for `fit`.
        assume_same: As for `fit`.

    >>> import jax.numpy as jnp
    >>> values = jnp.array([1.0, 9.0, 0.0, -7.0, 2.0, 5.0])
    >>> select(lambda w: w @ values**2 / w.sum(), lambda x: x, 6, keep=0.5).tolist()
    [0, 2, 4]
    """
    require_positive(keep, "keep")
    if keep > 1:
        raise ValueError(f"`keep={keep}` is more than all. Pass a share such as 0.5.")
    kept = np.arange(whole_number(examples, "examples", least=1))
    for number in range(1, whole_number(rounds, "rounds", least=1) + 1):
        count = max(1, round(examples * keep ** (number / rounds)))
        if count == len(kept):
            continue
        now = jnp.zeros(examples).at[kept].set(examples / len(kept))
        folder = (
            None if directory is None else local_path(directory, "directory") / f"round-{number}"
        )
        scores = np.asarray(
            influence(
                lambda weights, now=now: train(weights * now),  # type: ignore[misc]
                lambda model: real_scalar(measure(model), "measure"),
                examples,
                directory=folder,
                progress=progress,
                settings=settings,
                assume_same=assume_same,
            )
        )[kept]
        if not np.isfinite(scores).all():
            raise FloatingPointError(
                f"The meta-gradient of round {number} is not finite. Lower the learning rate; "
                "`diagnostics.trajectory` finds where a NaN began."
            )
        kept = np.sort(kept[np.argsort(scores, kind="stable")[:count]])
    return kept
