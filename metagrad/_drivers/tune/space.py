"""Coordinates in which a step of 1 is a large change of any hyperparameter."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from metagrad._checks import PyTree, path_name

Bounds: TypeAlias = tuple[Any, Any] | Mapping[str, tuple[Any, Any]] | None

_HEADROOM = 1.02  # so that an upper bound is a few steps away, and not infinitely many
_MOST_GROUPS = 8
_MOST_FACTOR = 1e12  # from a first guess, so that nothing leaves the range of a float


class Space:
    """All entries of a tree as one vector.

    A positive entry moves in log space, or under an upper bound in logit space, which suits a
    momentum near 1 as well as a rate near 0. Others move in units of their leaf's size.
    """

    def __init__(self, start: PyTree, bounds: Bounds) -> None:
        self._start = start
        named = {
            path_name(path): np.asarray(x, float) for path, x in jax.tree.leaves_with_path(start)
        }
        pairs = _by_leaf(list(named), bounds)
        columns = zip(*(_described(name, x, pairs[name]) for name, x in named.items()), strict=True)
        first, self._low, self._high, self._unit, is_log = (
            np.concatenate([np.ravel(part) for part in column]) for column in columns
        )
        self.is_log = is_log
        self.group_of = _groups({name: x.size for name, x in named.items()})
        self._ceiling = np.where(is_log, _HEADROOM * self._high, np.inf)
        self.first = self._position(first)
        self.least = self._position(
            np.where(is_log, np.maximum(self._low, first / _MOST_FACTOR), self._low)
        )
        self.most = self._position(
            np.where(is_log, np.minimum(self._high, first * _MOST_FACTOR), self._high)
        )

    def position(self, hyper: PyTree) -> np.ndarray:
        """Where a tree lies."""
        return self._position(flat(hyper))

    def slope(self, hyper: PyTree, gradient: PyTree) -> np.ndarray:
        """A gradient by the tree, as one by the position."""
        x = flat(hyper)
        return flat(gradient) * np.where(self.is_log, x * (1 - x / self._ceiling), self._unit)

    def hyper(self, position: np.ndarray) -> PyTree:
        """The tree at a position, or at the nearest one within the bounds."""
        position = position.clip(self.least, self.most)
        odds = np.exp(np.where(self.is_log, position, 0))
        x = np.where(self.is_log, odds / (1 + odds / self._ceiling), position * self._unit)
        leaves, structure = jax.tree.flatten(self._start)
        parts = np.split(
            np.stack([x, self._low, self._high, self.is_log]),
            np.cumsum([x.size for x in leaves]),
            1,
        )
        return jax.tree.unflatten(structure, map(_rounded, leaves, parts))

    def _position(self, x: np.ndarray) -> np.ndarray:
        positive = np.where(self.is_log, x, 1)
        return np.where(
            self.is_log, np.log(positive / (1 - positive / self._ceiling)), x / self._unit
        )


def flat(tree: PyTree) -> np.ndarray:
    """All entries, in float64."""
    return np.concatenate([np.asarray(leaf, float).ravel() for leaf in jax.tree.leaves(tree)])


def _groups(sizes: dict[str, int]) -> np.ndarray:
    """Number each entry by its group: itself, its leaf or its branch, whichever are few enough."""
    if sum(sizes.values()) <= _MOST_GROUPS:
        return np.arange(sum(sizes.values()))
    paths = [name.split("/") for name, size in sizes.items() if size]
    for depth in range(max(map(len, paths)), -1, -1):
        branches, numbers = np.unique(["/".join(x[:depth]) for x in paths], return_inverse=True)
        if len(branches) <= _MOST_GROUPS:
            break
    return numbers.repeat([size for size in sizes.values() if size])


def _rounded(like: np.ndarray, rows: np.ndarray) -> np.ndarray:
    x, low, high, is_log = rows
    limits = jax.numpy.finfo(like.dtype)
    low = np.maximum(low, np.where(is_log, float(limits.tiny), float(limits.min)))
    x = x.clip(low, np.minimum(high, float(limits.max))).astype(like.dtype)
    inwards = np.select([x < low, x > high], [np.inf, -np.inf], x).astype(like.dtype)
    return np.nextafter(x, inwards).reshape(like.shape)


def _by_leaf(names: list[str], bounds: Bounds) -> dict[str, Any]:
    if not isinstance(bounds, Mapping):
        return dict.fromkeys(names, (None, None) if bounds is None else bounds)
    pairs = dict.fromkeys(names, (None, None))
    for path in sorted(bounds, key=lambda path: len(str(path))):  # a longer path has the last word
        if not (under := [name for name in names if f"{name}/".startswith(f"{path}/")]):
            raise ValueError(f"`bounds` names {path!r}, but the leaves of `start` are {names}.")
        pairs |= dict.fromkeys(under, bounds[path])
    return pairs


def _described(name: str, x: np.ndarray, pair: Any) -> tuple[np.ndarray, ...]:
    """For each entry: its first guess, its bounds, its unit, and whether it is in log space."""
    name = f"start/{name}".rstrip("/")
    try:
        low, high = (
            np.broadcast_to(np.asarray(open_end if end is None else end, float), x.shape)
            for end, open_end in zip(pair, (-np.inf, np.inf), strict=True)
        )
    except (TypeError, ValueError):
        raise TypeError(
            f"The bounds of {name} are {pair!r}. Pass `(low, high)`, each a number, an array of "
            'its shape or None. Name a nested leaf by its path, such as "rates/head".'
        ) from None
    if not np.isfinite(x).all():
        raise ValueError(f"{name} is not finite. Pass a first guess for each entry.")
    slack = 1e-6 * np.abs(x)  # float32 may round a first guess past the bound that it equals
    if not ((low <= x + slack) & (x - slack <= high)).all():
        raise ValueError(f"{name} is not within its bounds {pair!r}. Change one or the other.")
    is_positive = x.any() and (x >= 0).all()
    low = np.where(is_positive & (pair[0] is None), 0, low)
    width = high - low
    unit = np.where(np.isfinite(width) & (width > 0), width / 4, np.abs(x).max(initial=0) or 1)
    return x, low, high, unit, (x > 0) & (low >= 0)
