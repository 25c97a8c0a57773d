"""Cut a program in two, so that what its last arguments do not enter can be computed once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from metagrad._jaxpr.program import Code, Program, trace
from metagrad._jaxpr.recompute import recomputed


def in_pieces(fn: Callable[[jax.Array], jax.Array], items: jax.Array, pieces: int) -> jax.Array:
    """`fn(items)`, which has an entry for each, so that a derivative stores one piece's work."""
    if pieces == 1:
        return fn(items)
    stacked = jnp.resize(items, (pieces, -(-len(items) // pieces)))  # the first fill it up
    first, rest = split_by(trace(fn, stacked[0]), 1)
    shared = first()
    on_piece = recomputed(lambda piece: rest(shared, piece), prevent_cse=False)
    return jax.lax.map(on_piece, stacked).ravel()[: len(items)]


def split_by(program: Program, last: int) -> tuple[Program, Program]:
    """Two parts, with `program(*a, *b) == rest(first(*a), *a, *b)`. b has `last` leaves."""
    jaxpr, count = program.code.jaxpr, len(program.closure)
    entered, early, late = set(jaxpr.invars[-last:]), [], []
    for equation in jaxpr.eqns:
        if equation.effects or not entered.isdisjoint(_variables(equation.invars)):
            entered.update(equation.outvars)
            late.append(equation)
        else:
            early.append(equation)
    read = {*_variables([*jaxpr.outvars, *(atom for x in late for atom in x.invars)])}
    handed = [var for equation in early for var in equation.outvars if var in read]
    types = jax.eval_shape(lambda *values: list(values), *(var.aval for var in handed))
    first = jaxpr.replace(invars=jaxpr.invars[:-last], eqns=early, outvars=handed, effects=set())
    inputs = [*jaxpr.invars[:count], *handed, *jaxpr.invars[count:]]
    rest = jaxpr.replace(invars=inputs, eqns=late)
    return (
        Program(program.closure, Code(first, types)),
        Program(program.closure, Code(rest, program.outputs)),
    )


def _variables(atoms: list[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
