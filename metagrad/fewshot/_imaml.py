"""Implicit MAML (Rajeswaran, Finn, Kakade and Levine 2019)."""

import optax
from jax import lax

from metagrad import solvers
from metagrad._checks import PyTree, require_positive
from metagrad._core.implicit.minimum import implicit
from metagrad._core.learner.learner import Learner
from metagrad._core.state import Context, Loss, State
from metagrad.data import Task
from metagrad.fewshot._maml import MAML
from metagrad.fewshot._method import Criterion, Model, require_trained


class IMAML(MAML):
    """Minimise `loss + strength / 2 * |params - start|**2`, and differentiate that minimum.

    The gradient solves `(I + hessian(loss) / strength) @ gradient = grad(query_loss)` there
    (Rajeswaran et al. 2019), so memory does not depend on `steps`. It is exact only if the steps
    reach the minimum and the solver converges.

    Args:
        model: What `models.split` returns, or a plain function `model(params, x)`.
        criterion: `criterion(outputs, y)`. Its mean is the loss.
        optimizer: The inner optimizer.
        strength: Of the pull towards the start.
        steps: Inner steps in meta-training.
        solver: For `implicit`. The default is the paper's five steps of conjugate gradients.

    >>> method = IMAML(lambda w, x: x @ w, optax.squared_error, optax.sgd(0.1), strength=2.0)
    """

    def __init__(
        self,
        model: Model,
        criterion: Criterion,
        optimizer: optax.GradientTransformation,
        *,
        strength: float,
        steps: int = 16,
        solver: solvers.Solver | None = None,
    ) -> None:
        super().__init__(model, criterion, optimizer, steps=steps)
        require_positive(strength, "strength")
        self.strength, self.solver = strength, solver or solvers.cg(5, rtol=None)

    def learner(self, meta: PyTree) -> Learner:
        return Learner(lambda *args: self._objective(meta["params"], *args), self.optimizer)

    def task_loss(self, trained: State, task: Task) -> Loss:
        start = require_trained(trained).params["params"]
        adapted = self.adapt(lax.stop_gradient(trained), lax.stop_gradient(task.support))
        ctx = Context(adapted.step, adapted.key, adapted.model_state, training=True)
        params = implicit(
            lambda params: self._objective(start, params, task.support, ctx).value,
            adapted.params,
            solver=self.solver,
        )
        return self.query_loss(adapted.replace(params=params), task.query)

    def _objective(self, start: PyTree, params: PyTree, support: PyTree, ctx: Context) -> Loss:
        result = self.support_loss(params, support, ctx)
        distance = optax.tree.norm(optax.tree.sub(params, start), squared=True)
        return result.replace(value=result.value + self.strength / 2 * distance)
