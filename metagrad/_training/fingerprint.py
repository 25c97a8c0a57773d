"""Tell whether a saved run is the beginning of the run that is asked for.

A traced program changes with releases of JAX, and does not show what a callback does. So a run is
also known by where it starts, and by how far a step moves it, at the start and at the saved step.
These summaries are stored, so their arithmetic is part of the format.
"""

import collections
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, named_leaves
from metagrad._core.loop.loop import Leaves
from metagrad._training.arrays import on_host, plain
from metagrad._training.blocks import Blocks
from metagrad._training.identity import precision, version

Sketches: TypeAlias = dict[str, list[float]]  # per group of leaves: a tolerance, then three sums

_SAMPLES_PER_LEAF = 2**16
_TOLERANCE = 1e-3  # far above what another processor's rounding does to one step
_NOISE_MARGIN = 10
_LEAF_TOLERANCE, _FOLD = 1e-5, 4093
_WHERE = {
    "start": "the initial",
    "leaves": "the initial",
    "first": "the first step's",
    "latest": "the latest step's",
}


class Fingerprinter:
    """Summarises one run, at steps that never go back."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks

    def take(self, step: int, carry: Leaves) -> dict[str, Any]:
        """The fingerprint of the run whose first `step` steps led to `carry`."""
        checksums = self._blocks.batches.checksums(step)
        return {"feed": checksums, **self._beginning, "latest": self._probe(carry, step - 1)}

    @functools.cached_property
    def _beginning(self) -> dict[str, Sketches]:
        initial = self._blocks.initial
        state = self._blocks.state(initial)
        return {
            "start": _sketch(state, None, "state"),
            "leaves": {f"{name}:": _whole(x) for name, x in named_leaves(plain(state), "state")},
            "first": self._probe(initial, 0),
        }

    def _probe(self, carry: Leaves, batch: int) -> Sketches:
        blocks = self._blocks
        if not blocks.batches.repeatable:
            return {}
        block = blocks.run(carry, batch, 1)
        outputs = jax.tree.unflatten(jax.tree.structure(blocks.output_types), block.rows)
        change = _sketch(blocks.state(block.carry), blocks.state(carry), "state")
        return change | _sketch(outputs, None, "outputs")


def difference(
    saved: dict[str, Any], current: dict[str, Any], again: dict[str, Any], *, of_steps: bool
) -> str | None:
    """Say how `current` differs from `saved` by more than rounding; None if it does not.

    `again` is `current` taken once more, which shows how far a GPU fails to repeat itself.
    """
    if saved["feed"] != current["feed"]:
        return "the feed holds other values"
    for part, where in list(_WHERE.items())[: None if of_steps else 2]:
        for group, (tolerance, *sums) in saved.get(part, {}).items():  # format 1 has no "leaves"
            now, repeated = (np.array(taken[part][group][1:]) for taken in (current, again))
            if np.abs(now - sums).max() > tolerance + _NOISE_MARGIN * np.abs(now - repeated).max():
                return f"{where} {group.rpartition(':')[0]} has other values"
    return None


def environment() -> str:
    """What may change a step's arithmetic or random numbers when no setting has changed."""
    versions = [f"{name} {version(name)}" for name in ("metagrad", "jax", "optax", "flax")]
    return ", ".join([*versions, jax.devices()[0].device_kind, *precision()])


def _sketch(tree: PyTree, origin: PyTree, root: str) -> Sketches:
    """Summarise `tree - origin`.

    Leaves are pooled by the first part of their path, so that one whose gradient is mere rounding
    error, such as a bias before a batch norm, is drowned by the others.
    """
    leaves = named_leaves(plain(tree), root)
    origins = [0] * len(leaves) if origin is None else jax.tree.leaves(plain(origin))
    groups = collections.defaultdict(list)
    for (name, leaf), was in zip(leaves, origins, strict=True):
        values = _sample(leaf)
        groups["/".join(name.split("/")[:2]), leaf.dtype].append((values, values - _sample(was)))
    sketches = {}
    for (name, dtype), pairs in groups.items():
        values, changes = map(np.concatenate, zip(*pairs, strict=True))
        length = np.linalg.norm(changes)
        tolerance = 1e-12 * length
        if jnp.issubdtype(dtype, jnp.inexact):
            tolerance = _TOLERANCE * length + 4 * float(jnp.finfo(dtype).eps) * np.linalg.norm(
                values
            )
        sketches[f"{name}:{dtype}"] = [float(tolerance), *_sums(changes)]
    return sketches


def _whole(leaf: Any) -> list[float]:
    """Summarise every entry of one leaf, so that a larger one does not drown it."""
    flat, folded = on_host(leaf).reshape(-1), np.zeros(_FOLD)
    for first in range(0, flat.size, _FOLD):
        part = _finite(flat[first : first + _FOLD])
        folded[: len(part)] += part
    is_inexact = jnp.issubdtype(flat.dtype, jnp.inexact)
    share = _LEAF_TOLERANCE + 4 * float(jnp.finfo(flat.dtype).eps) if is_inexact else 1e-12
    return [share * float(np.linalg.norm(folded)), *_sums(folded)]


def _sums(values: np.ndarray) -> list[float]:
    angles = np.arange(1.0, len(values) + 1) ** 2
    sums = np.linalg.norm(values), values @ np.sin(angles), values @ np.cos(angles)
    return list(map(float, sums))


def _sample(leaf: Any) -> np.ndarray:
    """Evenly spaced entries of a leaf."""
    flat = on_host(leaf).reshape(-1)
    return _finite(flat[:: flat.size // _SAMPLES_PER_LEAF | 1])  # odd, to reach every column


def _finite(flat: np.ndarray) -> np.ndarray:
    """As float64 whose squares are finite."""
    real = (flat.real + flat.imag if np.iscomplexobj(flat) else flat).astype(np.float64)
    return np.where(np.abs(real) < 1e100, real, 0.0)
