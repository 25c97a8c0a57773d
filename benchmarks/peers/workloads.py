"""The problems that every side solves, as NumPy arrays, so that all start from the same numbers."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

Arrays = dict[str, np.ndarray]
Size = Literal["quick", "usual", "large"]  # the last fills an accelerator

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


def _by(size: Size, quick: Any, usual: Any, large: Any) -> Any:
    return {"quick": quick, "usual": usual, "large": large}[size]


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


def sinusoid(size: Size) -> Workload:
    """MLP 1-40-40-1; 25 tasks of 10 shots; 5 SGD steps."""
    random, tasks = _Random(), _by(size, 2, 25, 1024)
    x, phase = 2 * random.normal(2, tasks, 10, 1), random.normal(tasks, 1, 1)
    y = np.sin(x + phase)
    data = {"x": x[0], "y": y[0], "query_x": x[1], "query_y": y[1]}
    return Workload("tasks", "mlp", random.dense(1, 40, 40, 1), data, 5, 0.01, 2 * 1680)


def _convolutional(
    size: Size, *, side: int, depth: int, width: int, kernel: int, stride: int, first: bool
) -> Workload:
    random = _Random()
    blocks, width, *episodes = _by(
        size, (2, 4, 2, 5, 25), (4, width, 8, 5, 25), (4, width, 32, 25, 75)
    )
    data = random.episodes(*episodes, *((depth, side, side) if first else (side, side, depth)))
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


def conv(size: Size) -> Workload:
    """4 x (3x3 conv 64, batch norm, ReLU, max pool) on 28x28; 8 tasks of 5 and 25; 5 SGD steps."""
    return _convolutional(size, side=28, depth=1, width=64, kernel=3, stride=1, first=False)


def conv_strided(size: Size) -> Workload:
    """`conv` with channels first, and stride 2 in place of pooling."""
    return _convolutional(size, side=28, depth=1, width=64, kernel=3, stride=2, first=True)


def conv_colour(size: Size) -> Workload:
    """`conv` with channels first, on 3x42x42 images, with 32 filters of 5x5."""
    return _convolutional(size, side=42, depth=3, width=32, kernel=5, stride=1, first=True)


def lstm(size: Size) -> Workload:
    """LSTM from 16 to 64 units over length 32; 8 tasks of 10; 5 SGD steps."""
    random = _Random()
    tasks, shots, length, units = _by(size, (2, 10, 3, 64), (8, 10, 32, 64), (32, 64, 32, 256))
    params = {
        "input": random.normal(16, 4 * units, fan_in=16),
        "recurrent": random.normal(units, 4 * units, fan_in=units),
        "bias": np.zeros(4 * units, np.float32),
        **random.dense(units, 5),
    }
    data = random.episodes(tasks, shots, shots, length, 16)
    return Workload("tasks", "lstm", params, data, 5, 0.1, 8 * length * (16 + units) * units)


def long(size: Size, steps: int | None = None) -> Workload:
    """MLP 784-128-10; 400 Adam steps of 64; gradient to the start and 4,096 example weights."""
    random, examples = _Random(), _by(size, 64, 4096, 16_384) + 256
    usual_steps, batch, units = _by(size, (20, 64, 128), (400, 64, 128), (400, 1024, 2048))
    x, y = random.normal(examples, 784), random.labels(10, examples)
    data = random.run(x, y, steps or usual_steps, batch, 256)
    params, options = random.dense(784, units, 10), {"smooth": True}
    return Workload("run", "mlp", params, data, len(data["order"]), 1e-3, 2 * 794 * units, options)


def transformer(size: Size) -> Workload:
    """8 scanned layers of width 128; 8 Adam steps of 4 x 256 tokens."""
    random = _Random()
    layers, width, length, steps = _by(size, (2, 16, 8, 2), (8, 128, 256, 8), (8, 512, 1024, 8))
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


def residual(size: Size) -> Workload:
    """32 scanned residual blocks 64-256-64, each checkpointed; 4 Adam steps of 2,048."""
    random, (blocks, batch) = _Random(), _by(size, (2, 8), (32, 2048), (32, 32_768))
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
