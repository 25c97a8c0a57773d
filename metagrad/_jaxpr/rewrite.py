"""Swap equations of a traced function, at any depth of jit, control flow or checkpoint."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, primitives

from metagrad._jaxpr.equations import called, calling, checkpoint_of, opened
from metagrad._jaxpr.program import Program

# From an equation and the jaxpr around it, the equations that stand for it, or None to keep it.
Rule: TypeAlias = Callable[[JaxprEqn, Jaxpr], Sequence[JaxprEqn] | None]


def is_control_flow(equation: JaxprEqn) -> bool:
    """Whether it runs other code, and has that code's derivatives."""
    loops = primitives.cond_p, primitives.scan_p, primitives.while_p
    is_mapped = equation.primitive.name == "shard_map"
    return equation.primitive in loops or is_mapped or called(equation) is not None


def is_call_or_control_flow(equation: JaxprEqn) -> bool:
    """The same, or a call with a custom derivative. Reducers and kernels must stay as they are."""
    return is_control_flow(equation) or "call_jaxpr" in equation.params


class Rewriter:
    """Applies `rule` to each equation, and within those that it `enters`."""

    def __init__(self, rule: Rule, enters: Callable[[JaxprEqn], bool] = is_control_flow) -> None:
        self._rule, self._enters = rule, enters
        # JAX caches by a jaxpr's identity, so the same nested jaxpr must give the same result.
        # None marks an unchanged one, which as a value would keep its own key alive.
        self._done: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __call__(self, program: Program) -> Program:
        return program.with_jaxpr(self._open(program.code.jaxpr))

    def _open(self, jaxpr: Jaxpr) -> Jaxpr:
        equations = [new for old in jaxpr.eqns for new in self.rewritten(old, jaxpr)]
        return jaxpr if _identical(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)

    def rewritten(self, equation: JaxprEqn, around: Jaxpr) -> Sequence[JaxprEqn]:
        """The equations that stand for one."""
        if self._enters(equation):
            equation = self._entered(equation)
        return self._rule(equation, around) or [equation]

    def _entered(self, equation: JaxprEqn) -> JaxprEqn:
        checkpoint = checkpoint_of(equation)
        if checkpoint and "jaxpr" not in equation.params:  # under `jax_remat3`
            body = self.within(checkpoint.jaxpr)
            if body is checkpoint.jaxpr:
                return equation
            return calling(equation, checkpoint.wrap(jaxpr_as_fun(body)))
        params = {name: self.within(value) for name, value in equation.params.items()}
        is_same = _identical(list(params.values()), list(equation.params.values()))
        return equation if is_same else equation.replace(params=params)

    def within(self, value: Any) -> Any:
        """An equation's parameter, with any jaxprs in it rewritten."""
        if type(value) is tuple:  # the branches of a cond
            items = tuple(map(self.within, value))
            return value if _identical(items, value) else items
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if value not in self._done:
            inner = opened(value)
            new: Any = self._open(inner)
            if new is inner:
                new = None
            elif inner is not value:  # in older JAX, a closed jaxpr wraps an open one
                new = value.replace(jaxpr=new)
            self._done[value] = new
        return self._done[value] or value


def _identical(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right, strict=True))
