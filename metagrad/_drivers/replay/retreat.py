"""One step back: from the cotangents of a state to those of the state before it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from metagrad._checks import PyTree
from metagrad._cpu.tuning import tuned, tuned_map
from metagrad._jaxpr.arrays import Arrays, is_sharded, row_at, row_shapes, zeros_of
from metagrad._jaxpr.costs import is_long_sum
from metagrad._jaxpr.lookups import with_lookups
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.recompute import recomputed
from metagrad._jaxpr.slopes import Sparse, near
from metagrad._jaxpr.traits import Change, Trait
from metagrad._rules.kept import given_kept
from metagrad._rules.mixed_mode import for_many_cotangents

_SIDE_BY_SIDE = 4  # measurements, each with its own activations; more would share little more


def retreat(
    shares_products: bool,
    step: Program,
    state: tuple[Arrays, Arrays],
    x: PyTree,
    kept: Arrays,
    cotangent: Sparse,
    filled: jax.Array | None,
    spare: Sparse,
    of_tables: Sparse,
) -> tuple[Sparse, Sparse]:
    """Both parts of the earlier cotangent, with a row for each measurement up to `filled`.

    The first is written over `spare`, since over `cotangent` XLA would first copy that. The second
    is of shared arrays that the step only looks entries up in, and is changed in place.
    """
    (shared, carry), leaves = state, [*state[0], *state[1]]
    rows = jax.tree.leaves((cotangent, of_tables))
    if not cotangent:
        return {}, of_tables
    known = trace(lambda *args: given_kept(step, kept, *args), leaves, x) if kept else step
    nudges, lookups = [], []
    if of_tables:
        found = functools.partial(with_lookups, known, tables=of_tables.keys())
        lookups = found(jax.tree.leaves((leaves, x)))[1]
        nudges = zeros_of([lookup.result for lookup in lookups])
        known = trace(
            lambda *args: found(jax.tree.leaves(args[:2]), nudges=args[2])[0], leaves, x, nudges
        )

    def run(step: Program) -> tuple[Sparse, Arrays]:
        def forward(chosen: Sparse, nudges: Arrays) -> Sparse:
            state = near(lambda state: state, leaves)(chosen)
            # The shared values are handed on too, so that their cotangents add up.
            following = [*state[: len(shared)], *step(state, x, nudges)]
            return {i: following[i] for i in cotangent}

        # A policy would overrule the step's own checkpoints.
        if len(rows[0]) > 1 and not step.has(Trait.CHECKPOINT):
            policy = functools.partial(_is_worth_keeping, frozenset(leaf.size for leaf in carry))
            forward = recomputed(forward, prevent_cse=False, policy=policy)
        is_mapped = shares_products and _may_go_side_by_side(step, shared, carry)
        with for_many_cotangents(shares_products and not is_mapped):
            _, pullback = jax.vjp(forward, {i: leaves[i] for i in cotangent}, nudges)
        if is_mapped:
            turns = -(-len(rows[0]) // _SIDE_BY_SIDE)
            one = trace(pullback, row_shapes(cotangent))
            return tuned_map(one, cotangent, -(-len(rows[0]) // turns))
        blanks = [lax.broadcast(nudge, (len(rows[0]),)) for nudge in nudges]
        return _map_into((spare, blanks), pullback, cotangent, filled)

    cotangent, of_lookups = tuned(run, known)
    for lookup, part in zip(lookups, of_lookups, strict=True):
        of_tables[lookup.position] = jax.vmap(lookup.add)(of_tables[lookup.position], part)
    return cotangent, of_tables


def _may_go_side_by_side(step: Program, shared: Arrays, carry: Arrays) -> bool:
    """`vmap` shares even what a checkpoint computes again. It suits adapters on a frozen base."""
    own, frozen = (sum(leaf.size for leaf in part) for part in (carry, shared))
    is_plain = step.allows(Change.MIX_MODES) and not any(map(is_sharded, [*shared, *carry]))
    return _SIDE_BY_SIDE * own <= frozen and is_plain and not step.has(Trait.MESH)


def _is_worth_keeping(sizes: frozenset[int], primitive: Any, /, *avals: Any, **params: Any) -> bool:
    """A group shares all of a step but the optimizer's arithmetic, which would take many states."""
    found = {aval.size for aval in avals} - {1}
    is_entry_by_entry = len(found) == 1 and not is_long_sum(primitive, *avals, **params)
    return not (is_entry_by_entry and found <= sizes) or primitive.name == "add_any"


def map_rows(fn: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """`fn` on each row, with no loop or extra axis for a single one."""
    if len(jax.tree.leaves(rows)[0]) > 1:
        return lax.map(fn, rows)
    return jax.tree.map(lambda y: y[None], fn(jax.tree.map(lambda x: x[0], rows)))


def _map_into(spare: PyTree, fn: Callable[[PyTree], PyTree], rows: PyTree, stop: Any) -> PyTree:
    """`map_rows` up to `stop`, over `spare`. On a CPU, `vmap` is slower for large rows."""

    def write(row: jax.Array, results: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, y: lax.dynamic_update_index_in_dim(x, y, row, 0),
            results,
            fn(row_at(rows, row)),
        )

    count = len(jax.tree.leaves(rows)[0])
    if count == 1:
        return map_rows(fn, rows)
    return lax.fori_loop(0, count if stop is None else stop, write, spare)
