"""Map a scalar function over rows, and finish each row's backward pass before the next row starts.

Reverse mode would run every row forward, store all their intermediates, and only then turn round.
A scalar's gradient can be taken at once, while its intermediates are in cache, and scaled by the
row's cotangent later. Nothing is recomputed, and only a gradient per row is stored.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays, row_shapes
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.slopes import Sparse, gradient
from metagrad._jaxpr.traits import Change
from metagrad._rules.custom_rule import Derivative, with_backward_pass, with_rule
from metagrad._rules.exact import own_rule_made_exact

MapRows: TypeAlias = Callable[[Program, PyTree], PyTree]

_MOST_GRADIENT_BYTES = 2**28


def with_early_gradients(map_rows: MapRows, program: Program, stacked: PyTree) -> PyTree:
    """`map_rows(program, stacked)`, with the same derivatives."""
    if not program.allows(Change.TAKE_GRADIENT_EARLY):
        return map_rows(program, stacked)
    code, shared, outputs = program.code, len(program.closure), jax.tree.leaves(program.outputs)

    def plain(inputs: Arrays) -> Arrays:
        return jax.tree.leaves(map_rows(Program(list(inputs[:shared]), code), inputs[shared:]))

    def derive(inputs: Arrays, wanted: list[int]) -> Derivative | None:
        reached, count = code.reached_from(wanted), len(inputs[shared])
        stored = sum(count * jnp.asarray(inputs[i]).nbytes for i in wanted if i < shared)
        is_one_scalar = [outputs[i].shape for i in reached] == [()]
        both_ends = [*(outputs[i] for i in reached), *(inputs[i] for i in wanted)]
        if not is_one_scalar or any(map(jnp.iscomplexobj, both_ends)):
            return None
        if stored > _MOST_GRADIENT_BYTES:
            return None
        (scalar,) = reached

        def with_gradients(inputs: Arrays) -> Arrays:
            def one(row: Arrays) -> tuple[Arrays, Arrays]:
                return gradient(code, [*inputs[:shared], *row], wanted, scalar)

            rows = list(inputs[shared:])
            return jax.tree.leaves(map_rows(trace(one, row_shapes(rows)), rows))

        def backward(_: Arrays, grads: Arrays, cotangents: Sparse) -> Sparse:
            pairs = zip(wanted, grads, strict=True)
            return {i: _scaled(rows, cotangents[scalar], summed=i < shared) for i, rows in pairs}

        with noted("early gradients", "rewrite"):
            # As one operation, which spares JAX a search through it for tangents that it lacks.
            found = with_rule(with_gradients, own_rule_made_exact, inputs)
        return Derivative(found[: len(outputs)], reached, backward, saved=found[len(outputs) :])

    return program.result(with_backward_pass(plain, derive, program.inputs(stacked)))


def _scaled(grads: jax.Array, cotangent: jax.Array, *, summed: bool) -> jax.Array:
    weights = jnp.expand_dims(cotangent, range(1, grads.ndim))
    # A row that the caller masks out may have overflowed.
    usable = jnp.where((weights == 0) & ~jnp.isfinite(grads), 0, grads)
    return (jnp.tensordot(cotangent, usable, 1) if summed else weights * usable).astype(grads.dtype)
