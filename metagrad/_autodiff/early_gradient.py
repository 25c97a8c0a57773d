"""Map a scalar function over rows, and finish each row's backward pass before the next row starts.

Reverse mode would run every row forward, store all their intermediates, and only then turn round.
A scalar's gradient can be taken at once, while its intermediates are in cache, and scaled by the
row's cotangent later. Nothing is recomputed, and only a gradient per row is stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal, primitives

from metagrad._autodiff.backward import has_hooks
from metagrad._autodiff.linear_map import Arrays, is_live, linear_map, substitute
from metagrad._autodiff.program import Program, row_shapes, trace, walk
from metagrad._checks import PyTree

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

    def plain(*inputs: jax.Array) -> Arrays:
        return jax.tree.leaves(map_rows(Program(list(inputs[:shared]), code), inputs[shared:]))

    def rule(inputs: Arrays, tangents: Sequence[Any]) -> tuple[Arrays, Arrays]:
        moving = [i for i, tangent in enumerate(tangents) if is_live(tangent)]
        vector, count = [tangents[i] for i in moving], len(inputs[shared])

        def forward_mode(point: Arrays, vector: Arrays) -> Any:
            def moved(chosen: Arrays) -> Arrays:
                return plain(*substitute(point[: len(inputs)], moving, chosen))

            return jax.jvp(moved, ([point[i] for i in moving],), (list(vector),))

        reached = _reached(code.jaxpr, [i in moving for i in range(len(inputs))])
        varying = [output for output, flag in zip(outputs, reached, strict=True) if flag]
        stored = sum(count * jnp.asarray(inputs[i]).nbytes for i in moving if i < shared)
        is_one_scalar = len(varying) == 1 and varying[0].shape == ()
        is_real = not any(map(jnp.iscomplexobj, [*varying, *(inputs[i] for i in moving)]))
        if not (is_one_scalar and is_real) or stored > _MOST_GRADIENT_BYTES:
            return forward_mode(inputs, vector)
        scalar = reached.index(True)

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
        tangent = linear_map(
            lambda point, vector: [forward_mode(point, vector)[1][scalar]],
            transpose,
            [*inputs, *grads],
            vector,
            [jax.typeof(results[scalar]).to_tangent_aval()],
        )
        zeros = [jax.custom_derivatives.zero_from_primal(x, symbolic_zeros=True) for x in results]
        return results, substitute(zeros, [scalar], tangent)

    mapped = jax.custom_jvp(plain)
    mapped.defjvp(rule, symbolic_zeros=True)
    return jax.tree.unflatten(structure, mapped(*program.closure, *jax.tree.leaves(stacked)))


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


def _reached(jaxpr: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs may have a derivative with respect to the flagged inputs."""
    reached = {var for var, flag in zip(jaxpr.invars, inputs, strict=True) if flag}

    def flags(atoms: Sequence[Any]) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in reached for atom in atoms]

    for equation in jaxpr.eqns:
        if equation.primitive in (primitives.jit_p, primitives.remat_p):
            inner = equation.params["jaxpr"]
            results = _reached(getattr(inner, "jaxpr", inner), flags(equation.invars))
        else:
            passes = equation.primitive.name != "stop_gradient" and any(flags(equation.invars))
            results = [passes] * len(equation.outvars)
        reached.update(
            var
            for var, flag in zip(equation.outvars, results, strict=True)
            if flag and jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact)
        )
    return flags(jaxpr.outvars)
