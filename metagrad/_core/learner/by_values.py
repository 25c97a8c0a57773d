"""A step under `jax.disable_jit`: by `jax.grad` of the user's own code, which sees real values."""

from collections.abc import Callable
from typing import Any

import jax

from metagrad import optim
from metagrad._checks import PyTree
from metagrad._core.learner import descent
from metagrad._core.learner.calls import Calls, require_real
from metagrad._core.state import Context, Loss
from metagrad._debugging import if_traceable, is_transformed, quietly
from metagrad._jaxpr.traits import Trait
from metagrad._rules.stepping import differs_from_plain_jax, refuse_rules


def step(
    calls: Calls, optimize: Callable[..., Any], first_order: bool, *args: PyTree
) -> tuple[PyTree, PyTree, jax.Array, Loss] | None:
    """As `Problem.step`. None if the result must come from a trace, to be exact."""
    ctx: Context
    ctx, batch, frozen, active, before, gates = args
    held = jax.lax.stop_gradient if first_order else lambda tree: tree

    def loss(active: PyTree, frozen: PyTree) -> tuple[jax.Array, Loss]:
        result = calls.by_values(ctx, batch, frozen, active)
        require_real(result.value)
        return result.value, result

    def value_fn(active: PyTree) -> jax.Array:
        with quietly():
            return loss(active, held(frozen))[0]

    grads, result = jax.grad(loss, has_aux=True)(*held((active, frozen)))
    given = active, before, grads, result.value
    update = if_traceable(lambda: descent.traced(optimize, value_fn, gates, *given))
    shown = given if update is None else jax.lax.stop_gradient(given)
    following = descent.applied(optimize, value_fn, gates, *shown)
    with quietly():
        if first_order and is_transformed((active, frozen)):
            result = jax.vjp(loss, active, frozen, has_aux=True)[2]  # with all its derivatives
        may_skip = update is not None and update.has(Trait.FINITENESS_TEST)
        if needs_traces(calls, result, ctx, batch, frozen, active, may_skip=may_skip):
            return None
    if update is not None:  # whose derivative is safe
        following = optim.made_safe(descent.checked(update, gates), before)(*given)
    return following[0], following[1], ctx.step + 1, result


def needs_traces(calls: Calls, result: Loss, *args: PyTree, may_skip: bool = False) -> bool:
    """Whether the meta-gradient needs rules of ours that only a trace can have."""
    if not is_transformed(result):
        return False
    if (loss := if_traceable(lambda: calls.traced(*args))) is None:
        constants = jax.lax.stop_gradient(args)
        refuse_rules(lambda: calls.by_values(*constants), differs_from_plain_jax)
    return loss is not None and (may_skip or differs_from_plain_jax(loss))
