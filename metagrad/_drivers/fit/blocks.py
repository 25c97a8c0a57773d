"""Run any stretch of a feed with one compiled program.

The stretch's start and length are arguments of the program. So a run compiles once, and where it
is cut, by the clock or by a kill, cannot change a single bit of the answer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metagrad._checks import PyTree, named_leaves
from metagrad._core.loop.feeds import Feed, Stream
from metagrad._core.loop.loop import Leaves, Loop, Step, prepare
from metagrad._drivers.batches import Stored, Streamed
from metagrad._jaxpr.arrays import is_staging, row_at, row_shapes, zeros_of
from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.nonfinite import culprit
from metagrad._jaxpr.program import compiled
from metagrad._store.arrays import copied, on_host, plain, spans_hosts, typed
from metagrad._store.identity import Identity
from metagrad._trees import combine, partition

_OUTPUT_BUFFER_BYTES = 2**18  # cleared once per block, so it must be cheap beside a short block
_MOST_RESHARDINGS = 3
# A GPU asks the host whether a loop of unknown length goes on, so short steps go in bursts.
_BURST, _BURST_FLOPS = 16, 1e9
_FINITE, _INFINITE, _NAN = 0, 1, 2


@dataclasses.dataclass(frozen=True)
class Block:
    """What some steps gave."""

    carry: Leaves  # the leaves of the state that steps change
    rows: list[np.ndarray]  # per leaf of the outputs, its plain values with a row per step
    faults: np.ndarray  # per leaf of the carry, the worst that it holds: _FINITE, _INFINITE or _NAN


class Blocks:
    """A step function and its feed, traced and checked as `unroll` does it."""

    def __init__(self, step: Step[Any], state: PyTree, feed: Feed, *, is_saved: bool) -> None:
        self.batches = (
            Streamed(feed, state, is_saved=is_saved) if isinstance(feed, Stream) else Stored(feed)
        )
        self._step = step
        self._loop, self.initial = self._prepared(step, state)
        self.inputs = jax.tree.leaves((self._loop, self.initial, self.batches.template))
        if is_staging() or any(isinstance(leaf, jax.core.Tracer) for leaf in self.inputs):
            raise TypeError(
                "`fit` is driven from the host, so it cannot run under jit, grad, vmap or another "
                "transformation. Use `unroll` there: it takes the same step, state and feed."
            )
        self.steps = len(feed)
        self.state_types, self.output_types = self._loop.step.outputs
        self._rows = jax.tree.leaves(jax.eval_shape(plain, self.output_types))
        row_bytes = sum(math.prod(row.shape) * row.dtype.itemsize for row in self._rows)
        self.capacity = max(
            1, min(self.batches.capacity, _OUTPUT_BUFFER_BYTES // max(row_bytes, 1))
        )
        self._compiled = compiled(_block, self._loop, "fit", static_argnums=0, donate_argnums=2)
        self.spans_hosts = False
        if self.steps and jax.device_count() > 1:
            self._settle()

    def _prepared(self, step: Step[Any], state: PyTree) -> tuple[Loop, Leaves]:
        return prepare(step, state, self.batches.template, "off", None, None)

    def _settle(self) -> None:
        """Shard the first state as blocks will leave it, so that one program runs them all."""
        for _ in range(_MOST_RESHARDINGS):
            before = [leaf.sharding for leaf in jax.tree.leaves(self.initial)]
            self.initial, _, faults = self._call(self.initial, 0, 0)
            if before == [leaf.sharding for leaf in jax.tree.leaves(self.initial)]:
                break
        self.spans_hosts = spans_hosts(faults)

    def _call(self, carry: Leaves, start: int, count: int, *, keeps: bool = True) -> Any:
        xs, offset = self.batches.rows(start, count)
        if keeps or carry is self.initial:
            carry = copied(carry)
        return self._compiled(self.capacity, self._loop, carry, xs, offset, count)

    def run(
        self,
        carry: Leaves,
        start: int,
        count: int,
        *,
        keeps: bool = True,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Block:
        """Take `count` steps, at most `capacity`, of which the first gets batch `start`.

        Unless it `keeps` `carry`, the steps write over that.
        """
        carry, buffers, faults = self._call(carry, start, count, keeps=keeps)
        meanwhile()
        return Block(carry, [on_host(buffer)[:count] for buffer in buffers], on_host(faults))

    def identity(self) -> Identity:
        """What makes this run the one that it is, beside its feed's values."""
        feed = self.batches.template
        return Identity(
            lambda state, row: self._step(state, feed.load(row) if feed.load else row),
            self.state_types,
            feed.shared if feed.xs is None else row_shapes(feed.xs),
            computed={"the initial state": self.state(self.initial)},
        )

    def carry_of(self, leaves: Leaves) -> Leaves:
        """Of one value per leaf of the state, those of the leaves that steps change."""
        return self._loop.carry_of(leaves)

    def state(self, carry: Leaves) -> PyTree:
        """The whole state."""
        return jax.tree.unflatten(
            jax.tree.structure(self.state_types), combine(carry, self._loop.fixed)
        )

    def empty_rows(self) -> list[np.ndarray]:
        """Room on the host for the outputs of the whole feed."""
        return [np.empty((self.steps, *row.shape), row.dtype) for row in self._rows]

    def outputs(self, rows: list[np.ndarray]) -> PyTree:
        """The stacked outputs, as `unroll` returns them."""
        types, structure = jax.tree.flatten(self.output_types)
        return jax.tree.unflatten(structure, map(typed, jax.device_put(rows), types))

    def require_finite(self, before: Leaves, start: int, count: int, block: Block) -> None:
        """Raise if `block` ended badly, after replaying parts of it to find the step."""
        if not block.faults.any() or not self._faulty(block).any():
            return
        while count > 1:
            half = count // 2
            early = self.run(before, start, half)
            if self._faulty(early).any():
                block, count = early, half
            else:
                before, start, count = early.carry, start + half, count - half
        index = int(self._faulty(block).argmax())
        names = [name for name, _ in named_leaves(self.state_types, "state")]
        name = jax.tree.leaves(self.carry_of(names))[index]
        raise FloatingPointError(
            f"The state is not finite after step {start + 1} of {self.steps} (batch {start}, "
            f"counting from 0): {name} holds {'NaN' if block.faults[index] == _NAN else 'inf'}."
            f"{self._culprit(before, start)} Check that batch, "
            "lower the learning rate or clip "
            "the gradients. If the value is meant, pass `check_finite=False`."
        )

    def _culprit(self, before: Leaves, start: int) -> str:
        """A sentence on the operation in the step from `before` that made the value."""
        if self.spans_hosts or any(leaf.is_deleted() for leaf in jax.tree.leaves(before)):
            return ""
        xs, offset = self.batches.rows(start, 1)
        is_checked = iter(self._allowed_faults == _FINITE)
        chosen = jax.tree.map(lambda _: next(is_checked), before)

        def step(loop: Loop, carry: Leaves, row: PyTree) -> PyTree:
            return partition(loop.body(carry, row)[0], chosen)[0]

        source = culprit(step, self._loop, before, row_at(xs, offset))
        return f" It began in {source}." if source else ""

    def _faulty(self, block: Block) -> np.ndarray:
        return block.faults > self._allowed_faults

    @functools.cached_property
    def _allowed_faults(self) -> np.ndarray:
        # A leaf that starts with an infinity uses it as a value, as "the best loss so far" does.
        return np.minimum(self.run(self.initial, 0, 0).faults, _INFINITE)


