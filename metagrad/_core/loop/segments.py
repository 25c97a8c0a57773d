"""Runs that `reset` starts and `segment` advances: what the estimators over such runs share."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from optax import tree

from metagrad._checks import (
    PyTree,
    first_difference,
    real_scalar,
    require_arrays,
    require_function,
    strongly_typed,
    whole_number,
)
from metagrad._core.state import Loss
from metagrad._debugging import filtered

ResetFn: TypeAlias = Callable[..., PyTree]
SegmentFn: TypeAlias = Callable[..., tuple[PyTree, Any]]
Result: TypeAlias = jax.Array | Loss  # as `segment` gives it
Carried = TypeVar("Carried")


class Kind:
    """One kind of task. Its functions check what the user's return."""

    def __init__(self, reset: ResetFn, segment: SegmentFn) -> None:
        require_function(reset, "reset", "reset(meta, key) -> inner")
        require_function(segment, "segment", "segment(meta, inner, key) -> (inner, scalar)")
        self._reset, self._segment = reset, segment

    def reset(self, meta: PyTree, *args: Any) -> PyTree:
        """The first inner state."""
        return strongly_typed(self._reset(meta, *args), "inner")

    def segment(self, meta: PyTree, inner: PyTree, *args: Any) -> tuple[PyTree, Result]:
        """The next inner state and the segment's loss."""
        result = self._segment(meta, inner, *args)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"`segment` returned {jax.tree.structure(result)}, but it must return a pair. "
                "Return `(inner, scalar)`, or a `Loss` in place of the scalar."
            )
        following, loss = strongly_typed(result[0], "inner"), result[1]
        if difference := first_difference(inner, following, "inner"):
            raise TypeError(
                f"In `segment`, {difference}. Make `reset` return a state with the structure, "
                "shapes and dtypes of the one that `segment` returns."
            )
        if isinstance(loss, Loss):
            if loss.model_state is not None or loss.count is not None:
                raise ValueError(
                    "A segment's `Loss` has only a value and `aux`. Keep any state in `inner`."
                )
            require_arrays(loss.aux, "aux")
            value, aux = real_scalar(loss.value, "segment"), jax.tree.map(jnp.asarray, loss.aux)
            return following, loss.replace(value=value, aux=aux)
        return following, real_scalar(loss, "segment")


def mean_of(results: Result) -> Result:
    """Of stacked results. An integer or a bool becomes a float."""
    return jax.tree.map(lambda rows: rows.mean(0), results)


class Segmented(abc.ABC, Generic[Carried]):
    """With a list for `reset` or `segment`, each kind of task has runs of its own."""

    def __init__(
        self, reset: ResetFn | Sequence[ResetFn], segment: SegmentFn | Sequence[SegmentFn]
    ) -> None:
        counts = {len(x) for x in (reset, segment) if isinstance(x, list | tuple)}
        if len(counts) > 1 or 0 in counts:
            raise ValueError(
                "A list for `reset` or `segment` has a function for each kind of task. Make both "
                "lists of one length, or pass a single function for all kinds."
            )
        self._is_list, count = bool(counts), max(counts, default=1)
        both: Any = (x if isinstance(x, list | tuple) else [x] * count for x in (reset, segment))
        self._kinds = [Kind(*pair) for pair in zip(*both, strict=True)]

    def _starts(self, meta: PyTree, *args: Any) -> Any:
        found = [self._start(kind, meta, *self._own(n, args)) for n, kind in enumerate(self._kinds)]
        return tuple(found) if self._is_list else found[0]

    @filtered
    def _segments(self, meta: PyTree, carried: Any, *args: Any) -> tuple[Any, Any]:
        if not self._is_list:
            return self._advance(self._kinds[0], meta, carried, *args)
        if not isinstance(carried, tuple | list) or len(carried) != len(self._kinds):
            raise TypeError(
                f"There are {len(self._kinds)} kinds of task, and each carries its own runs. Pass "
                "what this estimator's `init` returns."
            )
        pairs = enumerate(zip(self._kinds, carried, strict=True))
        found = [self._advance(kind, meta, own, *self._own(n, args)) for n, (kind, own) in pairs]
        results, following = zip(*found, strict=True)
        results = jax.tree.map(jnp.asarray, results)
        for result in results:
            if difference := first_difference(results[0], result, "the loss", dtypes=False):
                raise TypeError(f"Between kinds of task, {difference}. Give all the same `aux`.")
        return mean_of(jax.tree.map(lambda *rows: jnp.stack(rows), *results)), following

    def _own(self, number: int, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments for one kind of task."""
        return args

    @abc.abstractmethod
    def _start(self, kind: Kind, meta: PyTree, *args: Any) -> Carried: ...

    @abc.abstractmethod
    def _advance(
        self, kind: Kind, meta: PyTree, carried: Any, *args: Any
    ) -> tuple[Any, Carried]: ...


class Population(Segmented[Any]):
    """Runs that start again after an episode of `segments`. What they carry has their `age`."""

    def __init__(self, reset: Any, segment: Any, segments: int, stagger: bool) -> None:
        super().__init__(reset, segment)
        self._length, self._stagger = whole_number(segments, "segments", least=1), stagger

    def init(self, meta: PyTree, key: jax.Array) -> Any:
        """Return the runs for the first call."""
        return self._starts(meta, key)

    def __call__(self, meta: PyTree, particles: Any, key: jax.Array) -> tuple[Any, Any]:
        """Take every run one segment further. Pass a new `key` at every call.

        Return the mean loss, whose `jax.grad` is the estimate, and the runs for the next call. If
        `segment` gives a `Loss`, so does this, with the mean of its `aux`.
        """
        return self._segments(meta, particles, key)

    def _own(self, number: int, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (split_key(args[0], len(self._kinds))[number],) if self._is_list else args

    def _start(self, kind: Kind, meta: PyTree, *args: Any) -> Any:
        runs, length = self._fresh(kind, meta, args[0]), self._length
        if not self._stagger or length == 1:
            return runs
        # Each run meets a reset during the warm-up, and so ends it at its own true age.
        ages = [(run * length // len(runs.age) + 1) % length for run in range(len(runs.age))]
        advance = functools.partial(self._advance, kind, meta)
        return lax.scan(
            lambda runs, key: (advance(runs, key)[1], None),
            runs.replace(age=jnp.array(ages, jnp.int32)),
            jax.random.split(jax.random.fold_in(args[0], 1), length - 1),
        )[0]

    @abc.abstractmethod
    def _fresh(self, kind: Kind, meta: PyTree, key: jax.Array) -> Any: ...


def restarted(is_starting: jax.Array, fresh: Callable[[], PyTree], inner: PyTree) -> PyTree:
    """Stacked inner states, with fresh ones where an episode starts."""
    return lax.cond(
        is_starting.any(), lambda: jax.vmap(tree.where)(is_starting, fresh(), inner), lambda: inner
    )


def split_key(key: jax.Array, shape: int | tuple[int, ...]) -> jax.Array:
    """`jax.random.split`, for the user's key."""
    try:
        return jax.random.split(key, shape)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`key` must be a single PRNG key, but it is {key!r}. Pass `jax.random.key(seed)`; "
            "in a Learner, give `init` a `key` and pass `ctx.key`."
        ) from error
