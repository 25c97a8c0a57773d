"""Export a call of a module as core ATen, keeping what the export forgets about gradients."""

import dataclasses
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import nn
from torch.export.graph_signature import OutputKind
from torch.overrides import TorchFunctionMode

from metagrad.models._torch import tensors

# An export drops `detach` and `no_grad`. A slice with this step, of an axis of one entry, marks
# them. It is a view, so an update in place still reaches the tensor beneath.
STOP_GRADIENT_STEP = 271_828_183
# Their usual expansions have a kink or overflow, or store the scores of all pairs. That of `linear`
# transposes the weight, and a loop over layers would store that copy for its backward pass.
_KEPT_WHOLE = """
    adaptive_max_pool2d adaptive_max_pool3d binary_cross_entropy cdist dropout linear log_sigmoid
    log_sigmoid_forward logaddexp scaled_dot_product_attention silu sinc softplus std
"""
_DETACHING = torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__  # type: ignore[attr-defined]
_COPYING = {torch.tensor: 0, torch.Tensor.new_tensor: 1}  # the argument at this position
# By a function on the way to a failure.
_REMEDIES = {
    "_detect_is_causal_mask": "Pass `is_causal`, `src_is_causal` or `tgt_is_causal` with a mask.",
    "dynamic_frequency_update": "Dynamic RoPE changes with the positions. Within the length that "
    'the model was trained at, the `rope_type` "default" computes the same.',
    "longrope_frequency_update": "LongRoPE changes with the positions. Give the config the same "
    "`long_factor` as `short_factor`, or the other way round for long rows.",
}
_USUAL_REMEDY = (
    "Check that the same call works in PyTorch. It must not branch on the values in a tensor or on "
    "a random draw: use `torch.where`, or for layer drop set its rate to 0."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """An exported call."""

    program: torch.export.ExportedProgram
    first_names: dict[str, str]  # from each name of a parameter or buffer in `program`
    structure: Any  # of the output
    leaves: list[Any]  # of the output, with `torch.Tensor` for each that `program` gives
    shapes: list[tuple[int, ...]]  # of those tensors
    # For each mark of a layer, its own graph, and the module's names for its tensors.
    layers: Sequence[tuple["Graph", dict[str, str]]] = ()

    @property
    def changes_tensors(self) -> bool:
        """Whether it does more than return results."""
        return any(
            x.kind != OutputKind.USER_OUTPUT for x in self.program.graph_signature.output_specs
        )


def graph_of(module: nn.Module, run: Callable[..., Any], inputs: list[torch.Tensor]) -> Graph:
    """Export `run(module, *inputs)` for inputs like these. The module is changed."""
    first = {id(tensor): name for name, tensor in tensors.named_tensors(module).items()}
    outputs: list[Any] = []
    caller = _Caller(module.requires_grad_(), run, outputs.append)
    aliases = [
        *caller.named_parameters(remove_duplicate=False),
        *caller.named_buffers(remove_duplicate=False),
    ]
    examples = [x.requires_grad_(x.is_floating_point()) for x in inputs]
    expansions = torch.export.default_decompositions()
    for name in _KEPT_WHOLE.split():
        for overload in (operation := getattr(torch.ops.aten, name)).overloads():
            expansions.pop(getattr(operation, overload), None)
    try:
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about PyTorch's own code
            warnings.filterwarnings("ignore", ".*_flat_weights")  # which each `nn.LSTM` keeps
            program = torch.export.export(caller, tuple(examples), strict=False)
            program = program.run_decompositions(expansions)
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        remedies = [_REMEDIES[x.f_code.co_name] for x in frames if x.f_code.co_name in _REMEDIES]
        if isinstance(error, TypeError | ValueError) and not remedies:
            raise
        owners = {id(x.f_locals.get("self")) for x in frames}
        paths = [path for path, layer in module.named_modules() if path and id(layer) in owners]
        raise TypeError(
            f"PyTorch cannot export this call of {type(module).__name__}"
            f"{f', in {paths[-1]}' if paths else ''}: {str(error).strip().partition(chr(10))[0]}\n"
            f"{remedies[-1] if remedies else _USUAL_REMEDY}"
        ) from error
    return Graph(program, {name: first[id(x)] for name, x in aliases}, *outputs[-1])


class _Caller(nn.Module):
    """A module of flat tensors. It gives the form of its output to `note`."""

    def __init__(
        self, model: nn.Module, run: Callable[..., Any], note: Callable[..., None]
    ) -> None:
        super().__init__()
        self.model, self._run, self._note = model, run, note

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = tuple(x.clone() for x in inputs)  # an operation in place may change them
        layers = self.model.named_modules()
        buffers = [(*x, *pair) for x in layers for pair in x[1].named_buffers(recurse=False)]
        with _MarkStops():
            leaves, structure = flattened(self._run(self.model, *inputs))
        _keep_assignments(buffers)
        results = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
        _require_plain_derivatives(results)
        kept = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self._note((structure, kept, [tuple(x.shape) for x in results]))
        return results


def _keep_assignments(buffers: list[tuple[str, nn.Module, str, torch.Tensor]]) -> None:
    """An export sees only updates in place."""
    changed = [(x, getattr(x[1], x[2])) for x in buffers if getattr(x[1], x[2]) is not x[3]]
    for (path, layer, name, old), new in [(x, y if y is None else y.clone()) for x, y in changed]:
        if new is None or new.shape != old.shape:
            raise TypeError(
                f"The module gives its buffer {f'{path}.{name}'.lstrip('.')} another shape as it "
                "runs. Register it at its full size, and fill that in."
            )
        setattr(layer, name, old.copy_(new))


class _MarkStops(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._last_draw: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.Tensor.backward):
            raise TypeError(
                "The module takes a gradient in its `forward`, which PyTorch cannot export. Take "
                "it outside the module, with `jax.grad` of `apply`."
            )
        if getattr(func, "__name__", "") == "_pack_padded_sequence":
            raise TypeError(
                "The module packs a sequence, which then has no fixed shape. Run the layer on the "
                "padded rows, and pick each row's output at its own length."
            )
        if func is torch.rand:
            self._last_draw = func(*args, **(kwargs or {}))
            return self._last_draw
        is_of_draw = (
            getattr(func, "__name__", "") in ("lt", "__lt__") and args[0] is self._last_draw
        )
        if is_of_draw and not args[0].ndim and isinstance(args[1], int | float) and args[1] <= 0:
            return False  # layer drop that is switched off
        if (
            func in _COPYING
            and len(args) > _COPYING[func]
            and torch.is_tensor(args[_COPYING[func]])
        ):
            return _marked(func(*args, **(kwargs or {})))
        if func in _DETACHING:
            return _marked(args[0].detach())
        if torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") == "__get__":
            return _marked(func(*args))
        return func(*_marked(args), **{k: _marked(v) for k, v in (kwargs or {}).items()})


def _marked(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_marked, value))
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        return value.unsqueeze(0)[::STOP_GRADIENT_STEP].squeeze(0)
    return value


