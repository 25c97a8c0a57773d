"""Treat like leaves, such as one weight of every layer, as the rows of one array.

A program is traced leaf by leaf. What it does to many rows alike is then done once, to their stack,
so that it and its derivatives do not grow with the layers. Stacking rows that lie together is free.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from metagrad._checks import PyTree, path_name
from metagrad._jaxpr.equations import checkpoint_of, scan_operands
from metagrad._jaxpr.interpreter import bind, enter, interpret, located
from metagrad._jaxpr.program import Program

LEAST_ROWS = 4
_LEAST_LEAVES = 32  # fewer compile quickly as they are
_ON_HOST = int, float, complex, np.generic, np.ndarray
_MERGED = frozenset(
    """abs add add_any and broadcast_in_dim cbrt clamp convert_element_type copy cos div dot_general
    eq exp expm1 ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow
    reduce_and reduce_max reduce_min reduce_or reduce_sum reshape rsqrt select_n sign sin sqrt
    square squeeze stop_gradient sub tanh transpose""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """`stack[index]`, which is not computed unless it is needed by itself."""

    stack: jax.Array
    index: int


@dataclasses.dataclass(frozen=True)
class Packing:
    """Which leaves of a tree share a stack. It is false if none do."""

    structure: Any
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree, least: int = _LEAST_LEAVES) -> Self:
        """Group the leaves of one type whose paths differ only in a number with many values."""
        leaves, structure = jax.tree.flatten_with_path(tree)
        alike = collections.defaultdict(list)
        for position, (path, leaf) in enumerate(leaves if len(leaves) >= least else ()):
            parts, aval = re.split(r"(\d+)", path_name(path)), jax.typeof(leaf)
            if aval.sharding.mesh.empty:
                alike[aval, *parts[::2]].append((tuple(map(int, parts[1::2])), position))
        groups = collections.defaultdict(list)
        for kind, members in alike.items():
            columns = zip(*(numbers for numbers, _ in members), strict=True)
            few = [i for i, column in enumerate(columns) if len(set(column)) < LEAST_ROWS]
            for numbers, position in sorted(members):
                groups[kind, *(numbers[i] for i in few)].append(position)
        found = tuple(tuple(group) for group in groups.values() if len(group) >= LEAST_ROWS)
        return cls(structure, found if sum(map(len, found)) >= least else ())

    def __bool__(self) -> bool:
        return bool(self.groups)

    @functools.cached_property
    def positions(self) -> list[tuple[int, ...]]:
        """For each packed array, the leaves in it."""
        grouped = {position for group in self.groups for position in group}
        return [*((i,) for i in range(self.structure.num_leaves) if i not in grouped), *self.groups]

    def pack(self, tree: PyTree) -> list[Any]:
        """The other leaves, and then the stacks."""
        leaves = jax.tree.leaves(tree)
        parts = ([leaves[i] for i in group] for group in self.positions)
        return [_stacked(rows) if len(rows) > 1 else dense(rows[0]) for rows in parts]

    def rows(self, packed: Sequence[Any]) -> PyTree:
        """The tree, for `on_rows`."""
        leaves = {
            position: Row(array, index) if len(group) > 1 else array
            for group, array in zip(self.positions, packed, strict=True)
            for index, position in enumerate(group)
        }
        return jax.tree.unflatten(self.structure, [leaves[i] for i in range(len(leaves))])

    def unpack(self, packed: Sequence[Any]) -> PyTree:
        """Undo `pack`."""
        return dense(self.rows(packed))


def dense(tree: PyTree) -> PyTree:
    """`tree` with an array in place of each `Row`."""
    stacks = {id(x.stack): x.stack for x in jax.tree.leaves(tree) if isinstance(x, Row)}
    rows = {name: jnp.unstack(stack) for name, stack in stacks.items()}
    return jax.tree.map(lambda x: rows[id(x.stack)][x.index] if isinstance(x, Row) else x, tree)


def _stacked(rows: list[Any]) -> jax.Array:
    if not all(isinstance(row, Row) and row.stack is rows[0].stack for row in rows):
        return lax.stack(dense(rows))
    stack, indices = rows[0].stack, [row.index for row in rows]
    stride = indices[1] - indices[0] if len(indices) > 1 else 1
    if stride < 1 or indices != list(range(indices[0], indices[-1] + 1, stride)):
        return stack[np.array(indices)]
    is_whole = len(indices) == len(stack)
    return stack if is_whole else lax.slice_in_dim(stack, indices[0], indices[-1] + 1, stride)


