"""The problems that every side solves, as NumPy arrays, so that all start from the same numbers."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

# Adam's slope at a zero gradient is rate / eps. At the usual 1e-8, float32 rounding swamps the
# meta-gradient, and the sides could not be checked against each other. The time is the same.
ADAM_EPS = 1e-3


@dataclasses.dataclass(frozen=True)
class Workload:
    """One meta-gradient: of the query loss after `steps` steps, with respect to `params`.

    Attributes:
        kind: "tasks" adapts with SGD to each task's support set and averages the query losses.
            "run" is one Adam run over `data["order"]`, and also differentiates `data["weights"]`.
        network: A key of the model tables, and `options` its keyword arguments.
        forward_flops: The matmul and convolution arithmetic of the network on one example.
    """

    kind: str
    network: str
    params: Arrays
    data: Arrays
    steps: int
    rate: float
    forward_flops: float
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    mixed_mode: bool = False

    def flops(self, *, differentiated: bool) -> float:
        """The arithmetic with no recomputation: a gradient is 3 products, and its gradient 9."""
        if self.kind == "tasks":
            support, query = (np.prod(self.data[x].shape[:2]) for x in ("x", "query_x"))
        else:
            support, query = self.data["order"].shape[1], len(self.data["query_x"])
        passes = 3 * self.steps * support + query
        return float(self.forward_flops * passes * (3 if differentiated else 1))


class _Random:
    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def normal(self, *shape: int, fan_in: int = 1) -> np.ndarray:
        return (self._rng.normal(size=shape) / np.sqrt(fan_in)).astype(np.float32)

    def labels(self, classes: int, *shape: int) -> np.ndarray:
        return self._rng.integers(classes, size=shape, dtype=np.int32)

    def dense(self, *widths: int) -> Arrays:
        params = {}
        for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
            params[f"w{layer}"] = self.normal(fan_in, fan_out, fan_in=fan_in)
            params[f"b{layer}"] = self.normal(fan_out, fan_in=100)
        return params

    def episodes(self, tasks: int, support: int, query: int, *shape: int) -> Arrays:
        return {
            "x": self.normal(tasks, support, *shape),
            "y": self.labels(5, tasks, support),
            "query_x": self.normal(tasks, query, *shape),
            "query_y": self.labels(5, tasks, query),
        }

    def run(self, x: np.ndarray, y: np.ndarray, steps: int, batch: int, query: int) -> Arrays:
        return {
            "x": x[query:],
            "y": y[query:],
            "query_x": x[:query],
            "query_y": y[:query],
            "weights": np.ones(len(x) - query, np.float32),
            "order": self.labels(len(x) - query, steps, batch),
        }


def sinusoid(quick: bool) -> Workload:
    """MLP 1-40-40-1; 25 tasks of 10 shots; 5 SGD steps."""
    random, tasks = _Random(), 2 if quick else 25
    x, phase = 2 * random.normal(2, tasks, 10, 1), random.normal(tasks, 1, 1)
    y = np.sin(x + phase)
    data = {"x": x[0], "y": y[0], "query_x": x[1], "query_y": y[1]}
    return Workload("tasks", "mlp", random.dense(1, 40, 40, 1), data, 5, 0.01, 2 * 1680)


def _convolutional(
    quick: bool, *, side: int, depth: int, width: int, kernel: int, stride: int, first: bool
) -> Workload:
    random, blocks = _Random(), 2 if quick else 4
    width, tasks = (4, 2) if quick else (width, 8)
    data = random.episodes(tasks, 5, 25, *((depth, side, side) if first else (side, side, depth)))
    params, flops = {}, 0
    for block in range(blocks):
        shape = (width, depth, kernel, kernel) if first else (kernel, kernel, depth, width)
        params[f"filter{block}"] = random.normal(*shape, fan_in=kernel**2 * depth)
        params[f"scale{block}"] = np.ones(width, np.float32)
        params[f"shift{block}"] = np.zeros(width, np.float32)
        side = -(-side // stride)
        flops += 2 * side**2 * kernel**2 * depth * width
        side, depth = side // 2 if stride == 1 else side, width
    params |= random.dense(side**2 * width, 5)
    options = {"stride": stride, "channels_first": first}
    return Workload("tasks", "convnet", params, data, 5, 0.01, flops, options)


def conv(quick: bool) -> Workload:
    """4 x (3x3 conv 64, batch norm, ReLU, max pool) on 28x28; 8 tasks of 5 and 25; 5 SGD steps."""
    return _convolutional(quick, side=28, depth=1, width=64, kernel=3, stride=1, first=False)


def conv_strided(quick: bool) -> Workload:
    """`conv` with channels first, and stride 2 in place of pooling."""
    return _convolutional(quick, side=28, depth=1, width=64, kernel=3, stride=2, first=True)


def conv_colour(quick: bool) -> Workload:
    """`conv` with channels first, on 3x42x42 images, with 32 filters of 5x5."""
    return _convolutional(quick, side=42, depth=3, width=32, kernel=5, stride=1, first=True)


def lstm(quick: bool) -> Workload:
    """LSTM from 16 to 64 units over length 32; 8 tasks of 10; 5 SGD steps."""
    random, (tasks, length) = _Random(), (2, 3) if quick else (8, 32)
    params = {
        "input": random.normal(16, 256, fan_in=16),
        "recurrent": random.normal(64, 256, fan_in=64),
        "bias": np.zeros(256, np.float32),
        **random.dense(64, 5),
    }
    data = random.episodes(tasks, 10, 10, length, 16)
    return Workload("tasks", "lstm", params, data, 5, 0.1, 2 * length * 80 * 256)


def long(quick: bool, steps: int | None = None) -> Workload:
    """MLP 784-128-10; 400 Adam steps of 64; gradient to the start and 4,096 example weights."""
    random, examples = _Random(), (64 if quick else 4096) + 256
    x, y = random.normal(examples, 784), random.labels(10, examples)
    data = random.run(x, y, steps or (20 if quick else 400), 64, 256)
    params, options = random.dense(784, 128, 10), {"smooth": True}
    return Workload("run", "mlp", params, data, len(data["order"]), 1e-3, 2 * 101632, options)


def transformer(quick: bool) -> Workload:
    """8 scanned layers of width 128; 8 Adam steps of 4 x 256 tokens."""
    random, (layers, width, length, steps) = _Random(), (2, 16, 8, 2) if quick else (8, 128, 256, 8)
    params = {
        "embedding": random.normal(256, width),
        "position": random.normal(length, width),
        "qkv": random.normal(layers, width, 3 * width, fan_in=width),
        "mix": random.normal(layers, width, width, fan_in=width),
        "up": random.normal(layers, width, 4 * width, fan_in=width),
        "down": random.normal(layers, 4 * width, width, fan_in=4 * width),
        **random.dense(width, 256),
    }
    tokens = random.labels(256, 36, length + 1)
    data = random.run(tokens[:, :-1], tokens[:, 1:], steps, 4, 4)
    flops = 2 * length * width * (layers * (12 * width + 2 * length) + 256)
    return Workload("run", "transformer", params, data, steps, 1e-3, flops, mixed_mode=True)


def residual(quick: bool) -> Workload:
    """32 scanned residual blocks 64-256-64, each checkpointed; 4 Adam steps of 2,048."""
    random, (blocks, batch) = _Random(), (2, 8) if quick else (32, 2048)
    params = {
        "up": random.normal(blocks, 64, 256, fan_in=64),
        "down": random.normal(blocks, 256, 64, fan_in=256 * blocks),
        **random.dense(64, 10),
    }
    data = random.run(random.normal(2 * batch, 64), random.labels(10, 2 * batch), 4, batch, batch)
    flops = blocks * 4 * 64 * 256
    return Workload("run", "residual", params, data, 4, 1e-3, flops, mixed_mode=True)


WORKLOADS: dict[str, Callable[..., Workload]] = {
    make.__name__: make
    for make in (sinusoid, conv, conv_strided, conv_colour, lstm, long, transformer, residual)
}
