"""How a CPU runs many tasks fastest."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree
from metagrad._cpu.early_gradient import with_early_gradients
from metagrad._cpu.flat_products import with_flat_products
from metagrad._cpu.side_by_side import side_by_side
from metagrad._jaxpr.costs import measure
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.traits import Change, Trait
from metagrad._limits import available_cores

# Tasks run together only while their largest arrays leave room in a core's cache.
_CACHED_BYTES = 256 * 2**10
# An operation this large outlasts the waking of a thread, so two tasks can use two cores.
THREADED_FLOPS = 4e6
# A fresh array larger than this comes from the system page by page, which costs more than a loop.
_REUSED_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Form:
    """How tasks run on a CPU."""

    size: int | None = None  # how many at a time; None leaves that to the caller
    is_side_by_side: bool = False  # as separate operations, and not by vmap
    recomputes: bool = False  # whether the backward pass runs each chunk again

    def together(self, program: Program, tasks: PyTree) -> PyTree:
        """Map `program` over several tasks."""
        if not self.is_side_by_side:
            return with_flat_products(trace(jax.vmap(lambda task: program(task)), tasks))(tasks)
        width = len(jax.tree.leaves(tasks)[0])
        rows = [jax.tree.map(lambda leaf, i=i: leaf[i], tasks) for i in range(width)]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *side_by_side(program, rows))

    def run(
        self, in_chunks: Callable[[Program, PyTree], PyTree], program: Program, tasks: PyTree
    ) -> PyTree:
        """`in_chunks(program, tasks)`, with the same derivatives."""
        # Under vmap, a gradient per task would split products that all tasks share.
        is_apart = self.size == 1 or self.is_side_by_side
        if is_apart and not self.recomputes and self.size != len(jax.tree.leaves(tasks)[0]):
            return with_early_gradients(in_chunks, program, tasks)
        return in_chunks(program, tasks)


def choose(program: Program, count: int | None) -> Form:
    """The form for `count` tasks, which is None if the user has chosen how many run at a time."""
    if count is None or count <= 1 or not program.allows(Change.SPLIT_TASKS):
        return Form()
    cost = measure(program)
    if not program.has(Trait.CHECKPOINT):
        # A loop that recomputes nothing would store all that a vmap makes, and only add copies.
        fitting = max(1, _REUSED_BYTES // max(1, cost.largest_bytes))
        return Form(fitting, recomputes=True) if fitting < count else Form()
    if cost.largest_flops >= THREADED_FLOPS:
        has_spare_core = available_cores() > max(1, jax.sharding.get_abstract_mesh().size)
        is_paired = has_spare_core and program.allows(Change.RUN_SIDE_BY_SIDE)
        return Form(2, is_side_by_side=True) if is_paired else Form(1)
    fitting = max(1, _CACHED_BYTES // max(1, cost.largest_bytes))
    if fitting >= count:
        return Form()
    # A divisor spares compiling the function again for a remainder.
    return Form(next(n for n in range(fitting, 0, -1) if count % n == 0) if fitting >= 8 else 1)
