"""The one scaffold for a function with a derivative of its own.

It is a primitive, since JAX drops the rule of a `custom_jvp` from the forward pass of a scan, and
under `vmap` assumes that a function and its rule put the mapped axis in the same place.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun
from jax.interpreters import ad, batching

from metagrad._checks import PyTree
from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.equations import alone
from metagrad._jaxpr.primitives import define
from metagrad._jaxpr.slopes import Function, Sparse, live, push, with_zeros
from metagrad._jaxpr.traits import Trait
from metagrad._rules.linear_map import linear_map

# From the function, its inputs and their tangents, the results and theirs.
Rule: TypeAlias = Callable[[Function, Arrays, Sparse], tuple[Arrays, Sparse]]


def with_rule(function: Function, rule: Rule, inputs: Arrays, trait: Trait = Trait.NONE) -> Arrays:
    """`function(inputs)`, differentiated by `rule`. Neither may close over a traced value.

    `rule` must suit any function, since under `vmap` it gets the mapped one.
    """
    body = jax.make_jaxpr(lambda inputs: list(function(inputs)))(list(inputs))
    return custom_rule_p.bind(*inputs, call_jaxpr=body, rule=rule, trait=trait)


def under_rule(equation: JaxprEqn, rule: Rule) -> JaxprEqn:
    """`with_rule` for one equation."""
    params = {"call_jaxpr": ClosedJaxpr(alone(equation), []), "rule": rule, "trait": Trait.NONE}
    return equation.replace(primitive=custom_rule_p, params=params)


@dataclasses.dataclass(frozen=True)
class OwnRule:
    """A rule that was written for one function, and so is mapped along with it."""

    run: Callable[[Arrays, Sparse], tuple[Arrays, Sparse]]

    def __call__(self, _: Function, inputs: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        return self.run(inputs, tangents)


class Pass(Protocol):
    """One direction of a derivative, from the inputs and what the forward pass saved."""

    def __call__(self, inputs: Arrays, saved: PyTree, vector: Sparse, /) -> Sparse: ...


@dataclasses.dataclass(frozen=True)
class Derivative:
    """A forward pass that has run, and how to go back through it."""

    results: Arrays
    reached: Sequence[int]  # the results that have a derivative
    backward: Pass  # from their cotangents to those of the inputs
    saved: PyTree = None
    forward: Pass | None = None  # from tangents to tangents, if JAX's own will not do


def with_backward_pass(
    function: Function, derive: Callable[[Arrays, list[int]], Derivative | None], inputs: Arrays
) -> Arrays:
    """`function(inputs)`, with the backward pass of `derive(inputs, positions to differentiate)`.

    Where that is None, JAX's own is used. Forward mode and higher orders work.
    """

    def rule(inputs: Arrays, tangents: Sparse) -> tuple[Arrays, Sparse]:
        wanted, count = list(tangents), len(inputs)
        if (derivative := derive(inputs, wanted)) is None:
            results, pushed = push(function, inputs, tangents)
            return results, live(pushed)
        # The two passes run under later traces, so they must not hold on to this one's values.
        reached, forward, backward = derivative.reached, derivative.forward, derivative.backward
        saved, layout = jax.tree.flatten(derivative.saved)

        def apply(point: Arrays, vector: Arrays) -> Arrays:
            given = dict(zip(wanted, vector, strict=True))
            if forward is None:
                return [*map(push(function, point[:count], given)[1].__getitem__, reached)]
            found = forward(point[:count], jax.tree.unflatten(layout, point[count:]), given)
            return [found[i] for i in reached]

        def transpose(point: Arrays, vector: Arrays) -> Arrays:
            given = {reached[i]: cotangent for i, cotangent in live(vector).items()}
            found = backward(point[:count], jax.tree.unflatten(layout, point[count:]), given)
            return [found[i] for i in wanted]

        types = [jax.typeof(derivative.results[i]).to_tangent_aval() for i in reached]
        pushed = linear_map(apply, transpose, [*inputs, *saved], [*tangents.values()], types)
        return derivative.results, dict(zip(reached, pushed, strict=True))

    return with_rule(function, OwnRule(rule), inputs, Trait.LEAN_BACKWARD_PASS)


def _function(call_jaxpr: ClosedJaxpr) -> Function:
    return lambda inputs: jaxpr_as_fun(call_jaxpr)(*inputs)


def _jvp(
    inputs: Arrays, tangents: Sequence[Any], *, call_jaxpr: ClosedJaxpr, rule: Rule, trait: Trait
) -> tuple[Arrays, list[Any]]:
    if not (given := live(tangents)):
        results = custom_rule_p.bind(*inputs, call_jaxpr=call_jaxpr, rule=rule, trait=trait)
        return results, with_zeros(results, {})
    results, pushed = rule(_function(call_jaxpr), list(inputs), given)
    return list(results), with_zeros(results, pushed)


def _transpose(cotangents: Sequence[Any], *inputs: Any, call_jaxpr: ClosedJaxpr, **_: Any) -> Any:
    """A rule may apply a function of this kind to a tangent."""
    linear = {i: x.aval for i, x in enumerate(inputs) if ad.is_undefined_primal(x)}
    given = live(cotangents)

    def restricted(chosen: Sparse) -> Sparse:
        results = _function(call_jaxpr)([chosen.get(i, x) for i, x in enumerate(inputs)])
        return {i: results[i] for i in given}

    found = jax.linear_transpose(restricted, linear)(given)[0] if given else {}
    return [found.get(i) for i in range(len(inputs))]


def _batched(
    axis: Any,
    inputs: Arrays,
    dims: Sequence[int | None],
    *,
    call_jaxpr: ClosedJaxpr,
    rule: Rule,
    trait: Trait,
) -> tuple[Arrays, list[int | None]]:
    # The use of a named axis is an effect, and may give each element a result of its own.
    if all(dim is None for dim in dims) and not call_jaxpr.effects:
        results = custom_rule_p.bind(*inputs, call_jaxpr=call_jaxpr, rule=rule, trait=trait)
        return results, [None] * len(results)

    def mapped(fn: Callable[..., Any], *in_axes: Any) -> Callable[..., Any]:
        names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
        return jax.vmap(fn, (list(dims), *in_axes), axis_size=axis.size, **names)

    if isinstance(rule, OwnRule):
        run = rule.run
        rule = OwnRule(lambda x, t: mapped(run, {i: dims[i] for i in t})(x, t))
    results = with_rule(mapped(_function(call_jaxpr)), rule, inputs, trait)
    return results, [0] * len(results)


custom_rule_p = define(
    "custom_rule",
    lambda *inputs, call_jaxpr, **_: _function(call_jaxpr)(inputs),
    None,
    several=True,
)
custom_rule_p.def_effectful_abstract_eval(
    lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, call_jaxpr.effects)
)
ad.primitive_jvps[custom_rule_p] = _jvp
ad.primitive_transposes[custom_rule_p] = _transpose
batching.fancy_primitive_batchers[custom_rule_p] = _batched
