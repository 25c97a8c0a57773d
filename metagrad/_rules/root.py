"""An identity whose derivative is that of a root, by the implicit function theorem.

It maps its programs before they are differentiated, since the derivative of a `custom_vjp` in them
cannot be mapped.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching

from metagrad._checks import PyTree
from metagrad._jaxpr.primitives import define
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.slopes import live, push, with_zeros
from metagrad._jaxpr.traits import OF_PRIMITIVE, Trait


def as_root(condition: Program, solve: Program, point: PyTree) -> PyTree:
    """Return `point`, moving with the closure of `condition` so that `condition(point)` stays put.

    `solve(point, b)` applies the inverse of the Jacobian of `condition`, and is linear in `b`.
    """
    leaves, structure = jax.tree.flatten(point)
    args, layout = jax.tree.flatten((condition, solve, leaves))
    return jax.tree.unflatten(structure, _root_p.bind(*args, layout=layout))


def _point(*args: Any, layout: Any) -> list[Any]:
    return jax.tree.unflatten(layout, args)[2]


def _root_jvp(args: Sequence[Any], tangents: Sequence[Any], *, layout: Any) -> tuple[Any, Any]:
    condition, solve, _ = jax.tree.unflatten(layout, args)
    point = _root_p.bind(*args, layout=layout)  # so that higher orders see it move
    if not (given := live(tangents[: len(condition.closure)])):
        return point, with_zeros(point, {})
    _, drift = push(condition.code, condition.inputs(point), given)
    return point, jax.tree.leaves(solve(point, [-leaf for leaf in drift]))


def _root_batched(
    args: Sequence[Any], axes: Sequence[int | None], *, layout: Any
) -> tuple[list[jax.Array], list[int]]:
    condition, solve, _ = jax.tree.unflatten(layout, args)
    condition_axes, solve_axes, _ = jax.tree.unflatten(layout, axes)
    point = jax.vmap(lambda *args: _point(*args, layout=layout), tuple(axes))(*args)

    def stacked(program: Program, program_axes: Program, *rows: PyTree) -> Program:
        mapped = jax.vmap(lambda program, rows: program(*rows), (program_axes, 0))
        return trace(lambda *rows: mapped(program, rows), *rows)

    condition = stacked(condition, condition_axes, point)
    solve = stacked(solve, solve_axes, point, point)
    return as_root(condition, solve, point), [0] * len(point)


_root_p = define("root", _point, _point, several=True)
OF_PRIMITIVE[_root_p] = Trait.ROOT
ad.primitive_jvps[_root_p] = _root_jvp
batching.primitive_batchers[_root_p] = _root_batched
