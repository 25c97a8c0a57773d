"""`fit`'s blocks in plain Python, for `jax.disable_jit`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree
from metagrad._core.loop.feeds import Feed, batch_of
from metagrad._core.loop.loop import Leaves, Loop, Step, prepare
from metagrad._core.loop.stepping import checked_step
from metagrad._debugging import if_traceable, quietly
from metagrad._drivers.fit.blocks import Blocks, faults_of
from metagrad._jaxpr.arrays import zeros_of
from metagrad._store.arrays import plain
from metagrad._store.identity import Identity


class SteppedBlocks(Blocks):
    """The user's step sees real values, once for each batch."""

    def _prepared(self, step: Step[Any], state: PyTree) -> tuple[Loop, Leaves]:
        # Only a real step tells the types of a function that cannot be traced.
        state, template = jax.tree.map(jnp.asarray, state), self.batches.template
        self._first: Any = checked_step(step, state, self._batch(template.xs, 0))
        types = jax.eval_shape(lambda: self._first)
        with quietly():
            return prepare(lambda *_: zeros_of(types), state, template, "off", None, None)

    def _batch(self, xs: PyTree, row: int) -> PyTree:
        feed: Feed = dataclasses.replace(self.batches.template, xs=xs)
        return jax.tree.map(jnp.asarray, batch_of(feed, row))

    def _call(self, carry: Leaves, start: int, count: int, *, keeps: bool = True) -> Any:
        xs, offset = self.batches.rows(start, count) if count else (None, 0)
        state, rows = self.state(carry), []
        for number in range(count):
            if start + number or self._first is None:
                state, output = checked_step(self._step, state, self._batch(xs, offset + number))
            else:
                (state, output), self._first = self._first, None
            rows.append(jax.tree.leaves(plain(output)))
        carry = jax.tree.leaves(state)
        return carry, list(map(jnp.stack, zip(*rows, strict=True))), faults_of(carry)

    def _settle(self) -> None:
        """No compiled program cares where the state lies."""

    def identity(self) -> Identity:
        with jax.disable_jit(False):
            if found := if_traceable(super().identity):
                return found
        raise ValueError(
            "A saved run is known by its trace, but this step reads a value, as `float(x)` does. "
            "Leave `directory` out, and start from `load(directory, state)`."
        )

    def require_finite(self, *args: Any) -> None:
        with quietly():
            super().require_finite(*args)

    def _culprit(self, before: Leaves, start: int) -> str:
        return " With `jax.debug_nans()`, JAX names the line."
