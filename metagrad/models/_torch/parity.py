"""Compare a converted call with PyTorch's own: outputs, buffers and gradients, over two calls.

An export forgets whatever is not an operation on tensors, and no list of such tricks is complete.
"""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from metagrad.config import measuring
from metagrad.models._torch import blocks, export, interpreter, samples, tensors

Run: TypeAlias = Callable[..., Any]  # of a module and its input tensors

_TOLERANCE, _TIMES_THE_NOISE, _NUDGE = 2e-3, 10, 1e-6
_RANDOM_RUNS = 6
_ALL_GRADIENTS, _SMALL, _LARGE = 2**24, 2**16, 2**22  # in entries
_CAUSES = {
    "output": "It may assign to `.data`, or need 64-bit integers (`jax_enable_x64`).",
    "buffer": "It may assign to a buffer's `.data`. Write `buffer.copy_(value)`.",
    "gradient": "It may have a hook on a tensor, call `detach_`, or change a tensor in place under "
    "`no_grad`. Write that with plain operations, such as `x + (y - x).detach()`.",
    "state": "It keeps state in Python, which JAX would freeze. Keep that in a buffer.",
    "random": "JAX would keep the first draw for ever. Draw with `torch.rand` and its kin.",
}


class Fault(NamedTuple):
    what: str
    cause: str


class _Results(NamedTuple):
    """Of one call. Each is a dict of arrays by name."""

    output: dict[str, Any]
    buffer: dict[str, Any]
    gradient: dict[str, Any]


def runs(module: nn.Module, run: Run, inputs: list[torch.Tensor]) -> bool:
    """Whether PyTorch takes these inputs, and gives numbers for them."""
    try:
        return not any(np.isnan(x).any() for x in outputs_of(module, run, inputs))
    except Exception:
        return False


def outputs_of(module: nn.Module, run: Run, inputs: list[torch.Tensor]) -> list[np.ndarray]:
    """What PyTorch gives. The module stays as it is."""
    with _aside(0):
        found = _tensors_in(run(_fresh(module), *(x.clone() for x in inputs)))
    return [x.numpy(force=True) for x in found]


def fault_of(
    module: nn.Module, run: Run, inputs: list[torch.Tensor], graph: export.Graph | None = None
) -> Fault | None:
    """How the converted call differs from PyTorch's, if it does."""
    names, noise = _differentiable(module, run, inputs), _RANDOM_RUNS
    with _aside(0):
        key = torch.get_rng_state()
        run(_fresh(module), *(x.clone() for x in inputs))
        if torch.equal(key, torch.get_rng_state()):
            draws_of, noise = contextlib.nullcontext, 1
        else:
            draws_of, graph = samples.FixedDraws, None  # type: ignore[assignment]
    with _aside(0), draws_of():
        copy, draws = _fresh(module), _python_draws()
        expected, numbers = [], []
        for _ in range(2):
            expected.append(_in_torch(copy, run, inputs, names))
            numbers.append(_numbers_in(copy))
        if _python_draws() != draws:
            return Fault("it draws Python's or NumPy's random numbers", _CAUSES["random"])
        if changed := [name for name, x in numbers[0].items() if numbers[1].get(name) != x]:
            return Fault(f"each call changes its attribute {changed[0]}", _CAUSES["state"])
    # Other draws and a nudge show how much of a gap is chance or rounding.
    others = []
    for seed in range(1, 1 + noise):
        with _aside(seed):
            copy, nudged = _fresh(module, _nudged), list(map(_nudged, inputs))
            with draws_of():
                others.append([_in_torch(copy, run, nudged, names) for _ in range(2)])
    with _aside(0), draws_of():
        blank = tensors.copy_with(module, lambda _, x: torch.empty_like(x))  # an export keeps it
        graph = graph or blocks.graph_of(blank, run, [x.clone() for x in inputs])
    for call, found in enumerate(_in_jax(graph, module, inputs, names)):
        for kind, *parts in zip(
            _Results._fields, found, expected[call], *(x[call] for x in others), strict=True
        ):
            if (name := _first_gap(*parts)) is not None:
                what = f"its {kind} {name} differs" + " on a second call" * call
                return Fault(what, _CAUSES["state" if call else kind])
    return None


