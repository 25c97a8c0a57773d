"""A task's support or query: `(x, y)`, or `(x, y, mask)` if it is padded."""

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree, describe
from metagrad.data import Mask


def unpacked(examples: PyTree) -> tuple[PyTree, PyTree, Mask | None]:
    """`x`, `y` and the mask, if there is one."""
    is_sequence = isinstance(examples, tuple | list)
    if is_sequence and len(examples) == 3 and isinstance(examples[2], Mask):
        return examples[0], examples[1], examples[2]
    if not is_sequence or len(examples) != 2:
        raise TypeError(
            f"A task's support and query must each be a pair, but one is "
            f"{jax.tree.structure(examples)}. Pass `(x, y)`, where each may be a tree, or "
            "`(x, y, data.Mask(rows))` if some rows are padding."
        )
    return examples[0], examples[1], None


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


def mean_of_rows(values: jax.Array, mask: Mask | None) -> jax.Array:
    """The mean over the real rows, or zero if there are none."""
    if mask is None:
        return jnp.mean(values)
    if jnp.shape(values)[:1] != mask.rows.shape:
        raise ValueError(
            f"`criterion` gave {describe(values)} for {len(mask.rows)} rows, of which some are "
            "padding. Return each row's loss, and not their mean."
        )
    each = values.reshape(len(values), -1).mean(1)
    return jnp.where(mask.rows, each, 0).sum() / jnp.maximum(1, mask.rows.sum()).astype(each.dtype)


def one_unless_lost(y: jax.Array, ways: int, mask: Mask | None) -> jax.Array:
    """NaN if a real row's label is none of the classes. `debug_nans` would stop at a literal."""
    is_sound = 1.0 - (((y < 0) | (y >= ways)) & rows_of(mask, len(y))).any()
    return is_sound / is_sound
