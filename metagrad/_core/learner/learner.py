"""One differentiable optimizer step."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import optax

from metagrad import optim
from metagrad._checks import (
    PyTree,
    first_difference,
    require_function,
    strongly_typed,
    whole_number,
)
from metagrad._core import collated
from metagrad._core.learner import by_values, descent, gradients, nudges, updates
from metagrad._core.learner.calls import Calls, require_real
from metagrad._core.learner.losses import LossFn
from metagrad._core.learner.trainable import Trainable, partition_trainable, require_differentiable
from metagrad._core.state import Context, Info, Loss, State
from metagrad._debugging import filtered, quietly
from metagrad._jaxpr.arrays import is_staging, is_stepping
from metagrad._jaxpr.program import Program, with_numbers_hoisted
from metagrad._trees import combine


class Learner:
    """A loss and an optimizer, as pure functions of a `State`.

    Meta-parameters reach either of them by closure, so build the Learner inside the function
    that you differentiate. Each call traces both, and so sees what they read now.

    Args:
        loss: `loss(params, batch, ctx)`, which returns a scalar or a `Loss`.
        optimizer: Any optax transformation. It is wrapped in `optim.safe` and offered the extra
            arguments `value`, `grad` and `value_fn`.
        trainable: A prefix tree of bools, or a function of a leaf's path such as `"head/kernel"`.
            A frozen leaf has no inner gradient or optimizer state, but keeps its meta-gradient.
        first_order: Take the inner gradient at `stop_gradient(params)`. Learning rates, data
            weights and the `Info` keep their derivatives.
        mixed_mode: Differentiate the inner gradient by reverse mode over forward mode, with the
            body of each `scan` in the loss checkpointed. That stores less, and the answer is the
            same. `"auto"` does so for a large loss with a `scan` or a `jax.checkpoint`. A loss with
            a hook, a `custom_vjp` or a side effect is differentiated in the usual way, and so is
            one whose optimizer looks for NaN.
        microbatches: Cut the leading axis of each array in the batch into this many parts, and
            step on the mean of their losses, weighted by `Loss.count` or else by their sizes.
            Memory is then one part's, at every order. `model_state` passes through the parts in
            order, and part i gets the key `fold_in(ctx.key, i)`. In `aux`, an axis of examples is
            joined again; otherwise floats are averaged, and integers summed.

    >>> def loss(params, batch, ctx):
    ...     return (params - batch) ** 2
    >>> def loss_after_one_step(rate):
    ...     learner = Learner(loss, optax.sgd(rate))
    ...     state, _ = learner.step(learner.init(0.0), 1.0)
    ...     return learner.evaluate(state, 1.0).loss
    >>> float(jax.grad(loss_after_one_step)(0.25))
    -2.0
    """

    def __init__(
        self,
        loss: LossFn,
        optimizer: optax.GradientTransformation,
        *,
        trainable: Trainable = None,
        first_order: bool = False,
        mixed_mode: gradients.MixedMode = "auto",
        microbatches: int = 1,
    ) -> None:
        require_function(loss, "loss", "Learner(loss, optimizer)")
        if isinstance(mixed_mode, str) and mixed_mode != "auto":
            raise ValueError(f'`mixed_mode` is {mixed_mode!r}. Pass True, False or "auto".')
        self._optimizer, self._update = optim.safe(optimizer), optim.with_any_arguments(optimizer)
        self._trainable = trainable
        self._options = updates.Options(first_order, mixed_mode)
        self._loss = Calls(loss, whole_number(microbatches, "microbatches", least=1))

    @filtered
    def init(
        self,
        params: PyTree,
        *,
        model_state: PyTree = None,
        opt_state: PyTree = None,
        key: jax.Array | None = None,
    ) -> State:
        """Return the state before the first step.

        Args:
            params: The initial parameters. The meta-gradient flows back to them.
            model_state: The initial value of `ctx.model_state`.
            opt_state: A live optimizer's state to start from, in place of a fresh one.
            key: A PRNG key, from which `ctx.key` is derived at every step.
        """
        params = strongly_typed(params, "params")
        active, _ = partition_trainable(params, self._trainable)
        require_differentiable(active)
        fresh = self._optimizer.init(active)
        return State(
            params=params,
            opt_state=strongly_typed(
                fresh if opt_state is None else _adopt(opt_state, fresh), "opt_state"
            ),
            model_state=strongly_typed(model_state, "model_state"),
            key=_checked_key(key),
            step=jnp.zeros((), jnp.int32),
        )

    @filtered
    def step(self, state: State, batch: PyTree, **optimizer_args: Any) -> tuple[State, Info]:
        """Take one optimizer step. The `Info` is measured before the update.

        `optimizer_args` are numbers or trees of arrays. They go to the optimizer's `update` as
        optax's extra arguments, and keep their derivatives. `optim.gated` takes settings that way.
        """
        _require_state(state)
        descent.require_gates(optimizer_args)
        batch = collated.for_a_step(batch)
        active, frozen = partition_trainable(state.params, self._trainable)
        require_differentiable(active)
        ctx = Context(state.step, state.key, state.model_state, training=True)
        given, found = (ctx, batch, frozen, active, state.opt_state, optimizer_args), None
        if is_stepping():
            found = by_values.step(self._loss, self._update, self._options.first_order, *given)
        if found is None:
            with quietly() if is_stepping() else contextlib.nullcontext():
                found = self._step_by_traces(*given)
        active, opt_state, step, result = found
        # Frozen leaves stay the very same objects, so `unroll` sees that they need no checkpoint.
        state = state.replace(
            params=combine(active, frozen),
            opt_state=opt_state,
            model_state=state.model_state if result.model_state is None else result.model_state,
            step=step,
        )
        return state, Info(result.value, result.aux)

    @filtered
    def evaluate(self, state: State, batch: PyTree) -> Info:
        """Measure the loss with `ctx.training` False. A returned `model_state` is dropped."""
        _require_state(state)
        batch = collated.for_a_step(batch)
        ctx = Context(state.step, state.key, state.model_state, training=False)
        given, manner = (ctx, batch, None, state.params), contextlib.nullcontext
        if is_stepping():
            result = self._loss.by_values(*given)
            if not by_values.needs_traces(self._loss, result, *given):
                return Info(result.value, result.aux)
            manner = quietly  # type: ignore[assignment]
        with manner():
            loss = _reusable(self._loss.traced(*given))
        return updates.Problem(loss, *given, self._options).measure()

    def _step_by_traces(
        self,
        ctx: Context,
        batch: PyTree,
        frozen: PyTree,
        active: PyTree,
        before: PyTree,
        gates: Any,
    ) -> tuple[PyTree, PyTree, jax.Array, Loss]:
        loss, own = gradients.traced_per_device(
            lambda active: self._loss.traced(ctx, batch, frozen, active), active
        )
        require_real(loss.outputs.value)
        problem = updates.Problem(_reusable(loss), ctx, batch, frozen, own, self._options)
        nudge = nudges.asked_for(active, frozen, ctx)
        value_fn = problem.value if nudge is None else _refuse_line_search
        given = active, before, own, loss.outputs.value
        update = descent.checked(descent.traced(self._update, value_fn, gates, *given), gates)
        # Given twice, a leaf's cotangents would add up in an order that XLA cannot fuse.
        return problem.step(_reusable(update), None if own is active else active, before, nudge)


def _refuse_line_search(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "The optimizer calls `value_fn`, as a line search does, where a row that is only scored "
        "would be missing. Give it a rate in place of the search."
    )


def _reusable(program: Program) -> Program:
    return program if is_staging() else with_numbers_hoisted(program)


def _adopt(live: PyTree, fresh: PyTree) -> PyTree:
    """Check a live optimizer's state, and drop what it holds for frozen leaves."""
    with contextlib.suppress(ValueError):  # reported below, by path
        live = jax.tree.map(
            lambda slot, value: None if slot is None else value,
            fresh,
            live,
            is_leaf=lambda slot: slot is None,
        )
    if difference := first_difference(fresh, live, "opt_state", dtypes=False):
        raise ValueError(
            f"`opt_state` does not belong to this optimizer and these parameters: from a fresh "
            f"state to it, {difference}. Pass the state of an optimizer built the same way."
        )
    return live


def _checked_key(key: Any) -> jax.Array | None:
    if key is None:
        return None
    try:
        jax.eval_shape(jax.random.fold_in, key, 0)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"`key` must be a single PRNG key, but it is {key!r}. Pass `jax.random.key(seed)`."
        ) from error
    return jnp.asarray(key)


def _require_state(state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"`state` is a {type(state).__name__}, but it must be a `State`. Make one with "
            "`learner.init(params)`; `step` and `unroll` return it first in a pair."
        )
