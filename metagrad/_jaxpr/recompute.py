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
    policy = policy if isinstance(policy, _IfStorable | None) else _IfStorable(policy)
    if not jax.config.values["jax_remat3"]:
        return jax.checkpoint(fn, prevent_cse=prevent_cse, policy=policy)

    def run(*args: PyTree) -> PyTree:
        program = trace(fn, *args)
        params = {"prevent_cse": prevent_cse, "policy": policy, "differentiated": False}
        inputs, jaxpr = program.inputs(*args), program.code.jaxpr
        return program.result(primitives.remat_p.bind(*inputs, jaxpr=jaxpr, **params))

    return run


@dataclasses.dataclass(frozen=True)
class _IfStorable:
    """A policy that stores nothing that JAX would spoil by rounding it."""

    policy: Callable[..., Any]

    def __call__(self, primitive: Any, /, *avals: Any, **params: Any) -> Any:
        if not (answer := self.policy(primitive, *avals, **params)):
            return answer
        if "call_jaxpr" in params:  # a custom rule's call has no `abstract_eval`
            results = [var.aval for var in opened(params["call_jaxpr"]).outvars]
        else:
            results = jax.tree.leaves(primitive.abstract_eval(*avals, **params)[0])
        return all(_is_storable(getattr(result, "dtype", bool)) for result in results) and answer


def _is_storable(dtype: Any) -> bool:
    """JAX's rounding fails on complex numbers, and gives small floats IEEE's narrower range."""
    if jnp.issubdtype(dtype, jnp.floating):
        return bool(jnp.finfo(dtype).bits >= 16)
    return not jnp.issubdtype(dtype, jnp.complexfloating)
