"""Differentiate a function of a flat list of arrays, by some of them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
from jax.interpreters import ad

from metagrad._jaxpr.arrays import Arrays

Function: TypeAlias = Callable[[Arrays], Arrays]
Sparse: TypeAlias = dict[int, jax.Array]  # by position, without those known to be zero


def live(tangents: Sequence[Any]) -> Sparse:
    """The tangents or cotangents that may be other than zero."""
    return {
        i: tangent
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero | None) and tangent.dtype != jax.float0
    }


def with_zeros(results: Arrays, tangents: Sparse) -> list[Any]:
    """Undo `live`, for the tangents of `results`."""
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return [tangents.get(i, zero) for i, zero in enumerate(zeros)]


def near(function: Callable[[Arrays], Any], inputs: Arrays) -> Callable[[Sparse], Any]:
    """`function` of some inputs, with the others held as they are."""
    return lambda chosen: function([chosen.get(i, x) for i, x in enumerate(inputs)])


def push(function: Function, inputs: Arrays, tangents: Sparse) -> tuple[Arrays, Arrays]:
    """The results and their tangents, in forward mode."""
    return jax.jvp(near(function, inputs), ({i: inputs[i] for i in tangents},), (tangents,))


def pull(
    function: Function, inputs: Arrays, wanted: Collection[int], cotangents: Sparse
) -> tuple[Arrays, Sparse]:
    """The results, and the cotangents of the `wanted` inputs, in reverse mode."""

    def given(chosen: Sparse) -> tuple[Sparse, Arrays]:
        results = near(function, inputs)(chosen)
        return {i: results[i] for i in cotangents}, results

    _, pullback, results = jax.vjp(given, {i: inputs[i] for i in wanted}, has_aux=True)
    return results, pullback(cotangents)[0]


def gradient(
    function: Function, inputs: Arrays, wanted: Collection[int], scalar: int = 0
) -> tuple[Arrays, Arrays]:
    """The results, and the gradient of the one at `scalar` by the `wanted` inputs, in order."""

    def value(chosen: Sparse) -> tuple[jax.Array, Arrays]:
        results = near(function, inputs)(chosen)
        return results[scalar], results

    grads, results = jax.grad(value, has_aux=True)({i: inputs[i] for i in wanted})
    return results, [grads[i] for i in wanted]
