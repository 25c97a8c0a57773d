"""A Learner's loss as a function of `(ctx, batch, frozen, active)`, traced or on real values."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metagrad._checks import PyTree, describe
from metagrad._core.learner.losses import LossFn, call_loss, zero_if_empty
from metagrad._core.learner.microbatches import in_parts, in_parts_by_values
from metagrad._core.state import Context, Loss, with_step_key
from metagrad._jaxpr.program import Program
from metagrad._rules.exact import trace_as_written
from metagrad._trees import combine
from metagrad.config import measuring


@dataclasses.dataclass(frozen=True)
class Calls:
    """The user's loss, over so many micro-batches."""

    loss: LossFn
    parts: int

    def traced(self, *args: PyTree) -> Program:
        """As it reads now. The program takes the step's own key."""

        def loss(ctx: Context, batch: PyTree, frozen: PyTree, active: PyTree) -> Loss:
            if self.parts == 1:
                return self._on_batch(frozen, active)(batch, ctx)
            return in_parts(self._on_batch(frozen, active), batch, ctx, self.parts)

        with measuring(not args[0].training):
            program = trace_as_written(loss, *args)
        return zero_if_empty(program) if self.parts == 1 else program

    def by_values(self, ctx: Context, batch: PyTree, frozen: PyTree, active: PyTree) -> Loss:
        """Run the user's code itself."""
        on_batch, batch = self._on_batch(frozen, active), jax.tree.map(jnp.asarray, batch)
        with measuring(not ctx.training):
            return in_parts_by_values(on_batch, batch, with_step_key(ctx), self.parts)

    def _on_batch(self, frozen: PyTree, active: PyTree) -> Callable[[PyTree, Context], Loss]:
        params = active if frozen is None else combine(active, frozen)
        return functools.partial(call_loss, self.loss, params)


def require_real(value: Any) -> None:
    """Refuse a loss that has no gradient."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"The loss returned {describe(value)}, which cannot be minimised. Return a real "
            "floating-point scalar, and counts such as accuracy as `Loss(value, aux=...)`."
        )
