"""Evolution strategies: meta-gradients from values alone, delivered through `jax.grad`.

Both estimators are unbiased for the gradient of the smoothed objective `E f(meta + sigma * z)`
with standard normal `z`. They never differentiate `f`, so it may be chaotic or have no derivative.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike
from optax import tree

from metagrad._checks import PyTree, real_scalar, require_function, require_positive, whole_number
from metagrad._core.loop import segments as shared
from metagrad._core.loop.segments import Kind, Population, ResetFn, SegmentFn
from metagrad._core.state import Record
from metagrad._core.tasks.map_tasks import map_tasks
from metagrad._trees import combine, partition_real
from metagrad._vectors import dot

__all__ = ["Particles", "Persistent", "antithetic"]


def antithetic(
    fn: Callable[[PyTree, jax.Array], ArrayLike],
    *,
    pairs: int,
    sigma: ArrayLike,
    chunk: int | Literal["auto"] = "auto",
    mesh: Mesh | None = None,
) -> Callable[[PyTree, jax.Array], jax.Array]:
    """Return `smoothed(meta, key)`, whose `jax.grad` is the antithetic ES estimate.

    The value is the mean of `fn` over the particles `meta ± sigma * z`. The gradient is the mean
    over pairs of `z * (fn(meta + sigma * z) - fn(meta - sigma * z)) / (2 * sigma)`.

    Args:
        fn: `fn(meta, key)`, a scalar. The two particles of a pair get the same key, so that
            their sampling noise cancels. Integer leaves of `meta` are not perturbed.
        pairs: The number of pairs. The error falls with its square root.
        sigma: The standard deviation of each entry's perturbation. It may be traced.
        chunk: How many particles run at a time. By default, large ones go a few at a time.
        mesh: Deal the particles out to its devices. The estimate is the same.

    >>> is_positive = antithetic(lambda x, key: x > 0, pairs=10_000, sigma=1.0)
    >>> round(float(jax.grad(is_positive)(0.0, jax.random.key(0))), 1)  # the normal density at 0
    0.4
    """
    require_function(fn, "fn", "fn(meta, key) -> scalar")
    swarm = _Swarm(pairs, sigma, chunk, mesh)

    def smoothed(meta: PyTree, key: jax.Array) -> jax.Array:
        noise_keys, keys = swarm.keys(key)
        real, _ = partition_real(meta, "meta")

        def run(perturbed: PyTree, key: jax.Array) -> jax.Array:
            return real_scalar(fn(perturbed, key), "fn")

        values = swarm.map(run, meta, noise_keys, keys)
        # Drawing the noise again lets a chunked backward pass store none of it.
        shift = _shift(real)
        overlaps = swarm.in_chunks(lambda key: dot(swarm.score(key, real), shift), noise_keys)
        return _reweighted_mean(values, overlaps, dot(shift, shift) / jnp.square(sigma))

    return smoothed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Particles(Record):
    """The inner runs that `Persistent` carries from one call to the next.

    Attributes:
        inner: The stacked inner states. Row `i` is paired with row `pairs + i`.
        score: For each pair, the sum of `z / sigma` over its episode so far.
        age: For each pair, how many segments of its episode are done.

    >>> pes = Persistent(lambda x, _: x, lambda x, s, _: (s, s), segments=4, pairs=3, sigma=0.1)
    >>> particles = pes.init(1.0, jax.random.key(0))
    >>> particles.inner.shape, particles.age.tolist()
    ((6,), [0, 0, 0])
    """

    inner: PyTree
    score: PyTree
    age: jax.Array


class Persistent(Population):
    """Persistent evolution strategies (Vicol et al. 2021, arXiv 2112.13835).

    Each call runs every particle for one segment of an episode under a fresh perturbation, and
    credits the segment's loss to all the perturbations since the episode began. Summed over an
    episode, the estimates are unbiased, with none of the bias of truncated backpropagation.

    Args:
        reset: `reset(meta, key) -> inner` starts an episode. What it takes from `meta`, such as
            initial parameters, gets its gradient too. A list has one for each kind of task.
        segment: `segment(meta, inner, key) -> (inner, loss)` runs a few inner steps. `loss` is a
            scalar or a `Loss`. A list has one for each kind of task.
        segments: The number of segments in an episode.
        pairs: The number of antithetic pairs of each kind. The two of a pair get the same keys.
        sigma: The standard deviation of each entry's perturbation. It may be traced.
        stagger: Spread the pairs evenly over the episode, so that every call sees early and late
            segments alike. `init` then runs one episode to put them there.
        chunk: How many particles run at a time. By default, large ones go a few at a time.
        mesh: Deal the particles out to its devices. The estimate is the same.

    >>> def segment(rate, x, key):
    ...     x = x - rate * x
    ...     return x, x**2
    >>> pes = Persistent(lambda rate, key: 1.0, segment, segments=5, pairs=4096, sigma=0.01)
    >>> particles = pes.init(0.5, jax.random.key(0))
    >>> grad, particles = jax.grad(pes, has_aux=True)(0.5, particles, jax.random.key(1))
    >>> round(float(grad), 1)
    -1.0
    """

    def __init__(
        self,
        reset: ResetFn | Sequence[ResetFn],
        segment: SegmentFn | Sequence[SegmentFn],
        *,
        segments: int,
        pairs: int,
        sigma: ArrayLike,
        stagger: bool = False,
        chunk: int | Literal["auto"] = "auto",
        mesh: Mesh | None = None,
    ) -> None:
        super().__init__(reset, segment, segments, stagger)
        self._swarm = _Swarm(pairs, sigma, chunk, mesh)

    def _fresh(self, kind: Kind, meta: PyTree, key: jax.Array) -> Particles:
        pairs, (real, _) = self._swarm.pairs, partition_real(meta, "meta")
        return Particles(
            inner=self._swarm.map(kind.reset, meta, *self._swarm.keys(key)),
            score=jax.tree.map(lambda x: jnp.zeros((pairs, *x.shape), _wide(x)), real),
            age=jnp.zeros(pairs, jnp.int32),
        )

    def _advance(self, kind: Kind, meta: PyTree, carried: Any, *args: Any) -> tuple[Any, Particles]:
        swarm, particles = self._swarm, carried
        real, _ = partition_real(meta, "meta")
        self._require_particles(particles, real)
        noise_keys, reset_keys, segment_keys = swarm.keys(args[0], 3)
        starting = particles.age == 0
        fresh = functools.partial(swarm.map, kind.reset, meta, noise_keys, reset_keys)
        inner = shared.restarted(jnp.tile(starting, 2), fresh, particles.inner)
        inner, losses = swarm.map(
            lambda perturbed, key, inner: kind.segment(perturbed, inner, key),
            *(meta, noise_keys, segment_keys, inner),
        )
        earlier = jax.vmap(tree.where)(starting, tree.zeros_like(particles.score), particles.score)
        score = tree.add(earlier, jax.vmap(lambda key: swarm.score(key, real))(noise_keys))
        shift, age = _shift(real), particles.age + 1
        overlaps = jax.vmap(lambda row: dot(row, shift))(score)
        spread = dot(shift, shift) / jnp.square(swarm.sigma)
        loss = jax.tree.map(lambda rows: _reweighted_mean(rows, overlaps, age * spread), losses)
        return loss, Particles(inner, score, age % self._length)

    def _require_particles(self, particles: Any, real: PyTree) -> None:
        if not isinstance(particles, Particles):
            raise TypeError(
                f"`particles` is a {type(particles).__name__}, but it must be `Particles`. Make "
                "them with `pes.init(meta, key)`; in a Learner, pass them as `model_state`."
            )
        found = jax.tree.map(jnp.shape, particles.score)
        wanted = jax.tree.map(lambda leaf: (self._swarm.pairs, *leaf.shape), real)
        if found != wanted:
            raise ValueError(
                f"`particles` belong to another `meta` or number of `pairs`: their scores have the "
                f"shapes {found}, not {wanted}. Make new ones with `pes.init(meta, key)`."
            )


class _Swarm:
    """Antithetic pairs of perturbations, each pair drawn from its own key."""

    def __init__(
        self, pairs: int, sigma: ArrayLike, chunk: int | Literal["auto"], mesh: Mesh | None
    ) -> None:
        require_positive(sigma, "sigma")
        self.pairs = whole_number(pairs, "pairs", least=1)
        self.sigma = sigma
        self._chunk, self._mesh = chunk, mesh

    def keys(self, key: jax.Array, uses: int = 2) -> jax.Array:
        return shared.split_key(key, (uses, self.pairs))

    def score(self, key: jax.Array, real: PyTree) -> PyTree:
        """The gradient of a perturbation's log-density with respect to its centre."""
        return jax.tree.map(lambda z: (z / self.sigma).astype(z.dtype), _noise(key, real))

    def map(
        self,
        fn: Callable[..., PyTree],
        meta: PyTree,
        noise_keys: jax.Array,
        keys: jax.Array,
        *rows: PyTree,
    ) -> PyTree:
        """Stack `fn(perturbed meta, key, *row)` over all the plus particles, then the minus."""
        real, rest = partition_real(meta, "meta")
        real = lax.stop_gradient(real)

        def particle(task: Any) -> PyTree:
            number, row = task
            pair, sign = number % self.pairs, 1 - 2 * (number // self.pairs)
            perturbed = jax.tree.map(
                lambda x, z: (x + sign * z * self.sigma).astype(x.dtype),
                real,
                _noise(noise_keys[pair], real),
            )
            return fn(combine(perturbed, rest), keys[pair], *row)

        return self.in_chunks(particle, (jnp.arange(2 * self.pairs), rows))

    def in_chunks(self, fn: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
        return map_tasks(fn, rows, chunk=self._chunk, mesh=self._mesh)


def _wide(leaf: jax.Array) -> jnp.dtype:
    return jnp.promote_types(leaf.dtype, jnp.float32)


def _noise(key: jax.Array, real: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf, key: jax.random.normal(key, leaf.shape, _wide(leaf)),
        real,
        tree.split_key_like(key, real),
    )


def _shift(real: PyTree) -> PyTree:
    """Zeros that move with `real`."""
    return jax.tree.map(lambda leaf: (leaf - lax.stop_gradient(leaf)).astype(_wide(leaf)), real)


def _reweighted_mean(values: jax.Array, overlaps: jax.Array, spread: jax.Array) -> jax.Array:
    """The mean of `values`, each weighted by its likelihood ratio under a shifted centre.

    A ratio is `exp(±overlap - spread / 2)`. It is 1 in value, and makes derivatives of every order
    unbiased. Taking each pair's difference first keeps a large common value from costing digits.
    """
    plus, minus = values.astype(_wide(values)).reshape(2, -1, *values.shape[1:])
    overlaps, spread = (jnp.expand_dims(x, range(1, plus.ndim)) for x in (overlaps, spread))
    gap = jnp.where(jnp.isinf(plus + minus), 0, plus - minus)  # or an infinity would become NaN
    both = (plus + minus) * jnp.cosh(overlaps) + gap * jnp.sinh(overlaps)
    return (both * jnp.exp(-spread / 2)).mean(0).astype(plus.dtype) / 2
