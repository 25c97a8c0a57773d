"""A `custom_jvp` that stays right when it is mapped first and differentiated later.

Under `vmap` inside a jit or a loop, JAX assumes that a function and its rule put the mapped axis in
the same place, and does not check. Here both put it first, in every result.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metagrad._jaxpr.arrays import mapped_first
from metagrad._rules.linear_map import Arrays, is_live

Tangents: TypeAlias = dict[int, jax.Array]  # by position, without those known to be zero


def with_rule(
    plain: Callable[[Arrays], Arrays], rule: Callable[[Arrays, Tangents], tuple[Arrays, Tangents]]
) -> Callable[[Arrays], Arrays]:
    """`plain`, whose values and tangents come from `rule` when it is differentiated."""

    @jax.custom_jvp
    def function(inputs: Arrays) -> Arrays:
        return _aligned(inputs, plain(inputs))

    def jvp(primals: tuple[Arrays], tangents: tuple[Sequence[Any]]) -> tuple[Arrays, list[Any]]:
        (inputs,), live = primals, {i: t for i, t in enumerate(tangents[0]) if is_live(t)}
        results, pushed = rule(inputs, live)
        zeros = [jax.custom_derivatives.zero_from_primal(x, symbolic_zeros=True) for x in results]
        return _aligned(inputs, results), [pushed.get(i, zero) for i, zero in enumerate(zeros)]

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _aligned(inputs: Arrays, results: Arrays) -> list[jax.Array]:
    return _aligned_p.bind(*inputs, *results, split=len(inputs))


def _batched(args: Arrays, axes: Sequence[int | None], *, split: int) -> tuple[Arrays, list[int]]:
    mapped = next(i for i, axis in enumerate(axes) if axis is not None)
    _, *results = mapped_first([args[mapped], *args[split:]], [axes[mapped], *axes[split:]])
    return _aligned(args[:split], results), [0] * len(results)


_aligned_p = Primitive("mapped_axis_first")
_aligned_p.multiple_results = True
_aligned_p.def_impl(lambda *args, split: list(args[split:]))
_aligned_p.def_abstract_eval(lambda *args, split: list(args[split:]))
mlir.register_lowering(_aligned_p, lambda ctx, *args, split: list(args[split:]))
ad.primitive_jvps[_aligned_p] = lambda args, tangents, split: (
    _aligned_p.bind(*args, split=split),
    tangents[split:],
)
batching.primitive_batchers[_aligned_p] = _batched
