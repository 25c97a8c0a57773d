"""Make a classifier's new head learn smoothly.

A pretrained encoder gives all texts nearly the same features. So the loss is far steeper along a
shift of all logits than along what tells the classes apart, and training swings to and fro. Setting
the logits' mean in closed form takes that direction away.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_OPEN_BIAS = 3.0  # about ten times the spread of a new layer's outputs
_ROWS_AT_ONCE = 16


def offset(logits: jax.Array, weights: jax.Array, counts: jax.Array) -> jax.Array:
    """A row that moves the weighted mean logits to the logarithms of the classes' shares."""
    return jnp.log((counts + 1) / (counts + 1).mean())[None] - mean(logits, weights)


def mean(logits: jax.Array, weights: jax.Array) -> jax.Array:
    """A row of the weighted means."""
    return weights[None] @ logits / total(weights)


def total(weights: jax.Array) -> jax.Array:
    """Never zero."""
    return weights.sum() + 1e-6


def last_layer(model: Any) -> tuple[str, Any]:
    """The name of the layer that gives the logits, and that layer."""
    return [pair for pair in model.named_modules() if hasattr(pair[1], "out_features")][-1]


def curvature(model: Any, inputs: dict[str, np.ndarray]) -> Callable[[int], float]:
    """By a batch's size, about how steep its loss is along the last layer's weights."""
    import torch

    layer, seen, count = last_layer(model)[1], [], len(inputs["input_ids"])
    with torch.no_grad(), layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        for part in np.array_split(np.arange(count), -(-count // _ROWS_AT_ONCE)):
            model(**{name: torch.tensor(np.asarray(x)[part]) for name, x in inputs.items()})
    features = torch.cat(seen).reshape(-1, layer.in_features).double().numpy()
    spreads = np.linalg.svd(features - features.mean(0), compute_uv=False) ** 2 / len(features)
    largest, total = spreads[0] / layer.out_features, spreads.sum()
    # The floor is for rows that are all alike. Rounding lets a run resume on another processor.
    floor = 1e-9 * (1e-9 + np.square(features).sum(1).mean())
    return lambda batch_size: float(f"{max(largest + total / batch_size / 2, floor):.1e}")


def shift(model: Any, by: jax.Array) -> None:
    """Add to the model's logits."""
    bias = last_layer(model)[1].bias
    bias.data = bias.data + bias.new_tensor(np.asarray(by)[0])


def open_relu(model: Any) -> None:
    """Start DistilBERT's head away from its ReLU's kink, whose crossings no derivative sees."""
    model.pre_classifier.bias.data += _OPEN_BIAS
    model.classifier.bias.data -= _OPEN_BIAS * model.classifier.weight.data.sum(1)
