"""A surrogate gradient belongs to the inner gradient, and not to the derivative of training.

A custom rule usually calls its own function for the value, so a second differentiation would meet
the surrogate again, and would not be that of the run. If the function's body is smooth everywhere,
its derivative is the true one, and so is used for that value. Any other body may have a kink or a
pole that the rule is there to mend, or steps that it is there to get through, and keeps its rule.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun, primitives

from metagrad._jaxpr.equations import body_of, calling, has_custom_rule, opened
from metagrad._jaxpr.rewrite import Rewriter
from metagrad._rules.custom_rule import custom_rule_p
from metagrad._rules.exact import keep_rule, own_rule, own_rule_made_exact

_SMOOTH = frozenset(
    """add add_any asinh atan broadcast_in_dim concatenate conv_general_dilated copy cos cosh cumsum
    dot_general erf erfc exp expm1 logistic mul neg pad reduce_sum reshape rev sin sinh slice square
    squeeze sub tanh transpose""".split()  # noqa: SIM905
)


def _is_smooth(equation: JaxprEqn) -> bool:
    primitive = equation.primitive
    if primitive in (primitives.jit_p, custom_rule_p) or has_custom_rule(equation):
        return all(map(_is_smooth, opened(body_of(equation)).eqns))
    if primitive is lax.integer_pow_p:
        return equation.params["y"] >= 0
    if primitive is lax.div_p:
        return isinstance(equation.invars[1], Literal)
    if primitive is lax.convert_element_type_p:  # unless it rounds, as a quantiser does
        source: Any = equation.invars[0].aval
        is_same = source.dtype == equation.params["new_dtype"]
        return is_same or isinstance(equation.invars[0], Literal)
    return primitive.name in _SMOOTH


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
