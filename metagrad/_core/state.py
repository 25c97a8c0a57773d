"""The records that pass between a loss, a Learner and its caller."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from metagrad._checks import PyTree, describe


class Record:
    """A frozen dataclass pytree. Unlike a tuple, it can gain fields without breaking callers."""

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the named fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class State(Record):
    """Everything that training changes. `Learner.init` makes one. It prints as a summary.

    Attributes:
        params: The parameters, frozen leaves included.
        opt_state: The optimizer's state, which has `None` in place of each frozen leaf.
        model_state: What the loss updates by itself, such as batch-norm statistics, or None.
        key: The key from which each step's key is derived, or None.
        step: The number of finished updates.

    >>> import jax.numpy as jnp, metagrad as mg, optax
    >>> mg.Learner(lambda w, batch, ctx: w.sum(), optax.adam(0.1)).init(jnp.zeros((100, 50)))
    State(
        params=float32[100, 50],
        opt_state=<3 arrays, 10,001 values, int32 and float32>,
        model_state=None,
        key=None,
        step=0,
    )
    """

    params: PyTree
    opt_state: PyTree
    model_state: PyTree
    key: jax.Array | None
    step: jax.Array

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)
        lines = [f"    {field.name}={_summary(getattr(self, field.name))}," for field in fields]
        return "\n".join(["State(", *lines, ")"])


def _summary(tree: PyTree) -> str:
    leaves = jax.tree.leaves(tree)
    # `jax.tree.map` can put anything into a State, such as shapes or shardings.
    if not leaves or not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves):
        return repr(tree)
    if leaves[0] is not tree:
        arrays = f"{len(leaves)} array{'s' * (len(leaves) > 1)}"
        dtypes = " and ".join(dict.fromkeys(str(leaf.dtype) for leaf in leaves))
        return f"<{arrays}, {sum(math.prod(leaf.shape) for leaf in leaves):,} values, {dtypes}>"
    is_known = not isinstance(tree, jax.core.Tracer | jax.ShapeDtypeStruct)
    is_number = is_known and not tree.shape and jax.dtypes.issubdtype(tree.dtype, np.number)
    return str(tree) if is_number else describe(tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context(Record):
    """The third argument of a loss.

    Attributes:
        step: The number of finished updates.
        key: `fold_in(state.key, state.step)`, or None if the state has no key.
        model_state: The current model state.
        training: A Python bool: True in `Learner.step`, False in `Learner.evaluate`.

    >>> import metagrad as mg, optax
    >>> learner = mg.Learner(lambda w, batch, ctx: w + 10.0 * ctx.training, optax.sgd(0.1))
    >>> state = learner.init(1.0)
    >>> float(learner.step(state, None)[1].loss), float(learner.evaluate(state, None).loss)
    (11.0, 1.0)
    """

    step: jax.Array
    key: jax.Array | None
    model_state: PyTree
    training: bool = dataclasses.field(metadata={"static": True})


def with_step_key(ctx: Context) -> Context:
    """A context that has the state's key, with its step's own in place of that."""
    return ctx if ctx.key is None else ctx.replace(key=jax.random.fold_in(ctx.key, ctx.step))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss(Record):
    """What a loss returns when it has more to say than a scalar.

    Attributes:
        value: The scalar to minimise.
        count: How many terms `value` is the mean of, such as the scored tokens. Micro-batches
            are weighted by it. Where it is zero, the value is taken as zero, even if it is NaN.
        model_state: The next model state. None leaves it unchanged.
        aux: Any tree of arrays, handed back as `Info.aux`.

    >>> import metagrad as mg, optax
    >>> def loss(w, x, ctx):
    ...     return Loss((w - x) ** 2, model_state=ctx.model_state + x, aux={"error": w - x})
    >>> learner = mg.Learner(loss, optax.sgd(0.1))
    >>> state, info = learner.step(learner.init(1.0, model_state=10.0), 3.0)
    >>> float(state.model_state), float(info.aux["error"])
    (13.0, -2.0)
    """

    value: jax.Array
    _: dataclasses.KW_ONLY
    count: jax.typing.ArrayLike | None = None
    model_state: PyTree = None
    aux: PyTree = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Info(Record):
    """One measurement of the loss. `Learner.step` takes it before the update.

    Attributes:
        loss: The loss's value.
        aux: The `aux` of the `Loss`, or None.

    >>> import metagrad as mg, optax
    >>> learner = mg.Learner(lambda w, batch, ctx: w**2, optax.sgd(0.25))
    >>> _, info = mg.unroll(learner.step, learner.init(4.0), mg.repeat(None, 3))
    >>> info.loss.tolist()
    [16.0, 4.0, 1.0]
    """

    loss: jax.Array
    aux: PyTree
