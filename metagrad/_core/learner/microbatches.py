"""A loss over a batch, as the weighted mean of its losses over parts of that batch."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from metagrad._checks import PyTree, describe, leading_length
from metagrad._core.learner.losses import zero_if_empty
from metagrad._core.state import Context, Loss
from metagrad._debugging import is_transformed, quietly
from metagrad._jaxpr.arrays import is_sharded, row_shapes, varying_like
from metagrad._jaxpr.recompute import recomputed
from metagrad._rules.exact import trace_exact

LossOn: TypeAlias = Callable[[PyTree, Context], Loss]


def in_parts(loss: LossOn, batch: PyTree, ctx: Context, parts: int) -> Loss:
    """`loss(batch, ctx)` from a checkpointed scan, so any derivative stores one part's work."""
    size = _size_of(batch, parts)
    parts = min(parts, size)
    if parts <= 1:
        return zero_if_empty(trace_exact(loss, batch, ctx))(batch, ctx)
    length, longer = divmod(size, parts)
    sizes: list[int] = []
    results, state = [], ctx.model_state
    # As in `np.array_split`, the first parts get the spare examples.
    for count, rows in ((longer, length + 1), (parts - longer, length)):
        if count:
            stacked = jax.tree.map(functools.partial(_stack, sum(sizes), count, rows), batch)
            result = _scan(loss, stacked, len(sizes) + jnp.arange(count), ctx, state)
            state = state if result.model_state is None else result.model_state
            results.append(result.replace(model_state=None))
            sizes += [rows] * count
    last = None if result.model_state is None else state
    return _joined(results, sizes, last, lambda: jax.eval_shape(lambda: loss(batch, ctx).aux))


def in_parts_by_values(loss: LossOn, batch: PyTree, ctx: Context, parts: int) -> Loss:
    """The same in a Python loop."""
    if parts == 1 or (size := _size_of(batch, parts)) <= 1:
        return _zero_if_no_count(loss(batch, ctx))
    pieces, results, state = np.array_split(np.arange(size), min(parts, size)), [], ctx.model_state
    for number, rows in enumerate(pieces):
        key = None if ctx.key is None else jax.random.fold_in(ctx.key, number)
        own = ctx.replace(key=key, model_state=state)
        result = _zero_if_no_count(loss(jax.tree.map(operator.itemgetter(rows), batch), own))
        state = result.model_state if ctx.training and result.model_state is not None else state
        results.append(
            jax.tree.map(lambda x: jnp.asarray(x)[None], result.replace(model_state=None))
        )

    def whole() -> PyTree:
        with quietly():
            return loss(batch, ctx).aux

    return _joined(results, list(map(len, pieces)), state, whole)


def _zero_if_no_count(result: Loss) -> Loss:
    if result.count is None:
        return result
    empty = jnp.asarray(result.count) == 0
    if is_transformed(empty):
        return result.replace(value=jnp.where(empty, 0, result.value))
    return result.replace(value=jnp.zeros_like(result.value)) if empty else result


def _size_of(batch: PyTree, parts: int) -> int:
    try:
        return leading_length(batch, "batch", "example")
    except ValueError as error:
        error.add_note(f"`microbatches={parts}` cuts the leading axis of each array in the batch.")
        raise


def _joined(
    results: list[Loss], sizes: list[int], state: PyTree, whole_aux: Callable[[], PyTree]
) -> Loss:
    """From stacks of the parts' results."""
    has_axes = any(leaf.ndim > 1 for leaf in jax.tree.leaves(results[0].aux))
    whole = whole_aux() if has_axes else row_shapes(results[0].aux)
    shares: Any = np.array(sizes) / sum(sizes)
    total = None
    if results[0].count is not None:
        counts = jnp.concatenate([jnp.asarray(x.count) for x in results])
        shares = counts / jnp.where((total := counts.sum()) == 0, 1, total)
    return Loss(
        _mean(shares, jnp.concatenate([result.value for result in results])),
        count=total,
        model_state=state,
        aux=jax.tree.map(functools.partial(_join, shares), whole, *(x.aux for x in results)),
    )


def _stack(start: int, count: int, rows: int, leaf: jax.Array) -> jax.Array:
    leaf = jnp.asarray(leaf)
    spec = PartitionSpec(None, *jax.typeof(leaf).sharding.spec) if is_sharded(leaf) else None
    kept = leaf[start : start + count * rows]
    return lax.reshape(kept, (count, rows, *leaf.shape[1:]), out_sharding=spec)


def _scan(loss: LossOn, stacked: PyTree, numbers: jax.Array, ctx: Context, state: PyTree) -> Loss:
    """The stacked values and `aux` of parts of one size, and the last `model_state`."""

    def on_part(state: PyTree, part: PyTree, number: jax.Array) -> Loss:
        key = None if ctx.key is None else jax.random.fold_in(ctx.key, number)
        return loss(part, ctx.replace(key=key, model_state=state))

    program = zero_if_empty(trace_exact(on_part, state, *row_shapes((stacked, numbers))))
    is_carried = ctx.training and program.outputs.model_state is not None

    def body(carried: PyTree, row: PyTree) -> tuple[PyTree, Loss]:
        result = program(carried if is_carried else state, *row)
        return result.model_state if is_carried else None, result.replace(model_state=None)

    start = jax.tree.map(varying_like, state, program.outputs.model_state) if is_carried else None
    last, results = lax.scan(recomputed(body, prevent_cse=False), start, (stacked, numbers))
    return results.replace(model_state=last)


def _join(shares: ArrayLike, whole: jax.ShapeDtypeStruct, *stacks: jax.Array) -> jax.Array:
    """One leaf of `aux`, shaped as for the whole batch, from its stacked values for the parts."""
    grown = [axis for axis, n in enumerate(stacks[0].shape[1:]) if n != whole.shape[axis]]
    if not grown:
        values = jnp.concatenate(stacks)
        if jnp.issubdtype(values.dtype, jnp.inexact):
            return _mean(shares, values)
        return values.any(0) if values.dtype == bool else values.sum(0, values.dtype)
    axis = grown[0]
    rows = [lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2) for stack in stacks]
    if len(grown) > 1 or sum(x.shape[axis] for x in rows) != whole.shape[axis]:
        raise ValueError(
            f"The loss's `aux` holds {describe(whole)}, which cannot be put together from parts "
            "of the batch. With `microbatches`, return values that have at most one axis of "
            "examples."
        )
    return jnp.concatenate(rows, axis)


def _mean(shares: ArrayLike, values: jax.Array) -> jax.Array:
    wide = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    weights = jnp.asarray(shares, wide.dtype).reshape(-1, *[1] * (values.ndim - 1))
    if isinstance(shares, jax.Array):  # from counts, of which some may be zero
        wide = jnp.where(weights == 0, 0, wide)
    return (weights * wide).sum(0).astype(values.dtype)
