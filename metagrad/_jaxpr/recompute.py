"""The checkpoints that metagrad itself adds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from metagrad._checks import PyTree
from metagrad._jaxpr.equations import opened
from metagrad._jaxpr.program import trace


def recomputed(
    fn: Callable[..., PyTree], *, prevent_cse: bool = True, policy: Any = None
) -> Callable[..., PyTree]:
    """`jax.checkpoint`, in its usual form even under `jax_remat3`.

    That option's form is lost in forward mode, and in JAX 0.10 fails on some nested scans.
    """
    policy = policy if isinstance(policy, _ButComplex | None) else _ButComplex(policy)
    if not jax.config.values["jax_remat3"]:
        return jax.checkpoint(fn, prevent_cse=prevent_cse, policy=policy)

    def run(*args: PyTree) -> PyTree:
        program = trace(fn, *args)
        params = {"prevent_cse": prevent_cse, "policy": policy, "differentiated": False}
        inputs, jaxpr = program.inputs(*args), program.code.jaxpr
        return program.result(primitives.remat_p.bind(*inputs, jaxpr=jaxpr, **params))

    return run


@dataclasses.dataclass(frozen=True)
class _ButComplex:
    """A policy that stores no complex result. JAX rounds what it stores, and fails on those."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, /, *avals: Any, **params: Any) -> Any:
        if not (answer := self.policy(primitive, *avals, **params)):
            return answer
        if "call_jaxpr" in params:  # a custom rule's call has no `abstract_eval`
            results = [var.aval for var in opened(params["call_jaxpr"]).outvars]
        else:
            results = jax.tree.leaves(primitive.abstract_eval(*avals, **params)[0])
        dtypes = (getattr(result, "dtype", bool) for result in results)
        return not any(jnp.issubdtype(x, jnp.complexfloating) for x in dtypes) and answer
