"""Make a user's function keep its true derivatives, at every order and inside any loop."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.equations import dependants, has_custom_rule
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.rewrite import Rewriter
from metagrad._jaxpr.slopes import Function, Sparse, push
from metagrad._rules.custom_rule import under_rule
from metagrad._rules.kinks import without_kink


def trace_exact(fn: Callable[..., PyTree], *args: PyTree) -> Program:
    """`trace`, for a user's function that is yet to be differentiated."""
    return made_exact(trace(fn, *args))


def keep_rule(equation: JaxprEqn, around: Jaxpr) -> Sequence[JaxprEqn] | None:
    """Hide a call from JAX's scan, which would put its body in place of its rule."""
    takes_arrays = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in equation.invars)
    if has_custom_rule(equation) and takes_arrays:
        return [under_rule(equation, own_rule_made_exact)]
    return without_kink(equation, around)


made_exact = Rewriter(keep_rule)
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
