"""The compiled pieces of a replay: one step forward, the measurement, and one step back.

A state is a flat list: the `shared` values, which no step changes, and then the carry, whose keys
are plain integers. What a step kept for its step back may follow the carry that it gave.
A cotangent is a dict by position in that list, with a row per measurement.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from metagrad._checks import PyTree
from metagrad._cpu.tuning import compiling_for, tuned
from metagrad._drivers.replay import repeats
from metagrad._drivers.replay.pieces import Pieces, live_positions
from metagrad._drivers.replay.retreat import map_rows, retreat
from metagrad._jaxpr.arrays import Arrays, zeros_of
from metagrad._jaxpr.lookups import tables_of
from metagrad._jaxpr.memory import return_freed_memory
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.slopes import Sparse, near, pull
from metagrad._phases import announce
from metagrad._rules.kept import kept_types, noting_kept
from metagrad._store import records
from metagrad._store.arrays import digest

_digest = jax.jit(digest)


class Programs:
    """The pieces of a run, compiled for groups of measurements."""

    def __init__(self, pieces: Pieces, meta: PyTree, queries: PyTree) -> None:
        self.pieces, self._meta, self._queries = pieces, meta, queries
        for program in pieces.begin, pieces.step, pieces.measure:
            program.code.key()  # so that a run like an earlier one finds its compilations
        self.carry_types: list[Any] = []
        self.kept_types: list[Any] = []  # with a last one for their digest
        self.own = len(pieces.names)  # the leaves of the carry that a step reads
        self.shared, carry = self._begin()
        self._place(carry)
        self.shape = pieces.measure.outputs.shape
        if queries is not None:
            self.shape = (len(jax.tree.leaves(queries)[0]),)
        self.live = live_positions(pieces, meta)
        self._digest: Any = None
        self.device = next(iter(self._everywhere.device_set))
        self.repeats_exactly = repeats.repeats_exactly(self.device)
        self.meta_bytes = records.size(list(map(jax.typeof, jax.tree.leaves(meta))))
        self.group = 0
        self._spare: Sparse = {}
        self._held: np.ndarray | None = None  # the working memory of a step back, between two

    def start(self) -> Arrays:
        """The first carry. It is made again when needed, and so takes no room."""
        carry = self._begin()[1]
        return [jax.device_put(x, like.sharding) for x, like in _zip(carry, self.carry_types)]

    def digest(self, carry: Arrays) -> jax.Array:
        """A number that changes with any bit of `carry`."""
        self._digest = self._digest or jax.jit(digest).lower(self.carry_types).compile()
        return self._digest(carry[: self.own])

    def compile_advance(self, x: PyTree) -> None:
        """Compile the step for rows like `x`, with the carry placed as the step leaves it."""
        announce("Compiling a step")
        return_freed_memory()
        step, first = self.pieces.step, self._begin()
        self._advance = self._compiled(jax.jit(_advance), step, *first, x)
        self._place(self._advance.out_info)
        self.carry_types, self.kept_types = (
            self.carry_types[: self.own],
            self.carry_types[self.own :],
        )
        if len(self._everywhere.device_set) > 1:
            settled = jax.jit(
                _advance, out_shardings=_shardings(self.carry_types + self.kept_types)
            )
            self._advance = self._compiled(settled, step, self.shared, self.carry_types, x)

    def advance(self, carry: Arrays, x: PyTree) -> Arrays:
        """The next carry."""
        self.make_room()
        return self._advance(self.pieces.step, self.shared, carry[: self.own], x)

    def kept_in(self, carry: Arrays, *, is_trusted: bool) -> Arrays | None:
        """What the step that gave `carry` kept. None if that is lost or damaged."""
        if len(carry) < self.own + len(self.kept_types):
            return None
        kept = carry[self.own : -1]
        return kept if is_trusted or not kept or _digest(kept) == carry[-1] else None

    def compile_group(self, size: int, x: PyTree, *, has_steps: bool, shares: bool) -> int:
        """Compile for `size` measurements at once, and return the bytes that they need.

        If it `shares`, they all read one copy of a layered model's products, which takes more room.
        """
        announce("Compiling the measurement and a step back")
        self.group = size
        seed = functools.partial(_seed.lower, tuple(self.live), self._queries is None)
        state = self.shared, self.carry_types
        lowered, compiled = seed(self.pieces.measure, *state, self._picks(0)), []
        with ThreadPoolExecutor(1) as meanwhile:  # tracing leaves the other cores idle
            pending = meanwhile.submit(lowered.compile)
            if len(self._everywhere.device_set) > 1:  # only the compiler knows how results lie
                types = jax.tree.map(_type_of, pending.result().out_info)
            else:
                here = functools.partial(jax.ShapeDtypeStruct, sharding=self._everywhere)
                types = jax.tree.map(lambda x: here(x.shape, x.dtype), lowered.out_info)
            self.value_type, self.cotangent_types = types
            if has_steps:
                self._compile_retreat(x, shares)
                compiled.append(self._retreat)
            self._seed = pending.result()
        compiled.append(self._seed)
        memories = [program.memory_analysis() for program in compiled]
        temporary = max((memory.temp_size_in_bytes for memory in memories if memory), default=0)
        return temporary + 2 * size * self.cotangent_bytes()

    def _compile_retreat(self, x: PyTree, shares: bool) -> None:
        state = self.shared, self.carry_types
        leaves = [*self.shared, *self.carry_types, *jax.tree.leaves(x)]
        among = [i for i in self.live if i < len(self.shared)]
        self._tables = tables_of(self.pieces.step, leaves, among)
        dense, of_tables = parts = self._parts(self.cotangent_types)
        options: Any = {"keep_unused": True, "out_shardings": _shardings(parts)}
        jitted = jax.jit(retreat, static_argnums=0, donate_argnums=(7, 8), **options)
        given = self.pieces.step, state, x, self.kept_types[:-1], dense, self._filled(0)
        self._retreat = self._compiled(jitted, shares, *given, dense, of_tables)

    def _compiled(self, jitted: Any, *args: Any) -> Any:
        with compiling_for(self.device.platform):
            return jitted.lower(*args).compile()

    @property
    def state_bytes(self) -> int:
        """The size of a stored state."""
        return records.size(self.carry_types + self.kept_types)

    def cotangent_bytes(self) -> int:
        """The size of one measurement's cotangent."""
        types = [*self.shared, *self.carry_types]
        return sum(types[i].size * types[i].dtype.itemsize for i in self.live)

    def seed(self, carry: Arrays, group: int) -> tuple[jax.Array, Sparse]:
        """The values of a group's measurements on the last carry, and their cotangent."""
        self.make_room()
        return self._seed(self.pieces.measure, self.shared, carry[: self.own], self._picks(group))

    def retreat(
        self, carry: Arrays, x: PyTree, kept: Arrays, cotangent: Sparse, group: int
    ) -> Sparse:
        """A group's cotangent at `carry`, from the one a step later, which is used up."""
        dense, of_tables = self._parts(cotangent)
        spare, self._spare = self._spare or _blank(self._parts(self.cotangent_types)[0]), dense
        given = self.pieces.step, (self.shared, carry[: self.own]), x, kept, dense
        self._held = None
        dense, of_tables = self._retreat(*given, self._filled(group), spare, of_tables)
        if self.device.platform == "cpu":  # or small arrays would split it, and malloc add another
            self._held = np.empty(self._retreat.memory_analysis().temp_size_in_bytes, np.uint8)
        return dense | of_tables

    def make_room(self) -> None:
        """Let go of what is kept from one step back for the next."""
        self._spare, self._held = {}, None

    def _parts(self, cotangent: Sparse) -> tuple[Sparse, Sparse]:
        dense = {i: leaf for i, leaf in cotangent.items() if i not in self._tables}
        return dense, {i: cotangent[i] for i in self._tables}

    def finish(self, cotangent: Sparse) -> Arrays:
        """The leaves of a group's gradient, from its cotangent at the first carry."""
        self._held = None
        return _finish(self.pieces.begin, jax.tree.leaves(self._meta), cotangent)

    def _begin(self) -> tuple[Arrays, Arrays]:
        # What is only handed on, such as a frozen model, is not copied.
        begin, count = self.pieces.begin, len(self.pieces.begin.outputs[0])
        inputs, sources = begin.inputs(self._meta), begin.code.sources
        made = iter(_computed_outputs(begin, self._meta))
        leaves = [next(made) if i is None else jnp.asarray(inputs[i]) for i in sources]
        return leaves[:count], leaves[count:]

    def _place(self, carry: Arrays) -> None:
        """Note how `carry` lies. If the run uses a mesh, what is on one device goes to all."""
        shardings = _shardings([*carry, *self.shared]) or [jnp.zeros(()).sharding]
        widest = self._everywhere = max(shardings, key=lambda sharding: len(sharding.device_set))
        if isinstance(widest, NamedSharding):
            self._everywhere = NamedSharding(widest.mesh, PartitionSpec())

        def spread(leaf: Any) -> Any:
            return (
                leaf.sharding if leaf.sharding.device_set == widest.device_set else self._everywhere
            )

        self.shared = [jax.device_put(leaf, spread(leaf)) for leaf in self.shared]
        self.carry_types = [_type_of(leaf).update(sharding=spread(leaf)) for leaf in carry]

    def _filled(self, group: int) -> np.int32 | None:
        """How many rows of a group are measurements, or None if every group is full."""
        count = math.prod(self.shape)
        return np.int32(min(self.group, count - group * self.group)) if count % self.group else None

    def _picks(self, group: int) -> PyTree:
        # The last measurement is repeated to fill the last group.
        rows = np.minimum(group * self.group + np.arange(self.group), math.prod(self.shape) - 1)
        return rows if self._queries is None else jax.tree.map(lambda x: x[rows], self._queries)


