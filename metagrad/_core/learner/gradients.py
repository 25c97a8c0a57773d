"""The inner gradient, in each of the ways in which it can be differentiated again."""

import functools
import operator
from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
from jax import lax

from metagrad._checks import PyTree
from metagrad._core.state import Loss
from metagrad._jaxpr.arrays import varying_like
from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.traits import Change, Trait
from metagrad._rules import obstacles
from metagrad._rules.exact import trace_exact
from metagrad._rules.mixed_mode import (
    mixed_mode_gradient,
    with_checkpointed_scans,
    with_products_stored,
    with_sums_recomputed,
)
from metagrad._rules.skipped import with_zeros_kept
from metagrad.config import is_outlining

MixedMode: TypeAlias = bool | Literal["auto"]
# From `loss(frozen, active)` and those two, its result and its gradient by `active`.
Gradient: TypeAlias = Callable[[Program, PyTree, PyTree], tuple[Loss, PyTree]]

_MIXED_MODE_BYTES = 8 * 2**20  # below this, what a gradient stores stays in cache


def traced_per_device(
    trace_at: Callable[[PyTree], Program], params: PyTree
) -> tuple[Program, PyTree]:
    """A loss, traced at `params` as each device of a `shard_map` holds them, and those.

    JAX sums the gradient of a shared value over the devices. That is right if the loss is the same
    on all, as after a `pmean`. If each has a loss of its own, it must get its own gradient.
    """
    loss = trace_at(params)
    value = jax.tree.leaves(loss.outputs)[0]
    own = jax.tree.map(lambda leaf: varying_like(leaf, value), params)
    is_same = all(map(operator.is_, jax.tree.leaves(own), jax.tree.leaves(params)))
    return (loss, params) if is_same else (trace_at(own), own)


def choose(loss: Program, first_order: bool, mixed_mode: MixedMode, may_skip: bool) -> Gradient:
    """The gradient for this loss. `may_skip` says that the optimizer looks for NaN."""
    gradient: Gradient = outline if is_outlining() else plain
    if not may_skip and mixes_modes(loss, mixed_mode):
        gradient = functools.partial(mixed, stores=mixed_mode == "auto")
    elif gradient is plain and mixed_mode == "auto" and loss.allows(Change.MIX_MODES_UNASKED):
        gradient = lean
    if first_order:
        gradient = functools.partial(at_constant_parameters, gradient)
    if may_skip:
        gradient = functools.partial(safe_to_skip, gradient)
    return gradient


def for_evaluation(loss: Program, mixed_mode: MixedMode) -> Program:
    """The loss in a form whose own backward pass stores as little as that of a step."""
    checkpointed = with_products_stored if mixed_mode == "auto" else with_checkpointed_scans
    return checkpointed(loss) if mixes_modes(loss, mixed_mode) else loss


def mixes_modes(loss: Program, mixed_mode: MixedMode) -> bool:
    """Whether the backward pass of a step takes the loss's slope in forward mode."""
    if is_outlining():
        return False
    if mixed_mode != "auto":
        return bool(mixed_mode) and loss.allows(Change.MIX_MODES)
    # It saves only what lies within blocks.
    has_blocks = loss.has(Trait.SCAN | Trait.CHECKPOINT)
    is_fit = has_blocks and loss.allows(Change.MIX_MODES_UNASKED)
    return is_fit and measure(loss).total_bytes >= _MIXED_MODE_BYTES


def outline(loss: Program, frozen: PyTree, active: PyTree) -> tuple[Loss, PyTree]:
    """Stands for the gradient in a run's identity, so a change here changes every digest."""
    result = loss(frozen, active)
    return result, jax.tree.map(
        lambda x: x * lax.convert_element_type(result.value, x.dtype), active
    )


def plain(loss: Program, frozen: PyTree, active: PyTree) -> tuple[Loss, PyTree]:
    """`jax.grad`, which JAX differentiates like any other code."""

    def run(active: PyTree) -> tuple[Loss, PyTree]:
        grads, result = jax.grad(_with_result(loss, frozen), has_aux=True)(active)
        return result, grads

    if not loss.has(obstacles.SUSPECTS):
        return run(active)
    # A backward rule brings in code that was not in the loss.
    return obstacles.explained(trace_exact(run, active), active)


def lean(loss: Program, frozen: PyTree, active: PyTree) -> tuple[Loss, PyTree]:
    """The same, where a loop in the loss does not store its simplest arithmetic."""
    return plain(with_sums_recomputed(loss) if loss.has(Trait.SCAN) else loss, frozen, active)


def mixed(loss: Program, frozen: PyTree, active: PyTree, *, stores: bool) -> tuple[Loss, PyTree]:
    """The same, with a backward pass that stores less."""
    with noted("Learner: mixed mode"):
        return mixed_mode_gradient(loss.given(frozen), active, stores=stores)


def at_constant_parameters(
    gradient: Gradient, loss: Program, frozen: PyTree, active: PyTree
) -> tuple[Loss, PyTree]:
    """`gradient` with no derivative by the parameters. The result keeps all of its own."""
    # The two evaluations share their work once compiled.
    if loss.has(Trait.HOOK):
        # An unused `vjp` uses up the hooks, which belong to the inner gradient.
        _, _, result = jax.vjp(_with_result(loss, frozen), active, has_aux=True)
    else:
        result = loss(frozen, active)
    return result, gradient(loss, *lax.stop_gradient((frozen, active)))[1]


def safe_to_skip(
    gradient: Gradient, loss: Program, frozen: PyTree, active: PyTree
) -> tuple[Loss, PyTree]:
    """`gradient`, of which the entries that are not finite may be left out with no harm."""
    return with_zeros_kept(trace(lambda: gradient(loss, frozen, active)))()


def _with_result(loss: Program, frozen: PyTree) -> Callable[[PyTree], tuple[jax.Array, Loss]]:
    def value_and_result(active: PyTree) -> tuple[jax.Array, Loss]:
        result = loss(frozen, active)
        return result.value, result

    return value_and_result
