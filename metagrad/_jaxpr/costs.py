"""Rough costs of a traced function, from which the automatic settings are chosen."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import Jaxpr, Primitive

from metagrad._jaxpr.equations import checkpoint_of, inner_jaxprs, scan_operands, walk
from metagrad._jaxpr.primitives import original_of
from metagrad._jaxpr.program import Program

_COSTLY_TERMS = 32  # of a sum
_COSTLY_TERMS_OF_LARGE = 128  # for a product larger than its factors, as a kernel's gradient is
_SLIGHT = frozenset(
    {"add", "add_any", "sub", "mul", "neg", "integer_pow", "square", "max", "select_n"}
    | {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "slice", "split"}
)


@dataclasses.dataclass(frozen=True)
class Cost:
    """What one forward evaluation involves."""

    largest_bytes: int  # of any array that it makes, or that vmap would copy
    total_bytes: int  # of all the arrays that it makes
    costly_bytes: int  # of all the results that `is_costly` picks
    largest_flops: int  # of any one operation
    operations: int  # that run, so counting each pass of a loop


def is_long_sum(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """Whether each entry of the result takes many terms."""
    return _terms(primitive, avals, params) >= _COSTLY_TERMS


def is_costly(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that stores the results that are slower to redo than to reload."""
    terms = _terms(primitive, avals, params)
    if primitive is lax.dot_general_p and _COSTLY_TERMS <= terms < _COSTLY_TERMS_OF_LARGE:
        entries = primitive.abstract_eval(*avals, **params)[0].size
        return isinstance(entries, int) and entries <= sum(aval.size for aval in avals)
    return terms >= _COSTLY_TERMS


def is_more_than_a_sum(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A policy that stores all but what takes less time to redo than a loop takes to store it."""
    return primitive.name not in _SLIGHT


def costliest(jaxpr: Jaxpr, room: float) -> Callable[..., bool] | None:
    """A policy that stores as much of what `is_costly` as fits the room, the longest sums first."""
    sizes = collections.Counter[tuple[int, int]]()
    for equation, repeats in walk(jaxpr):
        original = original_of(equation)
        avals = [var.aval for var in original.invars]
        if is_costly(original.primitive, *avals, **original.params):
            kind = _kind(original.primitive, avals, original.params)
            sizes[kind] += repeats * _bytes(equation.outvars[0])
    chosen = set()
    for kind in sorted(sizes, reverse=True):
        if sizes[kind] <= room:
            room -= sizes[kind]
            chosen.add(kind)
    if len(chosen) == len(sizes):
        return is_costly
    return _among(frozenset(chosen)) if chosen else None


@functools.cache  # a policy is part of a program's identity
def _among(kinds: frozenset[tuple[int, int]]) -> Callable[..., bool]:
    def is_among(primitive: Primitive, *avals: Any, **params: Any) -> bool:
        return is_costly(primitive, *avals, **params) and _kind(primitive, avals, params) in kinds

    return is_among


def _kind(primitive: Primitive, avals: Sequence[Any], params: dict[str, Any]) -> tuple[int, int]:
    entries = primitive.abstract_eval(*avals, **params)[0].size
    return _terms(primitive, avals, params), entries if isinstance(entries, int) else 0


def measure(program: Program) -> Cost:
    """Walk over every operation of `program`."""
    largest_bytes = total_bytes = costly_bytes = largest_flops = operations = 0
    for equation, repeats in walk(program.code.jaxpr):
        operations += repeats
        original = original_of(equation)
        avals = [var.aval for var in original.invars]
        terms = _terms(original.primitive, avals, original.params)
        is_kept = terms > 1 and is_costly(original.primitive, *avals, **original.params)
        # Under vmap, a cond copies its operands once per task.
        copied = equation.invars if equation.primitive is lax.cond_p else []
        for result in (*equation.outvars, *copied):
            aval: Any = result.aval
            if not hasattr(aval, "dtype") or not isinstance(aval.size, int):
                continue  # a token, or a symbolic shape
            size = aval.size * aval.dtype.itemsize
            largest_bytes = max(largest_bytes, size)
            total_bytes += 0 if inner_jaxprs(equation) else repeats * size
            largest_flops = max(largest_flops, 2 * terms * aval.size)
            costly_bytes += repeats * size * is_kept
    return Cost(largest_bytes, total_bytes, costly_bytes, largest_flops, operations)


def held_bytes(jaxpr: Jaxpr) -> int:
    """What a backward pass would hold if it kept every result, but those that it recomputes."""
    total = 0
    for equation in jaxpr.eqns:
        inner = inner_jaxprs(equation)
        within, results = max(map(held_bytes, inner), default=0), equation.outvars
        if equation.primitive is lax.scan_p and isinstance(equation.params["length"], int):
            is_recomputed = any(map(checkpoint_of, inner[0].eqns))
            carry = scan_operands(equation, equation.invars)[1]
            per_step = sum(map(_bytes, carry)) if is_recomputed else within
            within += equation.params["length"] * per_step
        total += within if inner else sum(map(_bytes, results))
    return total


def _bytes(atom: Any) -> int:
    size = getattr(atom.aval, "size", None)  # a token has none, and a shape may be symbolic
    return size * atom.aval.dtype.itemsize if isinstance(size, int) else 0


def _terms(primitive: Primitive, avals: Sequence[Any], params: dict[str, Any]) -> int:
    """How many terms are summed for each entry of the result."""
    if primitive is lax.dot_general_p:
        summed, axes = avals[0], params["dimension_numbers"][0][0]
    elif primitive is lax.conv_general_dilated_p:
        summed, axes = avals[1], params["dimension_numbers"].rhs_spec[1:]
    elif primitive is lax.reduce_sum_p:
        summed, axes = avals[0], params["axes"]
    else:
        return 1
    terms = math.prod(summed.shape[axis] for axis in axes)
    return terms if isinstance(terms, int) else 1
