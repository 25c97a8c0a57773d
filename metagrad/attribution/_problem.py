"""A user's `train` and `measure`, as one program, or cut at its `unroll` into pieces to replay."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from metagrad._checks import PyTree, require_arrays, require_function, whole_number
from metagrad._core.loop.feeds import Feed, batch_of, each
from metagrad._core.loop.interception import intercepting, reading_streams
from metagrad._core.loop.loop import Leaves, Loop, prepare
from metagrad._drivers.replay.driver import run_pieces
from metagrad._drivers.replay.pieces import Pieces, measurement, require_queries, trace_pieces
from metagrad._drivers.replay.rows import Rows
from metagrad._drivers.replay.run import Options
from metagrad._jaxpr.arrays import row_shapes, zeros_of
from metagrad._jaxpr.program import Program
from metagrad._phases import announce
from metagrad._rules.exact import trace_as_written
from metagrad._store.identity import Identity
from metagrad._store.store import Saving
from metagrad.config import at_full_precision, measuring

Train: TypeAlias = Callable[[jax.Array], PyTree]
Examples: TypeAlias = int | tuple[int, ...]

NOTHING_TO_REPLAY = (
    "`directory` and `checkpoints` need an `unroll` to replay, and `train` has none that will do. "
    "Call `unroll` in `train` itself, outside any jit, without `truncate` and for a step or more, "
    "and use only its final state."
)


class Problem:
    """The checked arguments of `influence` or `check`.

    Attributes:
        ones: The weights of the run with all the data.
        whole: From the weights, all measurements.
        steps: Of the longest `unroll` that `train` makes itself, or None.
    """

    def __init__(
        self, train: Train, measure: Callable[..., ArrayLike], examples: Examples, queries: PyTree
    ) -> None:
        require_function(train, "train", "train(weights) -> model")
        require_function(measure, "measure", "measure(model) -> scalar")
        require_queries(queries)
        sizes = examples if isinstance(examples, tuple | list) and examples else [examples]
        self.ones = jnp.ones([whole_number(size, "examples", least=1) for size in sizes])
        self._train, self._measure = map(at_full_precision, (train, measure))
        self._queries, self._streams = queries, list[Feed]()
        announce("Tracing the training")
        self._lengths: list[int] = []
        self.whole = trace_as_written(self._all_measurements, self.ones)
        self.steps = max(self._lengths, default=None)
        if not self.whole.reached_from([0]):
            raise ValueError(
                "The measurement has no derivative by the weights. In `train`, multiply each "
                "example's loss by its weight; in `measure`, use a loss rather than a count such "
                "as accuracy."
            )

    def train(self, weights: jax.Array) -> PyTree:
        """The user's, which reads each stream only once."""
        with reading_streams(self._streams):
            return self._train(weights)

    def measure(self, *args: PyTree) -> ArrayLike:
        """The user's."""
        with measuring():
            return self._measure(*args)

    @property
    def model_types(self) -> PyTree:
        """Of what `train` returns, which must be arrays."""
        require_arrays(self._model, "the model")
        types = jax.tree.map(jax.typeof, self._model)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), types)

    def model_from(self, state: PyTree) -> PyTree:
        """What `train` makes of the last state of the run that `pieces` cut out."""

        def finish(state: PyTree) -> PyTree:
            return self.train_with(lambda *_: (state, zeros_of(self._outputs)), self.ones)

        return jax.jit(Program.__call__)(trace_as_written(finish, state), state)

    def identity(self) -> Identity:
        """What makes this run the one that it is."""

        def outline(weights: jax.Array, *query: PyTree) -> ArrayLike:
            return self.measure(self.train(weights), *query)

        query = () if self._queries is None else (row_shapes(self._queries),)
        exact = {"`meta`": self.ones, "`queries`": self._queries}
        return Identity(outline, self.ones, *query, exact=exact)

    def replayed(self, options: Options, saving: Saving) -> tuple[jax.Array, jax.Array] | None:
        """The measurements and their gradient, by `replay`. None if the run cannot be cut."""
        numbers = np.arange(self.steps or 0, dtype=np.int32)
        if not self.steps or (pieces := self.pieces(numbers)) is None:
            return None
        run = pieces, self.ones, Rows(each(numbers)), self._queries
        return run_pieces(*run, options, saving, self.identity)

    def _all_measurements(self, weights: jax.Array) -> jax.Array:
        with intercepting(lambda step, state, feed, until: self._lengths.append(len(feed))):
            model = self._model = self.train(weights)
        if self._queries is None:
            return measurement(self.measure(model))
        on_query = jax.checkpoint(lambda x: measurement(self.measure(model, x), is_scalar=True))
        return lax.map(on_query, self._queries)

    def pieces(self, rows: np.ndarray) -> Pieces | None:
        """The run in pieces, whose feed is the step numbers `rows`. None if it cannot be cut."""
        loops: list[tuple[Loop, Leaves]] = []
        reads_outputs: list[bool] = []

        def note_loop(step: Any, state: PyTree, feed: Feed, until: Any) -> None:
            # The feed may hold the weights, so its arrays go into the closure.
            load = functools.partial(batch_of, feed)
            loops.append(prepare(step, state, each(rows, load), "off", None, until))

        def begin(weights: jax.Array) -> tuple[Loop, Leaves]:
            self.train_with(note_loop, weights)
            return loops[0]

        def measure(weights: jax.Array, state: PyTree, *query: PyTree) -> jax.Array:
            def from_outputs(outputs: PyTree) -> jax.Array:
                model = self.train_with(lambda *_: (state, outputs), weights)
                return measurement(self.measure(model, *query))

            types = loops[0][0].step.outputs[1]
            stacked = self._outputs = jax.eval_shape(jax.vmap(lambda _: zeros_of(types)), rows)
            program = trace_as_written(from_outputs, stacked)
            reads_outputs.append(bool(program.needed_for([0])))
            return program(zeros_of(stacked))

        pieces = trace_pieces(begin, measure, self.ones, rows, self._queries)
        return None if any(reads_outputs) else pieces

    def train_with(self, handler: Callable[..., Any], weights: jax.Array) -> PyTree:
        """`train(weights)`, with `handler` for the longest `unroll`."""
        numbers, longest = itertools.count(), self._lengths.index(self.steps or 0)
        with intercepting(lambda *args: handler(*args) if next(numbers) == longest else None):
            return self.train(weights)
