"""The one interface to every model library."""

import dataclasses
import sys
from typing import Any

import jax

from metagrad._checks import PyTree, first_difference
from metagrad._core.state import Context, Record
from metagrad._jaxpr.arrays import is_staging
from metagrad._jaxpr.program import Program, compiled, trace
from metagrad._jaxpr.stacks import Packing, Row, dense, on_rows
from metagrad.models._adapter import Adapter, Call, Method
from metagrad.models._layout import Name, flattened, nested


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    """The weights beside `params`. Those of layers that run as a loop are kept in stacks."""

    arrays: list[jax.Array]
    packing: Packing = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, weights: dict[Name, Any], adapter: Adapter) -> "Frozen":
        tree, stacks = nested(weights), getattr(adapter, "stacks_layers", False)
        packing = Packing.of(tree, 0 if stacks else len(weights) + 1)
        return cls(packing.pack(tree), packing)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SplitModel(Record):
    """A model's arrays, and pure functions of them. `split` makes one.

    Attributes:
        params: Nested dicts with paths such as `"head/kernel"`. A tied weight appears once,
            and a frozen one not at all.
        model_state: The same for batch-norm statistics and other state, or None if there is none.

    >>> import jax.numpy as jnp, metagrad as mg, optax
    >>> from flax import nnx
    >>> net = split(nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
    >>> def loss(params, x, ctx):
    ...     y, model_state = net.apply(params, ctx, x)
    ...     return mg.Loss(y.mean(), model_state=model_state)
    >>> learner = mg.Learner(loss, optax.sgd(0.5))
    >>> state, _ = learner.step(learner.init(net.params), jnp.ones((4, 2)))
    >>> net.merge(state.params).bias[...].tolist()
    [-0.5]
    """

    params: PyTree
    model_state: PyTree
    _adapter: Adapter = dataclasses.field(repr=False, metadata={"static": True})
    _frozen: Frozen | None = dataclasses.field(default=None, repr=False)

    def apply(
        self, params: PyTree, ctx: Context, /, *args: Any, method: Method = None, **kwargs: Any
    ) -> tuple[Any, PyTree]:
        """Run the model on a batch, and return its output and the next `model_state`.

        The mode comes from `ctx.training`, the state from `ctx.model_state` and all randomness
        from `ctx.key`. A mode argument of the model, such as `train`, is filled in unless given.

        Args:
            params: A tree like `self.params`, in any floating-point dtypes.
            ctx: The loss's third argument.
            *args: The model's inputs.
            method: The name of a method to call, or a function `(model, *args, **kwargs)`.
            **kwargs: More arguments for the model. An Equinox model's examples share them.
        """
        if not isinstance(ctx, Context):
            raise TypeError(
                f"`ctx` is a {type(ctx).__name__}, but it must be the `Context` that the loss "
                "got. Write `apply(params, ctx, x)`; outside a loss, call the model that "
                "`merge` returns."
            )
        self._check(params, ctx.model_state, "`learner.init(params, model_state=...)`")
        call = Call(method, args, kwargs)
        if self._frozen and self._frozen.packing:
            output, new_state = _apply_on_stacks(self._adapter, params, self._frozen, ctx, call)
        else:
            output, new_state = self._adapter.apply(_joined(params, self._weights()), ctx, call)
        if new_state is None:
            return output, None
        # A layer may widen its statistics, but a loop's state must keep its dtypes.
        return output, jax.tree.map(
            lambda old, new: new if new.dtype == old.dtype else new.astype(old.dtype),
            ctx.model_state,
            new_state,
        )

    def merge(self, params: PyTree, model_state: PyTree = None) -> Any:
        """Put values back into the library's own form. The model given to `split` is untouched.

        Returns:
            For Linen the variables, and for NNX or PyTorch a new module. For Equinox a new model,
            or `(model, state)` if it has state.
        """
        self._check(params, model_state, "`merge(params, model_state)`")
        return self._adapter.merge(_joined(params, self._weights()), model_state)

    def _weights(self) -> PyTree:
        """The frozen ones."""
        return self._frozen.packing.unpack(self._frozen.arrays) if self._frozen else {}

    def _check(self, params: PyTree, model_state: PyTree, remedy: str) -> None:
        if difference := first_difference(self.params, params, "params", dtypes=False):
            raise ValueError(
                f"`params` does not fit the model: from its own to these, {difference}. "
                "Pass a tree like the `.params` that `split` gave."
            )
        if self.model_state is None:
            return
        if model_state is None:
            raise ValueError(
                "The model has state, such as batch-norm statistics, but `model_state` is None. "
                f"Pass one like the `.model_state` that `split` gave, as in {remedy}."
            )
        if difference := first_difference(
            self.model_state, model_state, "model_state", dtypes=False
        ):
            raise ValueError(
                f"`model_state` does not fit the model: from its own to this, {difference}. "
                "Pass a tree like the `.model_state` that `split` gave."
            )


