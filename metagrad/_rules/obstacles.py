"""Say why JAX cannot differentiate a gradient again, in place of its own error from deep inside."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.equations import derivative_of, has_backward_rule, has_custom_rule, walk
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.slopes import Function, Sparse, pull
from metagrad._jaxpr.traits import Trait
from metagrad._rules.custom_rule import with_rule
from metagrad._rules.exact import own_rule_made_exact
from metagrad._rules.forward_only import forward_only

SUSPECTS = Trait.BACKWARD_RULE | Trait.CHECKPOINT_POLICY  # of a loss whose gradient may have one
_ROWS = 7919  # a length that no other axis is likely to have

_OFFLOADS = (
    "The loss has a `jax.checkpoint` whose policy offloads values to the host, and JAX cannot take "
    "a second derivative through that. Use a policy that does not offload, such as "
    "`dots_saveable`, or `Learner(..., mixed_mode=True)`."
)
_ADJOINT = (
    "The loss has a custom backward pass with a `while_loop`, as the adjoint of an ODE solver "
    "does, and that cannot be differentiated again. In diffrax, pass "
    "`adjoint=diffrax.DirectAdjoint()`. Otherwise take fixed steps in a `lax.scan`, or use `es`."
)


def explained(gradient: Program, *args: PyTree) -> PyTree:
    """`gradient(*args)`. If a derivative of that is asked for and fails, the error has a remedy."""
    if any(space == jax.memory.Space.Host for space in _memory_spaces(gradient)):
        reason = _OFFLOADS
    elif gradient.has(Trait.WHILE):
        reason = _ADJOINT
    else:
        return gradient(*args)
    rule = functools.partial(_rule, reason)
    return gradient.result(with_rule(gradient.code, rule, gradient.inputs(*args)))


def _memory_spaces(program: Program) -> Iterator[Any]:
    for equation, _ in walk(program.code.jaxpr):
        yield from (getattr(var.aval, "memory_space", None) for var in equation.outvars)


def _rule(reason: str, function: Function, inputs: Arrays, tangents: Sparse) -> Any:
    try:
        results, pushed = own_rule_made_exact(function, inputs, tangents)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{reason}\nThe first error was: {error}") from error
    try:
        jax.eval_shape(lambda given: pull(function, inputs, list(tangents), given), pushed)
    except (TypeError, ValueError, RuntimeError) as error:
        # Forward mode works, so fail only if reverse mode comes this way.
        refusal = f"{reason}\nThe first error was: {error}"
        pushed = {i: forward_only(tangent, refusal) for i, tangent in pushed.items()}
    return results, pushed


def nonlinear_rule_on_shared(program: Program, row: PyTree) -> JaxprEqn | None:
    """A `custom_vjp` that under `vmap` gets the sum of all rows' cotangents, and needs it."""
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_ROWS, *x.shape), x.dtype), row)
    for equation, _ in walk(trace(jax.vmap(lambda row: program(row)), rows).code.jaxpr):
        is_shared = not any(_ROWS in getattr(atom.aval, "shape", ()) for atom in equation.invars)
        if is_shared and has_custom_rule(equation) and has_backward_rule(equation):
            rule, count = derivative_of(equation), len(equation.invars)

            def transposed(*args: Any, rule: Any = rule, count: int = count) -> Any:
                def pulled(vector: Any) -> Any:
                    return jaxpr_as_fun(rule)(*args[:count], *vector)[len(vector) :]

                return jax.linear_transpose(pulled, args[count:])(pulled(args[count:]))

            try:
                jax.eval_shape(transposed, *rule.in_avals)
            except (AssertionError, NotImplementedError, TypeError, ValueError):
                return equation
    return None
