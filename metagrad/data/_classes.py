"""Examples grouped by class, and splits that share no class."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, whole_number
from metagrad._core.state import Record


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Classes(Record):
    """Classes of unequal size, for `episodes`. `group` and `images` make one.

    Attributes:
        examples: All examples, class after class.
        names: Each class's label or folder.
        counts: How many examples each class has.
        white: The value that stands for white, if `images` read any of more than 8 bits.

    >>> len(group(np.zeros((3, 8)), ["cat", "dog", "cat"]))
    2
    """

    examples: jax.Array
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    white: int | None = dataclasses.field(default=None, metadata={"static": True})

    def __len__(self) -> int:
        return len(self.counts)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Splits(Record):
    """Three parts of a data set that share nothing.

    Attributes:
        train: What to train on.
        validation: What to choose settings on.
        test: What the final figure comes from.

    >>> classes = np.zeros((10, 20, 4))
    >>> len(Splits(train=classes[:6], validation=classes[6:8], test=classes[8:]).train)
    6
    """

    train: PyTree
    validation: PyTree
    test: PyTree


def group(examples: jax.typing.ArrayLike, labels: object) -> Classes:
    """Group the rows of `examples` by their `labels`, which may be numbers or strings.

    >>> classes = group(np.arange(5.0), [7, 3, 7, 7, 3])
    >>> classes.names, classes.counts, classes.examples.tolist()
    (('3', '7'), (2, 3), [1.0, 4.0, 0.0, 2.0, 3.0])
    """
    rows, keys = np.asarray(examples), np.asarray(labels)
    if keys.ndim != 1 or rows.shape[:1] != keys.shape:
        raise ValueError(
            f"`examples` has shape {rows.shape} and `labels` has shape {keys.shape}. Pass one "
            "label per row; for one-hot labels, pass `labels.argmax(-1)`."
        )
    if rows.dtype.kind in "OSU":
        raise TypeError(f"`examples` has dtype {rows.dtype}. Pass one numeric array.")
    if missing := [row for row, key in enumerate(keys.tolist()) if key is None or key != key]:
        raise ValueError(
            f"Row {missing[0]} has the label {keys[missing[0]]}. Label it, or drop it."
        )
    names, members, counts = np.unique(keys, return_inverse=True, return_counts=True)
    ordered = jnp.asarray(rows[np.argsort(members, kind="stable")])
    return Classes(ordered, tuple(map(str, names)), tuple(counts.tolist()))


def split(
    classes: Classes | jax.Array | np.ndarray, *, test: int, validation: int = 0, seed: int = 0
) -> Splits:
    """Deal whole classes into three `Classes`. `test` and `validation` count classes.

    The test classes depend only on `seed`, `test` and the number of classes.

    >>> splits = split(np.zeros((10, 20, 4)), test=3, validation=2)
    >>> len(splits.train), len(splits.validation), len(splits.test)
    (5, 2, 3)
    """
    whole = as_classes(classes)
    held_out = whole_number(test, "test") + whole_number(validation, "validation")
    if held_out >= len(whole):
        raise ValueError(
            f"`test={test}` and `validation={validation}` leave none of the {len(whole)} classes "
            "for training. Hold out fewer."
        )
    # NumPy promises never to change RandomState's stream, so neither does the split.
    order = np.random.RandomState(whole_number(seed, "seed")).permutation(len(whole))
    rows, owners = np.asarray(whole.examples), np.repeat(np.arange(len(whole)), whole.counts)

    def select(chosen: np.ndarray) -> Classes:
        names, counts = (tuple(x[i] for i in sorted(chosen)) for x in (whole.names, whole.counts))
        return Classes(jnp.asarray(rows[np.isin(owners, chosen)]), names, counts, whole.white)

    return Splits(select(order[held_out:]), select(order[test:held_out]), select(order[:test]))


def as_classes(classes: object) -> Classes:
    """`classes` itself, or the classes along an array's leading axis."""
    if isinstance(classes, Classes):
        return classes
    if not isinstance(classes, jax.Array | np.ndarray):
        raise TypeError(
            f"`classes` is a {type(classes).__name__}, but it must be one array of shape "
            "[classes, examples, ...], or come from `group` or `images`. Stack the classes, or "
            "pick a split such as `splits.train`."
        )
    if classes.ndim < 2:
        raise ValueError(
            f"`classes` has shape {classes.shape}, but it must be [classes, examples, ...]. "
            "Group the examples by class, as `group(examples, labels)` does."
        )
    count, size, *shape = classes.shape
    examples = jnp.reshape(classes, (count * size, *shape))
    return Classes(examples, tuple(map(str, range(count))), (size,) * count)
