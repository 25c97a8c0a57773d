"""ATen's operations that may draw numbers. Each first takes `key()` and the type of its result."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from metagrad.models._attention import in_query_blocks
from metagrad.models._torch.elementwise import Table

Key: TypeAlias = Callable[[], jax.Array]


def _native_dropout(key: Key, like: Any, x: jax.Array, rate: float, training: Any) -> Any:
    if training is False or not rate:
        return x, jnp.ones(x.shape, bool)
    # On a CPU, the masks of JAX's default generator take 40% of a transformer's training step.
    fast = jax.random.wrap_key_data(jax.random.bits(key(), (2,), jnp.uint32), impl="philox4x32")
    kept = jax.random.bernoulli(fast, 1 - rate, x.shape)
    return jnp.where(kept, x / ((1 - rate) or 1), 0), kept


def _attention(
    key: Key,
    like: Any,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> jax.Array:
    """As `models.attention`, but with dropout, and with a softmax as wide as its operands."""
    if enable_gqa:
        keys, values = (x.repeat(queries.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    wide = jnp.promote_types(queries.dtype, jnp.float32)

    def attend(rows: jax.Array, queries: jax.Array, mask: Any) -> jax.Array:
        scores = scale * jnp.einsum("...qd,...kd->...qk", queries, keys).astype(wide)
        if mask is not None:
            scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
        if is_causal:
            scores = jnp.where(rows[:, None] >= jnp.arange(keys.shape[-2]), scores, -jnp.inf)
        # A query that may see nothing gets zeros.
        top = lax.stop_gradient(scores.max(-1, keepdims=True))
        shares = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
        shares /= jnp.where(top == -jnp.inf, 1, shares.sum(-1, keepdims=True))
        shares, _ = _native_dropout(
            lambda: jax.random.fold_in(key(), rows[0]), like, shares, dropout_p, True
        )
        return shares.astype(values.dtype) @ values

    mask = None if attn_mask is None else jnp.atleast_2d(attn_mask)
    operands = [(queries, queries.ndim - 2), (mask, 0 if mask is None else mask.ndim - 2)]
    return in_query_blocks(attend, queries.shape[-2], operands, like.ndim - 2)


def _bernoulli(key: Key, like: Any, x: jax.Array, chance: Any = None) -> jax.Array:
    return jax.random.bernoulli(key(), x if chance is None else chance, like.shape)


def _uniform(key: Key, like: Any, _: Any, low: float = 0, high: float = 1) -> jax.Array:
    return jax.random.uniform(key(), like.shape, like.dtype, low, high)


def _normal(key: Key, like: Any, _: Any, mean: float = 0, spread: float = 1) -> jax.Array:
    return mean + spread * jax.random.normal(key(), like.shape, like.dtype)


def _whole(key: Key, like: Any, *args: Any) -> jax.Array:
    low, high = [0, *(x for x in args if isinstance(x, int))][-2:]
    return jax.random.randint(key(), like.shape, low, high)


OPERATIONS: Table = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("normal_functional", "randn", "randn_like"), _normal),
    **dict.fromkeys(("randint", "randint_like"), _whole),
    "bernoulli": _bernoulli,
    "dropout": lambda *args: _native_dropout(*args)[0],
    "native_dropout": _native_dropout,
    "randperm": lambda key, like, count: jax.random.permutation(key(), count),
    "scaled_dot_product_attention": _attention,
}
