"""Score a method on held-out episodes."""

import dataclasses
import functools

import jax
import numpy as np

from metagrad._core.loop.feeds import Feed, repeat
from metagrad._core.state import Info, State
from metagrad._drivers.fit.driver import fit
from metagrad.data import Task
from metagrad.fewshot._method import Method, over_tasks, require_trained


@dataclasses.dataclass(frozen=True)
class Score:
    """Means over episodes, each with half the width of its 95% interval (Student's t).

    The accuracy is None unless the labels are integers and the outputs their logits.

    >>> print(Score(episodes=600, loss=0.31, loss_ci95=0.02, accuracy=0.9, accuracy_ci95=0.011))
    accuracy 90.0% ± 1.1%, loss 0.310 ± 0.020, over 600 episodes
    """

    episodes: int
    loss: float
    loss_ci95: float
    accuracy: float | None = None
    accuracy_ci95: float | None = None

    def __str__(self) -> str:
        text = f"loss {self.loss:.3f} ± {self.loss_ci95:.3f}, over {self.episodes:,} episodes"
        if self.accuracy is None:
            return text
        return f"accuracy {self.accuracy:.1%} ± {self.accuracy_ci95:.1%}, {text}"


def evaluate(
    method: Method, trained: State, tasks: Task | Feed, *, steps: int | None = None
) -> Score:
    """Adapt to each task's support, and score on its query.

    Args:
        method: The method that was meta-trained.
        trained: The outer Learner's state.
        tasks: A batch of tasks, or a feed of such batches when they would not fit at once.
        steps: How many inner steps to take, if not as many as in meta-training.

    >>> import metagrad as mg, optax
    >>> method = mg.fewshot.MAML(lambda w, x: w * x, optax.squared_error, optax.sgd(0.01))
    >>> trained = mg.Learner(method.loss, optax.adam(1e-3)).init(method.init(0.0)[0])
    >>> evaluate(method, trained, mg.data.sinusoids(jax.random.key(0), 100)).episodes
    100
    """
    if not isinstance(method, Method):
        raise TypeError(
            f"`method` is a {type(method).__name__}, but it must be a few-shot method. "
            "Write `evaluate(method, trained, tasks)`."
        )
    feed = tasks if isinstance(tasks, Feed) else repeat(tasks, 1)
    state = require_trained(trained).replace(opt_state=None)
    _, info = fit(functools.partial(_score_batch, method, steps), state, feed, progress=False)
    if info.loss.size < 2:
        raise ValueError(f"An interval needs at least 2 tasks, but there are {info.loss.size}.")
    accuracy = (None, None) if info.aux is None else _mean_and_interval(info.aux)
    return Score(info.loss.size, *_mean_and_interval(info.loss), *accuracy)


def _score_batch(
    method: Method, steps: int | None, trained: State, tasks: Task
) -> tuple[State, Info]:
    def score(trained: State, task: Task) -> Info:
        result = method.query_loss(method.adapt(trained, task.support, steps=steps), task.query)
        return Info(result.value, result.aux)

    key, following = (None, None) if trained.key is None else jax.random.split(trained.key)
    return trained.replace(key=following), over_tasks(score, trained.replace(key=key), tasks)


def _mean_and_interval(per_task: jax.Array) -> tuple[float, float]:
    from scipy.special import stdtrit

    values = np.asarray(per_task, np.float64).ravel()
    with np.errstate(invalid="ignore", over="ignore"):  # adaptation may diverge on some task
        error = values.std(ddof=1) / np.sqrt(len(values))
        return float(values.mean()), float(stdtrit(len(values) - 1, 0.975) * error)
