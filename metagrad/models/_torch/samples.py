"""Small inputs and stand-in weights, on which to compare a conversion while the real are traced."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_KEPT_ENTRIES = 8191  # a prime, so that no two rows of a weight are alike
_ROWS, _TOKENS, _MOST_TOKENS, _MOST_FLOATS = 4, 16, 256, 2**14
_MANY_WEIGHTS = 2**26  # with which a further export is quicker than running many tokens
_DRAWS = "bernoulli", "normal", "rand", "randn", "uniform"
_MOST_ID = 1000  # for a module without a table


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """What `stand_in` needs: a buffer or a small weight whole, and a part of a large one."""
    flat = tensor.detach().reshape(-1)
    if isinstance(tensor, nn.Parameter):
        flat = flat[:: max(1, len(flat) // _KEPT_ENTRIES)][:_KEPT_ENTRIES]
    return flat.to("cpu", copy=True)


def stand_in(sample: torch.Tensor, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor with entries like the original's."""
    if isinstance(like, nn.Parameter) and dtype.is_floating_point and not sample.any():
        sample = 0.02 * torch.arange(1, len(sample) + 1).sin()  # zeros would hide a gradient
    copies = -(-like.numel() // max(1, len(sample)))
    return sample.to(dtype).repeat(copies)[: like.numel()].view(like.shape)


def without_dropout(module: nn.Module) -> bool:
    """Set each rate of dropout to zero, and return whether one was in use."""
    rates = [
        (layer, name)
        for layer in module.modules()
        for name, value in vars(layer).items()
        if "drop" in (type(layer).__name__.lower() if name == "p" else name)
        and isinstance(value, float)
        and 0 < value < 1
        and layer.training
    ]
    for layer, name in rates:
        setattr(layer, name, 0.0)
    return bool(rates)


class FixedDraws(TorchFunctionMode):
    """No dropout, and one pattern for other draws, so that JAX and PyTorch get the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name and not name.startswith("native"):
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            args = [0.0 if position == 4 else x for position, x in enumerate(args)]
            kwargs = {key: x for key, x in kwargs.items() if key != "dropout_p"}
        drawn = func(*args, **kwargs)
        if name.rstrip("_").removesuffix("_like") not in _DRAWS:
            return drawn
        fixed = (0.3 + 0.618 * torch.arange(drawn.numel())).view(drawn.shape) % 1
        fixed = (fixed < 0.8 if "bernoulli" in name else fixed).to(drawn.dtype)
        return drawn.copy_(fixed) if name.endswith("_") else fixed


def smaller(types: list[tuple[str, Any, torch.dtype]], weights: int) -> list[tuple[int, ...]]:
    """The shapes with few rows and tokens, if they are many. The module may not take those."""
    shapes = [shape for _, shape, _ in types]
    if not types:
        return shapes
    _, first, dtype = next((x for x in types if "input_ids" in x[0]), types[0])
    is_tokens = not dtype.is_floating_point
    most_tokens = _MOST_TOKENS if weights < _MANY_WEIGHTS else 2 * _TOKENS
    if math.prod(first) <= (most_tokens if is_tokens else _MOST_FLOATS):
        return shapes

    def cut(axis: int, size: int) -> int:
        if axis == 0:
            return min(size, 2 if is_tokens else _ROWS) if size == first[0] else size
        return min(size, _TOKENS) if is_tokens and size == first[-1] else size

    return [tuple(itertools.starmap(cut, enumerate(shape))) for shape in shapes]


def inputs_for(
    module: nn.Module, types: list[tuple[str, Any, torch.dtype]], seed: int
) -> Iterator[list[torch.Tensor]]:
    """Guesses at valid inputs with these names, shapes and dtypes, the most telling first."""
    tables = [len(x.weight) for x in module.modules() if hasattr(x, "num_embeddings")]
    options: Any = {"generator": torch.Generator().manual_seed(seed)}
    whole = [name for name, _, dtype in types if not dtype.is_floating_point]
    ids = next((name for name in whole if "input_ids" in name), whole[0] if whole else None)

    def draw(name: str, shape: Any, dtype: Any, is_signed: bool, bound: int, fill: int) -> Any:
        if dtype.is_floating_point or dtype.is_complex:
            found = torch.randn(shape, dtype=dtype, **options)
            return found if is_signed else found.sigmoid()
        if "position" in name and shape and fill:
            return torch.arange(shape[-1], dtype=dtype).expand(shape).clone()
        if name == ids and dtype != torch.bool and "mask" not in name:
            return torch.randint(bound, shape, **options).to(dtype)
        found = torch.full(shape, fill, dtype=dtype)
        if name.endswith("attention_mask") and len(shape) == 2 and shape[1] > 2:
            found[0, -1] = 0  # one row is padded
        return found

    bounds = [max(tables, default=_MOST_ID), 2, 1] if whole else [1]
    for guess in itertools.product((True, False), bounds, (1, 0)[: 1 + bool(whole)]):
        yield [draw(*x, *guess) for x in types]
