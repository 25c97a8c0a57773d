"""Mark a step's gradient, which a backward pass should store and not compute again."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, primitives
from jax.interpreters import ad, batching

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.equations import through_jits
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.primitives import define
from metagrad._jaxpr.program import Program

_kept_p = define("kept", lambda x: x, lambda x: x)
ad.defjvp(_kept_p, lambda tangent, x: tangent)
batching.defvectorized(_kept_p)


def kept(tree: PyTree) -> PyTree:
    """`tree`, marked."""
    return jax.tree.map(_kept_p.bind, tree)


def is_kept(primitive: Any, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that stores what is marked."""
    return primitive is _kept_p


def kept_types(program: Program) -> list[Any]:
    """The types of the marked values that lie in no loop or branch."""
    marks = [x for x in through_jits(program.code.jaxpr) if is_kept(x.primitive)]
    return jax.eval_shape(lambda *values: list(values), *(x.outvars[0].aval for x in marks))


def noting_kept(program: Program, *args: PyTree) -> tuple[PyTree, Arrays]:
    """`program(*args)`, and those values."""
    found: list[jax.Array] = []
    return _run(program, args, lambda x: found.append(x) or x), found  # type: ignore[func-returns-value]


def given_kept(program: Program, values: Arrays, *args: PyTree) -> PyTree:
    """`program(*args)` with the same derivatives, where those values are known."""
    known = iter(values)
    return _run(program, args, lambda x: _known(x, next(known)))


@jax.custom_jvp
def _known(computed: jax.Array, known: jax.Array) -> jax.Array:
    return known


_known.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _run(program: Program, args: PyTree, on_mark: Callable[[jax.Array], jax.Array]) -> PyTree:
    def apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive is primitives.jit_p:
            return interpret(apply, equation.params["jaxpr"], operands)
        return [on_mark(*operands)] if is_kept(equation.primitive) else bind(equation, operands)

    if not kept_types(program):
        return program(*args)
    return program.result(interpret(apply, program.code.jaxpr, program.inputs(*args)))
