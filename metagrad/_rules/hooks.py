"""Run a function on the cotangents of a value.

Differentiating a marked value moves the mark to its tangent, whose transpose calls the function.
The primal comes out unmarked, so an enclosing differentiation meets only ordinary operations. A
`custom_vjp` would lose forward mode, and could not close over a value being differentiated.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from metagrad._jaxpr.primitives import define
from metagrad._jaxpr.program import Code, Program, trace
from metagrad._jaxpr.traits import OF_PRIMITIVE, Trait


def on_backward(rule: Program, leaves: Sequence[Any], *, per_element: bool) -> list[jax.Array]:
    """Return `leaves`, whose cotangents the next backward pass replaces with `rule(cotangents)`.

    With `per_element`, a leaf that a `vmap` does not map is broadcast, so that `rule` gets each
    element's cotangents as it would in a loop, and not their sum.
    """
    return _primal_p.bind(
        *rule.closure, *leaves, code=rule.code, split=len(rule.closure), per_element=per_element
    )


def _identity(name: str) -> Primitive:
    """A primitive that returns its operands after the first `split`, which are a closure."""
    primitive = define(
        name,
        lambda *args, split, **_: [jnp.asarray(x) for x in args[split:]],
        lambda *args, split, **_: list(args[split:]),
        several=True,
    )
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch_identity, primitive)
    return primitive


def _batch_identity(
    primitive: Primitive, axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[jax.Array], list[int | None]]:
    split = params["split"]
    if not params["per_element"] and all(dim is None for dim in dims):
        return primitive.bind(*args, **params), list(dims[split:])
    pairs = zip(args[split:], dims[split:], strict=True)
    leaves = [batching.bdim_at_front(x, d, axis.size, axis.explicit_mesh_axis) for x, d in pairs]

    def one_element(closure: list[Any], cotangents: list[jax.Array]) -> list[jax.Array]:
        return Program(closure, params["code"])(cotangents)

    mapped = jax.vmap(one_element, (list(dims[:split]), 0), axis_name=axis.name)
    rule = trace(lambda cotangents: mapped(list(args[:split]), cotangents), leaves)
    params.update(code=rule.code, split=len(rule.closure))
    return primitive.bind(*rule.closure, *leaves, **params), [0] * len(leaves)


_primal_p = _identity("hook")
_tangent_p = _identity("hook_tangent")
OF_PRIMITIVE[_primal_p] = Trait.HOOK


def _primal_jvp(
    args: Sequence[Any], tangents: Sequence[Any], *, code: Code, split: int, per_element: bool
) -> tuple[Sequence[Any], Sequence[Any]]:
    tangents = list(tangents[split:])
    if all(isinstance(tangent, ad.Zero) for tangent in tangents):  # only the closure varies
        return _primal_p.bind(*args, code=code, split=split, per_element=per_element), tangents
    return list(args[split:]), _tangent_p.bind(
        *args[:split],
        *map(ad.instantiate_zeros, tangents),
        code=code,
        split=split,
        per_element=False,
    )


def _tangent_jvp(
    args: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[Any], Sequence[Any]]:
    return _tangent_p.bind(*args, **params), list(tangents[params["split"] :])


def _tangent_transpose(
    cotangents: Sequence[Any], *args: Any, code: Code, split: int, **_: Any
) -> Sequence[jax.Array | None]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(args)
    results = Program(list(args[:split]), code)([ad.instantiate_zeros(c) for c in cotangents])
    linear = zip(args[split:], results, strict=True)
    return [None] * split + [result if ad.is_undefined_primal(x) else None for x, result in linear]


ad.primitive_jvps[_primal_p] = _primal_jvp
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
