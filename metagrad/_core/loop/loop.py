"""A step function and its feed, traced and checked. `unroll` and `fit` both run one."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from metagrad._checks import (
    PyTree,
    describe,
    first_difference,
    require_arrays,
    same_structure,
    whole_number,
)
from metagrad._core.loop.checkpoints import Checkpoints, Schedule, choose_schedules, skip_unless
from metagrad._core.loop.feeds import Feed, require_feed
from metagrad._cpu.tuning import tuned_with
from metagrad._jaxpr.arrays import row_shapes, varying_like
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.stacks import Packing, dense, on_rows
from metagrad._rules.exact import trace_exact
from metagrad._trees import combine, partition
from metagrad.config import is_outlining

Carry = TypeVar("Carry")
Result = TypeVar("Result")
Setting = TypeVar("Setting")
Step: TypeAlias = Callable[[Carry, PyTree], tuple[Carry, PyTree]]
Leaves: TypeAlias = list[Any]  # one entry per leaf of the state: an array, or None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loop:
    """A traced loop. Its leaves are all the values that every step shares.

    The state's leaves are split into the `fixed` ones, which no step changes, and the carry.
    """

    step: Program
    load: Program
    until: Program | None
    fixed: Leaves
    skipped: int = dataclasses.field(metadata={"static": True})  # steps before the truncation
    tracked: int = dataclasses.field(metadata={"static": True})
    schedules: tuple[Schedule, ...] = dataclasses.field(metadata={"static": True})  # CPU, others
    packing: Packing = dataclasses.field(metadata={"static": True})  # of the carry

    def tuned(self, run: Callable[["Loop", Setting], Result], *settings: Setting) -> Result:
        """`run(loop, setting)` for the platform, from a setting for a CPU and one for others."""

        def with_step(step: Program, setting: Setting) -> Result:
            return run(dataclasses.replace(self, step=step), setting)

        return tuned_with(with_step, self.step, *settings)

    def body(self, carry: Leaves, x: PyTree) -> tuple[Leaves, PyTree]:
        """One step, on the batch for the row `x` of the feed."""
        # Loading stays outside the `cond`, which under vmap copies its inputs once per task.
        batch = self.load(x)
        if self.until is None:
            return self._advance(carry, batch)
        stopped = self.until(combine(carry, self.fixed))
        return skip_unless(jnp.logical_not(stopped), self._advance, carry, batch)

    def packed(self, carry: Leaves) -> tuple["Loop", Leaves]:
        """The same loop with like leaves in stacks, and its carry. `unpacked` undoes that."""
        if not self.packing:
            return self, carry
        arrays, fixed = self.packing.pack(carry), jax.tree.leaves(self.fixed)

        def on_state(program: Program, leaves: Leaves, *batch: PyTree) -> PyTree:
            rest = jax.tree.unflatten(jax.tree.structure(self.fixed), leaves[len(arrays) :])
            return on_rows(program, combine(self.packing.rows(leaves[: len(arrays)]), rest), *batch)

        def step(leaves: Leaves, batch: PyTree) -> tuple[Leaves, PyTree]:
            state, output = on_state(self.step, leaves, batch)
            following = self.packing.pack(self.carry_of(jax.tree.leaves(state)))
            return [*following, *leaves[len(arrays) :]], dense(output)

        until, leaves = self.until, [*arrays, *fixed]
        loop = dataclasses.replace(
            self,
            step=trace(step, leaves, self.load.outputs),
            until=until and trace(lambda leaves: dense(on_state(until, leaves)), leaves),
            fixed=[*[None] * len(arrays), *fixed],
        )
        return loop, [*arrays, *[None] * len(fixed)]

    def unpacked(self, carry: Leaves) -> Leaves:
        """This loop's carry, from that of the `packed` one."""
        return self.packing.unpack(jax.tree.leaves(carry)) if self.packing else carry

    def carry_of(self, leaves: Leaves) -> Leaves:
        """Of one value per leaf of the state, those of the leaves that steps change."""
        return partition(leaves, [leaf is None for leaf in self.fixed])[0]

    def _advance(self, carry: Leaves, batch: PyTree) -> tuple[Leaves, PyTree]:
        state, output = self.step(combine(carry, self.fixed), batch)
        following = jax.tree.map(jnp.asarray, self.carry_of(jax.tree.leaves(state)))
        return jax.tree.map(varying_like, following, carry), output


