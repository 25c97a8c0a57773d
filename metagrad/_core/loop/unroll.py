"""One differentiable loop over any step function."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import (
    PyTree,
    describe,
    first_difference,
    require_arrays,
    same_structure,
    whole_number,
)
from metagrad._core.loop.checkpoints import (
    Checkpoints,
    Schedule,
    checkpointed_scan,
    choose_schedule,
    skip_unless,
)
from metagrad._core.loop.feeds import Feed, require_feed
from metagrad._core.plan import noted, spell_bytes
from metagrad._cpu.convolution import with_tuned_convolutions
from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.program import Program, row_shapes, trace
from metagrad._rules.hooks import has_hooks

Carry = TypeVar("Carry")
Step: TypeAlias = Callable[[Carry, PyTree], tuple[Carry, PyTree]]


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
    loop, leaves = prepare(step, state, feed, checkpoints, truncate, until)
    moving = [leaf for leaf, fixed in zip(leaves, loop.fixed, strict=True) if fixed is None]
    run = _run if is_staging() else _compiled_run(jax.tree.structure(loop))
    states = f"states of {spell_bytes(sum(leaf.nbytes for leaf in moving))}"
    with noted(f"unroll of {loop.tracked} steps: {loop.schedule.describe(loop.tracked, states)}"):
        moving, outputs = run(loop, moving, feed.xs)
    fixed = lax.stop_gradient(loop.fixed) if loop.skipped else loop.fixed
    return jax.tree.unflatten(jax.tree.structure(state), fill(fixed, moving)), outputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loop:
    """A traced loop. Its leaves are all the values that every step shares."""

    step: Program
    load: Program
    until: Program | None
    fixed: list[jax.Array | None]  # per leaf of the state: its value if no step changes it
    skipped: int = dataclasses.field(metadata={"static": True})  # steps before the truncation
    tracked: int = dataclasses.field(metadata={"static": True})
    schedule: Schedule = dataclasses.field(metadata={"static": True})

    def body(self, moving: list[jax.Array], x: PyTree) -> tuple[list[jax.Array], PyTree]:
        # Loading stays outside the `cond`, which under vmap copies its inputs once per task.
        batch = self.load(x)
        if self.until is None:
            return self._advance(moving, batch)
        stopped = self.until(fill(self.fixed, moving))
        return skip_unless(jnp.logical_not(stopped), self._advance, moving, batch)

    def _advance(self, moving: list[jax.Array], batch: PyTree) -> tuple[list[jax.Array], PyTree]:
        state, output = self.step(fill(self.fixed, moving), batch)
        pairs = zip(jax.tree.leaves(state), self.fixed, strict=True)
        return [jnp.asarray(leaf) for leaf, fixed in pairs if fixed is None], output


def fill(fixed: list[jax.Array | None], moving: list[jax.Array]) -> list[jax.Array]:
    remaining = iter(moving)
    return [next(remaining) if leaf is None else leaf for leaf in fixed]


def _run(loop: Loop, moving: list[jax.Array], xs: PyTree) -> tuple[list[jax.Array], PyTree]:
    def scan(
        loop: Loop, moving: list[jax.Array], xs: PyTree, steps: int, schedule: Schedule
    ) -> Any:
        # JAX hashes the functions that it traces, and a bound method would hash the arrays.
        return checkpointed_scan(lambda *args: loop.body(*args), moving, xs, steps, schedule)

    if not loop.skipped:
        return scan(loop, moving, xs, loop.tracked, loop.schedule)
    early_xs = jax.tree.map(lambda leaf: leaf[: loop.skipped], xs)
    late_xs = jax.tree.map(lambda leaf: leaf[loop.skipped :], xs)
    moving, early = scan(*lax.stop_gradient((loop, moving, early_xs)), loop.skipped, Schedule())
    loop = dataclasses.replace(loop, fixed=lax.stop_gradient(loop.fixed))
    moving, late = scan(loop, moving, late_xs, loop.tracked, loop.schedule)
    return moving, jax.tree.map(lambda *parts: jnp.concatenate(parts), early, late)


def is_staging() -> bool:
    """Whether an enclosing jit or scan will compile this call."""
    return isinstance(lax.iota(jnp.int32, 1), jax.core.Tracer)


@functools.lru_cache(maxsize=32)
def _compiled_run(structure: Hashable) -> Callable[..., Any]:
    """One jit per distinct loop, so that forgetting a loop frees what was compiled for it."""
    return jax.jit(functools.partial(_run))


def prepare(
    step: Step[Carry],
    state: Carry,
    feed: Feed,
    checkpoints: Checkpoints,
    truncate: int | None,
    until: Callable[[Carry], Any] | None,
) -> tuple[Loop, list[jax.Array]]:
    """Trace and check everything, and return the loop with the leaves of its first state."""
    require_feed(feed)
    require_arrays(state, "state")
    tracked = feed.steps
    if truncate is not None:
        tracked = min(tracked, whole_number(truncate, "truncate"))
    load = _trace_load(feed)
    program, state = _trace_step(step, jax.tree.map(jnp.asarray, state), load.outputs)
    leaves = jax.tree.leaves(state)
    fixed = [leaf if program.passes_through(i) else None for i, leaf in enumerate(leaves)]
    state_bytes = sum(leaf.nbytes for leaf, same in zip(leaves, fixed, strict=True) if same is None)
    # Written out, each `cond` would copy all that it reads, and effects would lose their order.
    is_plain = until is None and not (
        program.uses("cond") or program.code.jaxpr.effects or has_hooks(program)
    )
    loop = Loop(
        step=program,
        load=load,
        until=None if until is None else _trace_until(until, state),
        fixed=fixed,
        skipped=feed.steps - tracked,
        tracked=tracked,
        schedule=choose_schedule(
            checkpoints, tracked, state_bytes, measure(program), may_inline=is_plain
        ),
    )
    return loop, leaves


def _trace_load(feed: Feed) -> Program:
    if feed.xs is None:
        shared = jax.tree.map(jnp.asarray, feed.shared)
        return trace(lambda _: shared, None)
    return trace(feed.load or (lambda x: x), row_shapes(feed.xs))


def _trace_step(step: Step[Carry], state: Carry, batch: PyTree) -> tuple[Program, Carry]:
    if not callable(step):
        raise TypeError(
            f"`step` is a {type(step).__name__}, but it must be a function. "
            "Pass `learner.step`, or any `step(state, batch) -> (state, output)`."
        )
    while True:
        program = with_tuned_convolutions(trace(step, state, batch))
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
