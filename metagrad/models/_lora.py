"""Low-rank adapters on any split model."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree, require_function, whole_number
from metagrad._core.state import Context
from metagrad._jaxpr.low_rank import LowRank, run_with_low_rank, summed
from metagrad._jaxpr.program import trace
from metagrad.models._adapter import Adapter, Call, Role
from metagrad.models._layout import Name, flattened, nested
from metagrad.models._split import Frozen, SplitModel


def lora(
    net: SplitModel,
    key: jax.Array,
    *,
    rank: int,
    targets: Callable[[str], bool] | None = None,
    scale: float = 1.0,
) -> SplitModel:
    """Freeze `net`, and add `scale * down @ up` to some weights (Hu et al. 2021, arXiv 2106.09685).

    The result's `params` are the adapters alone. `up` starts at zero, so the model starts as `net`.
    Products and convolutions use the factors, so no sum is stored. `merge` folds them in.

    Args:
        net: From `split`. Weights that are frozen in it can be adapted too.
        key: Draws each `down`.
        rank: Of each adapter, but at most that of its weight.
        targets: From a leaf's path, such as `"head/kernel"`, whether to adapt it. Leaves with one
            axis never are. By default, the weights of dense and convolutional layers are.
        scale: Multiplies each adapter. It is `alpha / rank` in the paper.

    >>> from flax import nnx
    >>> from metagrad.models import split
    >>> net = lora(split(nnx.Linear(6, 4, rngs=nnx.Rngs(0))), jax.random.key(0), rank=2)
    >>> jax.tree.map(jnp.shape, net.params)
    {'kernel': {'down': (6, 2), 'up': (2, 4)}}
    """
    if not isinstance(net, SplitModel):
        raise TypeError(f"`net` is a {type(net).__name__}. Pass `models.split(model)`.")
    if targets is not None:
        require_function(targets, "targets", 'lambda path: "attn" in path')
    rank, inner = whole_number(rank, "rank", least=1), net._adapter
    weights = flattened(net.params) | flattened(net._weights())

    def is_target(path: Name) -> bool:
        if targets is not None:
            return targets("/".join(path))
        return inner.role(path) != Role.TABLE and ("kernel" in path[-1] or "weight" in path[-1])

    chosen = [path for path in sorted(weights) if weights[path].ndim > 1 and is_target(path)]
    if not chosen:
        known = ", ".join(["/".join(path) for path, x in weights.items() if x.ndim > 1][:5])
        raise ValueError(
            f"No weight was chosen to adapt. Pass `targets` that accept paths such as: {known}."
        )
    params = {}
    for number, path in enumerate(chosen):
        weight = weights.pop(path)
        weights[*path, "base"] = weight
        inputs, outputs = map(math.prod, _sides(weight.shape, inner.role(path)))
        width, dtype = min(rank, inputs, outputs), jnp.promote_types(weight.dtype, jnp.float32)
        drawn = jax.random.normal(jax.random.fold_in(key, number), (inputs, width), dtype)
        params[*path, "down"] = drawn / math.sqrt(inputs)
        params[*path, "up"] = jnp.zeros((width, outputs), dtype)
    adapter = _LoraAdapter(inner, chosen, scale)
    return SplitModel(nested(params), net.model_state, adapter, Frozen.of(weights, adapter))


def thawed(net: SplitModel, layer: str) -> SplitModel:
    """`net` from `lora`, in which the layer with this dotted name trains in full."""
    prefix, frozen = tuple(layer.split(".")), flattened(net._weights())
    own = {path: frozen.pop(path) for path in list(frozen) if path[: len(prefix)] == prefix}
    params = nested(flattened(net.params) | own)
    return SplitModel(params, net.model_state, net._adapter, Frozen.of(frozen, net._adapter))


def _sides(shape: tuple[int, ...], role: Role) -> tuple[tuple[int, ...], ...]:
    """The axes of a weight's inputs and of its outputs, cut where the factors are smallest."""
    cut = min(range(1, len(shape)), key=lambda n: math.prod(shape[:n]) + math.prod(shape[n:]))
    return (shape[:cut], shape[cut:])[:: -1 if role == Role.OUTPUTS_FIRST else 1]


class _LoraAdapter:
    """Each adapted weight is a dict of `base`, `down` and `up`."""

    def __init__(self, inner: Adapter, chosen: list[Name], scale: float) -> None:
        self.inner, self._chosen, self.scale = inner, chosen, scale
        self.stacks_layers = getattr(inner, "stacks_layers", False)

    def role(self, path: Name) -> Role:
        return Role.INPUTS_FIRST

    def apply(self, params: PyTree, ctx: Context, call: Call) -> tuple[Any, PyTree]:
        others, adapted = self._split(params)

        def run(weights: list[jax.Array]) -> tuple[Any, PyTree]:
            tree = nested(others | dict(zip(self._chosen, weights, strict=True)))
            return self.inner.apply(tree, ctx, call)

        return run_with_low_rank(trace(run, [weight.base for weight in adapted]), adapted)

    def merge(self, params: PyTree, model_state: PyTree) -> Any:
        others, adapted = self._split(params)
        folded = {path: summed(x) for path, x in zip(self._chosen, adapted, strict=True)}
        return self.inner.merge(nested(others | folded), model_state)

    def _split(self, params: PyTree) -> tuple[dict[Name, jax.Array], list[LowRank]]:
        leaves, adapted = flattened(params), []
        for path in self._chosen:
            base, down, up = (leaves.pop((*path, part)) for part in ("base", "down", "up"))
            role = self.inner.role(path)
            inputs, outputs = _sides(base.shape, role)
            factors = down.T.reshape(-1, *inputs), (self.scale * up).reshape(-1, *outputs)
            first, last = factors[:: -1 if role == Role.OUTPUTS_FIRST else 1]
            adapted.append(LowRank(base, first, last, tuple(range(base.ndim))))
        return leaves, adapted
