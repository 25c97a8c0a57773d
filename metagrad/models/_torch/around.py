"""Export what lies around some layers. An export is slow for each weight, so theirs are hidden."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from metagrad.models._torch import export

_TYPE_READERS = [getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device")]


def graph_of(
    module: nn.Module,
    layers: list[nn.Module],
    run: Callable[..., Any],
    inputs: list[torch.Tensor],
    start_again: Callable[[], None],
) -> export.Graph:
    """As `export.graph_of`. If `run` computes with a layer's weight after all, it runs twice."""
    held = {x: x._parameters for layer in layers for x in layer.modules()}
    names = {id(x): name for name, x in module.named_parameters()}
    module.requires_grad_()

    def show(is_shown: bool) -> None:
        for layer, parameters in held.items():
            vars(layer)["_parameters"] = parameters if is_shown else {}

    def with_weights(*args: Any) -> Any:
        show(True)
        try:
            with _Unread({id(x) for own in held.values() for x in own.values() if x is not None}):
                return run(*args)
        finally:
            show(False)

    try:
        show(False)
        if all(names[id(x)] == name for name, x in module.named_parameters()):  # none is tied
            with contextlib.suppress(_WeightIsRead):
                return export.graph_of(module, with_weights, inputs)
    finally:
        show(True)
    start_again()
    return export.graph_of(module, run, inputs)


class _WeightIsRead(TypeError):
    pass


class _Unread(TorchFunctionMode):
    """Raises if these tensors are computed with. Their shapes and dtypes may be read."""

    def __init__(self, ids: set[int]) -> None:
        super().__init__()
        self._ids = ids

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_given = any(id(x) in self._ids for x in jax.tree.leaves((args, kwargs)))
        if is_given and func not in _TYPE_READERS:
            raise _WeightIsRead
        return func(*args, **(kwargs or {}))
