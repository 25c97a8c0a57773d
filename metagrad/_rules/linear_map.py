"""A linear map that is told its transpose. JAX's own `linear_call` cannot be batched."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays: TypeAlias = Sequence[jax.Array]
LinearMap: TypeAlias = Callable[[Arrays, Arrays], Arrays]  # (point, vector) -> vector


def is_live(tangent: Any) -> bool:
    """Whether a tangent may be other than zero."""
    return not isinstance(tangent, SymbolicZero | ad.Zero) and tangent.dtype != jax.float0


def substitute(values: Arrays, positions: Sequence[int], replacements: Arrays) -> list[jax.Array]:
    """`values` with those at `positions` replaced."""
    changed = dict(zip(positions, replacements, strict=True))
    return [changed.get(i, value) for i, value in enumerate(values)]


_linear_p = Primitive("linear_map")
_linear_p.multiple_results = True


def linear_map(
    apply: LinearMap, transpose: LinearMap, point: Arrays, vector: Arrays, avals: Sequence[Any]
) -> Arrays:
    """`apply(point, vector)`, of types `avals`. Reverse mode runs `transpose(point, cotangent)`.

    A part of the cotangent that is known to be zero is None.
    """
    return _linear_p.bind(
        *point, *vector, apply=apply, transpose=transpose, split=len(point), avals=tuple(avals)
    )


def _linear_impl(*args: jax.Array, apply: LinearMap, split: int, **_: Any) -> Arrays:
    return apply(args[:split], args[split:])


def _linear_jvp(args: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Arrays, Arrays]:
    # Higher orders see through the primitive: they are exact, and save no memory.
    moving = [i for i, tangent in enumerate(tangents) if is_live(tangent)]
    return jax.jvp(
        lambda chosen: _linear_impl(*substitute(args, moving, chosen), **params),
        ([args[i] for i in moving],),
        ([tangents[i] for i in moving],),
    )


def _linear_transpose(
    cotangents: Sequence[Any], *args: Any, transpose: LinearMap, split: int, **_: Any
) -> list[jax.Array | None]:
    given: Any = [c if is_live(c) else None for c in cotangents]
    if all(c is None for c in given):
        return [None] * len(args)
    results = transpose(args[:split], given)
    linear = zip(args[split:], results, strict=True)
    return [None] * split + [result if ad.is_undefined_primal(x) else None for x, result in linear]


def _linear_batched(
    args: Arrays,
    axes: Sequence[int | None],
    *,
    apply: LinearMap,
    transpose: LinearMap,
    split: int,
    avals: Sequence[Any],
) -> tuple[Arrays, list[int]]:
    args = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(args, axes, strict=True)]
    fronts = [None if axis is None else 0 for axis in axes]
    point_axes, vector_axes = fronts[:split], fronts[split:]

    def batched_apply(point: Arrays, vector: Arrays) -> Arrays:
        return jax.vmap(apply, (point_axes, vector_axes))(list(point), list(vector))

    def batched_transpose(point: Arrays, vector: Arrays) -> Arrays:
        results = jax.vmap(transpose, (point_axes, 0))(list(point), list(vector))
        return [x.sum(0) if a is None else x for x, a in zip(results, vector_axes, strict=True)]

    zeros = jax.vmap(lambda *_: list(map(ad.zeros_like_aval, avals)), tuple(fronts))
    stacked = jax.make_jaxpr(zeros)(*args).out_avals
    results = linear_map(batched_apply, batched_transpose, args[:split], args[split:], stacked)
    return results, [0] * len(avals)


_linear_p.def_impl(_linear_impl)
_linear_p.def_abstract_eval(lambda *args, avals, **_: list(avals))
mlir.register_lowering(_linear_p, mlir.lower_fun(_linear_impl, multiple_results=True))
ad.primitive_jvps[_linear_p] = _linear_jvp
ad.primitive_transposes[_linear_p] = _linear_transpose
batching.primitive_batchers[_linear_p] = _linear_batched
