"""Follow the values forward and the meta-gradient backward through every step of an unroll."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from metagrad._checks import PyTree, named_leaves, real_scalar, require_arrays, require_function
from metagrad._core.loop.checkpoints import Checkpoints
from metagrad._core.loop.feeds import Feed, each, require_feed
from metagrad._core.loop.loop import Step
from metagrad._core.loop.unroll import unroll
from metagrad._core.state import State
from metagrad._debugging import filtered
from metagrad._jaxpr.nonfinite import culprit
from metagrad._trees import combine, is_inexact, partition
from metagrad._vectors import norm
from metagrad.diagnostics._landscape import require_concrete
from metagrad.diagnostics._report import blaming, page, some_of

_FACTOR = 1e3  # the growth that counts as exploding, and the decay that counts as vanishing


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """The place where a NaN or an infinity first appears.

    Attributes:
        kind: `"value"` for the forward pass, or `"cotangent"` for the backward pass.
        step: The step that made it, counting from 0. It is -1 for the initial state, and the
            number of steps for the final loss.
        leaves: The paths at which it appears there, causes first: `batch/...`, `output/...`,
            then `state/...`.
        operation: The operation that made it, and its line in your code. None if it was given.

    >>> import metagrad as mg
    >>> step = lambda x, _: (jnp.log(x), None)
    >>> trajectory(step, 2.0, mg.repeat(None, 5), lambda x, _: x).nonfinite
    NonFinite(kind='value', step=2, leaves=('state',))
    """

    kind: Literal["value", "cotangent"]
    step: int
    leaves: tuple[str, ...]
    operation: str | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def leaf(self) -> str:
        """The first of `leaves`."""
        return self.leaves[0]


@dataclasses.dataclass(frozen=True, repr=False)
class Trajectory:
    """What `trajectory` found. Entry `t` of each array is for the state after `t` steps.

    Attributes:
        loss: The final loss.
        norms: The norm of the loss's gradient with respect to the state, or just to its `params`
            if it is a `State`: an optimizer's moments are in other units.
        cotangents: The same norm for each float leaf of the state, by path.
        values: The norm of each float leaf itself, by path.
        nonfinite: The first NaN or infinity, or None. The forward pass comes first.

    >>> import metagrad as mg
    >>> report = trajectory(lambda x, _: (9 * x, None), 1.0, mg.repeat(None, 7), lambda x, _: x)
    >>> report.explodes_at, report.vanishes_at
    (3, None)
    """

    loss: float
    norms: np.ndarray
    cotangents: dict[str, np.ndarray]
    values: dict[str, np.ndarray]
    nonfinite: NonFinite | None

    @property
    def explodes_at(self) -> int | None:
        """The step, going back, at which the norm has first grown 1,000-fold. Or None."""
        # A loss that sums over steps adds to the norm at each, which is no explosion.
        steps_back = np.arange(len(self.norms))[::-1]
        return _last(self._relative > np.maximum(_FACTOR, 2 * steps_back))

    @property
    def vanishes_at(self) -> int | None:
        """The step at and before which the norm stays under 1/1,000 of its last. Or None."""
        return _last(np.logical_and.accumulate(self._relative < 1 / _FACTOR))

    @property
    def _relative(self) -> np.ndarray:
        last = _last(self.norms > 0)
        if last is None or not np.isfinite(self.norms[last]):
            return np.full_like(self.norms, np.nan)
        return self.norms / self.norms[last]

    def __repr__(self) -> str:
        steps = len(self.norms) - 1
        shown = {*np.linspace(0, steps, 9, dtype=int), self.explodes_at or 0, self.vanishes_at or 0}
        rows = [("after step", "meta-gradient norm")]
        rows += [(str(t), f"{self.norms[t]:.3g}") for t in sorted(shown)]
        return page(" ".join(self._findings(steps)), rows)

    def _findings(self, steps: int) -> list[str]:
        findings = []
        if found := self.nonfinite:
            place = {-1: "the initial state", steps: "the loss"}.get(found.step)
            way = "forward" if found.kind == "value" else "backward"
            findings.append(
                f"Not finite: the {way} pass first has a NaN or an infinity in "
                f"{place or f'step {found.step} (counting from 0)'}, at {some_of(found.leaves)}."
            )
            findings += [blaming(found.operation).strip()] * bool(found.operation)
            if found.kind == "value":
                return findings
            if self.explodes_at is None and not found.operation:
                findings.append("Look there for a root, norm or log at zero, or a `where` on NaN.")
        if self.explodes_at is not None:
            findings.append(
                f"Explodes: going back from step {steps}, the meta-gradient has grown over "
                f"{_FACTOR:,.0f}-fold by step {self.explodes_at}. Lower the inner rate, shorten or "
                "truncate the unroll, or use `es`."
            )
        if self.vanishes_at is not None:
            findings.append(
                f"Vanishes: at and before step {self.vanishes_at}, the meta-gradient is under "
                f"1/{_FACTOR:,.0f} of its last size. Training has forgotten those steps, so "
                f"`truncate={steps - self.vanishes_at}` loses little, and the start gets no signal."
            )
        if not findings and not self.norms.any():
            findings.append("Zero: the loss has no gradient with respect to the state at any step.")
        return findings or [
            f"Stable: over {steps} steps, the meta-gradient stays between "
            f"{self._relative.min():.3g} and {self._relative.max():.3g} times its last size."
        ]


@filtered
def trajectory(
    step: Step[Any],
    state: PyTree,
    feed: Feed,
    loss: Callable[[PyTree, PyTree], jax.typing.ArrayLike],
    *,
    checkpoints: Checkpoints = "auto",
    until: Callable[[PyTree], jax.typing.ArrayLike] | None = None,
) -> Trajectory:
    """Measure the meta-gradient of `loss(*unroll(step, state, feed))` at every step.

    It costs about one meta-gradient, and keeps a few numbers per step and leaf. Only the state is
    followed: to follow a meta-parameter too, put it in the state and have `step` hand it on.

    Args:
        step: As for `unroll`, and so are `state`, `feed`, `checkpoints` and `until`.
        loss: `loss(final state, stacked outputs)`, the scalar that the outer loop minimises.

    >>> import metagrad as mg
    >>> halve = lambda x, _: (x / 2, None)
    >>> trajectory(halve, 1.0, mg.repeat(None, 3), lambda x, _: x).norms.tolist()
    [0.125, 0.25, 0.5, 1.0]
    """
    require_function(loss, "loss", "lambda state, outputs: scalar")
    require_feed(feed)
    require_arrays(state, "state")
    # The plain loop reports mistakes in its own words, and settles the dtypes of Python numbers.
    final, _ = jax.eval_shape(
        lambda: unroll(step, state, feed, checkpoints=checkpoints, until=until)
    )
    state = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, final)
    names = [name for name, leaf in named_leaves(state, "state") if is_inexact(leaf)]
    if not names:
        raise ValueError("`state` has no float leaf, so it has no meta-gradient. Pass floats.")

    def watched_step(state: PyTree, probed: PyTree) -> tuple[PyTree, PyTree]:
        probe, batch = probed
        state, output = step(_tap(state, probe), batch)
        sizes = _norms(batch, "batch"), _norms(output, "output"), _norms(state, "state")
        return state, (output, True, sizes)

    def watched_loss(probes: jax.Array, last: jax.Array, state: PyTree, feed: Feed) -> PyTree:
        start = _norms(state, "state")
        state, (outputs, ran, sizes) = unroll(
            watched_step, state, _beside(probes, feed), checkpoints=checkpoints, until=until
        )
        return real_scalar(loss(_tap(state, last), outputs), "loss"), (ran.sum(), start, sizes)

    probes = jnp.zeros((len(feed), len(names))), jnp.zeros(len(names))
    results = jax.jit(jax.value_and_grad(watched_loss, (0, 1), has_aux=True))(*probes, state, feed)
    require_concrete(results)
    (value, (ran, start, sizes)), (early, last) = jax.device_get(results)

    backward = np.vstack([early[:ran], last]).astype(np.float64)
    cotangents = dict(zip(names, backward.T, strict=True))
    batches, outputs, states = ({name: x[:ran] for name, x in part} for part in map(_listed, sizes))
    values = {name: np.append(size, states[name]) for name, size in _listed(start)}
    counted = [n for n in names if f"{n}/".startswith("state/params/") and isinstance(state, State)]
    found = _first_bad_value(batches, outputs, values, value) or _first_bad_cotangent(cotangents)
    if found:
        floats, others = partition(state, is_inexact)

        def run(floats: PyTree, feed: Feed) -> tuple[jax.Array, PyTree]:
            ran = unroll(step, combine(floats, others), feed, checkpoints=checkpoints, until=until)
            return real_scalar(loss(*ran), "loss"), ran

        spoiled = run if found.kind == "value" else jax.grad(lambda *args: run(*args)[0])
        found = dataclasses.replace(found, operation=culprit(spoiled, floats, feed))
    return Trajectory(
        loss=float(value),
        norms=np.hypot.reduce([cotangents[name] for name in counted or names]),
        cotangents=cotangents,
        values=values,
        nonfinite=found,
    )


def _beside(probes: jax.Array, feed: Feed) -> Feed:
    """`feed`, with a row of `probes` in front of each batch."""

    def load(row: PyTree) -> PyTree:
        probe, x = row
        if feed.xs is None:
            return probe, feed.shared
        return probe, feed.load(x) if feed.load else x

    return each((probes, feed.xs), load)


def _tap(state: PyTree, probe: jax.Array) -> PyTree:
    """Return `state`. The gradient of `probe` becomes the norm of each leaf's cotangent."""
    floats, discrete = partition(state, is_inexact)
    return combine(_tapped(floats, probe), discrete)


