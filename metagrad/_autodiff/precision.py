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

from metagrad._autodiff.interpreter import retyped
from metagrad._autodiff.program import Program
from metagrad._checks import PyTree

# Only values are wanted, so these wrappers can go.
_CALLS = frozenset(
    {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
)
# These read or write bit patterns, or call code that was written for one dtype.
_AS_TRACED = frozenset(
    {"bitcast_convert_type", "ffi_call", "io_callback", "pallas_call", "pure_callback"}
)


def in_float64(program: Program, *args: PyTree) -> PyTree:
    """`program(*args)`, with every real floating-point value in float64."""
    results = _run(program.code.jaxpr, [*program.closure, *jax.tree.leaves(args)])
    return jax.tree.unflatten(jax.tree.structure(program.outputs), results)


def _run(code: Any, args: Sequence[Any]) -> list[Any]:
    jaxpr, consts = getattr(code, "jaxpr", code), getattr(code, "consts", [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        aval: Any = atom.aval
        value = np.asarray(atom.val, aval.dtype) if isinstance(atom, Literal) else values[atom]
        is_float = jnp.issubdtype(aval.dtype, jnp.floating)
        return lax.convert_element_type(value, np.float64) if is_float else value

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _CALLS:
        return _run(params.get("jaxpr") or params["call_jaxpr"], operands)
    if primitive.name not in _AS_TRACED:
        params = {name: retyped(value, _wider, _run) for name, value in params.items()}
    elif any(jnp.issubdtype(x.dtype, jnp.floating) for x in operands):
        # Rounding its input would hide a small change from it, and from it alone.
        raise TypeError(f"`{primitive.name}` cannot take its floats in float64.")
    with equation.ctx.manager:
        results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]


def _wider(value: Any) -> Any:
    """A dtype or a type, with float64 for a narrower float."""
    if isinstance(value, np.dtype):
        return np.dtype(np.float64) if jnp.issubdtype(value, jnp.floating) else value
    if isinstance(value, jax.core.ShapedArray):
        return value.update(dtype=_wider(value.dtype))
    return value
