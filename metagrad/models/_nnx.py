"""Flax NNX modules."""

from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from metagrad._checks import PyTree
from metagrad._core.state import Context
from metagrad.models._adapter import NO_KEY, Call, Role, interpose, mode_flags
from metagrad.models._layout import PARAMS, STATE, Layout, Name, spell


class NnxAdapter:
    """Each `nnx.Param` is a parameter. Other arrays are state, but for RNGs and sown values."""

    def __init__(self, module: nnx.Module, variables: Any, transductive: bool) -> None:
        if variables is not None:
            raise TypeError(
                "An NNX module holds its own arrays, but `variables` was given. "
                "Write `split(module)`."
            )
        self._batch_norm = _TransductiveBatchNorm if transductive else _ExactBatchNorm
        self._graph, state = nnx.split(module, graph=True)
        entries = list(nnx.to_flat_state(state))
        self._paths = [path for path, _ in entries]
        self.layout = Layout([entry for _, entry in entries], [name for name, _ in _named(state)])

    def role(self, path: Name) -> Role:
        return Role.TABLE if path[-1] == "embedding" else Role.INPUTS_FIRST

    def apply(self, params: PyTree, ctx: Context, call: Call) -> tuple[Any, PyTree]:
        model = self.merge(params, ctx.model_state)
        (model.train if ctx.training else model.eval)()
        nodes = [node for _, node in nnx.iter_graph(model, graph=True)]
        for number, node in enumerate(nodes):
            if isinstance(node, nnx.BatchNorm):
                interpose(node, self._batch_norm)
            elif isinstance(node, nnx.RngStream):
                _reseed(node, number, ctx)
        call = call.offer(model, **mode_flags(ctx.training))
        if ctx.key is not None:
            call = call.offer(model, rngs=nnx.Rngs(jax.random.fold_in(ctx.key, len(nodes))))
        elif ctx.training and "rngs" not in call.kwargs and any(map(_drops_out, nodes)):
            raise ValueError(NO_KEY)
        output = call(model)
        return output, self.layout.read_state(dict(_named(nnx.state(model, graph=True))))

    def merge(self, params: PyTree, model_state: PyTree) -> Any:
        entries = zip(self._paths, self.layout.fill(params, model_state), strict=True)
        return nnx.merge(self._graph, nnx.from_flat_state(dict(entries)), copy=True)


def _named(state: nnx.State) -> Iterator[tuple[Name | None, Any]]:
    for path, entry in nnx.to_flat_state(state):
        is_carried = not isinstance(entry, nnx.RngState | nnx.Intermediate)
        root = PARAMS if isinstance(entry, nnx.Param) else STATE
        # `nnx.WeightNorm` files each scale under a tuple.
        keys = [".".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in path]
        for inner, leaf in jax.tree.leaves_with_path(entry):
            yield (root, *keys, *spell(inner[1:])) if is_carried else None, leaf


def _reseed(stream: nnx.RngStream, number: int, ctx: Context) -> None:
    """Make a stream differ by step and by task, and repeat itself when a step is recomputed."""
    own = stream.key.get_value()
    source = jax.random.fold_in(own.ravel()[0], ctx.step) if ctx.key is None else ctx.key
    key = nnx.Rngs(jax.random.fold_in(source, number))()  # typed, even if `ctx.key` is raw
    stream.key.set_value(jax.random.split(key, own.shape) if own.shape else key)
    stream.count.set_value(jnp.zeros_like(stream.count.get_value()))


def _drops_out(node: Any) -> bool:
    if isinstance(node, nnx.MultiHeadAttention):
        return node.dropout_rate > 0
    return isinstance(node, nnx.Dropout) and node.rate > 0


class _ExactBatchNorm(nnx.BatchNorm):
    """NNX stops the gradient of the running statistics, though evaluation depends on them."""

    def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> Any:
        before = {"mean": self.mean[...], "var": self.var[...]}
        output = super().__call__(x, use_running_average, mask=mask)
        if not (self.use_running_average if use_running_average is None else use_running_average):
            twin = nn.BatchNorm(
                use_running_average=False,
                axis=self.axis,
                momentum=self.momentum,
                dtype=self.dtype or jnp.result_type(x, before["mean"]),
                use_bias=False,
                use_scale=False,
                axis_name=self.axis_name,
                axis_index_groups=self.axis_index_groups,
                use_fast_variance=self.use_fast_variance,
                parent=None,
            )
            _, after = twin.apply({"batch_stats": before}, x, mask=mask, mutable=True)
            for name, old in before.items():
                getattr(self, name).set_value(after["batch_stats"][name].astype(old.dtype))
        return output


class _TransductiveBatchNorm(_ExactBatchNorm):
    def __call__(self, x: Any, use_running_average: bool | None = None, *, mask: Any = None) -> Any:
        return super().__call__(x, False, mask=mask)
