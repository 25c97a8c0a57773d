"""Flax Linen modules."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict

from metagrad._checks import PyTree
from metagrad._core.state import Context
from metagrad.models._adapter import NO_KEY, Call, Role, mode_flags
from metagrad.models._layout import PARAMS, STATE, Layout, Name, spell


class LinenAdapter:
    """The `params` collection is the parameters, and the other collections are the state."""

    def __init__(self, module: nn.Module, variables: Any, transductive: bool) -> None:
        _require_variables(variables)
        self._module, self._transductive = module, transductive
        self._mutable = [name for name in variables if name != "params"]
        # `sow` appends at every call, so its collections start empty each time.
        kept = {name: values for name, values in variables.items() if not _is_sown(name, values)}
        self.layout = Layout(kept, _named(kept))

    def role(self, path: Name) -> Role:
        return Role.TABLE if path[-1] == "embedding" else Role.INPUTS_FIRST

    def apply(self, params: PyTree, ctx: Context, call: Call) -> tuple[Any, PyTree]:
        kwargs = dict(call.kwargs)
        rngs = {} if ctx.key is None else {"dropout": ctx.key}
        rngs.update(kwargs.pop("rngs", {}))
        # A module takes its mode as a field or as an argument, and may refuse to get both.
        flags = mode_flags(ctx.training)
        fields = [name for name in flags if isinstance(vars(self._module).get(name), bool)]
        module = self._module.clone(**{name: flags.pop(name) for name in fields})
        call = dataclasses.replace(call, kwargs=kwargs).offer(module, **flags)
        mutable = self._mutable
        with contextlib.ExitStack() as stack:
            if self._transductive:
                stack.enter_context(nn.intercept_methods(_use_batch_statistics))
                # `nn.jit` caches by what is mutable, and knows nothing of interceptors.
                mutable = [*mutable, "transductive"]
            try:
                output, changed = module.apply(
                    self.merge(params, ctx.model_state),
                    rngs=rngs,
                    mutable=mutable,
                    method=lambda bound: call(bound),
                )
            except flax.errors.InvalidRngError as error:
                raise ValueError(NO_KEY if ctx.key is None else _NO_STREAM) from error
        return output, self.layout.read_state(_named(changed))

    def merge(self, params: PyTree, model_state: PyTree) -> Any:
        return self.layout.fill(params, model_state)


_NO_STREAM = (
    'The model draws from a random stream other than "dropout", which the error above names. '
    'Pass it as in `apply(params, ctx, x, rngs={"noise": jax.random.fold_in(ctx.key, 1)})`.'
)


def _require_variables(variables: Any) -> None:
    is_collections = isinstance(variables, Mapping) and all(
        isinstance(values, Mapping) for values in variables.values()
    )
    if not is_collections or (variables and {"params", "batch_stats"}.isdisjoint(variables)):
        raise TypeError(
            "A Linen module holds no arrays, so `variables` must be all that its `init` returned, "
            'with the "params" collection: `split(module, module.init(key, x))`.'
        )


def _is_sown(collection: str, values: Mapping[str, Any]) -> bool:
    entries = flatten_dict(dict(values)).values()
    return collection != "params" and all(type(entry) is tuple for entry in entries)


def _named(variables: Mapping[str, Any]) -> dict[Name | None, Any]:
    # A box of sharding names around a leaf adds nothing to its path.
    leaves = jax.tree.leaves_with_path(
        dict(variables), is_leaf=lambda node: isinstance(node, nn.meta.AxisMetadata)
    )
    named: dict[Name | None, Any] = {}
    for path, boxed in leaves:
        name = spell(path)
        (leaf,) = jax.tree.leaves(boxed)
        named[(PARAMS, *name[1:]) if name[0] == "params" else (STATE, *name)] = leaf
    return named


def _use_batch_statistics(
    method: Callable[..., Any], args: Any, kwargs: Any, context: nn.module.InterceptorContext
) -> Any:
    layer: Any = context.module
    called: Any = context.orig_method
    if inspect.unwrap(called.func) is not inspect.unwrap(nn.BatchNorm.__call__):
        return method(*args, **kwargs)
    # The mode may be an attribute or an argument, and Linen refuses to get both.
    attribute = layer.use_running_average
    object.__setattr__(layer, "use_running_average", None)
    try:
        return method(*args[:1], **{**kwargs, "use_running_average": False})
    finally:
        object.__setattr__(layer, "use_running_average", attribute)
