"""Watch or change the gradients that flow through a value.

A hook acts in the innermost differentiation that reaches it, and in no other. In the loss of a
`Learner.step` that is the inner gradient; anywhere else it is the meta-gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metagrad._checks import PyTree, first_difference, require_function
from metagrad._jaxpr.program import trace
from metagrad._rules.hooks import on_backward
from metagrad._rules.host import call_host
from metagrad._rules.safe import with_safe_derivatives
from metagrad._trees import combine, partition

__all__ = ["GradHook", "map_grad"]

Tree = TypeVar("Tree")


class GradHook:
    """Hands the gradients of a value to a Python function, even from compiled code.

    `hook(tree)` returns `tree`. Each backward pass through it calls `fn(cotangents)` on the host:
    once per step of an `unroll`, whatever is recomputed, and once per element of a `vmap` that
    maps `tree`. Calls may lag behind the program; `jax.effects_barrier()` waits for them.

    Args:
        fn: Gets NumPy arrays in the structure of `tree`, with None for each leaf that is not a
            floating-point array. Its result is ignored.

    >>> with GradHook(print) as hook:
    ...     slope = jax.jit(jax.grad(lambda x: hook(x + 1) ** 2))
    ...     _ = slope(2.0)
    6.0
    >>> _ = slope(2.0)
    """

    __slots__ = ("__weakref__", "_fn")

    def __init__(self, fn: Callable[[PyTree], object]) -> None:
        require_function(fn, "fn", "GradHook(fn)(tree)")
        self._fn: Callable[[PyTree], object] | None = fn

    def __call__(self, tree: Tree) -> Tree:
        """Return `tree`, watched."""
        watched, rest = _partition(tree)
        leaves, structure = jax.tree.flatten(watched)
        if self._fn is None or not leaves:
            return tree
        # JAX moves whatever is the same at every step out of a loop. This empty array ties the
        # call to its step, even if the cotangents are constant.
        anchor = jnp.concatenate([_nothing_of(leaf) for leaf in leaves])

        def rule(cotangents: list[jax.Array]) -> list[jax.Array]:
            call_host(_Receiver(self, structure), anchor, *cotangents)
            return cotangents

        marked = on_backward(trace(rule, leaves), leaves, per_element=False)
        return combine(jax.tree.unflatten(structure, marked), rest)

    def remove(self) -> None:
        """Finish pending calls, then release `fn` and stop calling it. Nothing is recompiled."""
        try:
            jax.effects_barrier()
        finally:
            self._fn = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


@dataclasses.dataclass(frozen=True)
class _Receiver:
    """What a compiled program holds on to: the hook, and never its function."""

    hook: GradHook
    structure: Any

    def __call__(self, anchor: np.ndarray, *cotangents: np.ndarray) -> None:
        for row in np.ndindex(anchor.shape[:-1]):  # of each `vmap`
            if (fn := self.hook._fn) is not None:
                fn(jax.tree.unflatten(self.structure, [x[(*row, ...)] for x in cotangents]))


def map_grad(tree: Tree, fn: Callable[[PyTree], PyTree]) -> Tree:
    """Return `tree`, and replace its cotangents with `fn(cotangents)` in the backward pass.

    An enclosing differentiation goes through `fn` like any other code, so clipping an inner
    gradient gives the exact meta-gradient of the clipped training. Under `vmap`, `fn` is applied
    to each element's cotangents. Forward mode has no cotangents, and ignores `fn`.

    Args:
        tree: Any pytree.
        fn: A JAX function that keeps structure and shapes. It gets None for each leaf that is not
            a floating-point array, and may close over values being differentiated.

    >>> def clipped_square(x):
    ...     return map_grad(x, lambda g: jnp.clip(g, -1, 1)) ** 2
    >>> float(clipped_square(3.0)), float(jax.grad(clipped_square)(3.0))
    (9.0, 1.0)
    """
    require_function(fn, "fn", "map_grad(tree, fn)")
    watched, rest = _partition(tree)
    leaves, structure = jax.tree.flatten(watched)
    if not leaves:
        return tree

    def rule(cotangents: list[jax.Array]) -> list[jax.Array]:
        mapped = fn(jax.tree.unflatten(structure, cotangents))
        if difference := first_difference(watched, mapped, "cotangents", dtypes=False):
            raise ValueError(
                f"In the `fn` of `map_grad`, {difference}. Return a tree like the one that it "
                "gets, as `jax.tree.map` does. To look without changing, use a `GradHook`."
            )
        pairs = zip(jax.tree.leaves(mapped), cotangents, strict=True)
        return [jnp.asarray(new, old.dtype) for new, old in pairs]

    # Clipping takes a norm, whose own derivative is NaN at a zero gradient.
    program = with_safe_derivatives(trace(rule, leaves))
    return combine(
        jax.tree.unflatten(structure, on_backward(program, leaves, per_element=True)), rest
    )


def _has_gradient(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _partition(tree: PyTree) -> tuple[PyTree, PyTree]:
    watched, rest = partition(tree, _has_gradient)
    return jax.tree.map(jnp.asarray, watched), rest


def _nothing_of(leaf: jax.Array) -> jax.Array:
    return lax.slice(lax.stop_gradient(leaf).ravel(), (0,), (0,)) == 0