def refusal(module: nn.Module, run: Run, inputs: list[torch.Tensor], fault: Fault) -> TypeError:
    """The error, which names the innermost submodule that differs by itself."""
    place, calls = f"{type(module).__name__}, the top module,", dict[type, Any]()
    with _aside(0):
        copy, begun = _fresh(module), {}
        for path, layer in list(copy.named_modules())[1:]:

            def before(layer: nn.Module, *given: Any) -> None:
                begun[layer] = jax.tree.map(_copied, given)

            def after(layer: nn.Module, *_: Any, path: str = path) -> None:
                calls.setdefault(type(layer), (path, begun[layer]))

            layer.register_forward_pre_hook(before, with_kwargs=True)
            layer.register_forward_hook(after)
        run(copy, *(x.clone() for x in inputs))
    for kind, (path, given) in calls.items():
        leaves, structure = jax.tree.flatten(given)

        def call(
            layer: nn.Module, *values: Any, leaves: Any = leaves, form: Any = structure
        ) -> Any:
            rest = iter(values)
            filled = [next(rest) if torch.is_tensor(x) else x for x in leaves]
            args, kwargs = jax.tree.unflatten(form, filled)
            return layer(*args, **kwargs)

        with contextlib.suppress(Exception):  # it may not stand alone
            if own := fault_of(module.get_submodule(path), call, _tensors_in(leaves)):
                place, fault = f"{path} (a {kind.__name__})", own
                break
    return TypeError(f"In JAX, {place} would differ from PyTorch: {fault.what}. {fault.cause}")


