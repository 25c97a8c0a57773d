"""The networks in plain JAX, written as a user would: nothing here knows of metagrad."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

Array = jax.Array
Params = dict[str, Array]


def mlp(params: Params, x: Array, *, smooth: bool = False) -> Array:
    layers = len(params) // 2
    for layer in range(layers - 1):
        x = (jnp.tanh if smooth else jax.nn.relu)(x @ params[f"w{layer}"] + params[f"b{layer}"])
    return x @ params[f"w{layers - 1}"] + params[f"b{layers - 1}"]


def convnet(params: Params, x: Array, *, stride: int, channels_first: bool) -> Array:
    layout = ("NCHW", "OIHW", "NCHW") if channels_first else ("NHWC", "HWIO", "NHWC")
    axes, window = ((0, 2, 3), (1, 1, 2, 2)) if channels_first else ((0, 1, 2), (1, 2, 2, 1))
    for block in range(len(params) // 3):
        filters = params[f"filter{block}"]
        padding = [(filters.shape[2 if channels_first else 0] // 2,) * 2] * 2
        x = lax.conv_general_dilated(x, filters, (stride, stride), padding, None, None, layout)
        x = (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)
        scale, shift = (jnp.expand_dims(params[f"{p}{block}"], axes) for p in ("scale", "shift"))
        x = jax.nn.relu(x * scale + shift)
        if stride == 1:
            x = lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
    return x.reshape(len(x), -1) @ params["w0"] + params["b0"]


def lstm(params: Params, x: Array) -> Array:
    def cell(state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], None]:
        hidden, memory = state
        gates = x @ params["input"] + hidden @ params["recurrent"] + params["bias"]
        admit, keep, candidate, emit = jnp.split(gates, 4, axis=-1)
        memory = jax.nn.sigmoid(keep) * memory + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        return (jax.nn.sigmoid(emit) * jnp.tanh(memory), memory), None

    zeros = jnp.zeros((len(x), len(params["recurrent"])))
    (hidden, _), _ = lax.scan(cell, (zeros, zeros), x.swapaxes(0, 1))
    return hidden @ params["w0"] + params["b0"]


def _normalize(x: Array) -> Array:
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-5)


def transformer(params: Params, tokens: Array, *, checkpoint_blocks: bool = False) -> Array:
    def block(x: Array, layer: Params) -> tuple[Array, None]:
        qkv = (_normalize(x) @ layer["qkv"]).reshape(*x.shape[:2], 3, 4, -1)
        query, key, value = qkv.transpose(2, 0, 3, 1, 4)
        scores = query @ key.mT / query.shape[-1] ** 0.5
        causal = jnp.tri(x.shape[1], dtype=bool)
        attended = jax.nn.softmax(jnp.where(causal, scores, -1e9)) @ value
        x += attended.swapaxes(1, 2).reshape(x.shape) @ layer["mix"]
        return x + jax.nn.gelu(_normalize(x) @ layer["up"]) @ layer["down"], None

    layers = {name: params[name] for name in ("qkv", "mix", "up", "down")}
    x = params["embedding"][tokens] + params["position"]
    x, _ = lax.scan(jax.checkpoint(block) if checkpoint_blocks else block, x, layers)
    return _normalize(x) @ params["w0"] + params["b0"]


def residual(params: Params, x: Array) -> Array:
    @jax.checkpoint
    def block(x: Array, layer: tuple[Array, Array]) -> tuple[Array, None]:
        return x + jnp.tanh(x @ layer[0]) @ layer[1], None

    x, _ = lax.scan(block, x, (params["up"], params["down"]))
    return x @ params["w0"] + params["b0"]


NETWORKS: dict[str, Callable[..., Array]] = {
    network.__name__: network for network in (mlp, convnet, lstm, transformer, residual)
}


def mean_loss(outputs: Array, targets: Array, weights: Any = 1.0) -> Array:
    """Squared error for float targets and cross-entropy for labels, weighted per example."""
    if jnp.issubdtype(targets.dtype, jnp.floating):
        losses = (outputs - targets) ** 2
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(outputs, targets)
    return (weights * losses.reshape(len(losses), -1).mean(1)).mean()
