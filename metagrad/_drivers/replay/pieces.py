"""Trace a run as three programs: its beginning, one step, and the measurement."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, describe, leading_length, named_leaves, require_arrays
from metagrad._core.loop.loop import Leaves, Loop
from metagrad._jaxpr.arrays import Arrays, is_staging, row_shapes
from metagrad._jaxpr.digest import Digest
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.stacks import dense, on_rows
from metagrad._phases import announce
from metagrad._rules.exact import trace_exact
from metagrad._store.arrays import plain, typed
from metagrad._trees import combine, is_inexact
from metagrad.config import measuring

# From `meta`, the loop with its first carry.
Begin: TypeAlias = Callable[[PyTree], tuple[Loop, Leaves]]
# From `meta`, the last state and perhaps a query, what is measured.
Measure: TypeAlias = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A run, traced."""

    begin: Program  # from `meta`, the shared values and the carry
    step: Program  # from those two and a row of the feed, the next carry
    measure: Program  # from those two and a query, what is measured
    state_types: PyTree
    state_of: Callable[[Arrays, Arrays], PyTree]  # from those two, the user's own state
    names: list[str]  # of the carry's leaves
    has_stacks: bool  # of like leaves, among those


def trace_pieces(begin: Begin, measure: Measure, meta: PyTree, xs: PyTree, queries: Any) -> Pieces:
    """Trace a run on the feed's rows `xs`, so that no user's function is called again."""
    announce("Tracing a step and the measurement")
    require_arrays(meta, "meta")
    for name, leaf in named_leaves(meta, "meta"):
        if not is_inexact(leaf):
            raise TypeError(
                f"{name} is {describe(leaf)}, which has no derivative. Make it a float, or take it "
                "out of `meta` and close over it."
            )
    loops: list[Loop] = []

    def packed(meta: PyTree) -> PyTree:
        loop, carry = begin(meta)
        loops.append(loop)
        return loop.packed(carry), meta

    whole = trace_exact(packed, meta)
    (loop, holes), _ = whole.outputs
    types, layout = jax.tree.flatten(holes)
    shared_layout = jax.tree.structure((loop, meta))
    state_types, packing, fixed_layout = loops[0].step.outputs[0], loop.packing, loops[0].fixed
    names = jax.tree.leaves(loops[0].carry_of([x for x, _ in named_leaves(state_types, "state")]))

    def start(meta: PyTree) -> tuple[Arrays, Arrays]:
        (loop, carry), meta = whole(meta)
        return jax.tree.leaves((loop, meta)), jax.tree.leaves(plain(carry))

    def unpack(shared: Arrays, carry: Arrays) -> tuple[Loop, PyTree, Leaves]:
        loop, meta = jax.tree.unflatten(shared_layout, shared)
        return loop, meta, jax.tree.unflatten(layout, map(typed, carry, types))

    def step(shared: Arrays, carry: Arrays, x: PyTree) -> Arrays:
        loop, _, leaves = unpack(shared, carry)
        return jax.tree.leaves(plain(loop.body(leaves, x)[0]))

    def state_of(shared: Arrays, carry: Arrays) -> PyTree:
        loop, _, leaves = unpack(shared, carry)
        fixed = jax.tree.unflatten(jax.tree.structure(fixed_layout), jax.tree.leaves(loop.fixed))
        leaves = combine(packing.unpack(jax.tree.leaves(leaves)), fixed)
        return jax.tree.unflatten(jax.tree.structure(state_types), leaves)

    def measured(shared: Arrays, carry: Arrays, query: PyTree) -> jax.Array:
        given = unpack(shared, carry)[1], state_of(shared, carry)
        with measuring():
            if queries is None:
                return measurement(measure(*given))
            return measurement(measure(*given, query), is_scalar=True)

    first = trace(start, meta)
    last = trace_exact(measured, *first.outputs, row_shapes(queries))
    if packing:  # so that what is unstacked only to be stacked again stays as it is
        loose = last
        last = trace(
            lambda *args: dense(on_rows(loose, *args)), *first.outputs, row_shapes(queries)
        )
    pieces = Pieces(
        first,
        trace(step, *first.outputs, row_shapes(xs)),
        last,
        state_types,
        state_of,
        [names[group[0]] + " or a like leaf" * (len(group) > 1) for group in packing.positions],
        bool(packing),
    )
    given = jax.tree.leaves((meta, xs, queries, first, pieces.measure))
    if is_staging() or any(isinstance(leaf, jax.core.Tracer) for leaf in given):
        raise TypeError(
            "`replay` is driven from the host, so it cannot run under jit, grad, vmap or another "
            "transformation. Use `jax.jacrev` of `unroll` there: it gives the same answer."
        )
    return pieces


def measurement(value: Any, *, is_scalar: bool = False) -> jax.Array:
    """What `measure` returned, as a real array."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        raise TypeError(
            f"`measure` gave a {type(value).__name__} where it must give a scalar or a vector. "
            "Return the number alone, such as `info.loss`, and `jnp.stack` several."
        )
    value = jnp.asarray(value)
    if value.ndim > (not is_scalar) or not value.size or jnp.iscomplexobj(value):
        wanted = "a real scalar for each query" if is_scalar else "a real scalar or vector"
        raise ValueError(
            f"`measure` gave {describe(value)} where it must give {wanted}. "
            "Reduce it, for example with `.mean()`."
        )
    return value if is_inexact(value) else value.astype(float)


def live_positions(pieces: Pieces, meta: PyTree) -> list[int]:
    """The positions in the state that lie on a path from `meta` to the measurement."""
    shared, carry = map(len, pieces.begin.outputs)
    step, measure = pieces.step, pieces.measure
    reached = set(pieces.begin.reached_from(range(len(jax.tree.leaves(meta)))))
    while more := {shared + i for i in step.reached_from(reached)} - reached:
        reached |= more
    needed = set(measure.needed_for([0]))
    carried = range(shared, shared + carry)
    while more := set(step.needed_for([i - shared for i in needed if i in carried])) - needed:
        needed |= more
    types = jax.tree.leaves(pieces.begin.outputs)
    return [i for i in sorted(reached & needed) if is_inexact(types[i])]


def layout_of(pieces: Pieces, live: list[int]) -> str:
    """Stands for what each leaf of a cotangent means, which options for cost may change."""
    begin = pieces.begin
    chosen = begin.respelled(
        lambda *inputs: [x for i, x in enumerate(begin.code(inputs)) if i in live]
    )
    return Digest(chosen.code.jaxpr, chosen.closure).value


def require_queries(queries: PyTree) -> None:
    """Check the argument `queries`, which may be None."""
    if queries is not None and not leading_length(queries, "queries", "measurement"):
        raise ValueError("`queries` has no rows, so there is nothing to measure. Pass one or more.")
