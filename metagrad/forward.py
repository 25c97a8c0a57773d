"""Online forward mode: tune a few hyperparameters during one training run.

For one gradient of a whole run in constant memory, use `jax.jacfwd` on `unroll`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from metagrad._checks import PyTree, require_positive
from metagrad._core.loop.segments import Kind, ResetFn, Segmented, SegmentFn
from metagrad._core.state import Record
from metagrad._rules.exact import trace_exact
from metagrad._rules.known_gradient import with_gradient
from metagrad._trees import combine, is_inexact, partition, partition_real

__all__ = ["Online", "Run"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Run(Record):
    """The training run that `Online` carries from one call to the next.

    Attributes:
        inner: The inner state.
        tangent: Its derivative: each float leaf, with one row per entry of `meta`.

    >>> run = Online(lambda x: 3 * x, lambda x, inner: (inner, inner)).init(2.0)
    >>> float(run.inner), run.tangent.tolist()
    (6.0, [3.0])
    """

    inner: PyTree
    tangent: PyTree


class Online(Segmented[Run]):
    """Real-time hyperparameter optimization (Franceschi et al. 2017, arXiv 1703.01785).

    The derivative of the inner state with respect to `meta` rides along with the run, so each
    segment's loss has a gradient that reaches back to the first step. While `meta` is held still
    it is exactly the gradient of the full unroll. Once `meta` moves, it is the effect of shifting
    all its past values together. Time and memory grow with the entries of `meta`, not the steps.

    Args:
        reset: `reset(meta, *args) -> inner` starts the run.
        segment: `segment(meta, inner, *args) -> (inner, loss)` runs a few inner steps. The
            functions that suit `es.Persistent` work here too, with a key as the one argument. So
            do a `Loss` for `loss`, and lists with a function for each kind of task.
        discount: Multiply the derivative that is carried by this before each segment. Below 1, the
            gradient forgets old segments, and does not grow without bound in a long run.

    >>> online = Online(lambda rate: 1.0, lambda rate, x: (rate * x, rate * x))
    >>> run = online.init(2.0)
    >>> for _ in range(3):
    ...     grad, run = jax.grad(online, has_aux=True)(2.0, run)
    >>> float(grad)  # of rate**3
    12.0
    """

    def __init__(
        self,
        reset: ResetFn | Sequence[ResetFn],
        segment: SegmentFn | Sequence[SegmentFn],
        *,
        discount: float = 1.0,
    ) -> None:
        super().__init__(reset, segment)
        require_positive(discount, "discount", or_zero=True)
        if discount > 1:
            raise ValueError(f"`discount` is {discount}. Pass a number from 0 to 1.")
        self._discount = discount

    def init(self, meta: PyTree, *args: Any) -> Any:
        """Start a `Run` with `reset(meta, *args)`."""
        return self._starts(meta, *args)

    def __call__(self, meta: PyTree, run: Any, *args: Any) -> tuple[Any, Any]:
        """Run one segment. Return its loss, whose `jax.grad` spans the whole run, and the run."""
        return self._segments(meta, run, *args)

    def _start(self, kind: Kind, meta: PyTree, *args: Any) -> Run:
        flat, rebuild = _flatten(meta)
        return Run(*_push(lambda flat, _: kind.reset(rebuild(flat), *args), flat, None, None))

    def _advance(self, kind: Kind, meta: PyTree, carried: Any, *args: Any) -> tuple[Any, Run]:
        flat, rebuild = _flatten(meta)
        _require_run(carried, flat.size)
        floats, discrete = partition(carried.inner, is_inexact)

        def advance(flat: jax.Array, floats: PyTree) -> PyTree:
            return kind.segment(rebuild(flat), combine(floats, discrete), *args)

        tangent = carried.tangent
        if self._discount != 1:
            tangent = jax.tree.map(lambda rows: self._discount * rows, tangent)
        (inner, loss), (tangent, slopes) = _push(advance, flat, floats, tangent)
        floats, discrete = partition(loss, is_inexact)
        floats = jax.tree.map(lambda value, rows: with_gradient(value, flat, rows), floats, slopes)
        return combine(floats, discrete), Run(inner, tangent)


def _flatten(meta: PyTree) -> tuple[jax.Array, Callable[[jax.Array], PyTree]]:
    real, rest = partition_real(meta, "meta")
    flat, unravel = ravel_pytree(real)
    return flat, lambda flat: combine(unravel(flat), rest)


def _push(
    fn: Callable[[jax.Array, Any], PyTree], flat: jax.Array, floats: PyTree, tangent: PyTree
) -> tuple[PyTree, PyTree]:
    """`fn(flat, floats)`, and its derivative along each entry of `flat` and row of `tangent`."""
    program = trace_exact(fn, flat, floats)

    def along(*directions: PyTree) -> PyTree:
        values, slopes, discrete = jax.jvp(
            lambda *args: partition(program(*args), is_inexact),
            (lax.stop_gradient(flat), floats),
            directions,
            has_aux=True,
        )
        return combine(values, discrete), slopes

    return jax.vmap(along, out_axes=(None, 0))(jnp.eye(flat.size, dtype=flat.dtype), tangent)


def _require_run(run: Any, entries: int) -> None:
    if not isinstance(run, Run):
        raise TypeError(
            f"`run` is a {type(run).__name__}, but it must be a `Run`. Make one with "
            "`online.init(meta)`; in a Learner, pass it as `model_state`."
        )
    for rows in {len(leaf) for leaf in jax.tree.leaves(run.tangent)} - {entries}:
        raise ValueError(
            f"`run` was started with a `meta` of {rows} entries, but this one has {entries}. "
            "Start a new run with `online.init(meta)`."
        )
