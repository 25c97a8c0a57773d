"""Run a traced function in float64, with the same data, random draws and control flow.

Tracing it again with float64 enabled would draw other numbers, and would break loops that mix
given and default dtypes. Call this with float64 enabled.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from metagrad._checks import PyTree
from metagrad._jaxpr.equations import body_of
from metagrad._jaxpr.interpreter import bind, interpret, retyped
from metagrad._jaxpr.program import Program

# These read or write bit patterns, or call code that was written for one dtype.
_AS_TRACED = frozenset(
    {"bitcast_convert_type", "ffi_call", "io_callback", "pallas_call", "pure_callback"}
)


def in_float64(program: Program, *args: PyTree) -> PyTree:
    """`program(*args)`, with every real floating-point value in float64."""
    results = _run(program.code.jaxpr, program.inputs(*args))
    return program.result(results)


def _run(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
    results = interpret(_apply, jaxpr, args)
    return list(map(_widened, getattr(jaxpr, "jaxpr", jaxpr).outvars, results))


def _widened(atom: Any, value: Any) -> Any:
    dtype = atom.aval.dtype
    value = np.asarray(value, dtype) if isinstance(atom, Literal) else value
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return lax.convert_element_type(value, np.float64) if is_float else value


def _apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    operands = list(map(_widened, equation.invars, operands))
    if (body := body_of(equation)) is not None:  # only values are wanted, so a rule can go
        return _run(body, operands)
    if name == "reduce_precision" and _rounds_nothing(equation):  # as a checkpoint's own does
        return operands
    if name not in _AS_TRACED:
        params = {key: retyped(value, _wider, _run) for key, value in params.items()}
    elif any(jnp.issubdtype(x.dtype, jnp.floating) for x in operands):
        # Rounding its input would hide a small change from it, and from it alone.
        raise TypeError(f"`{name}` cannot take its floats in float64.")
    return bind(equation, operands, **params)


def _rounds_nothing(equation: Any) -> bool:
    own, params = jnp.finfo(equation.invars[0].aval.dtype), equation.params
    return params["exponent_bits"] >= own.nexp and params["mantissa_bits"] >= own.nmant


def _wider(value: Any) -> Any:
    """A dtype or a type, with float64 for a narrower float."""
    if isinstance(value, np.dtype):
        return np.dtype(np.float64) if jnp.issubdtype(value, jnp.floating) else value
    if isinstance(value, jax.core.ShapedArray):
        return value.update(dtype=_wider(value.dtype))
    return value