def _require_plain_derivatives(results: Sequence[torch.Tensor]) -> None:
    pending, seen = [result.grad_fn for result in results], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        is_mark = "metagrad_layer" in type(node).__name__
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not is_mark:
            raise TypeError(
                f"The module's gradient goes through {type(node).__name__}, of a custom "
                "`autograd.Function` or a backward hook, which an export leaves out. Write it "
                "with plain operations, such as `x + (x.round() - x).detach()`."
            )
        seen.add(node)
        pending += [following for following, _ in node.next_functions]


def flattened(output: Any, *, strict: bool = True) -> tuple[list[Any], Any]:
    """Leaves that are tensors or plain values. Records such as `ModelOutput` become pytrees."""
    leaves, structure = jax.tree.flatten(output)
    for leaf in leaves:
        if isinstance(leaf, dict) or dataclasses.is_dataclass(leaf):
            _register(type(leaf))
            return flattened(output, strict=strict)
        if strict and not isinstance(leaf, torch.Tensor | int | float | str):
            raise TypeError(
                f"The module returns a {type(leaf).__name__}, which JAX cannot hold. Leave it out, "
                "as with `use_cache=False`, or pass a `method` that returns the tensors you need."
            )
    return leaves, structure


def _register(cls: type) -> None:
    is_dict = issubclass(cls, dict)

    def flatten(record: Any) -> tuple[list[Any], tuple[str, ...]]:
        fields: Mapping[str, Any] = record if is_dict else vars(record)
        return [(jax.tree_util.DictKey(key), x) for key, x in fields.items()], tuple(fields)

    def unflatten(keys: tuple[str, ...], values: Any) -> Any:
        record = cls.__new__(cls)  # type: ignore[call-overload]
        fields = record if is_dict else vars(record)
        for key, value in zip(keys, values, strict=True):
            fields[key] = value
        return record

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
