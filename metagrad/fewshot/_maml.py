"""MAML, and the methods that change one thing in it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from metagrad import optim
from metagrad._checks import PyTree, leading_length, whole_number
from metagrad._core.learner.learner import Learner
from metagrad._core.learner.trainable import Trainable
from metagrad._core.loop.feeds import Feed, each, repeat
from metagrad._core.loop.unroll import unroll
from metagrad._core.state import Loss, State
from metagrad.data import Task
from metagrad.fewshot._examples import real_first
from metagrad.fewshot._method import (
    Criterion,
    Method,
    Model,
    clipping,
    require_some,
    require_trained,
)


class MAML(Method):
    """Learn a start from which a few steps fit a task (Finn, Abbeel and Levine 2017).

    It minimises `query_loss(adapted)` over `start`. With one step of SGD,
    `adapted = start - rate * grad(support_loss)(start)`.

    Args:
        model: What `models.split` returns, or a plain function `model(params, x)`.
        criterion: `criterion(outputs, y)`. Its mean is the loss.
        optimizer: The inner optimizer.
        steps: Inner steps in meta-training.

    >>> method = MAML(lambda w, x: x @ w, optax.squared_error, optax.sgd(0.01), steps=5)
    """

    def __init__(
        self,
        model: Model,
        criterion: Criterion,
        optimizer: optax.GradientTransformation,
        *,
        steps: int = 1,
    ) -> None:
        super().__init__(model, criterion)
        self.optimizer, self.steps = optim.safe(optimizer), whole_number(steps, "steps")

    def learner(self, meta: PyTree) -> Learner:
        """The inner Learner."""
        return Learner(self.support_loss, self.optimizer)

    def adapt(self, trained: State, support: PyTree, *, steps: int | None = None) -> State:
        return self._train(trained, repeat(support, self.steps if steps is None else steps))

    def _train(self, trained: State, feed: Feed) -> State:
        meta = require_trained(trained).params
        inner = self.learner(meta)
        start = inner.init(meta["params"], model_state=trained.model_state, key=trained.key)
        return unroll(inner.step, start, feed)[0]


class FirstOrderMAML(MAML):
    """MAML without second derivatives (Finn, Abbeel and Levine 2017).

    The start's gradient is taken to be `grad(query_loss)(adapted)`.

    >>> method = FirstOrderMAML(lambda w, x: x @ w, optax.squared_error, optax.sgd(0.01))
    """

    def learner(self, meta: PyTree) -> Learner:
        return Learner(self.support_loss, self.optimizer, first_order=True)


class Reptile(MAML):
    """Move the start towards the adapted parameters (Nichol, Achiam and Schulman 2018).

    The gradient is `start - adapted`, so it learns from the support alone, and gains from more
    shots and steps in meta-training than at test. The value is the query loss, for monitoring.

    Args:
        model: What `models.split` returns, or a plain function `model(params, x)`.
        criterion: `criterion(outputs, y)`. Its mean is the loss.
        optimizer: The inner optimizer.
        steps: Inner steps in meta-training.
        batches: In meta-training, deal the support's rows out to this many batches, which the steps
            take in turn. As in the paper, the start then learns to carry over from one to the next.

    >>> method = Reptile(lambda w, x: x @ w, optax.squared_error, optax.sgd(0.01), steps=5)
    """

    def __init__(
        self,
        model: Model,
        criterion: Criterion,
        optimizer: optax.GradientTransformation,
        *,
        steps: int = 1,
        batches: int = 1,
    ) -> None:
        super().__init__(model, criterion, optimizer, steps=steps)
        self.batches = whole_number(batches, "batches", least=1)

    def task_loss(self, trained: State, task: Task) -> Loss:
        start = require_trained(trained).params["params"]
        adapt = self.adapt if self.batches == 1 else self._adapt_in_batches
        adapted = adapt(lax.stop_gradient(trained), lax.stop_gradient(task.support))
        pull = optax.tree.norm(optax.tree.sub(start, adapted.params), squared=True) / 2
        result = self.query_loss(adapted, task.query)
        return result.replace(value=result.value + (pull - lax.stop_gradient(pull)))

    def _adapt_in_batches(self, trained: State, support: PyTree) -> State:
        x, y, mask = real_first(support)
        count = leading_length((x, y), "support", "example")
        if count % self.batches:
            raise ValueError(
                f"`batches` is {self.batches}, which does not divide the support's {count} rows. "
                "Sample a number of shots that it divides."
            )
        rows = np.arange(count).reshape(-1, self.batches).T[np.arange(self.steps) % self.batches]
        batches = jax.tree.map(lambda leaf: leaf[rows], (x, y, mask and mask.rows))
        if mask is None:
            return self._train(trained, each(batches[:2]))
        return self._train(trained, each(batches, lambda x: (*x[:2], mask.replace(rows=x[2]))))


class ANIL(MAML):
    """MAML that adapts only the head, and meta-learns the rest (Raghu et al. 2020).

    A step of SGD is `head -= rate * grad(support_loss)(head, body)`. `head` picks the leaves to
    adapt, as a Learner's `trainable` does.

    >>> model = lambda params, x: jnp.tanh(x @ params["body"]) @ params["head"]
    >>> method = ANIL(model, optax.squared_error, optax.sgd(0.1), head=lambda path: path == "head")
    """

    def __init__(
        self,
        model: Model,
        criterion: Criterion,
        optimizer: optax.GradientTransformation,
        *,
        head: Trainable,
        steps: int = 1,
    ) -> None:
        super().__init__(model, criterion, optimizer, steps=steps)
        self.head = head

    def learner(self, meta: PyTree) -> Learner:
        require_some(meta["params"], self.head, "head")
        return Learner(self.support_loss, self.optimizer, trainable=self.head)


class MetaSGD(MAML):
    """MAML that also learns a rate for every entry, starting from `rate` (Li et al. 2017).

    A step is `params -= rates * grad(support_loss)(params)`. With `max_norm`, each inner gradient
    is first clipped to that length.

    >>> meta, _ = MetaSGD(lambda w, x: x @ w, optax.squared_error, rate=0.5).init(jnp.zeros(2))
    >>> meta["rates"].tolist()
    [0.5, 0.5]
    """

    def __init__(
        self,
        model: Model,
        criterion: Criterion,
        *,
        rate: float,
        steps: int = 1,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(model, criterion, optax.sgd(rate), steps=steps)
        self.rate, self.clip = rate, clipping(max_norm)

    def init(self, params: PyTree, model_state: PyTree = None) -> tuple[PyTree, PyTree]:
        rates = jax.tree.map(lambda leaf: jnp.full_like(leaf, self.rate), params)
        return {"params": params, "rates": rates}, model_state

    def learner(self, meta: PyTree) -> Learner:
        return Learner(
            self.support_loss, optax.chain(self.clip, optim.scale_by_rates(meta["rates"]))
        )
