"""A loop in plain Python, for `jax.disable_jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import PyTree, first_difference, whole_number
from metagrad._core.loop.checkpoints import skip_unless
from metagrad._core.loop.feeds import Feed, batch_of
from metagrad._core.loop.loop import Step
from metagrad._debugging import is_transformed, quietly


def python_loop(
    step: Step[Any],
    state: PyTree,
    feed: Feed,
    truncate: int | None,
    until: Callable[[PyTree], Any] | None,
) -> tuple[PyTree, PyTree]:
    """What `unroll` returns, for a feed with a step or more."""
    skipped = 0 if truncate is None else len(feed) - whole_number(truncate, "truncate")
    state, outputs = jax.tree.map(jnp.asarray, state), list[PyTree]()
    for number in range(len(feed)):
        batch = jax.tree.map(jnp.asarray, batch_of(feed, number))
        stops = until is not None and until(state)
        if is_transformed(stops) or (stops and not outputs):  # no values decide, or give the types
            with quietly():
                state, output = skip_unless(jnp.logical_not(stops), step, state, batch)
        elif stops:
            output = jax.tree.map(jnp.zeros_like, outputs[-1])
        else:
            state, output = checked_step(step, state, batch)
        if number < skipped:
            state, output = lax.stop_gradient((state, output))
        outputs.append(output)
    return state, jax.tree.map(lambda *rows: jnp.stack(rows), *outputs)


def checked_step(step: Step[Any], state: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
    """One step, which must do what a compiled loop needs."""
    result = step(state, batch)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("`step` must return a pair. Return `(state, output)`, with None for none.")
    if difference := first_difference(state, result[0], "state", dtypes=False):
        raise TypeError(
            f"In `step`, {difference}. A loop's state must keep its structure and shapes."
        )
    return jax.tree.map(jnp.asarray, tuple(result))
