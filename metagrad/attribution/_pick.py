"""Draw a varied selection from scored rows."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import require_positive, require_share, whole_number
from metagrad._phases import tell
from metagrad.attribution import _pooling

_OWN_SHARE = 0.2  # of the difference between a row's score and its group's

# A text's MinHash signature (Broder 1997) is of its runs of five bytes, and is looked up by bands.
_RUN, _HASHES, _BAND = 5, 32, 4
_ALIKE = 0.6  # the share of their runs that near-copies have in common
# Runs that a tenth of the rows nearby share are a template, for a row with enough runs of its own.
_NEARBY, _TEMPLATE_SHARE, _LEAST_OWN_RUNS = 2000, 0.1, 24
_MOST_COMPARED = 16  # for each band, so that the time stays linear in the rows
_FACTORS = np.random.default_rng(0).integers(2**63, size=(_HASHES, 1), dtype=np.uint64) * 2 + 1


def pick(
    scores: ArrayLike,
    keep: float,
    *,
    alike: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    wanted: ArrayLike | Sequence[Any] = (),
    texts: Iterable[str] | None = None,
    examples: Iterable[str] = (),
    temperature: float = 1.0,
    seed: int = 0,
) -> np.ndarray:
    """The numbers, in order, of the share `keep` of some rows. Low scores are favoured.

    A score tells what one row would do alone. The very best rows all mend the same fault, and
    together may do worse than random ones. So a row is drawn with odds of `exp(-z / temperature)`,
    where z is the normal quantile of its rank.

    Args:
        scores: From `candidates`. A row whose score is NaN is never taken.
        keep: The share to keep, above 0 and at most 1.
        alike: As for `select`. For a classifier, pass the losses that `candidates` gives: a wrong
            label has a large gradient, and so is often among the lowest scores by chance.
        classes: Each row's class. The classes then take turns, each giving its next row.
        wanted: The classes of the target's rows. A class gets turns by their count plus their mean
            count, and few if it is not among them. By default all get as many.
        texts: Each row's text, which is read once. Near-copies then count as one row, and further
            ones are taken only when nothing else is left.
        examples: Other texts. What most of them share, such as an instruction, makes no copy.
        temperature: 0 takes the lowest scores, and a large one is a random draw.
        seed: For the draw.

    >>> texts = ["Where is my new card?", "Where is my new card??", "Close my account", "Hello"]
    >>> pick([-3.0, -2.0, -1.0, 0.0], 0.5, texts=texts, temperature=0).tolist()
    [0, 2]
    """
    from scipy import stats

    scores = np.array(scores, float)
    require_share(keep, "keep")
    require_positive(temperature, "temperature", or_zero=True)
    if scores.ndim != 1:
        raise ValueError(f"`scores` has the shape {scores.shape}. Pass one number for each row.")
    known = ~np.isnan(scores)
    scores[known] = _pooling.pooled(
        scores[known], _pooling.checked(alike, len(scores))[known], _OWN_SHARE
    )
    ranked = np.argsort(scores, kind="stable")[: known.sum()]
    is_copy = np.zeros(len(scores), bool)
    if texts is not None:
        signatures = _signatures(texts, examples)
        if len(signatures) != len(scores):
            raise ValueError(f"There are {len(scores)} scores but {len(signatures)} `texts`.")
        is_copy[ranked] = _repeats_an_earlier(signatures[ranked])
        if is_copy.any():
            tell(f"Of {len(ranked):,} rows, {is_copy.sum():,} are near-copies of better ones.")
    quantiles = stats.norm.ppf(stats.rankdata(scores[ranked]) / (len(ranked) + 1))
    noise = np.random.default_rng(whole_number(seed, "seed")).gumbel(size=len(ranked))
    order = np.lexsort((quantiles - temperature * noise, is_copy[ranked]))
    if classes is not None:
        if np.shape(classes) != scores.shape:
            raise ValueError(f"`classes` has the shape {np.shape(classes)}. Pass one for each row.")
        turns = _turns(np.asarray(classes)[ranked[order]], np.asarray(wanted))
        order = order[np.lexsort((turns, is_copy[ranked[order]]))]
    return np.sort(ranked[order[: max(1, round(keep * len(scores)))]])


def _turns(classes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """When each row comes, if every class gives its rows in this order at its own pace."""
    names, members, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    counts = collections.Counter(wanted.tolist())
    mean = len(wanted) / max(1, len(counts))
    paces = np.array([counts[x] + mean if x in counts else 1 for x in names.tolist()])
    places = np.argsort(np.argsort(members, kind="stable")) - (sizes.cumsum() - sizes)[members]
    return (places + 0.5) / paces[members]


def _runs(text: str) -> np.ndarray:
    spelled = " ".join(text.casefold().split()).encode().ljust(_RUN)
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(spelled, np.uint8), _RUN)
    return windows @ (256 ** np.arange(_RUN, dtype=np.uint64))


def _usual(runs: list[np.ndarray], share: float) -> np.ndarray:
    """The runs that over this share of the texts have, in order, and then one that none has."""
    every = np.concatenate([np.zeros(0, np.uint64), *map(np.unique, runs)])
    found, counts = np.unique(every, return_counts=True)
    return np.append(found[counts > max(2, share * len(runs))], np.uint64(2**63))


def _without(runs: np.ndarray, usual: np.ndarray, least: int) -> np.ndarray:
    own = runs[usual[np.searchsorted(usual, runs)] != runs]
    return own if len(own) >= least else runs


def _signatures(texts: Iterable[str], examples: Iterable[str]) -> np.ndarray:
    found, texts, known = bytearray(), iter(texts), _usual(list(map(_runs, examples)), 0.5)
    while part := [_without(_runs(x), known, 1) for x in itertools.islice(texts, _NEARBY)]:
        template = _usual(part, _TEMPLATE_SHARE)
        for runs in part:
            hashes = _without(runs, template, _LEAST_OWN_RUNS) * _FACTORS
            hashes = (hashes ^ hashes >> 32) * _FACTORS
            found += (hashes.min(1) >> 24).astype(np.uint16).tobytes()
    return np.frombuffer(found, np.uint16).reshape(-1, _HASHES)


def _repeats_an_earlier(signatures: np.ndarray) -> np.ndarray:
    found = np.zeros(len(signatures), bool)
    for band in np.ascontiguousarray(signatures).view(f"u{2 * _BAND}").T:
        order = np.argsort(band, kind="stable")
        for gap in range(1, _MOST_COMPARED + 1):
            places = np.flatnonzero((band[order[gap:]] == band[order[:-gap]]) & ~found[order[gap:]])
            earlier, later = order[places], order[places + gap]
            found[later] = (signatures[earlier] == signatures[later]).mean(1) >= _ALIKE
    return found
