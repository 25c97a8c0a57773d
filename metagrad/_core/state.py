"""The records that pass between a loss, a Learner and its caller."""

import dataclasses
from typing import Any, Self

import jax

from metagrad._checks import PyTree


class Record:
    """A frozen dataclass pytree. Unlike a tuple, it can gain fields without breaking callers."""

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the named fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State(Record):
    """Everything that training changes. `Learner.init` makes one.

    Attributes:
        params: The parameters, frozen leaves included.
        opt_state: The optimizer's state, which has `None` in place of each frozen leaf.
        model_state: What the loss updates by itself, such as batch-norm statistics, or None.
        key: The key from which each step's key is derived, or None.
        step: The number of finished updates.
    """

    params: PyTree
    opt_state: PyTree
    model_state: PyTree
    key: jax.Array | None
    step: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context(Record):
    """The third argument of a loss.

    Attributes:
        step: The number of finished updates.
        key: `fold_in(state.key, state.step)`, or None if the state has no key.
        model_state: The current model state.
        training: A Python bool: True in `Learner.step`, False in `Learner.evaluate`.
    """

    step: jax.Array
    key: jax.Array | None
    model_state: PyTree
    training: bool = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss(Record):
    """What a loss returns when it has more to say than a scalar.

    Attributes:
        value: The scalar to minimise.
        model_state: The next model state. None leaves it unchanged.
        aux: Any tree of arrays, handed back as `Info.aux`.
    """

    value: jax.Array
    _: dataclasses.KW_ONLY
    model_state: PyTree = None
    aux: PyTree = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Info(Record):
    """One measurement of the loss. `Learner.step` takes it before the update.

    Attributes:
        loss: The loss's value.
        aux: The `aux` of the `Loss`, or None.
    """

    loss: jax.Array
    aux: PyTree