def _block(
    capacity: int, loop: Loop, carry: Leaves, xs: PyTree, start: int, count: int
) -> tuple[Leaves, list[jax.Array], jax.Array]:
    whole, (loop, carry) = loop, loop.packed(carry)

    def body(loop: Loop, index: jax.Array, running: Any) -> Any:
        carry, buffers = running
        carry, output = loop.body(carry, row_at(xs, start + index))
        rows = jax.tree.leaves(plain(output))
        return carry, [
            lax.dynamic_update_index_in_dim(buffer, row, index, 0, allow_negative_indices=False)
            for buffer, row in zip(buffers, rows, strict=True)
        ]

    rows = jax.tree.leaves(jax.eval_shape(plain, loop.step.outputs[1]))
    buffers = [lax.broadcast(row, (capacity,)) for row in zeros_of(rows)]

    def run(loop: Loop, burst: int) -> Any:
        step, running, done = functools.partial(body, loop), (carry, buffers), 0
        if burst > 1:

            def in_burst(number: jax.Array, running: Any) -> Any:
                return lax.fori_loop(0, burst, lambda i, x: step(number * burst + i, x), running)

            running, done = (
                lax.fori_loop(0, count // burst, in_burst, running),
                count - count % burst,
            )
        return lax.fori_loop(done, count, step, running)

    is_short = capacity >= _BURST and measure(loop.step).largest_flops < _BURST_FLOPS
    carry, buffers = loop.tuned(run, 1, _BURST if is_short else 1)
    carry = whole.unpacked(carry)
    return carry, buffers, faults_of(carry)


def faults_of(carry: Leaves) -> jax.Array:
    """For each leaf, the worst that it holds."""
    return jnp.asarray([_worst(leaf) for leaf in jax.tree.leaves(carry)], jnp.int32)


def _worst(leaf: jax.Array) -> jax.typing.ArrayLike:
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return _FINITE
    return jnp.where(jnp.isnan(leaf), _NAN, jnp.isinf(leaf).astype(jnp.int32)).max(initial=_FINITE)
