"""MAML++ (Antoniou, Edwards and Storkey 2019)."""

import jax
import jax.numpy as jnp
import optax

from metagrad import optim
from metagrad._checks import PyTree, whole_number
from metagrad._core.learner.learner import Learner
from metagrad._core.learner.trainable import Trainable, partition_trainable
from metagrad._core.loop.feeds import each
from metagrad._core.loop.unroll import unroll
from metagrad._core.state import Loss, State
from metagrad._trees import combine
from metagrad.data import Task
from metagrad.fewshot._method import (
    Criterion,
    Method,
    Model,
    clipping,
    require_some,
    require_trained,
)

_LEAST_EARLY_SHARE = 0.03


class MAMLPlusPlus(Method):
    """MAML with a rate per step and leaf, a query loss after every step, and per-step batch norm.

    It minimises `sum(weight[k] * query_loss(params after step k))` (Antoniou, Edwards and Storkey
    2019). Each inner step has its own model state, and its own copy of the `norms` leaves. Steps
    beyond `steps` reuse the last one's.

    Args:
        model: What `models.split` returns, or a plain function `model(params, x)`.
        criterion: `criterion(outputs, y)`. Its mean is the loss.
        rate: Where the learned rates start.
        steps: Inner steps in meta-training.
        norms: Picks the batch-norm scales and biases, as a Learner's `trainable` does. They are
            meta-learned, and not adapted.
        anneal_steps: Over this many outer steps, the loss's weight moves from all inner steps
            equally to nearly all on the last.
        max_norm: Clip each inner gradient to this length, so that no task diverges.

    >>> method = MAMLPlusPlus(lambda w, x: x @ w, optax.squared_error, rate=0.5, steps=3)
    >>> method.init(jnp.zeros(2))[0]["rates"].tolist()
    [0.5, 0.5, 0.5]
    """

    def __init__(
        self,
        model: Model,
        criterion: Criterion,
        *,
        rate: float,
        steps: int = 3,
        norms: Trainable = False,
        anneal_steps: int = 5000,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(model, criterion)
        self.rate, self.steps, self.norms = rate, whole_number(steps, "steps", least=1), norms
        self.anneal_steps = whole_number(anneal_steps, "anneal_steps", least=1)
        self.clip = clipping(max_norm)

    def init(self, params: PyTree, model_state: PyTree = None) -> tuple[PyTree, PyTree]:
        if self.norms is not False:
            require_some(params, self.norms, "norms")
        norms, adapted = partition_trainable(params, self.norms)
        rates = jax.tree.map(lambda _: jnp.full(self.steps, float(self.rate)), adapted)
        norms, model_state = jax.tree.map(
            lambda x: jnp.stack([x] * self.steps), (norms, model_state)
        )
        return {"params": adapted, "rates": rates, "norms": norms}, model_state

    def adapt(self, trained: State, support: PyTree, *, steps: int | None = None) -> State:
        steps = self.steps if steps is None else whole_number(steps, "steps")
        return self._unroll(trained, support, None, steps)[0]

    def task_loss(self, trained: State, task: Task) -> Loss:
        _, results = self._unroll(trained, task.support, task.query, self.steps)
        progress = jnp.asarray(trained.step, results.value.dtype) / self.anneal_steps
        early = jnp.maximum(1 - progress, _LEAST_EARLY_SHARE) / self.steps
        value = early * results.value.sum() + (1 - early * self.steps) * results.value[-1]
        return results.replace(value=value, aux=jax.tree.map(lambda x: x[-1], results.aux))

    def _unroll(
        self, trained: State, support: PyTree, query: PyTree, steps: int
    ) -> tuple[State, PyTree]:
        meta = require_trained(trained).params

        def at(step: jax.typing.ArrayLike, stacked: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x[jnp.minimum(step, self.steps - 1)], stacked)

        first = combine(meta["params"], at(0, meta["norms"]))
        is_adapted = jax.tree.map(lambda _, x: x is not None, first, meta["params"])
        optimizer = optim.scale_by_rates(lambda step: at(step, meta["rates"]))
        inner = Learner(self.support_loss, optax.chain(self.clip, optimizer), trainable=is_adapted)

        def step(state: State, index: jax.Array) -> tuple[State, Loss | None]:
            params = combine(at(index, meta["norms"]), state.params)
            state = state.replace(params=params, model_state=at(index, trained.model_state))
            state, _ = inner.step(state, support)
            return state, None if query is None else self.query_loss(state, query)

        start = inner.init(first, model_state=at(0, trained.model_state), key=trained.key)
        return unroll(step, start, each(jnp.arange(steps)))
