"""PyTorch modules, those of Hugging Face among them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from metagrad._checks import PyTree, path_name
from metagrad._core.state import Context
from metagrad._jaxpr.memory import return_freed_memory
from metagrad._phases import announce, tell
from metagrad.models._adapter import Call, Role, mode_flags
from metagrad.models._layout import PARAMS, STATE, Layout, Name
from metagrad.models._torch import (
    blocks,
    export,
    hugging_face,
    interpreter,
    parity,
    samples,
    tensors,
)

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class _InOrder(dict[Any, Any]):
    """A dict that JAX does not sort, and gives back as a plain one."""


jax.tree_util.register_pytree_with_keys(
    _InOrder,
    lambda x: ([(jax.tree_util.DictKey(key), value) for key, value in x.items()], tuple(x)),
    lambda keys, values: dict(zip(keys, values, strict=True)),  # type: ignore[arg-type, return-value]
)


@dataclasses.dataclass(frozen=True)
class _Use:
    """A call, with a type in place of each array."""

    method: Any
    structure: Any
    summaries: tuple[tuple[type, Any], ...]
    training: bool

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [x for kind, x in self.summaries if kind is jax.Array]

    def __call__(self, module: nn.Module, *inputs: torch.Tensor, reorders: bool = False) -> Any:
        given = iter(inputs)
        leaves = [next(given) if kind is jax.Array else value for kind, value in self.summaries]
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        if reorders:
            args, values = _in_order((args, list(kwargs.values())), -1)
            kwargs = dict(zip(kwargs, values, strict=True))
        call = Call(self.method or "forward", args, kwargs)
        call = call.offer(module, **mode_flags(self.training))
        return dataclasses.replace(call, method=self.method)(module)  # `__call__` runs the hooks


class TorchAdapter:
    """Each buffer is state. The module is exported once for each mode and shape of input."""

    def __init__(self, module: nn.Module, variables: Any, transductive: bool) -> None:
        if variables is not None:
            raise TypeError("A PyTorch module holds its own variables. Write `split(module)`.")
        found = tensors.named_tensors(module)
        if lazy := [name for name, tensor in found.items() if nn.parameter.is_lazy(tensor)]:
            raise ValueError(f"{lazy[0]} has no shape yet. Call the module once before `split`.")
        if hooked := [name for name, x in found.items() if _has_hooks(x)]:
            raise TypeError(
                f"{hooked[0]} has a hook on its gradient, which JAX would leave out. Remove it, "
                "and do the same in the optimizer or with `hooks.map_grad`."
            )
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
        self._samples = {name: samples.sample_of(x) for name, x in found.items()}
        self._compared: set[Hashable] = set()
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
        named, structure = jax.tree.flatten_with_path(_in_order((call.args, call.kwargs)))
        leaves = [_as_array(leaf) for _, leaf in named]
        inputs = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
        use = _Use(call.method, structure, tuple(map(_summary, leaves)), ctx.training)
        dtypes = tuple(value.dtype for value in values.values())
        graph = self._exported(use, dtypes, _values_read_by(call.method))
        output, changed = interpreter.run(graph, values, inputs, ctx.key)
        dicts = _sorted_dicts((call.args, list(call.kwargs.values())))
        options = tuple(x for x in use.summaries if x[0] is not jax.Array)
        method = getattr(call.method, "__code__", call.method)
        mode = method, ctx.training, structure, options, dicts
        if mode not in self._compared:
            names = [path_name(p) for (p, _), x in zip(named, leaves, strict=True) if _is_array(x)]
            self._compare(use, dtypes, names, graph, may_be_reordered=bool(dicts))
            self._compared.add(mode)
            return_freed_memory()
        after: Any = {self._names[name]: value for name, value in (values | changed).items()}
        return output, self.layout.read_state(after)

    def merge(self, params: PyTree, model_state: PyTree) -> nn.Module:
        values = dict(zip(self._names, self.layout.fill(params, model_state), strict=True))
        return tensors.copy_with(
            self._skeleton,
            lambda name, old: tensors.to_torch(values[name], _dtype(old, values[name].dtype)),
        )

    def blank(self) -> nn.Module:
        """A copy of the module, whose tensors are not filled in."""
        return tensors.copy_with(self._skeleton, lambda _, x: torch.empty_like(x))

    def _export(self, use: _Use, dtypes: Any, _: Hashable) -> export.Graph:
        announce(f"Exporting {type(self._skeleton).__name__} from PyTorch")
        module = self._module(use, dtypes, lambda _, x, dtype: torch.empty(x.shape, dtype=dtype))
        examples = [torch.zeros(x.shape, dtype=tensors.torch_dtype(x.dtype)) for x in use.types]
        return blocks.graph_of(module, use, examples)

    def _module(self, use: _Use, dtypes: Any, make: Callable[..., torch.Tensor]) -> nn.Module:
        """A copy in the call's mode, with `make(name, tensor, dtype)` for each tensor."""
        dtype_of = dict(zip(self._names, dtypes, strict=True))
        module = tensors.copy_with(
            self._skeleton, lambda name, x: make(name, x, _dtype(x, dtype_of[name]))
        )
        in_training = hugging_face.unwrapped(module).training
        held = [layer for layer in module.modules() if in_training and not layer.training]
        module.train(use.training)
        for layer in held:  # such as a frozen batch norm
            layer.eval()
        for layer in module.modules():
            if self._transductive and isinstance(layer, _BATCH_NORMS):
                layer.train()
        hugging_face.make_exportable(module)
        return module

    def _compare(
        self, use: _Use, dtypes: Any, names: list[str], graph: Any, *, may_be_reordered: bool
    ) -> None:
        """Refuse a call that differs from PyTorch's on two small inputs."""
        announce(f"Comparing {type(self._skeleton).__name__} with PyTorch")
        own = [*dtypes, *(x.dtype for x in use.types)]
        is_rough = any(jnp.issubdtype(x, jnp.floating) and x.itemsize < 4 for x in own)
        wide = [jnp.float32 if is_rough and jnp.issubdtype(x, jnp.floating) else x for x in own]
        module = self._module(
            use,
            wide[: len(dtypes)],
            lambda name, x, dtype: samples.stand_in(self._samples[name], x, dtype),
        )
        graph = None if samples.without_dropout(module) or is_rough else graph
        kinds = list(map(tensors.torch_dtype, wide[len(dtypes) :]))
        full = [x.shape for x in use.types]
        weights = sum(x.numel() for x in module.parameters())
        small = samples.smaller(list(zip(names, full, kinds, strict=True)), weights)
        for seed in range(2):  # one input may lie on a kink
            guesses = (
                inputs
                for shapes in dict.fromkeys(map(tuple, (small, full)))
                for inputs in samples.inputs_for(module, [*zip(names, shapes, kinds)], seed)  # noqa: B905
            )
            if (inputs := next((x for x in guesses if parity.runs(module, use, x)), None)) is None:
                return tell(f"No input was found to compare {type(module).__name__} with PyTorch.")
            if may_be_reordered:
                _require_any_order(module, use, inputs)
            known = graph if [x.shape for x in inputs] == full else None
            if (fault := parity.fault_of(module, use, inputs, known)) is None:
                return None
            if seed:
                raise parity.refusal(module, use, inputs, fault)