@contextlib.contextmanager
def _aside(seed: int) -> Iterator[None]:
    """Leave the user's random numbers as they were."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(seed)
            with torch.inference_mode(False), torch.enable_grad():
                yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _python_draws() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _numbers_in(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and value == value
    }


def _copied(x: Any) -> Any:
    return x.detach().clone() if torch.is_tensor(x) else x


def _nudged(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + _NUDGE * torch.randn(x.shape)) if x.is_floating_point() else x.clone()


def _fresh(module: nn.Module, copy: Callable[[Any], Any] = _copied) -> nn.Module:
    """A copy that shares the large weights."""

    def make(_: str, x: torch.Tensor) -> torch.Tensor:
        is_shared = isinstance(x, nn.Parameter) and x.numel() > _SMALL
        return x.detach() if is_shared else copy(x.detach())

    return tensors.copy_with(module, make)


def _differentiable(module: nn.Module, run: Run, inputs: list[Any]) -> list[str | int]:
    """The parameters and the numbers of the inputs, as far as PyTorch has a gradient by them."""
    weights = _telling_weights(module)
    floats = [number for number, x in enumerate(inputs) if x.is_floating_point()]
    trained = [name for name in weights if module.get_parameter(name).requires_grad]
    for names in list[str | int]([*weights, *floats]), list[str | int](trained):
        with contextlib.suppress(RuntimeError), _aside(0):
            _in_torch(_fresh(module), run, inputs, names)
            return names
    return []


def _label(name: str | int) -> str:
    return f"by input {name}" if isinstance(name, int) else f"by {name}"


def _telling_weights(module: nn.Module) -> list[str]:
    """All parameters, or in a large model the small ones and one of each other kind."""
    sizes = {name: x.numel() for name, x in module.named_parameters() if x.is_floating_point()}
    if sum(sizes.values()) <= _ALL_GRADIENTS:
        return list(sizes)
    kinds = {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        path, _, leaf = name.rpartition(".")
        if _SMALL < sizes[name] <= _LARGE:
            kinds[type(module.get_submodule(path)), leaf] = name
    return [name for name, size in sizes.items() if size <= _SMALL or name in kinds.values()]


def _tensors_in(output: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, export.flattened(output, strict=False)[0]))


def _weights_for(shape: Any, number: int) -> np.ndarray:
    return np.random.default_rng(number).standard_normal(shape, np.float32)


def _in_torch(module: nn.Module, run: Run, inputs: list[Any], names: list[Any]) -> _Results:
    leaves = {
        x: inputs[x].clone() if isinstance(x, int) else module.get_parameter(x) for x in names
    }
    wanted = {_label(name): x.requires_grad_() for name, x in leaves.items()}
    given = [leaves.get(number, x).clone() for number, x in enumerate(inputs)]
    outputs = _tensors_in(run(module, *given))
    terms = [
        (torch.where(x.isfinite(), x, 0) * torch.tensor(_weights_for(x.shape, i))).sum()
        for i, x in enumerate(outputs)
        if x.requires_grad and x.is_floating_point()
    ]
    grads = list(map(torch.zeros_like, wanted.values()))
    if terms and wanted:
        options = {"allow_unused": True, "materialize_grads": True}
        grads = torch.autograd.grad(sum(terms), list(wanted.values()), **options)
    for layer in module.modules():
        for name, x in list(layer.named_buffers(recurse=False)):
            if x.requires_grad:
                setattr(layer, name, x.detach())
    found = _numbered(outputs), dict(module.named_buffers()), dict(zip(wanted, grads, strict=True))
    return _Results(*jax.tree.map(lambda x: x.detach().to_dense().numpy(force=True).copy(), found))


def _numbered(outputs: list[Any]) -> dict[str, Any]:
    return {f"number {i}": x for i, x in enumerate(outputs)}


def _in_jax(
    graph: export.Graph, module: nn.Module, inputs: list[Any], names: list[Any]
) -> list[_Results]:
    def total(wanted: Any, values: Any, given: Any, weights: Any) -> Any:
        values = {name: wanted.get(_label(name), x) for name, x in values.items()}
        given = [wanted.get(_label(number), x) for number, x in enumerate(given)]
        output, changed = interpreter.run(graph, values, given, jax.random.key(0))
        pairs = zip(jax.tree.leaves(output), graph.leaves, strict=True)
        outputs = [x for x, kind in pairs if kind is torch.Tensor]
        terms = [
            (jnp.where(jnp.isfinite(x), x, 0) * w.astype(x.dtype)).sum().astype(jnp.float32)
            for x, w in zip(outputs, weights, strict=True)
            if jnp.issubdtype(x.dtype, jnp.floating)
        ]
        return sum(terms, jnp.float32(0)), (outputs, changed)

    with jax.core.eval_context(), jax.default_matmul_precision("highest"), measuring(False):
        values = {k: tensors.shared(x) for k, x in tensors.named_tensors(module).items()}
        given = list(map(tensors.to_jax, inputs))
        wanted = {_label(x): given[x] if isinstance(x, int) else values[x] for x in names}
        weights = [_weights_for(shape, i) for i, shape in enumerate(graph.shapes)]
        call, results = jax.jit(jax.grad(total, has_aux=True)), []
        for _ in range(2):
            grads, (outputs, changed) = call(wanted, values, given, weights)
            values |= changed
            buffers = {name: values[name] for name, _ in module.named_buffers()}
            results.append(jax.device_get(_Results(_numbered(outputs), buffers, grads)))
    return results


def _first_gap(found: Any, expected: Any, *others: Any) -> str | None:
    def size(x: np.ndarray) -> float:
        return float(np.sqrt(np.mean(np.abs(x) ** 2))) if x.size else 0.0

    def wide(x: np.ndarray, like: np.ndarray) -> np.ndarray:
        """What PyTorch itself leaves undefined or masks is not compared."""
        return np.where(np.abs(like) < 1e18, x, 0).astype(np.result_type(x.dtype, np.float64))

    if any(name not in expected or expected[name].shape != x.shape for name, x in found.items()):
        return "in its shape"
    sizes = {name: size(wide(expected[name], expected[name])) for name in found}
    # An array may be all rounding error, as the gradient of a bias before a norm is.
    floor = 1e-3 * float(np.median([*sizes.values(), 0]))
    for name, ours in found.items():
        theirs = expected[name]
        gaps = [size(wide(x, theirs) - wide(theirs, theirs)) for x in (x[name] for x in others)]
        allowed = _TOLERANCE * max(sizes[name], floor) + _TIMES_THE_NOISE * max(gaps) + 1e-6
        if not size(wide(ours, theirs) - wide(theirs, theirs)) <= allowed and allowed == allowed:
            return name
    return None
