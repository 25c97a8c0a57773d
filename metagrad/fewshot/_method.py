"""What all few-shot methods share."""

import abc
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh

from metagrad._checks import PyTree, leading_length, path_name, require_function, require_positive
from metagrad._core.learner.trainable import Trainable, partition_trainable
from metagrad._core.state import Context, Loss, State
from metagrad._core.tasks.map_tasks import map_tasks
from metagrad.data import Mask, Task
from metagrad.fewshot._examples import among_classes, on_real_rows, unpacked
from metagrad.models import SplitModel

Model: TypeAlias = SplitModel | Callable[[PyTree, PyTree], PyTree]
Criterion: TypeAlias = Callable[[PyTree, PyTree], jax.Array]


class Method(abc.ABC):
    """A way to learn from a few examples. A new method needs only `adapt`.

    Args:
        model: What `models.split` returns, or a plain function `model(params, x)`.
        criterion: `criterion(outputs, y)`, such as `optax.squared_error`. Its mean is the loss.

    >>> import metagrad as mg, optax
    >>> method = mg.fewshot.MAML(lambda w, x: w * x, optax.squared_error, optax.sgd(0.25))
    >>> meta, _ = method.init(0.0)
    >>> trained = mg.Learner(method.loss, optax.adam(1e-3)).init(meta)
    >>> adapted = method.adapt(trained, (1.0, 3.0))
    >>> float(method.predict(adapted, 2.0))
    3.0
    """

    def __init__(self, model: Model, criterion: Criterion) -> None:
        if any(base.__module__.startswith(("flax.", "equinox.")) for base in type(model).__mro__):
            raise TypeError(
                f"`model` is the module {type(model).__name__}, which holds its own parameters. "
                "Pass `metagrad.models.split(model)`."
            )
        if not isinstance(model, SplitModel):
            require_function(model, "model", "lambda params, x: outputs")
        require_function(criterion, "criterion", "optax.squared_error")
        self.model, self.criterion = model, criterion

    def init(self, params: PyTree, model_state: PyTree = None) -> tuple[PyTree, PyTree]:
        """Return the meta-parameters and the model state, for the outer Learner's `init`."""
        return {"params": params}, model_state

    @abc.abstractmethod
    def adapt(self, trained: State, support: PyTree, *, steps: int | None = None) -> State:
        """Learn one task from its `(x, y)`.

        Args:
            trained: The outer Learner's state.
            support: The task's examples.
            steps: How many inner steps to take, if not as many as in meta-training.
        """

    def predict(self, adapted: State, x: PyTree) -> PyTree:
        """The model's outputs, in evaluation mode, from the state that `adapt` returned."""
        ctx = Context(adapted.step, adapted.key, adapted.model_state, training=False)
        return self.apply(adapted.params, ctx, x)[0]

    def loss(self, meta: PyTree, tasks: Task, ctx: Context, *, mesh: Mesh | None = None) -> Loss:
        """The outer Learner's loss on a batch of tasks. Its `aux` is the accuracy, if any.

        The next model state is the mean of those that the tasks end with. To spread the tasks over
        devices, give the Learner `functools.partial(method.loss, mesh=mesh)`.
        """

        def one_task(trained: State, task: Task) -> Loss:
            result = self.task_loss(trained, task)
            return result.replace(model_state=lax.stop_gradient(result.model_state))

        trained = State(meta, None, ctx.model_state, ctx.key, ctx.step)
        return jax.tree.map(_pool, over_tasks(one_task, trained, tasks, mesh))

    def task_loss(self, trained: State, task: Task) -> Loss:
        """The meta-training loss of one task: by default the query loss after adapting."""
        return self.query_loss(self.adapt(trained, task.support), task.query)

    def query_loss(self, adapted: State, query: PyTree) -> Loss:
        """The loss on `(x, y)`, with the adapted model state and any accuracy as `aux`."""
        x, y, mask = unpacked(query)

        def score(rows: PyTree) -> tuple[jax.Array, jax.Array | None]:
            outputs = among_classes(self.predict(adapted, rows[0]), mask)
            return jnp.mean(self.criterion(outputs, rows[1])), _accuracy(outputs, rows[1])

        value, accuracy = on_real_rows(score, (x, y), mask)
        return Loss(_unless_empty(value, mask), model_state=adapted.model_state, aux=accuracy)

    def support_loss(self, params: PyTree, support: PyTree, ctx: Context) -> Loss:
        """The loss for an inner Learner."""
        x, y, mask = unpacked(support)

        def score(rows: PyTree) -> tuple[jax.Array, PyTree]:
            outputs, model_state = self.apply(params, ctx, rows[0])
            return jnp.mean(self.criterion(among_classes(outputs, mask), rows[1])), model_state

        value, model_state = on_real_rows(score, (x, y), mask)
        return Loss(_unless_empty(value, mask), model_state=model_state)

    def apply(self, params: PyTree, ctx: Context, x: PyTree) -> tuple[PyTree, PyTree]:
        """Run either kind of model, and return its outputs and next state."""
        if isinstance(self.model, SplitModel):
            return self.model.apply(params, ctx, x)
        return self.model(params, x), None


