"""Samplers that turn a key into a batch of tasks. They run under jit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metagrad._checks import PyTree, whole_number
from metagrad._core.state import Record
from metagrad.data._classes import Classes, as_classes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Task(Record):
    """One few-shot problem, or a batch of them along a leading axis.

    Attributes:
        support: The `(x, y)` to adapt on, or `(x, y, mask)` if it is padded.
        query: The same, on which the adaptation is judged.

    >>> task = Task(support=(jnp.zeros(2), jnp.ones(2)), query=(jnp.zeros(5), jnp.ones(5)))
    >>> task.query[0].shape
    (5,)
    """

    support: PyTree
    query: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask(Record):
    """What is real in a task that is padded to the size of others. Few-shot methods skip the rest.

    Attributes:
        rows: A bool for each example.
        classes: A bool for each of the model's logits, or None if the task has them all.

    >>> support = jnp.zeros((3, 8)), jnp.array([0, 1, 0]), Mask(jnp.array([True, True, False]))
    """

    rows: jax.Array
    classes: jax.Array | None = None


def sinusoids(key: jax.Array, tasks: int, *, shots: int = 10, queries: int = 10) -> Task:
    """Sample the regression tasks `y = amplitude * sin(x - phase)` of Finn et al. (2017).

    Amplitude, phase and x are uniform in [0.1, 5], [0, pi] and [-5, 5].

    Args:
        key: A PRNG key.
        tasks: The length of every array's leading axis.
        shots: Support points per task.
        queries: Query points per task.

    >>> batch = sinusoids(jax.random.key(0), 25, shots=5)
    >>> x, y = batch.support
    >>> x.shape, y.shape
    ((25, 5, 1), (25, 5, 1))
    """
    tasks, shots, queries = _sizes(tasks=tasks, shots=shots, queries=queries)
    amplitude_key, phase_key, support_key, query_key = jax.random.split(key, 4)
    amplitude = jax.random.uniform(amplitude_key, (tasks, 1, 1), minval=0.1, maxval=5.0)
    phase = jax.random.uniform(phase_key, (tasks, 1, 1), maxval=jnp.pi)

    def points(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        x = jax.random.uniform(key, (tasks, count, 1), minval=-5.0, maxval=5.0)
        return x, amplitude * jnp.sin(x - phase)

    return Task(points(support_key, shots), points(query_key, queries))


def episodes(
    key: jax.Array,
    classes: Classes | jax.Array | np.ndarray,
    tasks: int,
    *,
    ways: int | tuple[int, int] = 5,
    shots: int | tuple[int, int] = 1,
    queries: int = 1,
    rotate: bool = False,
) -> Task:
    """Sample N-way K-shot classification tasks, at a cost that does not grow with the data.

    No class or example occurs twice in a task. Rows come in the order of their labels, which run
    from 0 to `ways - 1` and are dealt to the classes at random.

    Args:
        key: A PRNG key.
        classes: From `group`, `images` or `split`, or an array `[classes, examples, ...]`.
        tasks: The length of every array's leading axis.
        ways: Classes per task, or the least and the most, between which each task draws its own.
        shots: Support examples per class, or such a pair, from which each class of a task draws as
            far as it has examples. With a pair for either, the tasks are padded to the largest size
            by repeating their own rows, and the support and the query are `(x, y, mask)`.
        queries: Query examples per class.
        rotate: Give each class of a task a random number of quarter turns, the same for all its
            examples. They must be square images, `[side, side]` or `[side, side, channels]`.

    >>> classes = jnp.zeros((30, 20, 28, 28, 1))
    >>> x, y = episodes(jax.random.key(0), classes, 32, ways=3, queries=2).query
    >>> x.shape, y[0].tolist()
    ((32, 6, 28, 28, 1), [0, 0, 1, 1, 2, 2])
    """
    varies = isinstance(ways, tuple | list) or isinstance(shots, tuple | list)
    (fewest_ways, ways), (fewest_shots, shots) = _range(ways, "ways"), _range(shots, "shots")
    tasks, queries = _sizes(tasks=tasks, queries=queries)
    classes = as_classes(classes)
    _require_enough(classes, ways, fewest_shots, queries, rotate)
    rows, counts = jnp.asarray(classes.examples), jnp.asarray(classes.counts, jnp.int32)
    starts = jnp.asarray(np.cumsum(classes.counts) - classes.counts, jnp.int32)
    class_key, example_key, turn_key = jax.random.split(key, 3)
    chosen = _distinct(class_key, len(classes), (tasks, ways))
    examples = _distinct(example_key, counts[chosen][..., None], (tasks, ways, shots + queries))
    turns = jax.random.randint(turn_key, (tasks, ways), 0, 4, jnp.int32)

    def labelled(examples: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = rows[starts[chosen][..., None] + examples]
        if rotate:
            x = jax.vmap(jax.vmap(_turn))(x, turns)
        y = lax.broadcasted_iota(jnp.int32, examples.shape, 1)
        return lax.collapse(x, 1, 3), lax.collapse(y, 1, 3)

    if not varies:
        return Task(labelled(examples[..., :shots]), labelled(examples[..., shots:]))
    ways_key, shots_key = jax.random.split(jax.random.fold_in(key, 1))
    own_ways = jax.random.randint(ways_key, (tasks, 1), fewest_ways, ways + 1)
    most = jnp.minimum(shots, counts[chosen] - queries)
    own_shots = jax.random.randint(shots_key, (tasks, ways), fewest_shots, most + 1)
    has_class = jnp.arange(ways)[None] < own_ways

    def padded(examples: jax.Array, sizes: jax.Array) -> tuple[jax.Array, jax.Array, Mask]:
        is_real = (
            lax.broadcasted_iota(jnp.int32, examples.shape, 2) < (sizes * has_class)[..., None]
        )
        is_real = lax.collapse(is_real, 1, 3)
        x, y = jax.vmap(_filled)(is_real, labelled(examples))
        return x, y, Mask(is_real, has_class)

    # The queries are drawn first, since a small class runs out of examples.
    support, query = examples[..., queries:], examples[..., :queries]
    return Task(padded(support, own_shots), padded(query, jnp.full_like(own_shots, queries)))


def _filled(is_real: jax.Array, rows: PyTree) -> PyTree:
    """The padding repeats the real rows in turn, so that no other example leaks into a task."""
    real = jnp.argsort(~is_real, stable=True)
    sources = jnp.where(is_real, jnp.arange(len(real)), real[(~is_real).cumsum() % is_real.sum()])
    return jax.tree.map(lambda leaf: leaf[sources], rows)


def _range(size: int | tuple[int, int], name: str) -> tuple[int, int]:
    ends = size if isinstance(size, tuple | list) else (size, size)
    found = [whole_number(end, name, least=1) for end in ends]
    if len(found) != 2 or found[0] > found[1]:
        raise ValueError(f"`{name}` is {size}. Pass a number, or the least and then the most.")
    return found[0], found[1]


def _sizes(**sizes: int) -> list[int]:
    return [whole_number(size, name, least=1) for name, size in sizes.items()]


def _require_enough(classes: Classes, ways: int, shots: int, queries: int, rotate: bool) -> None:
    if ways > len(classes):
        raise ValueError(
            f"`ways` is {ways}, but `classes` holds only {len(classes)} classes. "
            "Lower `ways`, or pass more classes."
        )
    pairs = zip(classes.names, classes.counts, strict=True)
    if small := [f"{name!r} holds only {n}" for name, n in pairs if n < shots + queries]:
        others = f", and {len(small) - 3} more are too small" if len(small) > 3 else ""
        raise ValueError(
            f"`shots={shots}` and `queries={queries}` need {shots + queries} distinct examples of "
            f"a class, but {', '.join(small[:3])}{others}. Lower one of them, add examples, or "
            "leave those classes out."
        )
    shape = classes.examples.shape[1:]
    if rotate and (len(shape) not in (2, 3) or shape[0] != shape[1]):
        raise ValueError(
            f"`rotate` needs square images, but each example has shape {shape}. Give them the "
            "shape [side, side] or [side, side, channels], or pass `rotate=False`."
        )


def _distinct(key: jax.Array, population: int | jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Indices below `population`, drawn without replacement along the last axis.

    Draw i is a rank among what the earlier draws left (a Lehmer code), so nothing as long as the
    population is ever shuffled.
    """
    count = shape[-1]
    position = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    ranks = jax.random.randint(key, shape, 0, population - position, jnp.int32)

    def put_back(done: jax.Array, ranks: jax.Array) -> jax.Array:
        draw = count - 2 - done
        taken = lax.dynamic_index_in_dim(ranks, draw, axis=-1)
        return ranks + ((position > draw) & (ranks >= taken))

    return lax.fori_loop(0, count - 1, put_back, ranks)


def _turn(images: jax.Array, turns: jax.Array) -> jax.Array:
    """Rotate `[count, side, side, ...]` images by a traced number of quarter turns."""
    images = jnp.where(turns % 2 == 1, jnp.rot90(images, 1, (1, 2)), images)
    return jnp.where(turns >= 2, jnp.rot90(images, 2, (1, 2)), images)
