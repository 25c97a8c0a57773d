"""Online forward mode: tune a few hyperparameters during one training run.

For one gradient of a whole run in constant memory, use `jax.jacfwd` on `unroll`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from metagrad._checks import PyTree, require_function
from metagrad._core.loop.segments import SegmentFn, call_reset, call_segment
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


class Online:
    """Real-time hyperparameter optimization (Franceschi et al. 2017, arXiv 1703.01785).

    The derivative of the inner state with respect to `meta` rides along with the run, so each
    segment's loss has a gradient that reaches back to the first step. While `meta` is held still
    it is exactly the gradient of the full unroll. Once `meta` moves, it is the effect of shifting
    all its past values together. Time and memory grow with the entries of `meta`, not the steps.

    Args:
        reset: `reset(meta, *args) -> inner` starts the run.
        segment: `segment(meta, inner, *args) -> (inner, loss)` runs a few inner steps. The
            functions that suit `es.Persistent` work here too, with a key as the one argument.

    >>> online = Online(lambda rate: 1.0, lambda rate, x: (rate * x, rate * x))
    >>> run = online.init(2.0)
    >>> for _ in range(3):
    ...     grad, run = jax.grad(online, has_aux=True)(2.0, run)
    >>> float(grad)  # of rate**3
    12.0
    """

    def __init__(self, reset: Callable[..., PyTree], segment: SegmentFn) -> None:
        require_function(reset, "reset", "reset(meta) -> inner")
        require_function(segment, "segment", "segment(meta, inner) -> (inner, scalar)")
        self._reset = reset
        self._segment = segment

    def init(self, meta: PyTree, *args: Any) -> Run:
        """Start a run with `reset(meta, *args)`."""
        flat, rebuild = _flatten(meta)

        def start(flat: jax.Array, _: None) -> PyTree:
            return call_reset(self._reset, rebuild(flat), *args)

        return Run(*_push(start, flat, None, None))

    def __call__(self, meta: PyTree, run: Run, *args: Any) -> tuple[jax.Array, Run]:
        """Run one segment. Return its loss, whose `jax.grad` spans the whole run, and the run."""
        flat, rebuild = _flatten(meta)
        _require_run(run, flat.size)
        floats, discrete = partition(run.inner, is_inexact)

        def advance(flat: jax.Array, floats: PyTree) -> PyTree:
            return call_segment(self._segment, rebuild(flat), combine(floats, discrete), *args)

        (inner, value), (tangent, gradient) = _push(advance, flat, floats, run.tangent)
        return with_gradient(value, flat, gradient), Run(inner, tangent)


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
