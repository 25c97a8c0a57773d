"""Optimizers and schedules that are safe to differentiate."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from metagrad._checks import PyTree, describe, path_name, require_function
from metagrad._jaxpr.program import Program, trace
from metagrad._jaxpr.stacks import Packing
from metagrad._rules.lbfgs import with_first_scale_differentiated
from metagrad._rules.safe import with_safe_derivatives
from metagrad._schedules import as_float, exponential, interpolated, warmup_cosine
from metagrad._trees import is_function
from metagrad.config import is_outlining

__all__ = [
    "asgd",
    "exponential",
    "gated",
    "interpolated",
    "rprop",
    "safe",
    "scale_by_rates",
    "smooth",
    "warmup_cosine",
]

_FLOOR = 0.2  # of a tensor's scale in `smooth`, as a share of all tensors' mean


def safe(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Return `optimizer` with the same values and a derivative that is finite at zero gradients.

    Stock Adam differentiates `sqrt(g**2)`, which gives NaN wherever `g` is zero. A `Learner`
    applies this wrapper by itself; use it in loops of your own.

    >>> adam = safe(optax.adam(0.1, eps=0.01))
    >>> update = lambda g: adam.update(g, adam.init(0.0))[0]
    >>> round(float(jax.grad(update)(0.0)), 3)  # the true slope, -lr / eps
    -10.0
    """
    unsafe = with_any_arguments(optimizer)

    def init(params: PyTree) -> PyTree:
        return made_safe(trace(lambda: optimizer.init(params)), None)()

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        return made_safe(trace(lambda: unsafe(updates, state, params, **extra)), state)()

    return optax.GradientTransformationExtraArgs(init, update)


