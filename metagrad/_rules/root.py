"""An identity whose derivative is that of a root, by the implicit function theorem.

It maps its programs before they are differentiated, since the derivative of a `custom_vjp` in them
cannot be mapped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from metagrad._checks import PyTree
from metagrad._jaxpr.primitives import define
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.slopes import live, near, push, with_zeros
from metagrad._jaxpr.traits import OF_PRIMITIVE, Trait
from metagrad._vectors import scattered


class Test(NamedTuple):
    """Judges whether a point is near enough to the root. A drift is the condition's derivative."""

    newton_step: Program  # from the point, what to subtract
    verdict: Program  # from those two and the drift before and after: ones, or NaN


def as_root(condition: Program, solve: Program, point: PyTree, test: Test | None) -> PyTree:
    """Return `point`, moving with the closure of `condition` so that `condition(point)` stays put.

    `solve(point, b)` applies the inverse of the Jacobian of `condition`, and is linear in `b`.
    """
    leaves, structure = jax.tree.flatten(point)
    args, layout = jax.tree.flatten((condition, solve, leaves, test))
    return jax.tree.unflatten(structure, _root_p.bind(*args, layout=layout))


def linearised(program: Program, fn: Callable[..., PyTree], at: PyTree) -> Callable[..., PyTree]:
    """The Jacobian of `fn`, which calls `program`, as a function of a vector."""
    if not program.has(Trait.BACKWARD_RULE):
        return jax.linearize(fn, at)[1]
    value, pullback = jax.vjp(fn, at)  # a backward rule has no forward mode of its own
    return lambda vector: jax.linear_transpose(pullback, value)((vector,))[0]


def _verdict(condition: Program, point: list[Any], test: Test, moving: list[int]) -> list[Any]:
    values = {i: jnp.asarray(condition.closure[i]) for i in moving}
    probe = jax.tree.map(lambda x, z: jnp.where(x == 0, 1, x) * z, values, scattered(values))

    def drift(point: list[Any]) -> PyTree:
        return linearised(condition, near(condition.code, condition.inputs(point)), values)(probe)

    step = jax.tree.leaves(test.newton_step(point))
    there = jax.tree.map(jnp.subtract, point, step)
    return jax.tree.leaves(test.verdict(point, step, drift(point), drift(there)))


def _point(*args: Any, layout: Any) -> list[Any]:
    return jax.tree.unflatten(layout, args)[2]


def _root_jvp(args: Sequence[Any], tangents: Sequence[Any], *, layout: Any) -> tuple[Any, Any]:
    condition, solve, _, test = jax.tree.unflatten(layout, args)
    point = _root_p.bind(*args, layout=layout)  # so that higher orders see it move
    if not (given := live(tangents[: len(condition.closure)])):
        return point, with_zeros(point, {})
    _, drift = push(condition.code, condition.inputs(point), given)
    moved = jax.tree.leaves(solve(point, [-leaf for leaf in drift]))
    if test is None:
        return point, moved
    judge = jax.jit(functools.partial(_verdict, moving=list(given)))  # which higher orders skip
    verdict = judge(*lax.stop_gradient((condition, point, test)))
    return point, jax.tree.map(jnp.multiply, moved, verdict)


def _root_batched(
    args: Sequence[Any], axes: Sequence[int | None], *, layout: Any
) -> tuple[list[jax.Array], list[int]]:
    condition, solve, _, test = jax.tree.unflatten(layout, args)
    condition_axes, solve_axes, _, test_axes = jax.tree.unflatten(layout, axes)
    point = jax.vmap(lambda *args: _point(*args, layout=layout), tuple(axes))(*args)

    def stacked(program: Program, program_axes: Program, *rows: PyTree) -> Program:
        mapped = jax.vmap(lambda program, rows: program(*rows), (program_axes, 0))
        return trace(lambda *rows: mapped(program, rows), *rows)

    condition = stacked(condition, condition_axes, point)
    solve = stacked(solve, solve_axes, point, point)
    if test is not None:
        step = stacked(test.newton_step, test_axes.newton_step, point)
        test = Test(step, stacked(test.verdict, test_axes.verdict, *[point] * 4))
    return as_root(condition, solve, point, test), [0] * len(point)


_root_p = define("root", _point, _point, several=True)
OF_PRIMITIVE[_root_p] = Trait.ROOT
ad.primitive_jvps[_root_p] = _root_jvp
batching.primitive_batchers[_root_p] = _root_batched
