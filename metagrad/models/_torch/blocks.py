"""Export a module's like layers once, however many there are.

The module is exported with a mere mark for each call of a layer. One layer of each kind is then
exported by itself. Another is of that kind if it agrees in every attribute that the first one read.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import nn

from metagrad._jaxpr.stacks import LEAST_ROWS
from metagrad.models._torch import around, export, tensors
from metagrad.models._torch.export import Graph

_MOST_KINDS, _MOST_ATTEMPTS, _DEPTH = 4, 8, 3
_TENSORS = {"_parameters", "_buffers", "_modules"}


@torch.library.custom_op("metagrad::layer", mutates_args=())
def _mark(inputs: list[torch.Tensor], like: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    raise NotImplementedError


@_mark.register_fake
def _(inputs: list[torch.Tensor], like: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    return [torch.empty_like(x) for x in like]


class _Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Form(NamedTuple):
    """A tree of arguments or results, with a `_Type` for each tensor."""

    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, tree: Any) -> "_Form":
        leaves, structure = jax.tree.flatten(tree)
        types = (_Type(tuple(x.shape), x.dtype) if torch.is_tensor(x) else x for x in leaves)
        return cls(structure, tuple(types))

    def examples(self) -> list[torch.Tensor]:
        return [torch.zeros(x.shape, dtype=x.dtype) for x in self.leaves if isinstance(x, _Type)]

    def filled(self, values: Sequence[torch.Tensor]) -> Any:
        given = iter(values)
        leaves = [next(given) if isinstance(x, _Type) else x for x in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


class _Call(NamedTuple):
    layer: nn.Module
    arguments: _Form
    results: _Form  # as they were assumed to be


@dataclasses.dataclass(frozen=True)
class _Kind:
    call: _Call  # with the true results
    graph: Graph
    reads: set[tuple[str, str]]  # a submodule's path, and an attribute

    def fits(self, call: _Call) -> bool:
        own = self.call.layer
        if call.arguments != self.call.arguments or _outline(call.layer) != _outline(own):
            return False
        pairs = (
            [vars(layer.get_submodule(path)).get(name, _Kind) for layer in (own, call.layer)]
            for path, name in self.reads
        )
        return all(_is_same(*pair) for pair in pairs)


def graph_of(module: nn.Module, run: Callable[..., Any], inputs: list[torch.Tensor]) -> Graph:
    """As `export.graph_of`, with a graph of its own for each call of a like layer."""
    lists, kinds = list(_lists_of_like_layers(module)), list[_Kind]()
    first = {id(x): name for name, x in tensors.named_tensors(module).items()}
    for _ in range(_MOST_ATTEMPTS):
        calls: list[_Call] = []
        graph, layers = None, [layer for like in lists for layer in like]
        # An error may come of a wrong guess at a layer's results. A real one is raised below.
        with contextlib.suppress(Exception), _marking(lists, kinds, calls):
            graph = around.graph_of(module, layers, run, inputs, calls.clear) if lists else None
        found = []
        for call in calls:
            if (kind := _kind_of(call, kinds)) is None:
                lists = [x for x in lists if all(layer is not call.layer for layer in x)]
            if kind is None or kind.call.results != call.results:
                break
            names = {k: first[id(x)] for k, x in tensors.named_tensors(call.layer).items()}
            found.append((kind.graph, names))
        else:
            if graph is not None:
                return dataclasses.replace(graph, layers=found)
            break
    return export.graph_of(module, run, inputs)


def has_like_layers(module: nn.Module) -> bool:
    """Whether its layers may run as a loop."""
    return any(_lists_of_like_layers(module))


def _lists_of_like_layers(module: nn.Module) -> Iterator[list[nn.Module]]:
    if isinstance(module, nn.ModuleList | nn.Sequential):
        layers = [x for x in module.children() if len(list(x.parameters())) > 2]
        outlines = list(map(_outline, layers))
        if like := [x for i, x in enumerate(layers) if outlines.count(outlines[i]) >= LEAST_ROWS]:
            yield like
            return
    for child in module.children():
        yield from _lists_of_like_layers(child)


def _outline(layer: nn.Module) -> list[Any]:
    """Its submodules and tensors, and which of them are one and the same."""
    numbers: dict[int, int] = {}
    members = layer.named_modules, layer.named_parameters, layer.named_buffers
    return [
        (name, numbers.setdefault(id(x), len(numbers)), x.dtype, x.shape)
        if torch.is_tensor(x)
        else (name, numbers.setdefault(id(x), len(numbers)), type(x))
        for named in members
        for name, x in named(remove_duplicate=False)
    ]


@contextlib.contextmanager
def _marking(
    lists: list[list[nn.Module]], kinds: list[_Kind], calls: list[_Call]
) -> Iterator[None]:
    def marked(layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            leaves, arguments = jax.tree.leaves((args, kwargs)), _Form.of((args, kwargs))
            inputs = list(filter(torch.is_tensor, leaves))
            is_plain = all(isinstance(x, _Type | int | float | str) for x in arguments.leaves)
            if not (inputs and is_plain and torch.is_grad_enabled()) or _has_inner_hooks(layer):
                return forward(*args, **kwargs)
            asked = _Call(layer, arguments, _Form.of(inputs[0]))
            near = [x for x in kinds if type(x.call.layer) is type(layer)]
            known = next((x for x in near if x.fits(asked)), near[-1] if near else None)
            calls.append(asked._replace(results=known.call.results) if known else asked)
            results = calls[-1].results
            return results.filled(_mark(inputs, results.examples(), len(calls) - 1))

        return call

    layers = [layer for like in lists for layer in like if "forward" not in vars(layer)]
    for layer in layers:
        layer.forward = marked(layer, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _has_inner_hooks(layer: nn.Module) -> bool:
    """Those may collect what the layer computes. Its own run around its mark."""
    inner = [vars(x) for x in layer.modules() if x is not layer]
    return any(name.endswith("hooks") and value for x in inner for name, value in x.items())


def _kind_of(call: _Call, kinds: list[_Kind]) -> _Kind | None:
    """None if the layer does more than return results, or if there are too many kinds."""
    if known := next((kind for kind in kinds if kind.fits(call)), None):
        return known
    if sum(type(kind.call.layer) is type(call.layer) for kind in kinds) == _MOST_KINDS:
        return None
    reads: set[tuple[str, str]] = set()
    forms = []

    def run(layer: nn.Module, *inputs: torch.Tensor) -> Any:
        args, kwargs = call.arguments.filled(inputs)
        before = _snapshot(layer, args, kwargs)
        with _watching(layer, reads):
            results = layer.forward(*args, **kwargs)
        forms.append(_Form.of(results) if _snapshot(layer, args, kwargs) == before else None)
        return results

    try:
        graph = export.graph_of(call.layer, run, call.arguments.examples())
    except Exception:
        return None
    if forms[-1] is None or graph.changes_tensors:
        return None
    kinds.append(_Kind(call._replace(results=forms[-1]), graph, reads))
    return kinds[-1]


@contextlib.contextmanager
def _watching(layer: nn.Module, reads: set[tuple[str, str]]) -> Iterator[None]:
    def watched(path: str, kind: type) -> type:
        def get(self: nn.Module, name: str) -> Any:
            names = {name}
            if name == "__dict__":  # where PyTorch itself looks for tensors
                is_torch = inspect.currentframe().f_back.f_globals["__name__"].startswith("torch.")  # type: ignore[union-attr]
                names = set() if is_torch else set(object.__getattribute__(self, name))
            reads.update((path, x) for x in names - _TENSORS)
            return object.__getattribute__(self, name)

        return type(kind)(kind.__name__, (kind,), {"__getattribute__": get})  # type: ignore[misc]

    classes = [(x, type(x), watched(path, type(x))) for path, x in layer.named_modules()]
    try:
        for module, _, spy in classes:
            object.__setattr__(module, "__class__", spy)
        yield
    finally:
        for module, kind, _ in classes:
            object.__setattr__(module, "__class__", kind)


def _snapshot(layer: nn.Module, *arguments: Any) -> list[Any]:
    """The tensors that are within reach of a layer, so that it shows if it leaves one behind."""
    modules = list(layer.modules())
    functions = filter(inspect.isfunction, {inspect.unwrap(type(x).forward) for x in modules})
    read = [
        [*x.globals.values(), *x.nonlocals.values()] for x in map(inspect.getclosurevars, functions)
    ]

    def within(value: Any, depth: int) -> Iterator[Any]:
        if torch.is_tensor(value):
            yield id(value), value._version  # which an operation in place counts up
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from within(item, depth)
        elif depth and not inspect.ismodule(value) and not isinstance(value, type):
            yield from within(getattr(value, "__dict__", ()), depth - 1)

    return sorted(within([*arguments, modules, read], _DEPTH))


def _is_same(left: Any, right: Any, depth: int = 8) -> bool:
    """Whether two values act alike. Each layer may have made its own, even a class."""
    if left is right or not depth or type(left).__name__ != type(right).__name__:
        return left is right
    if isinstance(left, int | float | str | set):
        return left == right
    if torch.is_tensor(left):
        return left.dtype == right.dtype and torch.equal(left, right)
    parts = _parts(left), _parts(right)
    is_open = parts[0] is not None and len(parts[0]) == len(parts[1])
    return is_open and all(_is_same(*pair, depth - 1) for pair in zip(*parts, strict=True))


def _parts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [*value.__bases__, vars(value)]
    return [type(value), vars(value)] if isinstance(value, nn.Module) else None
