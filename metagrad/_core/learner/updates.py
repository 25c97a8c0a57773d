"""The compiled part of a Learner. It gets the user's functions as traces, and is found by them."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import lax

from metagrad import optim
from metagrad._checks import PyTree
from metagrad._core.learner import gradients, nudges
from metagrad._core.state import Context, Info, Loss, with_step_key
from metagrad._cpu.tuning import tuned
from metagrad._jaxpr.arrays import varying_like
from metagrad._jaxpr.program import Program, compiled, trace
from metagrad._jaxpr.stacks import Packing, dense, on_rows
from metagrad._jaxpr.traits import Trait
from metagrad._rules.exact import made_exact
from metagrad._rules.kept import kept
from metagrad._rules.skipped import with_zeros_kept
from metagrad._rules.surrogates import with_surrogates_used_once
from metagrad.config import is_outlining


class Options(NamedTuple):
    """How the inner gradient is taken."""

    first_order: bool
    mixed_mode: gradients.MixedMode


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """`loss(ctx, batch, frozen, active)` as the user wrote it, with those arguments."""

    loss: Program
    ctx: Context  # with the state's key, and not yet the step's
    batch: PyTree
    frozen: PyTree
    active: PyTree
    options: Options = dataclasses.field(metadata={"static": True})

    def step(self, update: Program, *state: PyTree) -> tuple[PyTree, PyTree, jax.Array, Loss]:
        """The next parameters, optimizer state and step number, and the loss."""
        return compiled(_step, (self.loss, update), "step")(self, update, *state)

    def measure(self) -> Info:
        """The loss alone."""
        return compiled(_measure, self.loss, "evaluate")(self)

    def value(self, active: PyTree) -> jax.Array:
        """The loss at other parameters, as an optimizer sees it."""
        frozen = lax.stop_gradient(self.frozen) if self.options.first_order else self.frozen
        active = jax.tree.map(varying_like, active, self.active)
        return tuned(lambda loss: loss(frozen, active).value, self.exact())

    def exact(self) -> Program:
        """The loss of `frozen` and `active`, with the derivatives that training needs."""
        ctx, loss = with_step_key(self.ctx), self.loss
        loss = loss if is_outlining() else with_surrogates_used_once(made_exact(loss))
        return loss.given(ctx, self.batch)


def _measure(problem: Problem) -> Info:
    loss = gradients.for_evaluation(problem.exact(), problem.options.mixed_mode)
    result = tuned(lambda loss: loss(None, problem.active), loss)
    return Info(result.value, result.aux)


def _step(
    problem: Problem, update: Program, params: PyTree, opt_state: PyTree, nudge: jax.Array | None
) -> tuple[PyTree, PyTree, jax.Array, Loss]:
    update = optim.made_safe(update, opt_state)
    may_skip = update.has(Trait.FINITENESS_TEST) and not is_outlining()

    loss, frozen, active, value = problem.exact(), problem.frozen, problem.active, None
    params = active if params is None else params  # they differ only within a `shard_map`
    if problem.options.first_order:
        value = problem.value(lax.stop_gradient(active))
    of_params, of_state = Packing.of(active), Packing.of(opt_state)
    is_packed = bool(of_params) and not is_outlining()
    if is_packed:
        active, params, opt_state = *map(of_params.pack, (active, params)), of_state.pack(opt_state)
        loss = _of_stacks(loss, of_params, frozen, active)
        update = _on_stacks(update, of_params, of_state, params, opt_state, loss.outputs.value)

    def differentiate(loss: Program) -> tuple[Loss, PyTree]:
        return gradients.choose(loss, *problem.options, may_skip)(loss, frozen, active)

    with jax.named_scope("gradient"):
        result, grads = tuned(differentiate, loss)
    if not may_skip and gradients.mixes_modes(loss, problem.options.mixed_mode):
        grads = kept(grads)  # which is all that its backward pass needs of the forward pass
    update = with_zeros_kept(update) if may_skip else update
    value = result.value if value is None else value
    if nudge is not None:
        grads, value = nudges.added(nudge, grads, value)
        result = result.replace(value=result.value + nudge[-1].astype(value.dtype))
    with jax.named_scope("update"):
        params, opt_state = update(params, opt_state, grads, value)
    if is_packed:
        params, opt_state = of_params.unpack(params), of_state.unpack(opt_state)
    return params, opt_state, problem.ctx.step + 1, result


def _of_stacks(loss: Program, packing: Packing, *args: PyTree) -> Program:
    return trace(lambda frozen, packed: dense(on_rows(loss, frozen, packing.rows(packed))), *args)


def _on_stacks(
    update: Program,
    of_params: Packing,
    of_state: Packing,
    params: PyTree,
    state: PyTree,
    value: Any,
) -> Program:
    def run(params: PyTree, state: PyTree, grads: PyTree, value: jax.Array) -> PyTree:
        rows = of_params.rows(params), of_state.rows(state), of_params.rows(grads)
        params, state = on_rows(update, *rows, value)
        return of_params.pack(params), of_state.pack(state)

    return trace(run, params, state, params, value)
