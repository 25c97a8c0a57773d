"""PyTorch modules, those of Hugging Face among them."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from metagrad._checks import PyTree
from metagrad._core.state import Context
from metagrad._phases import announce
from metagrad.models._adapter import Call, Role, mode_flags
from metagrad.models._layout import PARAMS, STATE, Layout, Name
from metagrad.models._torch import blocks, export, interpreter, tensors

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class TorchAdapter:
    """Each buffer is state. The module is exported once for each mode and shape of input."""

    def __init__(self, module: nn.Module, variables: Any, transductive: bool) -> None:
        if variables is not None:
            raise TypeError("A PyTorch module holds its own variables. Write `split(module)`.")
        found = tensors.named_tensors(module)
        if lazy := [name for name, tensor in found.items() if nn.parameter.is_lazy(tensor)]:
            raise ValueError(f"{lazy[0]} has no shape yet. Call the module once before `split`.")
        self._transductive = transductive
        self._names: dict[str, Name] = {
            name: (PARAMS if isinstance(tensor, nn.Parameter) else STATE, *name.split("."))
            for name, tensor in found.items()
        }
        self.layout = Layout(list(map(tensors.to_jax, found.values())), self._names.values())
        self.frozen = frozenset(
            name[1:]
            for name, tensor in zip(self._names.values(), found.values(), strict=True)
            if name[0] == PARAMS and not tensor.requires_grad
        )
        # Memory that is never written is never taken.
        self._skeleton = tensors.copy_with(module, lambda _, x: torch.empty(x.shape, dtype=x.dtype))
        self.stacks_layers = blocks.has_like_layers(module)
        self._exported = functools.lru_cache(maxsize=16)(self._export)

    def role(self, path: Name) -> Role:
        layer = self._skeleton.get_submodule(".".join(path[:-1]))
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            return Role.TABLE
        is_gpt2_style = type(layer).__name__ == "Conv1D"
        inputs_first = is_gpt2_style or isinstance(layer, _TRANSPOSED)
        return Role.INPUTS_FIRST if inputs_first else Role.OUTPUTS_FIRST

    def apply(self, params: PyTree, ctx: Context, call: Call) -> tuple[Any, PyTree]:
        values = dict(zip(self._names, self.layout.fill(params, ctx.model_state), strict=True))
        leaves, structure = jax.tree.flatten((call.args, call.kwargs))
        leaves = list(map(_as_array, leaves))
        inputs = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        graph = self._exported(
            call.method,
            structure,
            tuple(map(_summary, leaves)),
            tuple(value.dtype for value in values.values()),
            ctx.training,
            _values_read_by(call.method),
        )
        output, changed = interpreter.run(graph, values, inputs, ctx.key)
        after: Any = {self._names[name]: value for name, value in (values | changed).items()}
        return output, self.layout.read_state(after)

    def merge(self, params: PyTree, model_state: PyTree) -> nn.Module:
        values = dict(zip(self._names, self.layout.fill(params, model_state), strict=True))
        return tensors.copy_with(
            self._skeleton,
            lambda name, old: tensors.to_torch(values[name], _dtype(old, values[name].dtype)),
        )

    def _export(
        self, method: Any, structure: Any, summaries: Any, dtypes: Any, training: bool, _: Hashable
    ) -> export.Graph:
        announce(f"Exporting {type(self._skeleton).__name__} from PyTorch")
        dtype_of = dict(zip(self._names, dtypes, strict=True))
        module = tensors.copy_with(
            self._skeleton, lambda name, x: torch.empty(x.shape, dtype=_dtype(x, dtype_of[name]))
        )
        held = [layer for layer in module.modules() if module.training and not layer.training]
        module.train(training)
        for layer in held:  # such as a frozen batch norm
            layer.eval()
        for layer in module.modules():
            if self._transductive and isinstance(layer, _BATCH_NORMS):
                layer.train()
            # Neither of these changes what a Hugging Face model computes.
            if getattr(getattr(layer, "config", None), "use_cache", False):
                layer.config.use_cache = False  # type: ignore[union-attr]
            if getattr(layer, "gradient_checkpointing", False) is True:
                layer.gradient_checkpointing = False  # type: ignore[assignment]

        def run(module: nn.Module, *inputs: torch.Tensor) -> Any:
            given = iter(inputs)
            leaves = [next(given) if kind is jax.Array else value for kind, value in summaries]
            call = Call(method or "forward", *jax.tree.unflatten(structure, leaves))
            call = call.offer(module, **mode_flags(training))
            return dataclasses.replace(call, method=method)(module)  # `__call__` runs the hooks

        types = [x for kind, x in summaries if kind is jax.Array]
        examples = [torch.zeros(x.shape, dtype=tensors.torch_dtype(x.dtype)) for x in types]
        return blocks.graph_of(module, run, examples)


def _values_read_by(method: Any) -> Hashable:
    """An export holds the numbers and tensors that a user's function read at the time."""
    if not inspect.isfunction(method):
        return None
    found = inspect.getclosurevars(method)
    leaves = jax.tree.leaves([*found.nonlocals.values(), *found.globals.values()])
    arrays = (x.detach().double().cpu() if isinstance(x, torch.Tensor) else x for x in leaves)
    kinds = int, float, str, np.ndarray, np.generic, torch.Tensor
    return tuple(hash(np.asarray(x).tobytes()) for x in arrays if isinstance(x, kinds))


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return tensors.to_jax(leaf)
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _summary(leaf: Any) -> tuple[type, Hashable]:
    if isinstance(leaf, jax.Array):
        return jax.Array, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return type(leaf), leaf


def _dtype(old: torch.Tensor, given: Any) -> torch.dtype:
    return tensors.torch_dtype(given) if old.is_floating_point() else old.dtype
