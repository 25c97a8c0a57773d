"""One differentiable loop over any step function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import PyTree, spell_bytes
from metagrad._core.loop.checkpoints import Checkpoints, Schedule, checkpointed_scan
from metagrad._core.loop.feeds import Feed, require_feed
from metagrad._core.loop.interception import intercepted, stored
from metagrad._core.loop.loop import Carry, Leaves, Loop, Step, prepare
from metagrad._core.loop.stepping import python_loop
from metagrad._debugging import filtered
from metagrad._jaxpr.arrays import is_staging, is_stepping
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import compiled
from metagrad._trees import combine


@filtered
def unroll(
    step: Step[Carry],
    state: Carry,
    feed: Feed,
    *,
    checkpoints: Checkpoints = "auto",
    truncate: int | None = None,
    until: Callable[[Carry], jax.typing.ArrayLike] | None = None,
) -> tuple[Carry, PyTree]:
    """Run `step` over `feed` as a Python loop would, in a program of constant size.

    Args:
        step: `step(state, batch) -> (state, output)`, such as `learner.step`.
        state: Any tree of arrays. A leaf that `step` hands on untouched is never stored.
        feed: From `repeat` or `each`.
        checkpoints: How many states the backward pass may store; it recomputes the others, and
            the answer is the same. Any number from 2 up works, but reverse mode of a derivative
            may need `2 * ceil(log2(steps))`. `"auto"` chooses from the step count and the state's
            size. `"off"` recomputes nothing.
        truncate: Differentiate only the feed's last `truncate` steps. If that cuts any off, the
            state before them and the earlier outputs are constants.
        until: `until(state)` is tested before each step. Once it is true, the state stays as it
            is and the outputs are zero.

    Returns:
        The final state, and the outputs stacked along a new leading axis.

    >>> import metagrad as mg
    >>> def power(base):
    ...     return mg.unroll(lambda x, _: (x * base, x), 1.0, mg.repeat(None, 3))[0]
    >>> float(power(2.0)), float(jax.grad(power)(2.0))
    (8.0, 12.0)
    """
    feed = stored(feed)
    require_feed(feed)
    if len(feed) and is_stepping():
        return python_loop(step, state, feed, truncate, until)
    loop, carry = prepare(step, state, feed, checkpoints, truncate, until)
    if not loop.skipped and (answer := intercepted(step, state, feed, until)):
        return answer
    run = _tuned_run if is_staging() else compiled(_tuned_run, loop, name="unroll")
    carry, outputs = run(loop, carry, feed.xs)
    fixed = lax.stop_gradient(loop.fixed) if loop.skipped else loop.fixed
    return jax.tree.unflatten(jax.tree.structure(state), combine(carry, fixed)), outputs


def _tuned_run(loop: Loop, carry: Leaves, xs: PyTree) -> tuple[Leaves, PyTree]:
    packed, carry = loop.packed(carry)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(carry))

    def run(loop: Loop, schedule: Schedule) -> tuple[Leaves, PyTree]:
        chosen = schedule.describe(loop.tracked, f"states of {spell_bytes(size)}")
        with noted(f"unroll of {loop.tracked} steps: {chosen}"):
            return _run(loop, schedule, carry, xs)

    carry, outputs = packed.tuned(run, *loop.schedules)
    return loop.unpacked(carry), outputs


def _run(loop: Loop, schedule: Schedule, carry: Leaves, xs: PyTree) -> tuple[Leaves, PyTree]:
    def scan(loop: Loop, carry: Leaves, xs: PyTree, steps: int, schedule: Schedule) -> Any:
        # JAX hashes the functions that it traces, and a bound method would hash the arrays.
        return checkpointed_scan(lambda *args: loop.body(*args), carry, xs, steps, schedule)

    if not loop.skipped:
        return scan(loop, carry, xs, loop.tracked, schedule)
    early_xs = jax.tree.map(lambda leaf: leaf[: loop.skipped], xs)
    late_xs = jax.tree.map(lambda leaf: leaf[loop.skipped :], xs)
    carry, early = scan(*lax.stop_gradient((loop, carry, early_xs)), loop.skipped, Schedule())
    loop = dataclasses.replace(loop, fixed=lax.stop_gradient(loop.fixed))
    carry, late = scan(loop, carry, late_xs, loop.tracked, schedule)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), early, late)
