"""The same networks as PyTorch modules, on PyTorch's own layers and preferred layouts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.workloads import Workload


class Network(nn.Module):
    """Holds a workload's parameters under their own names, and applies its network to them."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.names = list(workload.params)
        self.options = workload.options
        self.apply_to = _NETWORKS[workload.network]
        for name, value in to_torch_layout(workload, workload.params).items():
            self.register_parameter(name, nn.Parameter(torch.tensor(value)))

    def forward(self, x: Tensor) -> Tensor:
        params = {name: getattr(self, name) for name in self.names}
        return self.apply_to(params, x, **self.options)


def _mlp(params: dict[str, Tensor], x: Tensor, *, smooth: bool = False) -> Tensor:
    layers = len(params) // 2
    for layer in range(layers):
        x = torch.addmm(params[f"b{layer}"], x, params[f"w{layer}"])
        if layer < layers - 1:
            x = x.tanh() if smooth else x.relu()
    return x


def _convnet(params: dict[str, Tensor], x: Tensor, *, stride: int, channels_first: bool) -> Tensor:
    for block in range(len(params) // 3):
        filters, scale, shift = (params[f"{p}{block}"] for p in ("filter", "scale", "shift"))
        x = functional.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        x = functional.batch_norm(x, None, None, scale, shift, training=True).relu()
        if stride == 1:
            x = functional.max_pool2d(x, 2)
    features = x if channels_first else x.permute(0, 2, 3, 1)
    return torch.addmm(params["b0"], features.flatten(1), params["w0"])


def _lstm(params: dict[str, Tensor], x: Tensor) -> Tensor:
    hidden = memory = x.new_zeros(len(x), len(params["recurrent"]))
    for projected in (x @ params["input"] + params["bias"]).unbind(1):
        gates = torch.addmm(projected, hidden, params["recurrent"])
        admit, keep, candidate, emit = gates.chunk(4, dim=-1)
        memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
        hidden = emit.sigmoid() * memory.tanh()
    return torch.addmm(params["b0"], hidden, params["w0"])


def _normalize(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-5)


def _transformer(params: dict[str, Tensor], tokens: Tensor) -> Tensor:
    x = functional.embedding(tokens, params["embedding"]) + params["position"]
    future = ~torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
    layers = (params[name].unbind() for name in ("qkv", "mix", "up", "down"))
    for qkv, mix, up, down in zip(*layers, strict=True):
        query, key, value = (_normalize(x) @ qkv).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        # PyTorch's fused attention has no second derivative.
        scores = (query / query.shape[-1] ** 0.5) @ key.mT
        attended = scores.masked_fill(future, -1e9).softmax(-1) @ value
        x = x + attended.transpose(1, 2).flatten(2) @ mix
        x = x + functional.gelu(_normalize(x) @ up, approximate="tanh") @ down
    return _normalize(x) @ params["w0"] + params["b0"]


def _residual(params: dict[str, Tensor], x: Tensor) -> Tensor:
    for up, down in zip(params["up"].unbind(), params["down"].unbind(), strict=True):
        x = torch.addmm(x, (x @ up).tanh(), down)
    return torch.addmm(params["b0"], x, params["w0"])


_NETWORKS: dict[str, Callable[..., Tensor]] = {
    network.__name__[1:]: network for network in (_mlp, _convnet, _lstm, _transformer, _residual)
}


def mean_loss(outputs: Tensor, targets: Tensor, weights: Any = None) -> Tensor:
    if targets.is_floating_point():
        return functional.mse_loss(outputs, targets)
    logits, labels = outputs.flatten(0, -2), targets.flatten()
    if weights is None:
        return functional.cross_entropy(logits, labels)
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return (weights[:, None] * losses.view(len(weights), -1)).mean()


def channels_first_axes(workload: Workload, name: str) -> tuple[int, ...] | None:
    """The transposition that takes an array of a channels-last workload to PyTorch's layout."""
    if workload.options.get("channels_first", True):
        return None
    if name.startswith("filter"):
        return (3, 2, 0, 1)
    return (0, 1, 4, 2, 3) if name in ("x", "query_x") else None


def to_torch_layout(workload: Workload, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: np.ascontiguousarray(value.transpose(axes)) if axes else value
        for name, value in arrays.items()
        for axes in [channels_first_axes(workload, name)]
    }
