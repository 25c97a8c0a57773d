"""Choose what the backward pass of a loop stores, and run the loop that way.

Scans nested with lengths `(n1, ..., nk)` cover `n1 * ... * nk` steps, store `n1 + ... + nk` states
for the backward pass, and run each step forward `k + 1` times. A budget too small for any nesting
gets the binomial schedule.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import PyTree, whole_number
from metagrad._cpu.tuning import Room, rooms
from metagrad._jaxpr.arrays import zeros_of
from metagrad._jaxpr.costs import is_costly, measure
from metagrad._jaxpr.program import Program
from metagrad._jaxpr.recompute import recomputed
from metagrad._jaxpr.traits import Change
from metagrad._rules.kept import is_kept, kept_types
from metagrad._rules.revolve import binomial_scan, step_evaluations
from metagrad.config import is_outlining, is_tuning

Checkpoints: TypeAlias = int | Literal["auto", "off"]
Levels: TypeAlias = tuple[int, ...]
Body: TypeAlias = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

_ALWAYS_AFFORDABLE_STATES = 16
_LEAST_SLOTS = 2  # with one, the time would grow with the square of the steps
# A loop's own copies show only beside small operations, and few operations compile quickly.
_INLINED_OPERATIONS = 500
_INLINED_FLOPS = 1e6


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What the backward pass of a loop stores."""

    levels: Levels = ()  # outermost first; empty for no checkpoints at all
    product_levels: int = 0  # how many levels, from the innermost, also store costly results
    keeps_gradients: bool = False  # whether the innermost level stores those that are marked
    inlined: bool = False  # whether the compiler gets a copy of each step, and no loop
    slots: int = 0  # of the binomial schedule, which takes the place of levels
    rest: int = 0  # the last steps, which do not fill the levels and get a loop of their own

    def describe(self, steps: int, states: str) -> str:
        if self.slots:
            runs = step_evaluations(steps, self.slots) / steps
            return f"binomial, storing {self.slots} {states}, running each step {runs:.1f} times"
        if not self.levels:
            return "no checkpoints, storing everything"
        nesting = " x ".join(map(str, self.levels))
        form = f"checkpoints nested {nesting}" if len(self.levels) > 1 else "a checkpoint per step"
        form += f" and {self.rest} more" * bool(self.rest)
        extra = " and the large products" * bool(self.product_levels)
        extra += " of every step" * (self.product_levels > 1)
        extra += " and the gradients" * self.keeps_gradients
        form = "inlined, " * self.inlined + form
        return f"{form}, storing {sum(self.levels)} {states}{extra}"


def choose_schedules(
    checkpoints: Checkpoints, steps: int, state_bytes: int, step: Program, *, may_stop: bool
) -> tuple[Schedule, ...]:
    """The schedules that recompute least for this `step`: on a CPU, and on other platforms."""
    if is_outlining():
        return Schedule(), Schedule()
    if not isinstance(checkpoints, str):
        budget = whole_number(checkpoints, "checkpoints", least=None)
        return tuple(_within(steps, budget, room) for room in rooms())
    if checkpoints == "off":
        return Schedule(), Schedule()
    if checkpoints != "auto":
        raise ValueError(
            f'`checkpoints` is {checkpoints!r}. Pass "auto", "off" or a number of states.'
        )
    cost = measure(step)
    may_inline = is_tuning() and not may_stop and step.allows(Change.INLINE_STEPS)
    is_short = 1 < steps <= _ALWAYS_AFFORDABLE_STATES and may_inline
    is_small = steps * cost.operations <= _INLINED_OPERATIONS

    def automatic(room: Room) -> Schedule:
        schedule = _within(steps, _automatic_budget(steps, state_bytes, room), room)
        return dataclasses.replace(
            schedule,
            product_levels=_product_levels(schedule.levels, cost.costly_bytes, state_bytes, room),
            keeps_gradients=bool(kept_types(step)),
            inlined=is_short and is_small and 0 < cost.largest_flops <= _INLINED_FLOPS,
        )

    return tuple(map(automatic, rooms()))


def _product_levels(levels: Levels, product_bytes: int, state_bytes: int, room: Room) -> int:
    """All, so that no costly product runs twice, or else the innermost, or none."""
    if not levels or not 0 < levels[-1] * product_bytes <= room.products:
        return 0
    # No more than the states take, so that memory still grows with a root of the length.
    affordable = min(room.products, sum(levels) * state_bytes)
    return len(levels) if math.prod(levels) * product_bytes <= affordable else 1


def _within(steps: int, budget: int, room: Room) -> Schedule:
    nested = _least_nested(steps)
    if budget >= nested:
        levels = levels_within(steps, budget)
        is_fit = room.may_skip or not steps or math.prod(levels) == steps
        return Schedule(levels) if is_fit else _without_skips(steps, levels, budget)
    if budget >= _LEAST_SLOTS:
        return Schedule(slots=budget)
    raise ValueError(
        f"`checkpoints={budget}` is too few stored states for {steps} steps. "
        f'Pass at least {min(nested, _LEAST_SLOTS)}, or "auto".'
    )


