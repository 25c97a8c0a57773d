"""Call a user's loss, and turn whatever it returns into a checked `Loss`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metagrad._checks import PyTree, describe, first_difference, real_scalar, require_arrays
from metagrad._core.state import Context, Loss
from metagrad._jaxpr.program import Program

LossFn: TypeAlias = Callable[[PyTree, PyTree, Context], Any]


def call_loss(loss: LossFn, params: PyTree, batch: PyTree, ctx: Context) -> Loss:
    """Return `loss(params, batch, ctx)` as a `Loss`."""
    # A copy of the containers, so that a loss which assigns to ctx.model_state hides no drift.
    given = jax.tree.map(lambda leaf: leaf, ctx.model_state)
    try:
        result = loss(params, batch, ctx)
    except TypeError as error:
        _explain_signature(loss, error)
        if given is None and "NoneType" in str(error):
            error.add_note(_NO_MODEL_STATE)
        raise
    if not isinstance(result, Loss):
        result = Loss(result)
    require_arrays(result.aux, "aux")
    return result.replace(
        value=_scalar(result.value),
        count=None if result.count is None else real_scalar(result.count, "Loss(count=)"),
        model_state=_next_model_state(given, result.model_state),
    )


def zero_if_empty(loss: Program) -> Program:
    """A traced loss whose value and all its derivatives are zero where its `count` is."""
    if loss.outputs.count is None:
        return loss

    def guarded(*inputs: Any) -> list[Any]:
        def run() -> Loss:
            return loss.result(loss.code(inputs))

        def empty() -> Loss:
            result = lax.stop_gradient(run())
            return result.replace(value=jnp.zeros_like(result.value))

        # The compiler drops what the count and the empty branch do not need.
        return jax.tree.leaves(lax.cond(lax.stop_gradient(run().count) != 0, run, empty))

    return loss.respelled(guarded)


_NO_MODEL_STATE = (
    "ctx.model_state is None because no `model_state` was given to `init`. If the loss needs "
    "one, start with `learner.init(params, model_state=...)`."
)


def _explain_signature(loss: LossFn, error: TypeError) -> None:
    try:
        signature = inspect.signature(loss)
    except (TypeError, ValueError):
        return
    try:
        signature.bind("params", "batch", "ctx")
    except TypeError:
        raise TypeError(
            f"The loss takes {signature}, but it is called as `loss(params, batch, ctx)`. "
            "Give it exactly those three arguments, even if it ignores `ctx`."
        ) from error


def _scalar(value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(
            f"The loss returned a {type(value).__name__}, but it must return a scalar or a `Loss`. "
            "To return more, write `metagrad.Loss(value, aux=..., model_state=...)`."
        )
    if jnp.shape(value) != ():
        raise ValueError(
            f"The loss returned {describe(value)}, of shape {jnp.shape(value)}, but it must be a "
            "scalar. Reduce it, for example with `.mean()`."
        )
    return jnp.asarray(value)


def _next_model_state(given: PyTree, returned: PyTree) -> PyTree:
    if returned is None or (given is None and not jax.tree.leaves(returned)):
        return None
    if given is None:
        raise ValueError(
            "The loss returned a `model_state`, but none was given to `init`. Start with "
            "`learner.init(params, model_state=...)`, or return the values as `aux`."
        )
    require_arrays(returned, "model_state")
    if difference := first_difference(given, returned, "model_state"):
        raise ValueError(
            f"In the loss, {difference}. Return a `model_state` with the structure, shapes and "
            "dtypes of the one given to `init`, or give `init` one like this."
        )
    return returned
