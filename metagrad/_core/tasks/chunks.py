"""The one policy for how many tasks run at a time on a device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from metagrad._checks import PyTree
from metagrad._cpu.tuning import tuned_tasks
from metagrad._jaxpr.arrays import row_shapes
from metagrad._jaxpr.costs import held_bytes, measure
from metagrad._jaxpr.memory import allowance
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import Program
from metagrad._jaxpr.recompute import recomputed
from metagrad._jaxpr.sources import source_of
from metagrad._jaxpr.traits import Change
from metagrad._rules.exact import trace_exact
from metagrad._rules.obstacles import nonlinear_rule_on_shared

# The shares of the memory that "auto" gives one array of the tasks in hand, and all of them.
_LARGEST_SHARE, _HELD_SHARE = 1 / 12, 1


def map_in_chunks(fn: Callable[[PyTree], PyTree], chunk: int | None, tasks: PyTree) -> PyTree:
    """`jax.vmap(fn)(tasks)`, with `chunk` tasks at a time. None chooses the number."""
    count = len(jax.tree.leaves(tasks)[0])

    def run(program: Program, form: Any) -> PyTree:
        if form and form.size:
            size, recomputes = form.size, form.recomputes
        else:
            size, recomputes = chunk or _fitting(program), True

        def in_chunks(program: Program, tasks: PyTree) -> PyTree:
            some = functools.partial(_together, form.together if form else _by_vmap, program)
            return some(tasks) if size >= count else _in_turn(some, tasks, count, size, recomputes)

        how = "all at once" if size >= count else f"{size} at a time"
        how += ", side by side" * bool(form and form.is_side_by_side)
        how += ", recomputed" * (recomputes and size < count)
        with noted(f"map_tasks over {count} tasks: {how}"):
            return form.run(in_chunks, program, tasks) if form else in_chunks(program, tasks)

    row = row_shapes(tasks)
    program = trace_exact(fn, row)
    if (chunk or _fitting(program)) < count and (obstacle := why_not_split(program, row)):
        if chunk:
            raise ValueError(obstacle)
        chunk = count
    return tuned_tasks(run, program, row, None if chunk else count)


def why_not_split(program: Program, row: PyTree) -> str | None:
    """The message for a function whose gradient would change if its tasks ran in parts."""
    if program.allows(Change.SPLIT_TASKS) or not (rule := nonlinear_rule_on_shared(program, row)):
        return None
    return (
        f"`fn` applies a `custom_vjp` to a value that all tasks share, in {source_of(rule)}. Its "
        "backward rule is not linear, so with a `chunk` or a `mesh` the gradient would change. "
        "Apply it before `map_tasks`, or use `hooks.map_grad` to treat each task by itself."
    )


def _fitting(program: Program) -> int:
    """How many tasks the memory has room for. XLA fuses about two results of three away."""
    size = allowance(_LARGEST_SHARE) // max(1, measure(program).largest_bytes)
    if program.allows(Change.SPLIT_TASKS):
        size = min(size, allowance(_HELD_SHARE) // max(1, held_bytes(program.code.jaxpr)))
    return max(1, size)


def _by_vmap(program: Program, tasks: PyTree) -> PyTree:
    return jax.vmap(lambda task: program(task))(tasks)


def _together(several: Callable[..., PyTree], program: Program, tasks: PyTree) -> PyTree:
    if len(jax.tree.leaves(tasks)[0]) != 1:
        return several(program, tasks)
    # Even a vmap of one would turn a `cond` into a select, which runs both branches.
    results = program(jax.tree.map(lambda leaf: leaf[0], tasks))
    return jax.tree.map(lambda leaf: jnp.stack([leaf]), results)


def _in_turn(
    run: Callable[[PyTree], PyTree], tasks: PyTree, count: int, size: int, recompute: bool
) -> PyTree:
    chunks, whole = count // size, count - count % size
    grouped = jax.tree.map(lambda x: x[:whole].reshape(chunks, size, *x.shape[1:]), tasks)
    # Outside a real loop, only `prevent_cse` stops the compiler from undoing the recomputation.
    body = recomputed(run, prevent_cse=chunks == 1) if recompute else run
    results = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), lax.map(body, grouped))
    if whole == count:
        return results
    rest = (recomputed(run) if recompute else run)(jax.tree.map(lambda x: x[whole:], tasks))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), results, rest)
