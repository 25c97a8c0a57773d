"""Find the operation that made a NaN or an infinity which reaches a function's result.

Each array carries a number through the whole program, loops included: that of the equation which
spoiled it. So a NaN that a `where` masks is not blamed, and nor is the `-inf` of a mask.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from metagrad._checks import PyTree
from metagrad._jaxpr.equations import body_of, scan_operands
from metagrad._jaxpr.interpreter import bind, enter, interpret
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.sources import is_jax_function, source_of
from metagrad._trees import is_inexact

Blamed: TypeAlias = tuple[Any, jax.Array]

_FINITE, _GIVEN = 0, 1  # higher numbers are equations
_NAN = 2**24  # added for an array with a NaN, which so outranks one with mere infinities


def culprit(fn: Callable[..., PyTree], *args: PyTree) -> str | None:
    """The operation and the user's line. None if the result is finite, or an input is at fault."""
    sources: list[str | None] = [None, None]

    def blame(program: Program, args: PyTree) -> jax.Array:
        inputs = [(x, _mark(x, _GIVEN)) for x in program.inputs(*args)]
        return _worst(_run(sources, None, False, program.code.jaxpr, inputs))

    return sources[int(jax.jit(blame)(trace(fn, *args), args)) % _NAN]


def _worst(values: Sequence[Blamed]) -> jax.Array:
    return functools.reduce(jnp.maximum, (blame for _, blame in values), jnp.int32(_FINITE))


def _mark(x: Any, number: Any, number_for_nan: Any = None) -> jax.Array:
    if not isinstance(jax.typeof(x), jax.core.ShapedArray) or not is_inexact(x):
        return jnp.int32(_FINITE)
    for_nan = _NAN + (number if number_for_nan is None else number_for_nan)
    for_others = jnp.where(jnp.isinf(x).any(), number, _FINITE)
    return jnp.where(jnp.isnan(x).any(), for_nan, for_others).astype(jnp.int32)


def _run(
    sources: list[str | None], caller: str | None, keeps: bool, jaxpr: Any, inputs: Sequence[Blamed]
) -> list[Blamed]:
    """Evaluate `jaxpr`, which `caller` called. If it `keeps` the blame, no line within gets any."""

    def apply(equation: JaxprEqn, operands: list[Blamed]) -> Sequence[Blamed]:
        source = caller if keeps else source_of(equation) or caller
        run = functools.partial(_run, sources, source, keeps or is_jax_function(equation))
        if (body := body_of(equation)) is not None:
            return run(body, operands)
        if equation.primitive is primitives.scan_p:  # each row has a blame of its own
            shared, carry, rows = scan_operands(equation, operands)
            mark = jax.vmap(_mark, (0, None))
            operands = [*shared, *carry, *((x, mark(x, blame % _NAN)) for x, blame in rows)]
        if (results := enter(run, equation, operands)) is not None:
            return [(x, blames.max(initial=_FINITE)) for x, blames in results]
        sources.append(source)
        own, handed_on = len(sources) - 1, _worst(operands)
        for_inf = jnp.where(handed_on == _FINITE, own, handed_on % _NAN)
        for_nan = jnp.where(handed_on <= _GIVEN, own, handed_on % _NAN)
        return [(x, _mark(x, for_inf, for_nan)) for x in bind(equation, [x for x, _ in operands])]

    # A constant NaN is written on purpose, by the equation that uses it.
    return interpret(apply, jaxpr, inputs, lambda x: (x, jnp.minimum(_mark(x, _GIVEN), _GIVEN)))