@jax.custom_vjp
def _tapped(floats: PyTree, probe: jax.Array) -> PyTree:
    return floats


_tapped.defvjp(
    lambda floats, probe: (floats, None),
    lambda _, cotangent: (cotangent, jnp.array(list(map(norm, jax.tree.leaves(cotangent))), float)),
)


def _norms(tree: PyTree, root: str) -> list[dict[str, jax.Array]]:
    # One dict per leaf, since JAX would sort the keys of a shared one.
    leaves = named_leaves(jax.lax.stop_gradient(partition(tree, is_inexact)[0]), root)
    return [{name: norm(jnp.asarray(leaf))} for name, leaf in leaves]


def _listed(norms: list[dict[str, np.ndarray]]) -> list[tuple[str, np.ndarray]]:
    return [(name, np.asarray(x, np.float64)) for entry in norms for name, x in entry.items()]


def _last(flags: np.ndarray) -> int | None:
    return int(np.flatnonzero(flags)[-1]) if flags.any() else None


def _first_bad_value(
    batches: dict[str, np.ndarray],
    outputs: dict[str, np.ndarray],
    values: dict[str, np.ndarray],
    loss: np.ndarray,
) -> NonFinite | None:
    if broken := tuple(name for name, sizes in values.items() if np.isnan(sizes[0])):
        return NonFinite("value", -1, broken)
    bad = {name: ~np.isfinite(sizes) for name, sizes in outputs.items()}
    for name, sizes in values.items():
        # A state may start at infinity on purpose, as the best loss so far does.
        bad[name] = (~np.isfinite(sizes) & ~np.logical_and.accumulate(np.isinf(sizes)))[1:]
    if steps := [int(flags.argmax()) for flags in bad.values() if flags.any()]:
        step = min(steps)
        # A batch may hold infinities on purpose too, so it is blamed only when harm follows.
        causes = [name for name, sizes in batches.items() if not np.isfinite(sizes[step])]
        return NonFinite("value", step, (*causes, *(name for name in bad if bad[name][step])))
    if not np.isfinite(loss):
        return NonFinite("value", len(next(iter(values.values()))) - 1, ("loss",))
    return None


def _first_bad_cotangent(cotangents: dict[str, np.ndarray]) -> NonFinite | None:
    bad = {name: ~np.isfinite(norms) for name, norms in cotangents.items()}
    step = _last(np.logical_or.reduce(list(bad.values())))
    if step is None:
        return None
    return NonFinite("cotangent", step, tuple(name for name in bad if bad[name][step]))
