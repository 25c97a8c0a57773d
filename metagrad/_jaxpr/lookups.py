"""Find the arrays of which a program only looks a few entries up, as a step does its rows' weights.

The cotangent of such a table is as large as the table. That of what was looked up is small, and
can be added to a running sum in place.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from metagrad._jaxpr.arrays import Arrays, is_sharded
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.program import Program

_LEAST_ENTRIES = 2**14  # a smaller table is copied within the cache


@dataclasses.dataclass(frozen=True)
class _Table:
    position: int
    value: jax.Array


@dataclasses.dataclass(frozen=True)
class Lookup:
    """One read of the table at a `position` among the program's arguments."""

    indices: Arrays
    position: int
    equation: JaxprEqn

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        """The type of what is read."""
        aval: Any = self.equation.outvars[0].aval
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)

    def add(self, total: jax.Array, cotangent: jax.Array) -> jax.Array:
        """`total`, with the cotangent of what was read added where it was read."""
        if self.equation.primitive is lax.dynamic_slice_p:
            (part,) = bind(self.equation, [total, *self.indices])
            return lax.dynamic_update_slice_p.bind(total, part + cotangent, *self.indices)
        numbers = lax.ScatterDimensionNumbers(*self.equation.params["dimension_numbers"])
        mode = self.equation.params["mode"]
        return lax.scatter_add(total, self.indices[0], cotangent, numbers, mode=mode)


def tables_of(program: Program, arguments: Arrays, among: Collection[int]) -> list[int]:
    """Of these positions, the large arrays that are only looked up, or are not read at all."""
    large = {i for i in among if arguments[i].size >= _LEAST_ENTRIES}
    tables = {i for i in large if not is_sharded(arguments[i])}
    if tables:
        trial = functools.partial(_run, program, set(tables), lambda _, x: x, tables.discard)
        jax.eval_shape(trial, arguments)
    return sorted(tables)


def with_lookups(
    program: Program, arguments: Arrays, tables: Collection[int], nudges: Arrays | None = None
) -> tuple[list[Any], list[Lookup]]:
    """The program's results and its lookups. Each result of one has its `nudge` added."""
    lookups: list[Lookup] = []

    def read(lookup: Lookup, found: jax.Array) -> jax.Array:
        lookups.append(lookup)
        return found if nudges is None else found + nudges[len(lookups) - 1]

    return _run(program, tables, read, lambda _: None, arguments), lookups


def _run(
    program: Program,
    tables: Collection[int],
    on_lookup: Callable[[Lookup, jax.Array], jax.Array],
    on_other_use: Callable[[int], None],
    arguments: Arrays,
) -> list[Any]:
    def whole(value: Any) -> Any:
        if isinstance(value, _Table):
            on_other_use(value.position)
        return value.value if isinstance(value, _Table) else value

    def apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        has_table = any(isinstance(operand, _Table) for operand in operands)
        if has_table and equation.primitive is primitives.jit_p:
            return interpret(apply, equation.params["jaxpr"], operands)
        if not has_table or equation.primitive not in (lax.gather_p, lax.dynamic_slice_p):
            return bind(equation, map(whole, operands))
        table, *indices = operands
        (found,) = bind(equation, [table.value, *indices])
        return [on_lookup(Lookup(indices, table.position, equation), found)]

    marked = [_Table(i, x) if i in tables else x for i, x in enumerate(arguments)]
    return list(map(whole, interpret(apply, program.code.jaxpr, [*program.closure, *marked])))
