"""Let rows that are alike share their scores, which tames the noise in each."""

import numpy as np
from jax.typing import ArrayLike

_LEAST_GROUP, _MOST_GROUPS = 100, 20


def checked(alike: ArrayLike | None, count: int) -> np.ndarray:
    """The argument `alike`. Without it, all rows are one group, and keep their order."""
    if alike is not None and np.shape(alike) != (count,):
        raise ValueError(f"`alike` has the shape {np.shape(alike)}. Pass one number for each row.")
    return np.zeros(count) if alike is None else np.asarray(alike)


def pooled(scores: np.ndarray, alike: np.ndarray, own_share: float) -> np.ndarray:
    """Each score, drawn to the mean of those with like numbers but for `own_share` of the way."""
    count = np.clip(len(scores) // _LEAST_GROUP, 1, _MOST_GROUPS)
    groups = np.searchsorted(np.sort(alike), alike) * count // max(1, len(scores))
    if not groups.any():
        return scores
    means = np.bincount(groups, scores)[groups] / np.bincount(groups)[groups]
    return means + own_share * (scores - means)