def _has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _in_order(tree: PyTree, step: int = 1) -> PyTree:
    """With each plain dict's order kept, or with a `step` of -1 reversed."""

    def keep(node: Any) -> Any:
        if type(node) is not dict:
            return node
        return _InOrder((key, _in_order(node[key], step)) for key in list(node)[::step])

    return jax.tree.map(keep, tree, is_leaf=lambda x: type(x) is dict)


def _sorted_dicts(tree: PyTree) -> tuple[tuple[Any, ...], ...]:
    """The keys of each dict that JAX may have sorted on its way here."""
    found = []
    for node in jax.tree.leaves(tree, lambda x: type(x) is dict):
        if type(node) is dict:
            is_traced = any(
                isinstance(x, jax.core.Tracer) for x in jax.tree.leaves([*node.values()])
            )
            if is_traced and len(node) > 1 and list(node) == sorted(node, key=str):
                found.append(tuple(node))
            found += _sorted_dicts(list(node.values()))
    return tuple(found)


def _require_any_order(module: nn.Module, use: _Use, inputs: list[torch.Tensor]) -> None:
    reordered = functools.partial(use, reorders=True)
    if parity.runs(module, reordered, inputs):
        both = (parity.outputs_of(module, run, inputs) for run in (use, reordered))
        if all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-5) for a, b in zip(*both)):  # noqa: B905
            return
    raise TypeError(
        f"{type(module).__name__} depends on the order of a dict among its inputs, and JAX sorts "
        "the dicts that pass through it. Pass an `OrderedDict` or a tuple."
    )


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array)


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
