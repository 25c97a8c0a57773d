"""Equinox modules."""

import dataclasses
from typing import Any

import equinox as eqx
import jax

from metagrad._checks import PyTree, leading_length
from metagrad._core.state import Context
from metagrad.models._adapter import NO_KEY, Call, Role, interpose, mode_flags
from metagrad.models._layout import PARAMS, STATE, Layout, Name, spell


class EquinoxAdapter:
    """Each floating-point array is a parameter, and an `eqx.nn.State` is the state."""

    def __init__(self, model: Any, state: Any, transductive: bool, takes_batch: bool) -> None:
        self._transductive, self._takes_batch = transductive, takes_batch
        indices = _find(model, eqx.nn.StateIndex)
        state = _checked_state(model, state) if indices or state is not None else None
        model = eqx.nn.delete_init_state(model)
        names = [
            (PARAMS, *spell(path)) if eqx.is_inexact_array(leaf) else None
            for path, leaf in jax.tree.leaves_with_path(model)
        ]
        self._tables = {spell(path) for path, _ in _find(model, eqx.nn.Embedding)}
        self._state_names = _state_names(indices, state)
        self.layout = Layout((model, state), [*names, *self._state_names])

    def role(self, path: Name) -> Role:
        return Role.TABLE if path[:-1] in self._tables else Role.OUTPUTS_FIRST

    def apply(self, params: PyTree, ctx: Context, call: Call) -> tuple[Any, PyTree]:
        model, state = self.layout.fill(params, ctx.model_state)
        model = eqx.nn.inference_mode(model, not ctx.training)
        norms = [layer for _, layer in _find(model, eqx.nn.BatchNorm)]
        if self._transductive:
            for layer in norms:
                interpose(layer, _TransductiveBatchNorm)
        call = call.offer(model, **mode_flags(ctx.training))
        drops_out = ctx.training and any(layer.p > 0 for _, layer in _find(model, eqx.nn.Dropout))
        if drops_out and ctx.key is None and "key" in call.open_arguments(model):
            raise ValueError(NO_KEY)
        if state is not None and "state" not in call.open_arguments(model):
            raise TypeError(
                "The model has state, so it must take an argument named `state` and return "
                "`(output, state)`. Leave that argument to `apply`, or pass "
                "`method=lambda model, x, state: ...` to call it another way."
            )

        def run(args: tuple[Any, ...], key: jax.Array | None) -> tuple[Any, Any]:
            one = dataclasses.replace(call, args=args).offer(model, key=key)
            return (one(model), None) if state is None else one.offer(model, state=state)(model)

        if self._takes_batch:
            output, state = run(call.args, ctx.key)
        else:
            size = leading_length(call.args, "args", "example")
            keys = None if ctx.key is None else jax.random.split(ctx.key, size)
            mapped = jax.vmap(run, out_axes=(0, None), axis_name=_batch_axis(norms))
            output, state = mapped(call.args, keys)
        found = zip(self._state_names, jax.tree.leaves(state), strict=True)
        return output, self.layout.read_state(dict(found))

    def merge(self, params: PyTree, model_state: PyTree) -> Any:
        model, state = self.layout.fill(params, model_state)
        return model if state is None else (model, state)


def _find(model: Any, kind: type) -> list[tuple[jax.tree_util.KeyPath, Any]]:
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, kind))
    return [(path, node) for path, node in nodes if isinstance(node, kind)]


_WRONG_STATE = (
    "`variables` must be this model's `eqx.nn.State`. Write "
    "`split(*eqx.nn.make_with_state(Model)(...))`."
)


def _checked_state(model: Any, state: Any) -> Any:
    if state is None:
        try:
            return eqx.nn.State(model)
        except ValueError as error:
            raise TypeError(f"The model has state, but none was given. {_WRONG_STATE}") from error
    if not isinstance(state, eqx.nn.State):
        raise TypeError(f"Found a {type(state).__name__}, but {_WRONG_STATE}")
    return state


def _state_names(indices: list[tuple[Any, Any]], state: Any) -> list[Name | None]:
    """Name each leaf of `state` after the place in the model that refers to it."""
    leaves, structure = jax.tree.flatten(state)
    positions = jax.tree.unflatten(structure, range(len(leaves)))
    names: list[Name | None] = [None] * len(leaves)
    for path, index in indices:
        try:
            entry = positions.get(index)
        except KeyError as error:
            raise ValueError(f"It lacks {'/'.join(spell(path))}. {_WRONG_STATE}") from error
        for inner, position in jax.tree.leaves_with_path(entry):
            names[position] = (STATE, *spell(path), *spell(inner))
    return names


def _batch_axis(norms: list[Any]) -> Any:
    """The name under which the batch-norm layers look for the examples."""
    axes = [layer.axis_name for layer in norms]
    groups = [set(axis) if isinstance(axis, tuple | list) else {axis} for axis in axes]
    shared = set.intersection(*groups) if groups else {"batch"}
    if len(shared) > 1:
        shared &= {"batch"}
    if not shared:
        raise ValueError(
            f"The batch-norm layers reduce over {axes}, which leaves the examples' axis unclear. "
            'Name it "batch" in each, or map the model yourself and pass `takes_batch=True`.'
        )
    return shared.pop()


class _TransductiveBatchNorm(eqx.nn.BatchNorm):
    def __call__(self, x: Any, state: Any, *, key: Any = None, inference: Any = None) -> Any:
        return super().__call__(x, state, key=key, inference=False)
