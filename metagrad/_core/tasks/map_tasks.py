"""Map a function over tasks, in the form that suits the platform and the tasks' cost."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
from jax.sharding import Mesh

from metagrad._checks import PyTree, leading_length, require_function, whole_number
from metagrad._core.tasks.chunks import map_in_chunks, why_not_split
from metagrad._core.tasks.devices import Axes, find_cores, find_devices
from metagrad._core.tasks.ragged import Ragged, join, require_not_nested
from metagrad._debugging import filtered, if_traceable, is_transformed, quietly
from metagrad._jaxpr.arrays import is_sharded, is_stepping, row_at, row_shapes
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import trace
from metagrad._jaxpr.traits import Change
from metagrad._rules.stepping import refuse_rules
from metagrad.config import is_outlining


@filtered
def map_tasks(
    fn: Callable[[PyTree], PyTree],
    tasks: PyTree | Ragged,
    *,
    chunk: int | Literal["auto"] = "auto",
    mesh: Mesh | None = None,
    axis: Axes = None,
) -> PyTree:
    """Return `jax.vmap(fn)(tasks)`, faster or in less memory.

    Args:
        fn: A function of one task.
        tasks: A tree of arrays with one row per task, or `ragged` items. For those, `fn` gets
            `(item, mask)`, and a result with one row per row of the item is padded to the longest.
        chunk: How many tasks run at a time. With an integer, the backward pass recomputes each
            chunk, and so holds only one. `"auto"` aims at speed: on a CPU as many as fit in
            the cache, and on an accelerator as many as fit in its memory. After
            `config.use_cores()`, it also spreads the tasks over a CPU's cores where that pays.
        mesh: Deal the tasks out to its devices, which need not divide them. `chunk` then holds
            for each device. Tasks that are sharded along an explicit axis need no `mesh`.
        axis: The axes of `mesh` to deal over, if not all. The others are left for `fn` to use.

    >>> import jax.numpy as jnp
    >>> map_tasks(lambda task: task["x"].sum(), {"x": jnp.ones((3, 2))}, chunk=2).tolist()
    [2.0, 2.0, 2.0]
    """
    require_function(fn, "fn", "map_tasks(fn, tasks)")
    if isinstance(tasks, Ragged):
        results = [map_tasks(fn, part, chunk=chunk, mesh=mesh, axis=axis) for part in tasks.buckets]
        return join(tasks, results, mode="constant")
    require_not_nested(tasks, "tasks")
    count = leading_length(tasks, "tasks", "task")
    if isinstance(chunk, str) and chunk != "auto":
        raise ValueError(f'`chunk` is {chunk!r}. Pass "auto" or a number of tasks.')
    size = None if isinstance(chunk, str) else whole_number(chunk, "chunk", least=1)
    if count and is_stepping():
        return _in_python(fn, tasks, count)
    if is_outlining():
        if axis is None and not any(map(is_sharded, jax.tree.leaves(tasks))):
            mesh = None
        size = max(1, count)
    traced = functools.cache(lambda: trace(fn, row_shapes(tasks)))
    devices = find_devices(mesh, axis, tasks, traced)
    if devices is None and size is None:
        devices = find_cores(tasks, traced)
    if devices is None or not count:
        return map_in_chunks(fn, size, tasks)
    if (
        len(devices) > 1
        and not is_outlining()
        and (fault := why_not_split(traced(), row_shapes(tasks)))
    ):
        raise ValueError(fault)
    with noted(f"map_tasks over {count} tasks: dealt to {len(devices)} devices"):
        return devices.map(functools.partial(map_in_chunks, fn, size), tasks)


def _in_python(fn: Callable[[PyTree], PyTree], tasks: PyTree, count: int) -> PyTree:
    results, row = [fn(row_at(tasks, number)) for number in range(count)], row_shapes(tasks)
    # A nonlinear backward rule on a shared value must see the sum over the tasks.
    if is_transformed(results):
        if (program := if_traceable(lambda: trace(fn, row))) is None:
            first = jax.lax.stop_gradient(row_at(tasks, 0))
            refuse_rules(lambda: fn(first), lambda call: not call.allows(Change.SPLIT_TASKS))
        elif why_not_split(program, row):
            with quietly():
                return jax.vmap(fn)(tasks)
    return jax.tree.map(lambda *rows: jax.numpy.stack(rows), *results)
