"""A training that is kept on disk, and attributed again for new measurements."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import PyTree, local_path
from metagrad._core.loop.feeds import each
from metagrad._debugging import filtered
from metagrad._drivers.replay.budget import Budget
from metagrad._drivers.replay.kept import MODEL, KeptReplay, Questions, answer_name
from metagrad._drivers.replay.programs import Programs
from metagrad._drivers.replay.rows import Rows
from metagrad._drivers.replay.run import Options
from metagrad._drivers.replay.shelves import OnDisk
from metagrad._jaxpr.arrays import row_shapes
from metagrad._phases import announce, announcing
from metagrad._store import files
from metagrad._store.arrays import as_bytes, canonical, plain, typed
from metagrad._store.hosts import Hosts
from metagrad._store.identity import Identity, types_of
from metagrad._store.manifest import REPLAY
from metagrad._store.store import Saving
from metagrad.attribution._problem import NOTHING_TO_REPLAY, Examples, Problem, Train


class KeptRun:
    """A training whose states and scores stay in `directory`, for questions that come later.

    A new query needs no training, and one that was scored is read back. The directory follows the
    rules for saved runs, but belongs to `train` alone.

    Args:
        train: As for `influence`. The model that it returns is a tree of arrays.
        examples: As for `influence`.
        directory: It takes a state for each step. If the disk holds fewer, each new question
            computes the others again.
        checkpoints: As for `replay`.
        group: As for `replay`.
        progress: As for `replay`.
        settings: As for `fit`.
        assume_same: As for `fit`.

    Attributes:
        model: What `train` gives with all the data, once `influence` has been called.

    >>> import tempfile, jax.numpy as jnp, optax, metagrad as mg
    >>> def train(weights):
    ...     learner = mg.Learner(lambda w, x, ctx: weights @ (w - x) ** 2, optax.sgd(0.25))
    ...     return mg.unroll(learner.step, learner.init(0.0), mg.repeat(jnp.arange(2), 2))[0].params
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run = KeptRun(train, 2, folder)
    ...     run.influence(lambda w: w).tolist(), run.influence(lambda w: -w).tolist()
    ([-0.25, 0.25], [0.25, -0.25])
    """

    def __init__(
        self,
        train: Train,
        examples: Examples,
        directory: str | os.PathLike[str],
        *,
        checkpoints: Budget = "auto",
        group: Budget = "auto",
        progress: bool = False,
        settings: Mapping[str, Any] | None = None,
        assume_same: bool = False,
    ) -> None:
        self._train, self._examples = train, examples
        self._path = local_path(directory, "directory")
        self._options = Options(checkpoints, progress, group, True)
        self._saving = Saving(self._path, settings, assume_same)
        self.model: PyTree = None

    @filtered
    def influence(self, measure: Callable[..., ArrayLike], *, queries: PyTree = None) -> jax.Array:
        """What `attribution.influence` gives for this training."""
        with announcing(self._options.progress):
            problem = Problem(self._train, measure, self._examples, queries)
            if not problem.steps:
                raise ValueError(NOTHING_TO_REPLAY)
            keys, types = _keys(problem, queries), problem.model_types
            facts = {
                "sizes": [["the number of steps", problem.steps], ["being kept", True]],
                "state": types_of(types, "the model"),
                "meta": types_of(problem.ones, "meta"),
            }
            identity = Identity(problem.train, problem.ones)
            with self._saving.opened(
                REPLAY, Hosts("replay", shared=True), identity, **facts
            ) as store:
                shelf = OnDisk(store)
                new = {
                    key: row
                    for row, key in enumerate(keys)
                    if store.is_doubted or answer_name(key) not in store.files
                }
                announce(
                    f"{len(set(keys)) - len(new)} of {len(set(keys))} answers are in {store.path}"
                )
                if new:
                    self._answer(problem, shelf, new, queries)
                store.adopt()
                return self._read(problem, shelf, keys, queries is not None)

    @property
    def size(self) -> int:
        """The bytes that the directory takes."""
        return sum(path.stat().st_size for path in self._path.glob("*.bin"))

    def free(self) -> None:
        """Delete the states. The scores and the model stay, and a new query trains again."""
        with files.locked(self._path):
            for path in [*self._path.glob("state-*.bin"), *self._path.glob("latest-*.bin")]:
                path.unlink()

    def _answer(
        self, problem: Problem, shelf: OnDisk, new: dict[str, int], queries: PyTree
    ) -> None:
        numbers = np.arange(problem.steps or 0, dtype=np.int32)
        if (pieces := problem.pieces(numbers)) is None:
            raise ValueError(NOTHING_TO_REPLAY)
        chosen = jax.tree.map(lambda x: x[np.array([*new.values()])], queries)
        programs, rows = Programs(pieces, problem.ones, chosen), Rows(each(numbers))
        programs.compile_advance(rows.example)
        asked = Questions(
            list(new), queries is not None, lambda x: jax.tree.leaves(plain(problem.model_from(x)))
        )
        KeptReplay(programs, rows, shelf, self._options, asked).answer(problem.ones)

    def _read(
        self, problem: Problem, shelf: OnDisk, keys: list[str], has_queries: bool
    ) -> jax.Array:
        types, layout = jax.tree.flatten(problem.model_types)
        arrays = shelf.get(MODEL, jax.eval_shape(plain, types))
        self.model = jax.tree.unflatten(layout, map(typed, map(jnp.array, arrays), types))
        ones, shape = problem.ones, problem.whole.outputs.shape
        like = jax.ShapeDtypeStruct((*shape[has_queries:], *ones.shape), ones.dtype)
        answers = np.stack([shelf.get(answer_name(key), [like])[0] for key in keys])
        return jnp.asarray(answers.reshape(*shape, *ones.shape))


def _keys(problem: Problem, queries: PyTree) -> list[str]:
    """A digest for each query, of the measurement with all that it reads."""
    query = () if queries is None else (row_shapes(queries),)
    identity = Identity(problem.measure, problem.model_types, *query)
    arrays = [summary[:2] for summary in identity.record["arrays"]]
    # No digest shows what a callback reads.
    known = identity.record["program"], arrays, identity.calls_host and uuid.uuid4().hex
    columns = list(map(canonical, jax.tree.leaves(queries)))
    rows = (
        [b"".join(as_bytes(x[row, ...]) for x in columns) for row in range(len(columns[0]))]
        if columns
        else [b""]
    )
    return [hashlib.sha256(json.dumps(known).encode() + row).hexdigest()[:24] for row in rows]