@dataclasses.dataclass(eq=False)
class _Operation:
    """An input, or an equation that is applied to some rows of its operands or to none."""

    equation: JaxprEqn | None
    operands: list["_Value"]
    results: dict[int | None, list[Any]]  # by row

    def result(self, index: int, row: int | None) -> Any:
        return self.results[None if None in self.results else row][index]


class _Value(NamedTuple):
    operation: _Operation
    number: int  # among its results
    row: int | None


def on_rows(program: Program, *args: PyTree) -> PyTree:
    """`program(*args)`, where a leaf of the arguments or of the result may be a `Row`."""
    return program.result(_on_rows(program.code.jaxpr, program.inputs(*args)))


def _on_rows(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    operations: dict[Hashable, _Operation] = {}

    def given(value: Any) -> _Value:
        row, array = (value.index, value.stack) if isinstance(value, Row) else (None, value)
        is_number = isinstance(array, _ON_HOST) and not np.ndim(array)
        name = (jax.typeof(array), np.asarray(array).tobytes()) if is_number else id(array)
        source = operations.setdefault((name, row is None), _Operation(None, [], {}))
        source.results[row] = [value]
        return _Value(source, 0, row)

    def note(equation: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        rows = {operand.row for operand in operands} - {None}
        if rows and equation.primitive is primitives.jit_p:
            return interpret(note, equation.params["jaxpr"], operands, given)
        is_alike = len(rows) == 1 and equation.primitive.name.removeprefix("safe_") in _MERGED
        row = rows.pop() if is_alike else None
        reads = [(*x[:2], x.row is None) if is_alike else x for x in operands]
        name: Hashable = object()
        if not equation.effects:
            name = equation.primitive, equation.ctx, is_alike, *equation.params.items(), *reads
        operation = operations.setdefault(name, _Operation(equation, operands, {}))
        operation.results[row] = []
        if equation.primitive is lax.unstack_p and equation.params["axis"] == 0:
            operation.results = {row: [] for row in range(len(equation.outvars))}
            return [_Value(operation, 0, row) for row in operation.results]
        return [_Value(operation, i, row) for i in range(len(equation.outvars))]

    outputs = interpret(note, jaxpr, list(map(given, inputs)), given)
    unstack = functools.cache(lambda operation, index, first: jnp.unstack(first.stack))
    for operation in operations.values():
        if operation.equation is not None:
            _run(operation, operation.equation, unstack)
    return [x.operation.result(x.number, x.row) for x in outputs]


def _run(operation: _Operation, equation: JaxprEqn, unstack: Any) -> None:
    def read(operand: _Value, row: int | None) -> Any:
        row = operand.row if row is None or operand.row is None else row
        return operand.operation.result(operand.number, row)

    def whole(operand: _Value, row: int | None) -> Any:
        if not isinstance(value := read(operand, row), Row):
            return value
        first = next(iter(operand.operation.results.values()))[operand.number]
        return unstack(operand.operation, operand.number, first)[value.index]

    operands, rows = operation.operands, list(operation.results)
    with located(equation):
        if equation.primitive is lax.unstack_p and None not in rows:
            stack = whole(operands[0], None)
            operation.results = {row: [Row(stack, index)] for index, row in enumerate(rows)}
        elif equation.primitive is lax.stack_p and equation.params["axis"] == 0:
            operation.results = {None: [_stacked([read(x, None) for x in operands])]}
        elif (count := _shared(equation)) and _holds_rows(operands[:count]):
            inputs = [(read if i < count else whole)(x, None) for i, x in enumerate(operands)]
            found: Any = enter(lambda *args: dense(_on_rows(*args)), equation, inputs)
            operation.results = {None: found}
        elif len(rows) < LEAST_ROWS:
            operation.results = {r: bind(equation, [whole(x, r) for x in operands]) for r in rows}
        else:
            rows, axes = sorted(rows), [None if x.row is None else 0 for x in operands]  # type: ignore[type-var]
            inputs = [
                read(x, None) if x.row is None else _stacked([read(x, row) for row in rows])
                for x in operands
            ]
            stacks = jax.vmap(lambda *inputs: bind(equation, inputs), axes)(*inputs)
            operation.results = {r: [Row(x, i) for x in stacks] for i, r in enumerate(rows)}


def _shared(equation: JaxprEqn) -> int:
    """How many leading operands the body of a loop or a checkpoint reads as they are."""
    if equation.primitive is primitives.scan_p:
        return len(scan_operands(equation, equation.invars)[0])
    checkpoint = checkpoint_of(equation)
    return len(equation.invars) if checkpoint and not checkpoint.is_recomputation else 0


def _holds_rows(operands: list[_Value]) -> bool:
    return sum(x.row is not None for x in operands) >= LEAST_ROWS
