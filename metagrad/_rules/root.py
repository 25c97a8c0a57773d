"""An identity whose derivative is that of a root, by the implicit function theorem.

It is a primitive because a `custom_jvp` loses its rule at second order through `scan`, and the
derivative would then be wrong without a sign.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metagrad._checks import PyTree
from metagrad._jaxpr.program import Program, trace
from metagrad._rules.linear_map import is_live

_root_p = Primitive("root")
_root_p.multiple_results = True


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
    live = {i: t for i, t in enumerate(tangents[: len(condition.closure)]) if is_live(t)}
    if not live:
        return point, [ad.Zero(jax.typeof(leaf).to_tangent_aval()) for leaf in point]

    def moved_condition(moved: dict[int, jax.Array]) -> list[jax.Array]:
        closure = [moved.get(i, value) for i, value in enumerate(condition.closure)]
        return jax.tree.leaves(Program(closure, condition.code)(point))

    _, drift = jax.jvp(moved_condition, ({i: args[i] for i in live},), (live,))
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


_root_p.def_impl(_point)
_root_p.def_abstract_eval(_point)
mlir.register_lowering(_root_p, mlir.lower_fun(_point, multiple_results=True))
ad.primitive_jvps[_root_p] = _root_jvp
batching.primitive_batchers[_root_p] = _root_batched
