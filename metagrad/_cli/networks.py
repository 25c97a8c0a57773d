"""The networks that the commands train, as plain functions of their parameters."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import lax

_GLOROT = jax.nn.initializers.glorot_uniform()


def init_layers(
    key: jax.Array,
    widths: list[int],
    *,
    window: tuple[int, ...] = (),
    draw: Callable[..., jax.Array] = _GLOROT,
) -> ArrayTree:
    """A kernel and a bias per layer. With a `window`, all but the last are convolutions."""
    *hidden, last = itertools.pairwise(widths)
    shapes = [*((*window, *shape) for shape in hidden), last]
    *body, head = (
        {"kernel": draw(key, shape), "bias": jnp.zeros(shape[-1])}
        for key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    )
    return {"body": body, "head": head}


def mlp(params: ArrayTree, x: jax.Array) -> jax.Array:
    """Dense layers with ReLU between them."""
    for layer in params["body"]:
        x = jax.nn.relu(_dense(layer, x))
    return _dense(params["head"], x)


def convolutional(params: ArrayTree, x: jax.Array, known: int | None = None) -> jax.Array:
    """Blocks of strided convolution, batch norm and ReLU, then a mean and a dense layer."""
    for layer in params["body"]:
        x = lax.conv_general_dilated(
            x, layer["kernel"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = _normalise_and_rectify(x, layer["bias"], known)
    return _dense(params["head"], x.mean(axis=(1, 2)))


def fully_connected(params: ArrayTree, x: jax.Array, known: int | None = None) -> jax.Array:
    """Blocks of dense layer, batch norm and ReLU, then a dense layer."""
    x = lax.collapse(x, 1)
    for layer in params["body"]:
        x = _normalise_and_rectify(x @ layer["kernel"], layer["bias"], known)
    return _dense(params["head"], x)


def is_norm(path: str) -> bool:
    """Whether a leaf of a classifier belongs to a batch norm."""
    return path.startswith("body") and path.endswith("bias")


def _dense(layer: ArrayTree, x: jax.Array) -> jax.Array:
    return x @ layer["kernel"] + layer["bias"][None]


def _normalise_and_rectify(x: jax.Array, bias: jax.Array, known: int | None) -> jax.Array:
    """Batch norm with the statistics of the first `known` rows, or as in the paper of all rows."""
    batch_axes = tuple(range(x.ndim - 1))

    def mean(values: jax.Array) -> jax.Array:
        return (values if known is None else values[:known]).mean(batch_axes, keepdims=True)

    x = x - mean(x)
    x = x * lax.rsqrt(mean(jnp.square(x)) + 1e-3)
    return jax.nn.relu(x + jnp.expand_dims(bias, batch_axes))


CLASSIFIERS = {"fc": fully_connected, "conv": convolutional}
