"""A task's support or query: `(x, y)`, or `(x, y, mask)` if it is padded."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, describe, leading_length
from metagrad._debugging import is_transformed
from metagrad._jaxpr.arrays import is_stepping
from metagrad._jaxpr.padding import on_first_rows
from metagrad.data import Mask


def unpacked(examples: PyTree) -> tuple[PyTree, PyTree, Mask | None]:
    """As `real_first`. Under `jax.disable_jit`, the user's code gets no padding at all."""
    x, y, mask = real_first(examples)
    if mask is None or not is_stepping() or is_transformed(mask.rows):
        return x, y, mask
    count = max(1, int(mask.rows.sum()))
    x, y, rows = jax.tree.map(lambda leaf: leaf[:count], (x, y, mask.rows))
    return x, y, mask.replace(rows=rows)


def real_first(examples: PyTree) -> tuple[PyTree, PyTree, Mask | None]:
    """`x`, `y` and the mask, if there is one. After the real rows come copies of the first."""
    is_sequence = isinstance(examples, tuple | list)
    if is_sequence and len(examples) == 3 and isinstance(examples[2], Mask):
        x, y, mask = examples
        is_real, count = jnp.asarray(mask.rows, bool), leading_length((x, y), "the task", "example")
        if is_real.shape != (count,):
            raise ValueError(
                f"A mask is {describe(is_real)}. Pass a bool for each of {count} rows."
            )
        order = jnp.argsort(~is_real, stable=True)
        sources = jnp.where(is_real[order], order, order[0])
        x, y = jax.tree.map(lambda leaf: jnp.asarray(leaf)[sources], (x, y))
        return x, y, mask.replace(rows=is_real[order])
    if not is_sequence or len(examples) != 2:
        raise TypeError(
            f"A task's support and query must each be a pair, but one is "
            f"{jax.tree.structure(examples)}. Pass `(x, y)`, where each may be a tree, or "
            "`(x, y, data.Mask(rows))` if some rows are padding."
        )
    return examples[0], examples[1], None


def on_real_rows(fn: Callable[[PyTree], PyTree], rows: PyTree, mask: Mask | None) -> PyTree:
    """`fn(rows)` for rows from `unpacked`, with no padding in a batch's statistics."""
    if mask is None or (not is_transformed(mask.rows) and np.all(mask.rows)):
        return fn(rows)
    return on_first_rows(fn, rows, mask.rows.sum())


def rows_of(mask: Mask | None, count: int) -> jax.Array:
    """Which of so many rows are real."""
    return jnp.ones(count, bool) if mask is None else jnp.asarray(mask.rows, bool)


def among_classes(outputs: PyTree, mask: Mask | None) -> PyTree:
    """The logits, with -inf for the classes that the task does not have."""
    if mask is None or mask.classes is None:
        return outputs
    if outputs.shape[-1:] != mask.classes.shape:
        raise ValueError(
            f"The model gives {describe(outputs)}, but the tasks have up to {len(mask.classes)} "
            "ways. Give it an output for each."
        )
    return jnp.where(jnp.broadcast_to(mask.classes, outputs.shape), outputs, -jnp.inf)


def one_unless_lost(y: jax.Array, ways: int, mask: Mask | None) -> jax.Array:
    """NaN if a real row's label is none of the classes. `debug_nans` would stop at a literal."""
    is_sound = 1.0 - (((y < 0) | (y >= ways)) & rows_of(mask, len(y))).any()
    return is_sound / is_sound
