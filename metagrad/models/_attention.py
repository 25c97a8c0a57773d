"""Attention whose memory is linear in the length, at every order of derivative."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from metagrad._checks import PyTree
from metagrad._jaxpr.recompute import recomputed

QUERY_BLOCK = 128  # enough for fast products


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, without the scores of all pairs in memory.

    It attends from one block of queries at a time, under a checkpoint. The arguments and the answer
    are those of JAX's function, but for `implementation="cudnn"`, which has no second derivative.
    A `mask` or `bias` with an entry for every pair is itself quadratic, so prefer `is_causal`,
    `local_window_size` and the lengths.

    >>> x = jax.random.normal(jax.random.key(0), (1, 300, 2, 8))  # batch, length, heads, width
    >>> plain = jax.nn.dot_product_attention(x, x, x, is_causal=True)
    >>> bool(jnp.allclose(attention(x, x, x, is_causal=True), plain, atol=1e-5))
    True
    """
    if implementation not in (None, "xla"):
        raise ValueError(
            f"`implementation` is {implementation!r}, but only XLA's attention has the second "
            "derivative that a meta-gradient needs. Leave the argument out."
        )
    shared: dict[str, Any] = {
        "scale": scale,
        "key_value_seq_lengths": key_value_seq_lengths,
        "return_residual": return_residual,
    }

    def whole() -> Any:
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            bias,
            mask,
            is_causal=is_causal,
            query_seq_lengths=query_seq_lengths,
            local_window_size=local_window_size,
            **shared,
        )

    types = jax.eval_shape(whole)  # JAX checks the arguments, too
    queries, keys, bias, mask = jax.tree.map(_with_four_axes, (query, key, bias, mask))
    if queries.shape[1] <= QUERY_BLOCK:
        return whole()
    window = (local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size

    def block(rows: jax.Array, queries: jax.Array, bias: Any, mask: Any) -> Any:
        behind = (rows[:, None] - jnp.arange(keys.shape[1])[None])[None, None]
        allowed = [] if mask is None else [mask]
        allowed += [behind >= 0] if is_causal else []
        allowed += [] if window is None else [behind <= window[0], -behind <= window[1]]
        for other in allowed:
            mask = other if mask is None else mask & other
        lengths = None if query_seq_lengths is None else jnp.asarray(query_seq_lengths) - rows[0]
        return jax.nn.dot_product_attention(
            queries, key, value, bias, mask, query_seq_lengths=lengths, **shared
        )

    results = in_query_blocks(block, queries.shape[1], [(queries, 1), (bias, 2), (mask, 2)], 1)
    return jax.tree.map(lambda result, like: result.reshape(like.shape), results, types)


def in_query_blocks(
    attend: Callable[..., PyTree], length: int, operands: list[tuple[Any, int]], out_axis: int
) -> PyTree:
    """`attend(positions, *operands)` for each block of queries, joined along `out_axis`.

    Each operand comes with its axis of queries. One that is None or has a single row is shared.
    """
    count = -(-length // QUERY_BLOCK)
    positions = jnp.arange(length, dtype=jnp.int32)
    if count <= 1:
        return attend(positions, *(operand for operand, _ in operands))
    size = -(-length // count)

    def cut(array: Any, axis: int) -> jax.Array | None:
        if array is None or array.shape[axis] == 1:
            return None
        # Copies of the last query fill the last block, and are as finite as it is.
        spare = [(0, count * size - length if i == axis else 0) for i in range(array.ndim)]
        shape = (*array.shape[:axis], count, size, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, spare, "edge").reshape(shape), axis, 0)

    def block(own: list[jax.Array | None]) -> PyTree:
        pairs = zip(own[1:], operands, strict=True)
        return attend(own[0], *(whole if part is None else part for part, (whole, _) in pairs))

    def join(blocks: jax.Array) -> jax.Array:
        joined = lax.collapse(jnp.moveaxis(blocks, 0, out_axis), out_axis, out_axis + 2)
        return lax.slice_in_dim(joined, 0, length, axis=out_axis)

    parts = [cut(*operand) for operand in [(positions, 0), *operands]]
    return jax.tree.map(join, lax.map(recomputed(block, prevent_cse=False), parts))


def _with_four_axes(array: ArrayLike) -> jax.Array:
    return jnp.expand_dims(jnp.asarray(array), range(4 - jnp.ndim(array)))