def _without_skips(steps: int, padded: Levels, budget: int) -> Schedule:
    """Levels for all but a few steps, whose states take the room of the innermost level's."""
    for rest in range(1, min(padded) + 1):
        levels = _exact(steps - rest, len(padded), min(budget, sum(padded) * 5 // 4))
        if levels and sum(levels[:-1]) + max(levels[-1], rest) <= budget:
            return Schedule(levels, rest=rest)
    return Schedule(padded)


def levels_within(steps: int, budget: int) -> Levels:
    """The shallowest nesting that stores at most `budget` states. There must be one."""
    if steps <= 1:
        return (1,) * steps
    depth = next(d for d in itertools.count(1) if sum(_balanced(steps, d)) <= budget)
    padded = _balanced(steps, depth)
    # Lengths that multiply out exactly need no test for spare steps, which is worth a few states.
    return _exact(steps, depth, min(budget, sum(padded) * 5 // 4)) or padded


def _automatic_budget(steps: int, state_bytes: int, room: Room) -> int:
    if steps <= _ALWAYS_AFFORDABLE_STATES or steps * state_bytes <= room.one_level:
        return steps
    affordable = max(room.nested // state_bytes, _ALWAYS_AFFORDABLE_STATES, _least_nested(steps))
    return min(affordable, steps - 1)


def _least_nested(steps: int) -> int:
    if steps <= 1:
        return 0  # the caller holds the only state there is
    return min(sum(_balanced(steps, depth)) for depth in range(1, steps.bit_length() + 1))


def _balanced(steps: int, depth: int) -> Levels:
    """The `depth` lengths of least sum whose product reaches `steps`."""
    lengths = [max(1, math.floor(steps ** (1 / depth)) - 1)] * depth
    for level in itertools.cycle(range(depth)):
        if math.prod(lengths) >= steps:
            break
        lengths[level] += 1
    return tuple(lengths)


@functools.lru_cache(maxsize=4096)
def _exact(steps: int, depth: int, budget: int) -> Levels | None:
    """The `depth` lengths of least sum, if within `budget`, whose product is `steps`."""
    if sum(_balanced(steps, depth)) > budget:
        return None
    if depth == 1:
        return (steps,)
    options = [
        (*rest, length)
        for length in range(2, round(steps ** (1 / depth)) + 1)
        if steps % length == 0 and (rest := _exact(steps // length, depth - 1, budget - length))
    ]
    return min(options, key=sum, default=None)


def skip_unless(active: jax.Array, body: Body, carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
    """Run `body`, or keep the carry and output zeros.

    A `cond` keeps a skipped step's NaN out of the gradient, which a `where` would not.
    """

    def skip(carry: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        return carry, zeros_of(jax.eval_shape(body, carry, x)[1])

    return lax.cond(active, body, skip, carry, x)


def checkpointed_scan(
    body: Body, carry: PyTree, xs: PyTree, steps: int, schedule: Schedule
) -> tuple[PyTree, PyTree]:
    """`lax.scan(body, carry, xs, steps)`, storing only what `schedule` asks for."""
    if schedule.slots:
        refusal = (
            f"With `checkpoints={schedule.slots}`, a derivative of these {steps} steps cannot be "
            "differentiated again in reverse mode. Pass at least "
            f"`checkpoints={_least_nested(steps)}`, or use forward mode for the outer derivative, "
            "as `jax.hessian` does."
        )
        return binomial_scan(body, carry, xs, steps, schedule.slots, refusal)
    if not schedule.levels:
        return lax.scan(body, carry, xs, steps)
    if schedule.rest:
        first, results = steps - schedule.rest, []
        for rows, levels in (slice(first), schedule.levels), (slice(first, None), (schedule.rest,)):
            part = jax.tree.map(operator.itemgetter(rows), xs)
            carry, outputs = _nested_scan(
                body, carry, part, dataclasses.replace(schedule, levels=levels)
            )
            results.append(outputs)
        return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)
    spare = math.prod(schedule.levels) - steps
    if not spare:
        return _nested_scan(body, carry, xs, schedule)

    def counted_body(counted: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
        count, carry = counted
        carry, output = skip_unless(count < steps, body, carry, x)
        return (count + 1, carry), output

    xs = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf[:spare]]), xs)
    (_, carry), outputs = _nested_scan(counted_body, (jnp.int32(0), carry), xs, schedule)
    return carry, jax.tree.map(lambda leaf: leaf[:steps], outputs)


def _scan(
    body: Body, length: int, unroll: bool, carry: PyTree, xs: PyTree
) -> tuple[PyTree, PyTree]:
    if length > 1:
        return lax.scan(body, carry, xs, length, unroll=unroll)
    # Under vmap, a scan would first copy parameters that the tasks still share.
    carry, output = body(carry, jax.tree.map(lambda leaf: leaf[0], xs))
    return carry, jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), output)


def _nested_scan(
    body: Body, carry: PyTree, xs: PyTree, schedule: Schedule
) -> tuple[PyTree, PyTree]:
    levels = schedule.levels
    for depth, length in enumerate(reversed(levels)):
        policy = is_costly if depth < schedule.product_levels else None
        if not depth and schedule.keeps_gradients:
            policy = jax.checkpoint_policies.save_from_both_policies(is_kept, policy or is_kept)
        # A loop's boundary stops the compiler from merging the recomputation away. A single step
        # has no loop, and so pays nothing unless it is inside another one.
        again = recomputed(body, prevent_cse=False, policy=policy)
        body = functools.partial(_scan, again, length, schedule.inlined)
    carry, outputs = body(carry, jax.tree.map(lambda x: x.reshape(*levels, *x.shape[1:]), xs))
    steps = math.prod(levels)
    return carry, jax.tree.map(lambda y: y.reshape(steps, *y.shape[len(levels) :]), outputs)