def with_any_arguments(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """The optimizer's `update`, which ignores the extra arguments that it does not take."""
    _require_optimizer(optimizer)
    accepted = inspect.signature(optimizer.update).parameters
    if any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        return optimizer.update
    return lambda *args, **extra: optimizer.update(
        *args, **{name: value for name, value in extra.items() if name in accepted}
    )


def made_safe(update: Program, state: PyTree) -> Program:
    """A traced update of an optimizer with this `state`, as `safe` would have it."""
    if is_outlining():
        return update
    if any(map(_is_lbfgs, jax.tree.leaves(state, is_leaf=_is_lbfgs))):
        update = with_first_scale_differentiated(update)
    return with_safe_derivatives(update)


def _is_lbfgs(node: Any) -> bool:
    return isinstance(node, optax.ScaleByLBFGSState)


def _require_optimizer(optimizer: Any) -> None:
    if all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        return
    if callable(optimizer):
        name = getattr(optimizer, "__name__", "optimizer")
        raise TypeError(
            f"`optimizer` is the function `{name}`, which was not called. "
            f"Call it with its settings, as in `{name}(1e-3)`."
        )
    raise TypeError(
        f"`optimizer` is a {type(optimizer).__name__}, which has no `init` and `update`. "
        "Pass an optax transformation, such as `optax.sgd(0.1)`."
    )


def gated(
    make: Callable[..., optax.GradientTransformation], **defaults: Any
) -> optax.GradientTransformationExtraArgs:
    """The optimizer `make(**defaults)`, any of whose settings each step may replace.

    Pass them to `Learner.step`, or to `update`. They must leave the state's structure as it is.

    >>> sgd = gated(optax.sgd, learning_rate=0.1, momentum=0.9)
    >>> float(sgd.update(2.0, sgd.init(0.0), learning_rate=0.25)[0])
    -0.5
    """
    require_function(make, "make", "gated(optax.sgd, learning_rate=0.1)")
    _require_optimizer(make(**defaults))

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        settings = {name: extra.pop(name, default) for name, default in defaults.items()}
        return with_any_arguments(make(**settings))(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(make(**defaults).init, update)


def smooth(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.0, mask: Any = None
) -> optax.GradientTransformation:
    """Momentum with one scale per tensor, whose result is nearly linear in the examples' weights.

    With m the mean of recent gradients, the update is `-learning_rate * m / rms(m)`. The root mean
    square is over the whole tensor and over recent steps. `attribution.Finetuning` uses it.

    Args:
        learning_rate: About how far a step moves a typical weight, or a schedule of that.
        weight_decay: As in `optax.adamw`.
        mask: As in `optax.adamw`.

    >>> optimizer, grads = smooth(0.1), jnp.array([300.0, -400.0])
    >>> [round(float(x), 3) for x in optimizer.update(grads, optimizer.init(grads))[0]]
    [-0.083, 0.111]
    """
    is_off = isinstance(weight_decay, int | float) and not weight_decay
    decay = [] if is_off else [optax.add_decayed_weights(weight_decay, mask)]
    descent = optax.scale_by_learning_rate(learning_rate)
    return optax.chain(optax.ema(0.8), _scale_per_tensor(), *decay, descent)


def _scale_per_tensor() -> optax.GradientTransformation:
    """Adam scales each entry, which one example can decide. None decides a whole tensor's scale."""
    average = optax.ema(0.975)

    def squares(tree: PyTree) -> jax.Array:
        leaves = jax.tree.leaves(tree)
        # A vocabulary's gradient sits in a few words, which its whole size would push too far.
        most = np.quantile([leaf.size for leaf in leaves], 0.9, method="lower")
        found = [jnp.square(leaf).sum() / min(leaf.size, most) for leaf in leaves]
        # Like leaves go in and out together, or the program would grow with the layers.
        packing = Packing.of(tree)
        return jnp.hstack(packing.pack(found))[np.argsort(np.hstack(packing.positions))]

    def per_leaf(values: jax.Array, tree: PyTree) -> PyTree:
        groups = (packing := Packing.of(tree)).positions
        parts = jax.lax.split(values[np.hstack(groups)], list(map(len, groups)))
        return packing.unpack([x if len(x) > 1 else x.squeeze() for x in parts])

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        means, state = average.update(squares(updates), state)
        # The floor keeps mere rounding error from growing.
        floor = jnp.square(_FLOOR * jnp.sqrt(means + 1e-30).mean())
        scales = per_leaf(jax.lax.rsqrt(means + floor), updates)
        return jax.tree.map(jnp.multiply, updates, scales), state

    return optax.GradientTransformation(lambda params: average.init(squares(params)), update)


def scale_by_rates(rates: PyTree | Callable[[jax.Array], PyTree]) -> optax.GradientTransformation:
    """Gradient descent with a rate per group, leaf, entry or step: `update = -rate * g`.

    Args:
        rates: A prefix tree of the parameters whose leaves broadcast to theirs, or a function
            from the number of finished updates to such a tree. The rates of frozen leaves may be
            None, or left out of a dict.

    >>> sgd = scale_by_rates({"body": 0.0, "head": 0.5})
    >>> grads = {"body": {"w": jnp.ones(2)}, "head": {"w": jnp.ones(2)}}
    >>> sgd.update(grads, sgd.init(grads))[0]["head"]["w"].tolist()
    [-0.5, -0.5]
    """
    is_schedule = isinstance(rates, jax.tree_util.Partial) or is_function(rates)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> Any:
        del params
        current = rates(state.count) if is_schedule else rates
        return _descend(current, updates), _count_one_more(state)

    return optax.GradientTransformation(_start_count, update)


def _descend(rates: PyTree, grads: PyTree) -> PyTree:
    try:
        spread = _spread(rates, grads)
    except ValueError as error:
        raise ValueError(
            f"`rates` is not a prefix tree of the parameters: it is {jax.tree.structure(rates)} "
            f"and they are {jax.tree.structure(grads)}. Give one rate per leaf or per subtree."
        ) from error

    def scale(path: jax.tree_util.KeyPath, grad: jax.Array, rate: ArrayLike) -> jax.Array:
        try:
            return -jnp.broadcast_to(rate, jnp.shape(grad)) * grad
        except ValueError as error:
            raise ValueError(
                f"The rate for {path_name(path) or 'the parameter'} is {describe(rate)}, which "
                f"does not broadcast to its {describe(grad)}. Give a scalar or that shape; for "
                "one rate per step, pass `lambda step: rates[step]`."
            ) from error

    return jax.tree.map_with_path(scale, grads, spread)


def _spread(rates: PyTree, grads: PyTree) -> PyTree:
    """A rate for each gradient. A frozen leaf has None for a gradient."""
    if not jax.tree.leaves(grads):
        return grads
    if rates is None:
        raise ValueError("A leaf that learns has no rate.")
    if jax.tree_util.all_leaves([rates]):
        return jax.tree.map(lambda _: rates, grads)
    if type(rates) is type(grads) is dict:
        rates = dict.fromkeys(grads) | rates
    return jax.tree.map(_spread, rates, grads, is_leaf=lambda node: node is not rates)


def asgd(
    learning_rate: optax.ScalarOrSchedule, *, lambd: ArrayLike = 1e-4, alpha: ArrayLike = 0.75
) -> optax.GradientTransformation:
    """The parameter update of PyTorch's ASGD (Polyak and Juditsky, 1992).

    `p -= eta * (g + lambd * p)` with `eta = lr / (1 + lambd * lr * t)**alpha` and t from 0. The
    running average of the iterates, which the update never reads, is not kept.

    >>> optimizer = asgd(0.5, lambd=0.25)
    >>> float(optimizer.update(1.0, optimizer.init(2.0), 2.0)[0])
    -0.75
    """

    def update(updates: PyTree, state: Any, params: PyTree = None) -> Any:
        if params is None:
            raise ValueError("asgd decays the parameters: call `update(grads, state, params)`.")
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        eta = rate / (1 + lambd * rate * as_float(state.count)) ** alpha
        steps = jax.tree.map(lambda g, p: -eta * (g + lambd * p), updates, params)
        return steps, _count_one_more(state)

    return optax.GradientTransformation(_start_count, update)


def rprop(
    learning_rate: ArrayLike,
    *,
    eta_minus: ArrayLike = 0.5,
    eta_plus: ArrayLike = 1.2,
    min_step_size: ArrayLike = 1e-6,
    max_step_size: ArrayLike = 50.0,
) -> optax.GradientTransformation:
    """Rprop as in PyTorch (Riedmiller and Braun, 1993). `optax.rprop` moves one step late.

    >>> optimizer = rprop(0.5)
    >>> float(optimizer.update(3.0, optimizer.init(0.0))[0])
    -0.5
    """
    late = optax.scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> Any:
        _, state = late.update(updates, state, params)
        return jax.tree.map(jnp.negative, state.prev_updates), state

    return optax.GradientTransformation(late.init, update)


def _start_count(params: PyTree) -> optax.ScaleByScheduleState:
    return optax.ScaleByScheduleState(count=jnp.zeros((), jnp.int32))


def _count_one_more(state: optax.ScaleByScheduleState) -> optax.ScaleByScheduleState:
    return optax.ScaleByScheduleState(count=optax.safe_increment(state.count))