def prepare(
    step: Step[Carry],
    state: Carry,
    feed: Feed,
    checkpoints: Checkpoints,
    truncate: int | None,
    until: Callable[[Carry], Any] | None,
) -> tuple[Loop, Leaves]:
    """Trace and check everything, and return the loop with its first carry."""
    require_feed(feed)
    require_arrays(state, "state")
    tracked = feed.steps
    if truncate is not None:
        tracked = min(tracked, whole_number(truncate, "truncate"))
    load = _trace_load(feed)
    program, state = _trace_step(step, jax.tree.map(jnp.asarray, state), load.outputs)
    leaves = jax.tree.leaves(state)
    fixed, carry = partition(leaves, [program.passes_through(i) for i in range(len(leaves))])
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(carry))
    changing = jax.tree.unflatten(jax.tree.structure(state), carry)
    groups = () if is_outlining() else Packing.of(changing).groups
    loop = Loop(
        step=program,
        load=load,
        until=None if until is None else _trace_until(until, state),
        fixed=fixed,
        skipped=feed.steps - tracked,
        tracked=tracked,
        schedules=choose_schedules(
            checkpoints, tracked, state_bytes, program, may_stop=until is not None
        ),
        packing=Packing(jax.tree.structure(carry), groups),
    )
    return loop, carry


def _trace_load(feed: Feed) -> Program:
    if feed.xs is None:
        shared = jax.tree.map(jnp.asarray, feed.shared)
        return trace(lambda _: shared, None)
    return trace_exact(feed.load or (lambda x: x), row_shapes(feed.xs))


def _trace_step(step: Step[Carry], state: Carry, batch: PyTree) -> tuple[Program, Carry]:
    if not callable(step):
        raise TypeError(
            f"`step` is a {type(step).__name__}, but it must be a function. "
            "Pass `learner.step`, or any `step(state, batch) -> (state, output)`."
        )
    while True:
        program = trace_exact(step, state, batch)
        if not isinstance(program.outputs, tuple | list) or len(program.outputs) != 2:
            raise TypeError(
                f"`step` returned {jax.tree.structure(program.outputs)}, but it must return a "
                "pair. Return `(state, output)`, with None for no output."
            )
        following = program.outputs[0]
        if not same_structure(following, state):
            break
        # As in a Python loop, a Python number takes the dtype that the step gives it.
        settled = jax.tree.map(_settle, state, following)
        if all(jax.tree.leaves(jax.tree.map(lambda a, b: a is b, state, settled))):
            break
        state = settled
    if difference := first_difference(state, following, "state"):
        raise TypeError(
            f"In `step`, {difference}. A loop's state must keep its structure, shapes and dtypes: "
            "start from a state like the one that `step` returns."
        )
    return program, state


def _settle(leaf: jax.Array, following: jax.ShapeDtypeStruct) -> jax.Array:
    leaf = varying_like(leaf, following)  # in a `shard_map`, a shared start soon differs
    if not jax.typeof(leaf).weak_type:
        return leaf
    if not following.weak_type:
        return jnp.asarray(leaf, jnp.result_type(leaf, following.dtype))
    promoted = leaf + jnp.zeros_like(following, shape=())
    return leaf if promoted.dtype == leaf.dtype else promoted


def _trace_until(until: Callable[[Carry], Any], state: Carry) -> Program:
    if not callable(until):
        raise TypeError(
            f"`until` is a {type(until).__name__}, but it must be a function of the state. "
            "To stop after n steps, pass `lambda state: state.step >= n`."
        )
    program = trace(until, state)
    answer = program.outputs
    is_array = isinstance(answer, jax.ShapeDtypeStruct)
    if not is_array or answer.shape != () or answer.dtype != bool:
        raise TypeError(
            f"`until` returned {describe(answer) if is_array else jax.tree.structure(answer)}, but "
            "it must return one bool. Compare, and reduce with `.all()` or `.any()`."
        )
    return program
