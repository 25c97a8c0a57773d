"""A linear map that is told its transpose. JAX's own `linear_call` cannot be batched."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from metagrad._jaxpr.arrays import Arrays
from metagrad._jaxpr.primitives import define
from metagrad._jaxpr.slopes import live, push

LinearMap: TypeAlias = Callable[[Arrays, Arrays], Arrays]  # (point, vector) -> vector


def linear_map(
    apply: LinearMap, transpose: LinearMap, point: Arrays, vector: Arrays, avals: Sequence[Any]
) -> Arrays:
    """`apply(point, vector)`, of types `avals`. Reverse mode runs `transpose(point, cotangent)`.

    A part of the cotangent that is known to be zero is None.
    """
    return linear_map_p.bind(
        *point, *vector, apply=apply, transpose=transpose, split=len(point), avals=tuple(avals)
    )


def _run(*args: jax.Array, apply: LinearMap, split: int, **_: Any) -> Arrays:
    return apply(args[:split], args[split:])


def _jvp(args: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Arrays, Arrays]:
    # Higher orders see through the primitive: they are exact, and save no memory.
    return push(lambda args: _run(*args, **params), args, live(tangents))


def _transpose(
    cotangents: Sequence[Any], *args: Any, transpose: LinearMap, split: int, **_: Any
) -> list[jax.Array | None]:
    if not (given := live(cotangents)):
        return [None] * len(args)
    vector: Any = [given.get(i) for i in range(len(cotangents))]
    linear = zip(args[split:], transpose(args[:split], vector), strict=True)
    return [None] * split + [result if ad.is_undefined_primal(x) else None for x, result in linear]


def _batched(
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


linear_map_p = define("linear_map", _run, lambda *args, avals, **_: list(avals), several=True)
ad.primitive_jvps[linear_map_p] = _jvp
ad.primitive_transposes[linear_map_p] = _transpose
batching.primitive_batchers[linear_map_p] = _batched
