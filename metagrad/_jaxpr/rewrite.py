"""Swap equations of a traced function, at any depth of jit, control flow or checkpoint."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from metagrad._jaxpr.program import Code, Program

# Other primitives hold jaxprs too (reducers, kernels), but those must stay as they are.
_CONTAINERS = frozenset(
    {
        "checkpoint",
        "closed_call",
        "cond",
        "custom_jvp_call",
        "custom_vjp_call",
        "jit",
        "remat2",
        "scan",
        "shard_map",
        "while",
    }
)


class Rewriter:
    """Applies `rule`, which returns the equations that stand for one, or None to keep it."""

    def __init__(self, rule: Callable[[JaxprEqn], Sequence[JaxprEqn] | None]) -> None:
        self._rule = rule
        # JAX caches by a jaxpr's identity, so the same nested jaxpr must give the same result.
        # None marks an unchanged one, which as a value would keep its own key alive.
        self._done: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def __call__(self, program: Program) -> Program:
        code = program.code
        return Program(program.closure, Code(self._open(code.jaxpr), code.outputs, code.origin))

    def _open(self, jaxpr: Jaxpr) -> Jaxpr:
        equations = [new for old in jaxpr.eqns for new in self._equation(old)]
        return jaxpr if _identical(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)

    def _equation(self, equation: JaxprEqn) -> Sequence[JaxprEqn]:
        if equation.primitive.name in _CONTAINERS:
            params = {name: self._param(value) for name, value in equation.params.items()}
            if not _identical(list(params.values()), list(equation.params.values())):
                equation = equation.replace(params=params)
        return self._rule(equation) or [equation]

    def _param(self, value: Any) -> Any:
        if type(value) is tuple:  # the branches of a cond
            items = tuple(map(self._param, value))
            return value if _identical(items, value) else items
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if value not in self._done:
            inner = value if isinstance(value, Jaxpr) else value.jaxpr
            new: Any = self._open(inner)
            if new is inner:
                new = None
            elif inner is not value:  # in older JAX, a closed jaxpr wraps an open one
                new = value.replace(jaxpr=new)
            self._done[value] = new
        return self._done[value] or value


def _identical(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(a is b for a, b in zip(left, right, strict=True))
