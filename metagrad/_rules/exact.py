"""Make a user's function keep its true derivatives, at every order and inside any loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, primitives

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.equations import dependants, has_custom_rule
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.rewrite import Rewriter
from metagrad._jaxpr.slopes import Function, Sparse, push
from metagrad._rules.custom_rule import under_rule
from metagrad._rules.kinks import without_kink
from metagrad.config import is_outlining

# JAX keys its caches by this, so a derivative that it took without the guard is not used again.
_guards_scans = jax.make_user_context(False)


def trace_as_written(fn: Callable[..., PyTree], *args: PyTree) -> Program:
    """`trace`, for a user's function that may take derivatives of its own."""
    with _guards_scans(_SCANS_DROP_RULES):
        return trace(fn, *args)


def trace_exact(fn: Callable[..., PyTree], *args: PyTree) -> Program:
    """The same, ready to be differentiated."""
    program = trace_as_written(fn, *args)
    return program if is_outlining() else made_exact(program)


def _bind_scan(tracer: Any, args: Any, avals: Any, params: dict[str, Any], /) -> Any:
    """A user's own `jax.grad` meets a scan before we see the trace, and too late to mend it."""
    if _guards_scans.value and type(tracer).__name__ in ("JVPTrace", "LinearizeTrace"):
        params = params | {"jaxpr": _rules_kept.within(params["jaxpr"])}
    return Primitive.bind_with_trace(primitives.scan_p, tracer, args, avals, params)


_SCANS_DROP_RULES = jax.__version_info__ < (0, 12)
if _SCANS_DROP_RULES:
    primitives.scan_p.def_bind_with_trace(_bind_scan)


def keep_rule(equation: JaxprEqn, around: Jaxpr) -> Sequence[JaxprEqn] | None:
    """Hide a call from JAX's scan, which would put its body in place of its rule."""
    takes_arrays = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in equation.invars)
    if has_custom_rule(equation) and takes_arrays:
        return [under_rule(equation, own_rule_made_exact)]
    return without_kink(equation, around)


made_exact = Rewriter(keep_rule)
_rules_kept = Rewriter(
    lambda equation, around: keep_rule(equation, around) if has_custom_rule(equation) else None
)
# A call that takes a tangent may give a value too, which reverse mode must be able to tell apart.
_made_exact_on_tangents = Rewriter(
    lambda equation, around: keep_rule(equation, around) if len(equation.outvars) == 1 else None
)


def own_rule(
    on_values: Rewriter, function: Function, inputs: Arrays, tangents: Sparse
) -> tuple[Arrays, Sparse]:
    """JAX's own derivative of `function`, with the part that takes no tangent rewritten."""
    program = trace(lambda tangents: push(function, inputs, tangents), tangents)
    jaxpr = program.code.jaxpr
    linear = dependants(jaxpr, [i >= len(program.closure) for i in range(len(jaxpr.invars))])

    def is_linear(atom: object) -> bool:
        return not isinstance(atom, Literal) and atom in linear

    def rewritten(equation: JaxprEqn) -> Sequence[JaxprEqn]:
        rewriter = _made_exact_on_tangents if any(map(is_linear, equation.invars)) else on_values
        return rewriter.rewritten(equation, jaxpr)

    exact = jaxpr.replace(eqns=[new for old in jaxpr.eqns for new in rewritten(old)])
    results, pushed = program.with_jaxpr(exact)(tangents)
    kept = map(is_linear, jaxpr.outvars[len(results) :])
    return results, {i: pushed[i] for i, keep in enumerate(kept) if keep}


own_rule_made_exact = functools.partial(own_rule, made_exact)
