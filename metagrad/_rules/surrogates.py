"""A surrogate gradient belongs to the inner gradient, and not to the derivative of training.

A custom rule usually calls its own function for the value, so a second differentiation would meet
the surrogate again, and would not be that of the run. If the function's body is smooth everywhere,
its derivative is the true one, and so is used for that value. Any other body may have a kink or a
pole that the rule is there to mend, or steps that it is there to get through, and keeps its rule.
So does a body that ignores an input by which its rule has a derivative: only the rule says it all.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, primitives

from metagrad._jaxpr.equations import (
    body_of,
    calling,
    derivative_of,
    has_backward_rule,
    has_custom_rule,
    has_derivative,
    opened,
    reached,
)
from metagrad._jaxpr.rewrite import Rewriter
from metagrad._rules.custom_rule import custom_rule_p
from metagrad._rules.exact import keep_rule, own_rule, own_rule_made_exact

_SMOOTH = frozenset(
    """add add_any asinh atan broadcast_in_dim concatenate conv_general_dilated copy cos cosh cumsum
    dot_general erf erfc exp expm1 logistic neg pad reduce_sum reshape rev sin sinh slice square
    squeeze sub tanh transpose""".split()  # noqa: SIM905
)


def _is_smooth(equation: JaxprEqn) -> bool:
    primitive = equation.primitive
    if has_custom_rule(equation):
        return all(map(_is_smooth, opened(body_of(equation)).eqns)) and _reads_enough(equation)
    if primitive in (primitives.jit_p, custom_rule_p):
        return all(map(_is_smooth, opened(body_of(equation)).eqns))
    if primitive is lax.integer_pow_p:
        return equation.params["y"] > 0
    if primitive is lax.mul_p:  # `0 * x` ignores its input
        return not any(isinstance(x, Literal) and not np.any(x.val) for x in equation.invars)
    if primitive is lax.div_p:
        return isinstance(equation.invars[1], Literal)
    if primitive is lax.convert_element_type_p:  # unless it rounds, as a quantiser does
        source: Any = equation.invars[0].aval
        is_same = source.dtype == equation.params["new_dtype"]
        return is_same or isinstance(equation.invars[0], Literal)
    return primitive.name in _SMOOTH


def _reads_enough(call: JaxprEqn) -> bool:
    """Whether each result of the body depends on all inputs that the rule links it to."""
    body, first = opened(body_of(call)), call.params.get("num_consts", 0)
    inputs = [i for i in range(first, len(call.invars)) if has_derivative(call.invars[i])]
    outputs = [o for o, var in enumerate(call.outvars) if has_derivative(var)]

    def from_input(jaxpr: Jaxpr, position: int) -> list[bool]:
        return reached(jaxpr, [i == position for i in range(len(jaxpr.invars))])

    pairs = [
        (n, m)
        for n, i in enumerate(inputs)
        for m, o in enumerate(outputs)
        if not from_input(body, i)[o]
    ]
    if not pairs:
        return True
    try:
        rule, vector = opened(derivative_of(call)), len(call.invars)
    except Exception:  # a rule may refuse a derivative by some of its inputs
        return False
    if has_backward_rule(call):
        return not any(from_input(rule, vector + m)[len(outputs) + n] for n, m in pairs)
    return not any(from_input(rule, vector + inputs[n])[len(outputs) + m] for n, m in pairs)


def _body_for_call(equation: JaxprEqn, around: Jaxpr) -> Sequence[JaxprEqn] | None:
    if not (has_custom_rule(equation) and _is_smooth(equation)):
        return keep_rule(equation, around)
    return _on_values.rewritten(calling(equation, jaxpr_as_fun(body_of(equation))), around)


_on_values = Rewriter(_body_for_call)
_rule_used_once = functools.partial(own_rule, _on_values)


def _use_once(equation: JaxprEqn, _: Jaxpr) -> Sequence[JaxprEqn] | None:
    if equation.params.get("rule") is not own_rule_made_exact or not _is_smooth(equation):
        return None
    return [equation.replace(params=equation.params | {"rule": _rule_used_once})]


with_surrogates_used_once = Rewriter(_use_once)
