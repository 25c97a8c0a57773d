"""Truncated backpropagation through runs that last longer than one outer step."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from metagrad._checks import PyTree, whole_number
from metagrad._core.loop import segments as shared
from metagrad._core.loop.segments import Kind, Population, ResetFn, SegmentFn
from metagrad._core.state import Record
from metagrad._core.tasks.map_tasks import map_tasks

__all__ = ["Persistent", "Runs"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs(Record):
    """The inner runs that `Persistent` carries from one call to the next.

    Attributes:
        inner: The stacked inner states.
        age: For each run, how many segments of its episode are done.

    >>> population = Persistent(lambda x, _: x, lambda x, s, _: (s, s), segments=6, runs=3)
    >>> population.init(1.0, jax.random.key(0)).age.tolist()
    [0, 2, 4]
    """

    inner: PyTree
    age: jax.Array


class Persistent(Population):
    """A population of runs, each differentiated through its latest segment alone.

    It is called as `es.Persistent` is. Its gradient has no sampling noise of its own and suits any
    number of meta-parameters, but leaves out what `meta` did in a run's earlier segments.

    Args:
        reset: `reset(meta, key) -> inner` starts an episode. What it takes from `meta` gets the
            gradient of the first segment. A list has one for each kind of task.
        segment: `segment(meta, inner, key) -> (inner, loss)` runs a few inner steps. `loss` is a
            scalar or a `Loss`. A list has one for each kind of task.
        segments: The number of segments in an episode, after which a run starts again.
        runs: How many there are of each kind.
        stagger: Spread the runs evenly over the episode, so that every call sees early and late
            segments alike. `init` then runs one episode to put them there.
        chunk: As for `map_tasks`.
        mesh: As for `map_tasks`.

    >>> def segment(rate, x, key):
    ...     x = x - rate * x
    ...     return x, x**2
    >>> population = Persistent(lambda rate, key: 1.0, segment, segments=2, runs=2)
    >>> runs = population.init(0.5, jax.random.key(0))
    >>> grad, runs = jax.grad(population, has_aux=True)(0.5, runs, jax.random.key(1))
    >>> float(grad)  # the mean of -1 for the new run, and -0.25 for the older
    -0.625
    """

    def __init__(
        self,
        reset: ResetFn | Sequence[ResetFn],
        segment: SegmentFn | Sequence[SegmentFn],
        *,
        segments: int,
        runs: int,
        stagger: bool = True,
        chunk: int | Literal["auto"] = "auto",
        mesh: Mesh | None = None,
    ) -> None:
        super().__init__(reset, segment, segments, stagger)
        self._count = whole_number(runs, "runs", least=1)
        self._options: Any = {"chunk": chunk, "mesh": mesh}

    def _fresh(self, kind: Kind, meta: PyTree, key: jax.Array) -> Runs:
        keys = shared.split_key(key, self._count)
        inner = map_tasks(lambda key: kind.reset(meta, key), keys, **self._options)
        return Runs(inner, jnp.zeros(self._count, jnp.int32))

    def _advance(self, kind: Kind, meta: PyTree, carried: Any, *args: Any) -> tuple[Any, Runs]:
        if not isinstance(carried, Runs) or carried.age.shape != (self._count,):
            raise TypeError(
                f"This estimator carries `Runs` of {self._count} runs. Make them with its `init`; "
                "in a Learner, pass them as `model_state`."
            )
        reset_key, key = shared.split_key(args[0], 2)
        older = lax.stop_gradient(carried.inner)
        inner = shared.restarted(
            carried.age == 0, lambda: self._fresh(kind, meta, reset_key).inner, older
        )

        def advance(run: PyTree) -> PyTree:
            following, loss = kind.segment(meta, *run)
            return lax.stop_gradient(following), loss

        runs = inner, jax.random.split(key, self._count)
        inner, losses = map_tasks(advance, runs, **self._options)
        return shared.mean_of(losses), Runs(inner, (carried.age + 1) % self._length)