# An unused input may be what names the mesh.
@functools.partial(jax.jit, keep_unused=True)
def _computed_outputs(begin: Program, meta: PyTree) -> Arrays:
    pairs = zip(jax.tree.leaves(begin(meta)), begin.code.sources, strict=True)
    return [leaf for leaf, source in pairs if source is None]


def _advance(step: Program, shared: Arrays, carry: Arrays, x: PyTree) -> Arrays:
    if kept_types(step):
        return tuned(lambda step: step(), trace(lambda: _with_kept(step, shared, carry, x)))
    return tuned(lambda step: step(shared, carry, x), step)


def _with_kept(step: Program, shared: Arrays, carry: Arrays, x: PyTree) -> Arrays:
    following, kept = noting_kept(step, shared, carry, x)
    # A frozen leaf's gradient is a constant, which the compiler would take seconds to digest.
    return [*following, *kept, digest(jax.lax.optimization_barrier(list(kept)))]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _seed(
    live: tuple[int, ...],
    is_vector: bool,
    measure: Program,
    shared: Arrays,
    carry: Arrays,
    picks: PyTree,
) -> tuple[jax.Array, Sparse]:
    state = [*shared, *carry]
    point = {i: state[i] for i in live}

    def on_query(query: PyTree) -> tuple[jax.Array, Sparse]:
        return jax.value_and_grad(near(lambda state: measure(state, query), state))(point)

    if not is_vector:
        return map_rows(on_query, picks)
    values, pullback = jax.vjp(near(lambda state: measure(state).reshape(-1), state), point)
    chosen = jax.nn.one_hot(picks, len(values), dtype=values.dtype)
    return values[picks], map_rows(pullback, chosen)[0]


@jax.jit
def _finish(begin: Program, meta: Arrays, cotangent: Sparse) -> Arrays:
    def one(row: Sparse) -> Arrays:
        found = pull(lambda meta: jax.tree.leaves(begin(meta)), meta, range(len(meta)), row)[1]
        return [found[i] for i in range(len(meta))]

    return jax.vmap(one)(cotangent) if cotangent else [x[None] for x in zeros_of(list(meta))]


def _blank(types: Sparse) -> Sparse:
    return {i: jnp.empty(like.shape, like.dtype, device=like.sharding) for i, like in types.items()}


def _type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)


def _shardings(types: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sharding, types)


_zip = functools.partial(zip, strict=True)