def over_tasks(
    fn: Callable[[State, Task], PyTree], trained: State, tasks: Task, mesh: Mesh | None = None
) -> PyTree:
    """Map `fn` over `tasks`, giving each a key of its own."""
    if not isinstance(tasks, Task):
        raise TypeError(
            f"`tasks` is a {type(tasks).__name__}, but it must be a batch of tasks. "
            "Pass `metagrad.data.Task(support=(x, y), query=(x, y))`, with a leading task axis."
        )
    count = leading_length(tasks, "tasks", "task")
    keys = None if trained.key is None else jax.random.split(trained.key, count)
    return map_tasks(
        lambda pair: fn(trained.replace(key=pair[0]), pair[1]), (keys, tasks), mesh=mesh
    )


def require_trained(trained: object) -> State:
    """Reject bare meta-parameters, which lack the model state and the key."""
    if not isinstance(trained, State):
        raise TypeError(
            f"`trained` is a {type(trained).__name__}, but it must be the outer Learner's State. "
            "Pass the state itself, not its `params`."
        )
    if not isinstance(trained.params, dict) or "params" not in trained.params:
        raise TypeError(
            "The outer Learner's parameters did not come from this method. Start it with "
            "`meta, model_state = method.init(params)` and `outer.init(meta, ...)`."
        )
    return trained


def require_some(params: PyTree, chosen: Trainable, name: str) -> None:
    """Reject a choice of leaves that matches none, as a misspelt path would."""
    if not jax.tree.leaves(partition_trainable(params, chosen)[0]):
        paths = [path_name(path) for path, _ in jax.tree.leaves_with_path(params)]
        raise ValueError(f"`{name}` picks no leaf. Make it true for some of {paths}.")


def clipping(max_norm: float | None) -> optax.GradientTransformation:
    """Clip the gradient to `max_norm`, if there is one."""
    if max_norm is None:
        return optax.identity()
    require_positive(max_norm, "max_norm")
    return optax.clip_by_global_norm(max_norm)


def _unless_empty(value: jax.Array, mask: Mask | None) -> jax.Array:
    return value if mask is None else jnp.where(mask.rows.any(), value, 0)


def _accuracy(outputs: PyTree, y: PyTree) -> jax.Array | None:
    if not (hasattr(outputs, "shape") and hasattr(y, "dtype")):
        return None
    if not jnp.issubdtype(y.dtype, jnp.integer) or outputs.shape[:-1] != y.shape:
        return None
    return jnp.mean(outputs.argmax(-1) == y) if outputs.ndim else None


def _pool(per_task: jax.Array) -> jax.Array:
    return per_task.mean(0) if jnp.issubdtype(per_task.dtype, jnp.inexact) else per_task[0]
