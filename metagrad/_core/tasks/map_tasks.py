"""Map a function over tasks, in the form that suits the backend and the tasks' cost."""

import functools
import os
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from metagrad._checks import PyTree, leading_length, require_function, whole_number
from metagrad._core.plan import noted
from metagrad._core.tasks.devices import Axes, find_devices
from metagrad._core.tasks.ragged import Ragged, join, require_not_nested
from metagrad._cpu.early_gradient import with_early_gradients
from metagrad._cpu.flat_products import with_flat_products
from metagrad._cpu.side_by_side import side_by_side
from metagrad._cpu.tuning import trace_tuned
from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.program import Program, row_shapes, trace
from metagrad._rules.hooks import has_hooks

# On a CPU, tasks run together only while their largest arrays leave room in a core's cache.
_CACHED_BYTES = 256 * 2**10
# An operation this large outlasts the waking of a thread, so two tasks can use two cores.
_THREADED_FLOPS = 4e6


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
            chunk, and so holds only one. `"auto"` aims at speed alone: all at once on an
            accelerator, and on a CPU as many as fit in the cache.
        mesh: Deal the tasks out to its devices, which need not divide them. `chunk` then holds
            for each device. Tasks that are sharded along an explicit axis need no `mesh`.
        axis: The axes of `mesh` to deal over, if not all. The others are left for `fn` to use.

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
    devices = find_devices(mesh, axis, tasks, lambda: trace(fn, row_shapes(tasks)))
    if devices is None or not count:
        return _on_one_device(fn, chunk, tasks)
    with noted(f"map_tasks over {count} tasks: dealt to {len(devices)} devices"):
        return devices.map(functools.partial(_on_one_device, fn, chunk), tasks)


def _on_one_device(fn: Callable[[PyTree], PyTree], chunk: int | str, tasks: PyTree) -> PyTree:
    program, count = trace_tuned(fn, row_shapes(tasks)), len(jax.tree.leaves(tasks)[0])
    is_bounded = not isinstance(chunk, str)
    size, in_lanes = (
        (whole_number(chunk, "chunk", least=1), False) if is_bounded else _choose(program, count)
    )

    def map_rows(program: Program, tasks: PyTree) -> PyTree:
        run = functools.partial(_together, program, in_lanes)
        return run(tasks) if size >= count else _in_chunks(run, tasks, count, size, is_bounded)

    form = "all at once" if size >= count else f"{size} at a time"
    details = ", side by side" * in_lanes + ", recomputed" * (is_bounded and size < count)
    with noted(f"map_tasks over {count} tasks: {form}{details}"):
        # Under vmap, a gradient per task would split products that all tasks share.
        if is_bounded or size >= count or (size > 1 and not in_lanes):
            return map_rows(program, tasks)
        return with_early_gradients(map_rows, program, tasks)


def _together(program: Program, in_lanes: bool, tasks: PyTree) -> PyTree:
    width = len(jax.tree.leaves(tasks)[0])
    if width != 1 and not in_lanes:
        return with_flat_products(trace(jax.vmap(lambda task: program(task)), tasks))(tasks)
    # Even a vmap of one would turn a `cond` into a select, which runs both branches.
    rows = [jax.tree.map(lambda leaf, i=i: leaf[i], tasks) for i in range(width)]
    results = side_by_side(program, rows) if width > 1 else [program(rows[0])]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)


def _choose(program: Program, count: int) -> tuple[int, bool]:
    """How many tasks to run at a time, and whether as separate operations rather than by vmap."""
    if jax.default_backend() != "cpu" or count <= 1:
        return count, False
    cost = measure(program)
    # Without checkpoints a loop over tasks stores all that a vmap makes, and only adds copies.
    # A custom backward rule on a shared value must see the tasks' sum, as under vmap.
    if not cost.recomputes or program.uses("custom_vjp_call"):
        return count, False
    if cost.largest_flops >= _THREADED_FLOPS:
        # Side by side, two tasks would share one hook on a value that they share.
        return (2, True) if core_count() > 1 and not has_hooks(program) else (1, False)
    fitting = max(1, _CACHED_BYTES // max(1, cost.largest_bytes))
    if fitting >= count:
        return count, False
    # A divisor spares compiling the function again for a remainder.
    return (next(n for n in range(fitting, 0, -1) if count % n == 0) if fitting >= 8 else 1), False


def core_count() -> int:
    """How many CPU cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _in_chunks(
    run: Callable[[PyTree], PyTree], tasks: PyTree, count: int, size: int, recompute: bool
) -> PyTree:
    chunks, whole = count // size, count - count % size
    grouped = jax.tree.map(lambda x: x[:whole].reshape(chunks, size, *x.shape[1:]), tasks)
    # Outside a real loop, only `prevent_cse` stops the compiler from undoing the recomputation.
    body = jax.checkpoint(run, prevent_cse=chunks == 1) if recompute else run
    results = jax.tree.map(lambda y: y.reshape(whole, *y.shape[2:]), lax.map(body, grouped))
    if whole == count:
        return results
    rest = (jax.checkpoint(run) if recompute else run)(jax.tree.map(lambda x: x[whole:], tasks))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), results, rest)
