"""Let a caller add a term to the loss of a Learner's step, by that term's gradient and value."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
from jax.flatten_util import ravel_pytree

from metagrad._checks import PyTree
from metagrad._core.state import Context
from metagrad._jaxpr.arrays import trace_level
from metagrad._jaxpr.stacks import Packing

# From a step's trainable parameters, its frozen ones and its context, a vector to add or None.
# The vector has the gradient, with like leaves in stacks, and last the value.
Source: TypeAlias = Callable[[PyTree, PyTree, Context], jax.Array | None]

_active: contextvars.ContextVar[tuple[Source, Any] | None] = contextvars.ContextVar(
    "source of nudges", default=None
)


@contextlib.contextmanager
def nudging(source: Source) -> Iterator[None]:
    """Ask `source` at each step that is taken within, unless a transformation lies between."""
    token = _active.set((source, trace_level()))
    try:
        yield
    finally:
        _active.reset(token)


def asked_for(active: PyTree, frozen: PyTree, ctx: Context) -> jax.Array | None:
    """The vector for this step, if there is one."""
    if (found := _active.get()) is None or found[1] != trace_level():
        return None
    return found[0](active, frozen, ctx)


def added(nudge: jax.Array, grads: PyTree, value: jax.Array) -> tuple[PyTree, jax.Array]:
    """The gradient, whose like leaves are in stacks, and the value, with the term."""
    changes = _shaped_like(grads, nudge[:-1])
    return jax.tree.map(jax.numpy.add, grads, changes), value + nudge[-1].astype(value.dtype)


def gradient_in(nudge: jax.Array, active: PyTree) -> PyTree:
    """All but the last entry, as a tree like the trainable parameters."""
    if packing := Packing.of(active):
        return packing.unpack(_shaped_like(packing.pack(active), nudge[:-1]))
    return _shaped_like(active, nudge[:-1])


def _shaped_like(tree: PyTree, vector: jax.Array) -> PyTree:
    flat, unravel = ravel_pytree(tree)
    return unravel(vector.astype(flat.dtype))
