"""Feeds say which batch each step gets."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax

from metagrad._checks import PyTree, first_difference, leading_length, require_arrays, whole_number
from metagrad._core.collated import of_one_length
from metagrad._core.tasks.ragged import Ragged, as_dense, require_not_nested
from metagrad._jaxpr.arrays import row_at


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Feed:
    """The batches of a run, from `repeat`, `each` or `stream`. `len(feed)` is the step count.

    A feed is a pytree, so it can be an argument of a jitted function. Its fields are private.

    >>> jax.jit(len)(repeat(0.0, 5)).item()
    5
    """

    # Step t gets `load(xs[t])`, or `shared` when there is no `xs`.
    xs: PyTree
    shared: PyTree
    load: Callable[[PyTree], PyTree] | None = dataclasses.field(metadata={"static": True})
    steps: int = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        return self.steps


def repeat(batch: PyTree, steps: int) -> Feed:
    """Give the same batch to each of `steps` steps. It is never copied.

    >>> len(repeat({"x": 1.0}, 5))
    5
    """
    require_arrays(batch, "batch")
    return Feed(xs=None, shared=batch, load=None, steps=whole_number(steps, "steps"))


def each(xs: PyTree, load: Callable[[PyTree], PyTree] | None = None) -> Feed:
    """Give step t the batch `load(xs[t])`, where `[t]` takes a row of every leaf.

    Args:
        xs: Stacked batches, or indices or keys from which `load` makes them. With `ragged`
            items, `xs[t]` is `(item, mask)`, padded to the longest item.
        load: Runs inside the checkpointed step, so its batches are never stored.

    >>> keys = jax.random.split(jax.random.key(0), 100)
    >>> len(each(keys, lambda key: jax.random.normal(key, (32, 8))))
    100
    """
    if load is not None and not callable(load):
        raise TypeError(
            f"`load` is a {type(load).__name__}, but it must be a function of one row of `xs`. "
            "To feed several arrays, pass them as a tuple: `each((x, y))`."
        )
    if isinstance(xs, Ragged):
        xs = as_dense(xs)
    require_not_nested(xs, "xs")
    return Feed(xs=xs, shared=None, load=load, steps=leading_length(xs, "xs", "step"))


@dataclasses.dataclass(frozen=True)
class Stream(Feed):
    """A feed whose batches only the host can make."""

    source: Iterable[PyTree]
    replay: bool

    def batches(self) -> Iterator[PyTree]:
        """One for each step, and at least one."""
        return of_one_length(itertools.islice(self._repeated(), max(1, self.steps)))

    def _repeated(self) -> Iterator[PyTree]:
        count, before = 0, -1
        while count > before:
            before = count
            for batch in self.source:
                count += 1
                yield batch
        raise ValueError(
            f"The stream ran out after {count} batches, but {self.steps} steps are asked "
            "for. Ask for fewer, or pass a longer one. A generator is empty once it is used."
        )


def stream(iterable: Iterable[PyTree], steps: int, *, replay: bool = True) -> Feed:
    """Give `fit`, `replay` or `influence` each batch from a generator, Grain or a DataLoader.

    All batches must have one structure, shape and dtype. Those of a Hugging Face collator may vary
    in length: they are read ahead, and padded to the longest. An iterable that can start again, as
    a DataLoader can, does so when it runs out.

    Args:
        iterable: Yields trees whose leaves NumPy can convert.
        steps: How many batches to take.
        replay: On resuming, read again the batches that were used, check that they are the same,
            and skip them. With False, the next step gets the iterable's first batch.

    >>> import metagrad as mg
    >>> feed = stream((n * n for n in range(100)), 4)
    >>> int(mg.fit(lambda total, x: (total + x, None), 0, feed, progress=False)[0])
    14
    """
    can_iterate = isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")
    if not can_iterate or isinstance(iterable, Mapping | str):
        raise TypeError(
            f"`iterable` is a {type(iterable).__name__}, but it must yield one batch per step. "
            "Call a generator function to get its generator; for stacked arrays, use `each`."
        )
    return Stream(None, None, None, whole_number(steps, "steps"), iterable, replay)


def batch_of(feed: Feed, number: jax.typing.ArrayLike) -> PyTree:
    """What a feed gives the step with this number."""
    row = feed.shared if feed.xs is None else row_at(feed.xs, number)
    return feed.load(row) if feed.load else row


def require_feed(feed: object) -> None:
    """Reject a stream, and bare data, whose meaning would have to be guessed from its shape."""
    if isinstance(feed, Stream):
        raise TypeError(
            "`feed` is a `stream`, which only `fit`, `replay` and `attribution` can read, since a "
            "compiled loop cannot wait for the host. Use one of those, or stack them for `each`."
        )
    if not isinstance(feed, Feed):
        kind = "an array" if hasattr(feed, "shape") else f"a {type(feed).__name__}"
        raise TypeError(
            f"`feed` is {kind}, which does not say what each step gets. Use `repeat(batch, steps)` "
            "for the same batch at every step, or `each(xs)` for one row per step."
        )


def require_like_first(first: PyTree, batch: PyTree, index: int) -> None:
    """Check a stream's batch."""
    if difference := first_difference(first, batch, "batch"):
        raise ValueError(
            f"From the stream's first batch to batch {index}, {difference}. Make all batches "
            "alike: drop a short last one (`drop_last=True`), or pad it."
        )