def _joined(params: PyTree, frozen: PyTree) -> PyTree:
    return nested(flattened(params) | flattened(frozen)) if frozen else params


def _apply_on_stacks(
    adapter: Adapter, params: PyTree, frozen: Frozen, ctx: Context, call: Call
) -> tuple[Any, PyTree]:
    types = jax.tree.map(
        lambda x: (
            jax.ShapeDtypeStruct(x.stack.shape[1:], x.stack.dtype) if isinstance(x, Row) else x
        ),
        frozen.packing.rows(frozen.arrays),
    )
    program = trace(lambda *parts: adapter.apply(_joined(*parts), ctx, call), params, types)
    return (_run if is_staging() else compiled(_run, program, "apply"))(program, params, frozen)


def _run(program: Program, params: PyTree, frozen: Frozen) -> PyTree:
    packing = Packing.of(params, 0)
    rows = packing.rows(packing.pack(params)), frozen.packing.rows(frozen.arrays)
    return dense(on_rows(program, *rows))


def split(
    model: Any, variables: Any = None, *, transductive: bool = False, takes_batch: bool = False
) -> SplitModel:
    """Split a Flax, Equinox or PyTorch model into `params`, `model_state` and `apply`.

    Args:
        model: The module. It is never changed.
        variables: For Linen, what `model.init` returned. For Equinox, the `eqx.nn.State` if any.
        transductive: Batch norm uses the current batch in evaluation too, so that a prediction
            depends on the other queries. By default evaluation uses the running statistics.
        takes_batch: This Equinox model handles a whole batch itself, as Flax models always do.
            By default it takes one example, and `apply` maps it over the leading axis.

    >>> from flax import nnx
    >>> net = split(nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    >>> sorted(net.params), sorted(net.model_state)
    (['bias', 'scale'], ['mean', 'var'])
    """
    if _is_module(model, "torch.nn"):
        return _split_torch(model, variables, transductive)
    adapter: Any
    if _is_module(model, "flax.linen"):
        from metagrad.models._linen import LinenAdapter

        adapter = LinenAdapter(model, variables, transductive)
    elif _is_module(model, "flax.nnx"):
        from metagrad.models._nnx import NnxAdapter

        adapter = NnxAdapter(model, variables, transductive)
    elif _is_module(model, "equinox"):
        from metagrad.models._equinox import EquinoxAdapter

        adapter = EquinoxAdapter(model, variables, transductive, takes_batch)
    else:
        found = "class" if isinstance(model, type) else type(model).__name__
        raise TypeError(
            f"`model` is a {found}, but it must be an instance of a Flax Linen, Flax NNX, "
            "Equinox or PyTorch module. A plain function of a tree of arrays needs no `split`."
        )
    params, model_state = adapter.layout.initial()
    return SplitModel(params, model_state, adapter)


def _split_torch(model: Any, variables: Any, transductive: bool) -> SplitModel:
    from metagrad.models._torch.adapter import TorchAdapter

    adapter = TorchAdapter(model, variables, transductive)
    params, model_state = adapter.layout.initial()
    weights = flattened(params)
    frozen = {path: weights.pop(path) for path in adapter.frozen}
    return SplitModel(nested(weights), model_state, adapter, Frozen.of(frozen, adapter))


def _is_module(model: Any, library: str) -> bool:
    # A library that nobody has imported cannot have made the model.
    return library in sys.modules and isinstance(model, sys.modules[library].Module)
