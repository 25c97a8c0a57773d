"""Map a scalar function over rows, and finish each row's backward pass before the next row starts.

Reverse mode would run every row forward, store all their intermediates, and only then turn round.
A scalar's gradient can be taken at once, while its intermediates are in cache, and scaled by the
row's cotangent later. Nothing is recomputed, and only a gradient per row is stored.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree
from metagrad._jaxpr.program import Program, row_shapes, trace, walk
from metagrad._rules.custom_rule import Tangents, with_rule
from metagrad._rules.hooks import has_hooks
from metagrad._rules.linear_map import Arrays, linear_map, substitute

MapRows: TypeAlias = Callable[[Program, PyTree], PyTree]

_MOST_GRADIENT_BYTES = 2**28
_UNSUITABLE = frozenset(
    {
        "while",  # has no reverse mode
        "custom_vjp_call",  # may not be linear in its cotangent
        "root",  # forward mode would run its solver twice
        "swap",  # writes to a reference, which hides what depends on what
        "addupdate",
    }
)


def with_early_gradients(map_rows: MapRows, program: Program, stacked: PyTree) -> PyTree:
    """`map_rows(program, stacked)`, with the same derivatives."""
    if not _may_turn_early(program):
        return map_rows(program, stacked)
    code, shared = program.code, len(program.closure)
    outputs, structure = jax.tree.flatten(program.outputs)

    def plain(inputs: Arrays) -> Arrays:
        return jax.tree.leaves(map_rows(Program(list(inputs[:shared]), code), inputs[shared:]))

    def rule(inputs: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        moving, vector, count = list(tangents), list(tangents.values()), len(inputs[shared])

        def forward_mode(point: Arrays, vector: Arrays) -> Any:
            def moved(chosen: Arrays) -> Arrays:
                return plain(substitute(point[: len(inputs)], moving, chosen))

            return jax.jvp(moved, ([point[i] for i in moving],), (list(vector),))

        reached = program.reached_from(moving)
        varying = [outputs[i] for i in reached]
        stored = sum(count * jnp.asarray(inputs[i]).nbytes for i in moving if i < shared)
        is_one_scalar = len(varying) == 1 and varying[0].shape == ()
        is_real = not any(map(jnp.iscomplexobj, [*varying, *(inputs[i] for i in moving)]))
        if not (is_one_scalar and is_real) or stored > _MOST_GRADIENT_BYTES:
            results, pushed = forward_mode(inputs, vector)
            return results, {i: pushed[i] for i in reached}
        (scalar,) = reached

        def with_gradient(row: Arrays) -> tuple[Arrays, Arrays]:
            point = [*inputs[:shared], *row]

            def value(chosen: Arrays) -> tuple[jax.Array, Arrays]:
                moved = substitute(point, moving, chosen)
                results = jax.tree.leaves(Program(moved[:shared], code)(moved[shared:]))
                return results[scalar], results

            return jax.grad(value, has_aux=True)([point[i] for i in moving])

        def transpose(point: Arrays, cotangents: Arrays) -> Arrays:
            def scale(index: int, grads: jax.Array) -> jax.Array:
                weights = jnp.expand_dims(cotangents[0], range(1, grads.ndim))
                # A row that the caller masks out may have overflowed.
                usable = jnp.where((weights == 0) & ~jnp.isfinite(grads), 0, grads)
                if index < shared:
                    return jnp.tensordot(cotangents[0], usable, 1).astype(grads.dtype)
                return (weights * usable).astype(grads.dtype)

            return list(map(scale, moving, point[len(inputs) :]))

        rows = list(inputs[shared:])
        grads, results = map_rows(trace(with_gradient, row_shapes(rows)), rows)
        (tangent,) = linear_map(
            lambda point, vector: [forward_mode(point, vector)[1][scalar]],
            transpose,
            [*inputs, *grads],
            vector,
            [jax.typeof(results[scalar]).to_tangent_aval()],
        )
        return results, {scalar: tangent}

    inputs = [*program.closure, *jax.tree.leaves(stacked)]
    return jax.tree.unflatten(structure, with_rule(plain, rule)(inputs))


def _may_turn_early(program: Program) -> bool:
    jaxpr = program.code.jaxpr
    if jaxpr.effects or has_hooks(program):
        return False
    return not any(
        equation.primitive.name in _UNSUITABLE
        # Loss scaling protects float16 by a large cotangent, which would come too late.
        or any(getattr(var.aval, "dtype", None) == jnp.float16 for var in equation.outvars)
        for equation, _ in walk(jaxpr)
    )
