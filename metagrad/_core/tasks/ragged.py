"""Pack items of unequal length into a few padded arrays."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metagrad._checks import (
    PyTree,
    first_difference,
    named_leaves,
    require_arrays,
    same_structure,
    whole_number,
)

# A bucket is one more copy of the program to compile, so it must save this much padding.
_BUCKET_SHARE_OF_ROWS = 0.01
_BUCKET_LEAST_ROWS = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ragged:
    """Items that `ragged` has packed, for `map_tasks` or `each`. `len` is the number of items.

    It is a pytree, so it can be an argument of a jitted function. Its fields are private.

    >>> len(ragged([np.ones(3), np.ones(7)]))
    2
    """

    buckets: tuple[tuple[PyTree, PyTree], ...]  # each the padded items and their masks, stacked
    positions: jax.Array  # where each item is among the buckets laid end to end

    def __len__(self) -> int:
        return len(self.positions)


def ragged(items: Iterable[PyTree], *, sizes: Sequence[int] | None = None) -> Ragged:
    """Pack pytrees whose leaves differ in leading length, so that they cost about as one array.

    `map_tasks` and `each` then hand over `(item, mask)`, where `mask` mirrors `item` with one bool
    per row, False for padding. Padding repeats a real row, so it is as finite as the data; weight
    each row by its mask. A scalar leaf stays a scalar, and its mask is True.

    Args:
        items: Any iterable of trees with one structure. Gradients flow back to their values.
        sizes: The only lengths to pad to. Each leaf gets the least that fits all items, so a
            stream of equally many items compiles once per size, not once per batch. A leaf of
            one length in all items is padded too, so apply its mask or slice it.

    >>> import metagrad as mg
    >>> items = ragged(np.arange(1.0, 1 + n) for n in (3, 0, 2))
    >>> mg.map_tasks(lambda pair: jnp.sum(pair[0], where=pair[1]), items).tolist()
    [6.0, 0.0, 3.0]
    """
    listed = _as_list(items)
    columns = [
        _Column(name, values)
        for (name, _), *values in zip(
            named_leaves(listed[0], ""), *map(jax.tree.leaves, listed), strict=True
        )
    ]
    if sizes is None:
        groups = _group(np.sum([column.lengths for column in columns], axis=0))
    else:
        groups, sizes = [np.arange(len(listed))], _checked_sizes(sizes)
    structure = jax.tree.structure(listed[0])

    def bucket(group: np.ndarray) -> tuple[PyTree, PyTree]:
        padded, masks = zip(*(column.pad(group, sizes) for column in columns), strict=True)
        return jax.tree.unflatten(structure, padded), jax.tree.unflatten(structure, masks)

    return Ragged(tuple(map(bucket, groups)), jnp.asarray(np.argsort(np.concatenate(groups))))


def join(packed: Ragged, per_bucket: Sequence[PyTree], *, mode: str) -> PyTree:
    """Stack one tree per bucket in the items' order, padding each axis to its longest by `mode`."""

    def join_leaf(*parts: jax.Array) -> jax.Array:
        shape = np.max([part.shape for part in parts], axis=0)[1:]
        widths = [[(0, 0), *((0, n) for n in shape - part.shape[1:])] for part in parts]
        padded = [
            jnp.pad(p, w, mode) if np.any(w) else p for p, w in zip(parts, widths, strict=True)
        ]
        return jnp.concatenate(padded).at[packed.positions].get(unique_indices=True)

    return per_bucket[0] if len(per_bucket) == 1 else jax.tree.map(join_leaf, *per_bucket)


def as_dense(packed: Ragged) -> tuple[PyTree, PyTree]:
    """All items padded to the longest, and their masks."""
    items, masks = zip(*packed.buckets, strict=True)
    return join(packed, items, mode="edge"), join(packed, masks, mode="constant")


