"""What a term that is added to some steps' losses does to a measurement.

If the term l joins the loss of step t with the weight w, the measurement's slope by w at zero is
`<c, grad l> + d * l`. Here c and d are the cotangents of that step's gradient and value. One
backward pass finds them, and each l then costs one derivative in forward mode.
"""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, describe
from metagrad._core.learner import nudges
from metagrad._core.loop.feeds import Feed, batch_of, each
from metagrad._core.loop.unroll import unroll
from metagrad._core.state import Context, with_step_key
from metagrad._drivers.replay.driver import run_pieces
from metagrad._drivers.replay.programs import Programs
from metagrad._drivers.replay.rows import Rows
from metagrad._drivers.replay.run import Options
from metagrad._jaxpr.hoisting import split_by
from metagrad._jaxpr.program import Program, compiled, trace
from metagrad._jaxpr.traits import Trait
from metagrad._phases import announce
from metagrad._rules.exact import trace_as_written, trace_exact
from metagrad._store.identity import Identity
from metagrad._store.store import Saving
from metagrad._trees import combine
from metagrad.attribution._problem import NOTHING_TO_REPLAY, Problem
from metagrad.config import at_full_precision

Losses = Callable[[PyTree, PyTree, Context], jax.Array]


class Added:
    """The slopes by the weights of rows that join these `steps` of a problem's longest `unroll`."""

    def __init__(self, problem: Problem, steps: Sequence[int], losses: Losses) -> None:
        self._problem, self._steps = problem, np.array(steps, np.int32)
        self._losses = at_full_precision(losses)
        self._seen = trace_as_written(lambda: self._seen_by_step(None, 0)).outputs
        self._points: list[PyTree] = []  # for each step, what its Learner saw, and the cotangents
        self._scorers: dict[Any, Callable[[PyTree], Any]] = {}
        if any(leaf.dtype.kind == "c" for leaf in jax.tree.leaves(self._seen[0])):
            raise TypeError("The parameters are complex. Train their two parts as real arrays.")

    def identity(self, rows: PyTree) -> Identity:
        """What makes the scores of rows like these the ones that they are."""
        problem = self._problem

        def outline(weights: jax.Array, seen: PyTree, rows: PyTree) -> PyTree:
            return problem.measure(problem.train(weights)), self._each_loss(
                seen[0], seen[1], seen[2], rows
            )

        return Identity(outline, problem.ones, self._seen, rows)

    def check(self, rows: PyTree) -> None:
        """Find a mistake in the loss before any training."""
        point = self._seen, self._seen[0], jax.ShapeDtypeStruct((), self._problem.ones.dtype)
        if trace_as_written(self._each_loss, *self._seen, rows).has(
            Trait.BACKWARD_RULE | Trait.HOOK
        ):
            raise TypeError(
                "`losses` has a `custom_vjp` or a hook, but rows are scored in forward mode. Use "
                "a `custom_jvp`, or put the rows into `train` at weight zero and use `jax.grad`."
            )
        trace(self._slopes, point, rows)

    def train(self, options: Options, saving: Saving) -> None:
        """Find the cotangents, and the states that they belong to."""
        size = sum(leaf.size for leaf in jax.tree.leaves(self._seen[0])) + 1
        nudged = Problem(self._nudged, self._problem.measure, (len(self._steps), size), None)
        numbers = np.arange(nudged.steps or 0, dtype=np.int32)
        if (pieces := nudged.pieces(numbers)) is None:
            raise ValueError(NOTHING_TO_REPLAY)
        run = pieces, nudged.ones, Rows(each(numbers)), None
        cotangents = run_pieces(*run, options, saving, nudged.identity)[1]
        if not cotangents.any():
            raise ValueError(
                f"Nothing in the steps {self._steps.tolist()} moves the measurement, so all scores "
                "would be zero. Score at a step whose rate is not zero, or train for more steps."
            )
        programs = Programs(pieces, nudged.ones, None)
        programs.compile_advance(numbers[0])
        announce(f"Training up to step {self._steps[-1]} again, for the states to score at")
        look = trace_as_written(self._seen_by_step, pieces.state_types, numbers[0])
        for step, cotangent, state in zip(self._steps, cotangents, self._at(programs), strict=True):
            seen = compiled(Program.__call__, look)(look, state, step)
            self._points.append((seen, _gradient_in(cotangent, seen[0]), cotangent[-1]))

    def scores(self, rows: PyTree) -> np.ndarray:
        """For each row, the slope by one weight for all the steps, and the sum of its losses."""
        kind = jax.tree.structure(rows), *map(describe, jax.tree.leaves(rows))
        if kind not in self._scorers:
            self._scorers[kind] = self._scorer(rows)
        return self._scorers[kind](rows)

    def _scorer(self, rows: PyTree) -> Callable[[PyTree], np.ndarray]:
        announce(f"Compiling the scores of rows like {describe(jax.tree.leaves(rows)[0])}")
        whole = trace(self._slopes, self._points[0], rows)
        # What no row enters, such as a statistic of the step's own batch, is computed once.
        first, rest = split_by(whole, len(jax.tree.leaves(rows)))
        once, score = (compiled(Program.__call__, part) for part in (first, rest))
        given = [(once(first, point), point) for point in self._points]
        return lambda rows: sum(np.asarray(score(rest, *x, rows), np.float64) for x in given)  # type: ignore[return-value]

    def _slopes(self, point: PyTree, rows: PyTree) -> jax.Array:
        (active, frozen, ctx), direction, by_value = point
        losses = trace_exact(lambda active: self._each_loss(active, frozen, ctx, rows), active)
        values, slopes = jax.jvp(losses, (active,), (direction,))
        return jnp.stack([slopes + by_value * values, values], 1)

    def _each_loss(self, active: PyTree, frozen: PyTree, ctx: Context, rows: PyTree) -> jax.Array:
        ctx = with_step_key(ctx)
        found = self._losses(combine(active, frozen), rows, ctx)
        if getattr(found, "shape", None) != (count := len(jax.tree.leaves(rows)[0]),):
            what = describe(found) if hasattr(found, "shape") else f"a {type(found).__name__}"
            raise ValueError(
                f"`losses` gave {what} for {count} rows. Return a vector with each row's loss."
            )
        return found

    def _at(self, programs: Programs) -> Iterator[PyTree]:
        carry = programs.start()
        for step in range(self._steps[-1] + 1):
            if step in self._steps:
                yield programs.pieces.state_of(programs.shared, carry[: programs.own])
            carry = programs.advance(carry, np.int32(step))

    def _seen_by_step(self, state: PyTree, number: Any) -> PyTree:
        """What the Learner gets at this state, or else at the first."""
        found: list[PyTree] = []

        def look(step: Any, first: PyTree, feed: Feed, until: Any) -> None:
            if until is not None:
                raise ValueError("`train` may stop before a scored step. Leave `until` out.")
            with nudges.nudging(lambda *seen: found.append(seen)):
                step(first if state is None else state, batch_of(feed, number))

        self._problem.train_with(look, self._problem.ones)
        if len(found) != 1:
            raise ValueError(
                f"Each step of the longest `unroll` in `train` calls `Learner.step` {len(found)} "
                "times, so there is no one loss that a row could join. Call it once, and outside "
                "any jit of your own."
            )
        return found[0]

    def _nudged(self, ones: jax.Array) -> PyTree:
        """The training, with row i of `ones - 1` added at the scored step i."""
        around = contextvars.copy_context()  # in which a replay stands in for the new `unroll`

        def run(step: Any, state: PyTree, feed: Feed, until: Any) -> PyTree:
            def load(number: jax.Array) -> PyTree:
                is_here = number == self._steps
                nudge = jnp.where(is_here.any(), ones[is_here.argmax()] - 1, 0)
                return batch_of(feed, number), nudge

            def nudged_step(state: PyTree, given: PyTree) -> PyTree:
                with nudges.nudging(lambda *_: given[1]):
                    return step(state, given[0])

            numbers = np.arange(len(feed), dtype=np.int32)
            return around.run(unroll, nudged_step, state, each(numbers, load))

        return self._problem.train_with(run, self._problem.ones)


_gradient_in = jax.jit(nudges.gradient_in)
