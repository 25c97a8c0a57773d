"""Take a max pool before the normalising and the activation that lead up to it.

If `f` treats a window's entries alike, `pool(f(x))` is `f` of the entries of `x` that won. All of
`f(x)` then serves only to find them, and every derivative of `f` works on the pooled array.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from metagrad._cpu.elementwise import ELEMENTWISE, is_relu, relu
from metagrad._cpu.pooling import at_maxima, tuned_max_pool
from metagrad._jaxpr.arrays import is_sharded
from metagrad._jaxpr.equations import through_jits
from metagrad._jaxpr.interpreter import bind, interpret
from metagrad._jaxpr.notes import noted
from metagrad._jaxpr.program import Program

_LONGEST_CHAIN = 48  # of operations to redo, which are found by recursion


class _Origin(NamedTuple):
    """How an array was made entry by entry."""

    result: Any  # held, so that its identity is not used again
    equation: JaxprEqn
    operands: list[Any]
    chain: int


Origins: TypeAlias = dict[int, _Origin]  # by the result's identity


def with_early_pools(program: Program) -> Program:
    """An equal program, or the very same one if there is nothing to do."""
    if not any(map(_is_unpadded_pool, through_jits(program.code.jaxpr))):
        return program
    origins: Origins = {}
    moved: list[JaxprEqn] = []

    def apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive is primitives.jit_p:
            return interpret(apply, equation.params["jaxpr"], operands)
        if _is_unpadded_pool(equation):
            pooled = _pooled_early(equation, operands[0], origins)
            if pooled is not None:
                moved.append(equation)
                return [pooled]
        results = bind(equation, operands)
        if _can_be_redone(equation) and not any(results[0] is x for x in operands):
            chain = 1 + max(origins[id(x)].chain if id(x) in origins else 0 for x in operands)
            if chain <= _LONGEST_CHAIN:
                origins[id(results[0])] = _Origin(results[0], equation, operands, chain)
        return results

    early = program.respelled(lambda *inputs: interpret(apply, program.code.jaxpr, inputs))
    return early if moved else program


def _is_unpadded_pool(equation: JaxprEqn) -> bool:
    """Padding could win a window, and has no entry of `x` behind it."""
    return bool(tuned_max_pool(equation)) and not any(map(any, equation.params["padding"]))


def _can_be_redone(equation: JaxprEqn) -> bool:
    if equation.primitive is lax.broadcast_in_dim_p:
        return not equation.params["broadcast_dimensions"]
    return equation.primitive.name in ELEMENTWISE or is_relu(equation)


def _pooled_early(pool: JaxprEqn, x: jax.Array, origins: Origins) -> jax.Array | None:
    """The result of `pool`, or None if `x` is not made entry by entry from one other array."""
    pooled: Any = pool.outvars[0].aval
    windows = zip(pool.params["window_dimensions"], pool.params["window_strides"], strict=True)
    axes = [axis for axis, window in enumerate(windows) if window != (1, 1)]

    def is_even(value: Any) -> bool:
        return not jnp.ndim(value) or all(value.shape[axis] == 1 for axis in axes)

    @_by_identity
    def source_of(value: Any) -> Any:
        if is_even(value):
            return None
        if id(value) not in origins:
            return value
        found = {id(s): s for s in map(source_of, origins[id(value)].operands) if s is not None}
        return value if len(found) > 1 else next(iter(found.values()), None)

    source = source_of(x)
    if source is None or source is x or jax.typeof(source) != jax.typeof(x) or is_sharded(x):
        return None

    @_by_identity
    def redone(value: Any) -> Any:
        if value is source:
            return at_maxima(source, x, pool)
        if is_even(value):
            return value
        _, equation, operands, _ = origins[id(value)]
        if equation.primitive is lax.broadcast_in_dim_p:
            shape = [pooled.shape[a] if a in axes else n for a, n in enumerate(value.shape)]
            return bind(equation, operands, shape=tuple(shape))[0]
        operands = list(map(redone, operands))
        return relu(*operands) if is_relu(equation) else bind(equation, operands)[0]

    with noted("early pools", "rewrite"):
        return redone(x)


def _by_identity(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`functools.cache` for arrays, which have no hash."""
    known: dict[int, Any] = {}

    def cached(value: Any) -> Any:
        if id(value) not in known:
            known[id(value)] = fn(value)
        return known[id(value)]

    return cached