def require_not_nested(tree: PyTree, root: str) -> None:
    """Reject ragged items inside a larger tree, whose rows would not line up with theirs."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Ragged))
    if any(isinstance(leaf, Ragged) for leaf in leaves):
        raise TypeError(
            f"`{root}` holds ragged items among other values, but they must be all of it. Put a "
            "value per item, such as a key, into that item as a scalar leaf."
        )


def _as_list(items: Iterable[PyTree]) -> list[PyTree]:
    if isinstance(items, dict) or not isinstance(items, Iterable):
        raise TypeError(
            f"`items` is a {type(items).__name__}, but it must be an iterable of items. "
            "Pass a list or a generator with one tree of arrays per item."
        )
    listed = list(items)
    if not listed or not jax.tree.leaves(listed[0]):
        raise ValueError(
            "`items` is empty: there is no item 0 with an array to take shapes from. Pass at "
            "least one item, which may have no rows. A generator is empty once it has been used."
        )
    for index, item in enumerate(listed):
        require_arrays(item, f"item {index}")
        if not same_structure(listed[0], item):
            raise ValueError(
                f"From item 0 to item {index}, {first_difference(listed[0], item, 'item')}. Give "
                "all items one structure, and make lists of numbers into arrays."
            )
    return listed


class _Column:
    """One leaf of every item, as rows laid end to end."""

    def __init__(self, name: str, values: Sequence[Any]) -> None:
        self.name = name
        shapes = [np.shape(value) for value in values]
        # `np.array([])` has lost its trailing shape, so an item with rows sets the standard.
        model = next((index for index, shape in enumerate(shapes) if shape[:1] != (0,)), 0)
        self.is_scalar, row_shape = not shapes[model], shapes[model][1:]
        for index, shape in enumerate(shapes):
            if (not shape) != self.is_scalar or (shape[1:] != row_shape and shape != (0,)):
                raise ValueError(
                    f"item {index}{name} has shape {shape}, but item {model}{name} has "
                    f"{shapes[model]}. Items may differ only in the length of the leading axis."
                )
        self.lengths = np.array([shape[0] if shape else 1 for shape in shapes])
        self.starts = np.cumsum(self.lengths) - self.lengths
        filled = list(itertools.compress(values, self.lengths))
        self.rows = self._concatenate(filled or [np.ones((1, *row_shape), values[0].dtype)])

    def _concatenate(self, values: Sequence[Any]) -> Any:
        dtype = jnp.result_type(*values)
        is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
        if is_key or any(isinstance(value, jax.core.Tracer) for value in values):
            arrays = [jnp.asarray(value, None if is_key else dtype) for value in values]
            return lax.concatenate([a[None] if self.is_scalar else a for a in arrays], 0)
        # NumPy, because JAX would compile an operation for every new shape.
        return np.concatenate([np.atleast_1d(np.asarray(value, dtype)) for value in values])

    def pad(self, group: np.ndarray, sizes: Sequence[int] | None) -> tuple[jax.Array, jax.Array]:
        """The rows of the items in `group`, padded to one length, and which of them are real."""
        starts, lengths = self.starts[group, None], self.lengths[group, None]
        if self.is_scalar:
            return _to_jax(self.rows[group]), _to_jax(np.ones(len(group), bool))
        longest = int(lengths.max())
        length = next((n for n in sizes or [max(longest, 1)] if n >= longest), None)
        if length is None:
            raise ValueError(
                f"item {group[lengths.argmax()]}{self.name} has {longest} rows, more than any of "
                f"`sizes={sizes}`. Add a size of at least {longest}, or shorten the item."
            )
        offsets = np.arange(length)[None]
        # An item with no rows borrows the first row there is.
        index = np.where(lengths > 0, starts + np.minimum(offsets, lengths - 1), 0)
        return _to_jax(self.rows[index]), _to_jax(offsets < lengths)


def _to_jax(array: Any) -> jax.Array:
    return jax.device_put(array) if isinstance(array, np.ndarray) else array


def _checked_sizes(sizes: Sequence[int]) -> list[int]:
    if not isinstance(sizes, Iterable) or not (listed := list(sizes)):
        raise ValueError(f"`sizes` is {sizes!r}. Pass one or more lengths, as in `sizes=[16, 64]`.")
    return sorted(whole_number(size, "sizes", least=1) for size in listed)


def _group(lengths: np.ndarray) -> list[np.ndarray]:
    """Split the items, by length, into the buckets with the least padding that is worth saving."""
    # Lengths within 2% of each other stay together, which keeps the search small.
    classes, members = np.unique(np.ceil(np.log1p(lengths) / 0.02), return_inverse=True)
    longest = np.expm1(classes * 0.02)
    counted = np.concatenate([[0], np.cumsum(np.bincount(members))])
    price = max(_BUCKET_SHARE_OF_ROWS * lengths.sum(), _BUCKET_LEAST_ROWS)
    cost, first = np.zeros(len(counted)), np.zeros(len(counted), int)
    for end in range(1, len(counted)):  # the best buckets for the classes before `end`
        options = cost[:end] + (counted[end] - counted[:end]) * longest[end - 1] + price
        cost[end], first[end] = options.min(), options.argmin()
    groups, end = [], len(classes)
    while end:
        groups.append(np.flatnonzero((first[end] <= members) & (members < end)))
        end = first[end]
    return groups
