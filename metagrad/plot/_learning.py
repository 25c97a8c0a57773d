"""Figures of training and of tasks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from metagrad._checks import whole_number
from metagrad._core.state import Info
from metagrad.data import Task
from metagrad.plot._axes import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learning_curve(
    values: ArrayLike | Info, ax: Axes | None = None, *, label: str | None = None, points: int = 100
) -> Axes:
    """A value per step, such as the history that `fit` returns, as the means of `points` stretches.

    >>> from matplotlib.figure import Figure
    >>> ax = learning_curve(np.array([4.0, 2.0, 1.0, 1.0]), Figure().subplots(), points=2)
    >>> ax.lines[0].get_xydata().tolist()
    [[1.5, 3.0], [3.5, 1.0]]
    """
    series = np.asarray(values.loss if isinstance(values, Info) else values, np.float64)
    if series.ndim != 1 or not series.size:
        raise ValueError(
            f"`values` has shape {series.shape}, but it must hold one number per step. "
            "Average over any other axis."
        )
    stretches = min(len(series), whole_number(points, "points", least=1))
    groups = np.array_split(np.arange(len(series)), stretches)
    ax = given_or_new(ax)
    steps, means = [g.mean() + 1 for g in groups], [series[g].mean() for g in groups]
    ax.plot(steps, means, "-" if stretches > 1 else "o", label=label)
    ax.set(xlabel=ax.get_xlabel() or "step", ylabel=ax.get_ylabel() or "loss")
    if label:
        ax.legend()
    return ax


def adaptation(task: Task, predictions: Mapping[str, ArrayLike], ax: Axes | None = None) -> Axes:
    """One regression task in one variable, and named predictions at its query points.

    >>> from matplotlib.figure import Figure
    >>> x = np.linspace(-5, 5, 50)
    >>> task = Task(support=(x[::10], np.sin(x[::10])), query=(x, np.sin(x)))
    >>> ax = adaptation(task, {"before": 0 * x}, Figure().subplots())
    >>> [line.get_label() for line in ax.lines]
    ['truth', 'before', 'support']
    """
    (support_x, support_y), (x, y) = _parts(task)
    curves = {"x": x, "y": y, **predictions}
    for name, values in curves.items():
        if np.size(values) != len(x):
            raise ValueError(
                f"{name!r} has shape {np.shape(values)}, but it must hold one number per query "
                f"point. {_ONE_TASK}"
            )
    ax, order = given_or_new(ax), x.ravel().argsort()
    ax.plot(x.ravel()[order], y.ravel()[order], color="0.8", linewidth=4, label="truth")
    for name, values in predictions.items():
        ax.plot(x.ravel()[order], np.ravel(values)[order], label=name)
    ax.plot(support_x.ravel(), support_y.ravel(), "k.", label="support")
    ax.legend(fontsize="small")
    return ax


def images(
    pictures: ArrayLike,
    ax: Axes | None = None,
    *,
    captions: Sequence[object] | None = None,
    columns: int = 10,
) -> Axes:
    """A grid of `[count, height, width]` pictures, which may have 1 or 3 channels last.

    All share one scale, from their least value to their greatest. In grey, the greatest is black.

    >>> from matplotlib.figure import Figure
    >>> ax = images(np.zeros((3, 8, 8)), Figure().subplots(), captions="abc")
    >>> [text.get_text() for text in ax.texts]
    ['a', 'b', 'c']
    """
    stack = np.asarray(pictures, np.float64)
    stack = stack[..., 0] if stack.shape[3:] == (1,) else stack
    if stack.ndim < 3 or stack.shape[3:] not in ((), (3,)) or not stack.size:
        raise ValueError(
            f"The pictures have shape {np.shape(pictures)}. Pass [count, height, width], with 1 or "
            "3 channels last if any."
        )
    if captions is not None and len(captions) != len(stack):
        raise ValueError(f"There are {len(captions)} `captions`. Pass {len(stack)}, one for each.")
    columns = min(len(stack), whole_number(columns, "columns", least=1))
    stack = (stack - stack.min()) / (np.ptp(stack) or 1)
    ax, height = given_or_new(ax), stack.shape[1] / stack.shape[2]
    pitch = height + (0.1 if captions is None else 0.4)
    for index, picture in enumerate(stack):
        left, bottom = 1.1 * (index % columns), -pitch * (index // columns)
        box = left, left + 1, bottom, bottom + height
        ax.imshow(picture, extent=box, cmap="gray_r", vmin=0, vmax=1)
        if captions is not None:
            caption = str(captions[index])
            ax.text(left + 0.5, bottom + height, caption, ha="center", va="bottom", size="small")
    ax.set(
        xlim=(0, 1.1 * columns - 0.1), ylim=(pitch * (1 - math.ceil(len(stack) / columns)), pitch)
    )
    ax.set_axis_off()
    return ax


def episode(task: Task, ax: Axes | None = None, *, predicted: ArrayLike | None = None) -> Axes:
    """One classification task of images: a column per class, with its support above its queries.

    With the `predicted` label of each query, mistakes are red.

    >>> import jax, metagrad as mg
    >>> from matplotlib.figure import Figure
    >>> tasks = mg.data.episodes(jax.random.key(0), np.zeros((9, 4, 8, 8)), 1, ways=2)
    >>> task = jax.tree.map(lambda leaf: leaf[0], tasks)
    >>> [text.get_text() for text in episode(task, Figure().subplots(), predicted=[0, 0]).texts]
    ['class 0', 'class 1', 'called 0', 'called 0']
    """
    (support_x, support_y), (x, y) = _parts(task)
    guesses = y if predicted is None else np.asarray(predicted)
    if y.ndim != 1 or guesses.shape != y.shape:
        raise ValueError(
            f"The query's labels have shape {y.shape} and the predictions {guesses.shape}, but "
            f"each must be a label per image. {_ONE_TASK} For logits, pass `logits.argmax(-1)`."
        )
    above, below = _row_by_row(support_y), _row_by_row(y)
    captions = [f"class {label}" for label in support_y[above]]
    captions += ["query" if predicted is None else f"called {label}" for label in guesses[below]]
    pictures = np.concatenate([support_x[above], x[below]])
    ax = images(pictures, ax, captions=captions, columns=len(np.unique(support_y)))
    for text, is_wrong in zip(ax.texts[-len(y) :], (guesses != y)[below], strict=True):
        text.set_color("tab:red" if is_wrong else "black")
    return ax


_ONE_TASK = "Of a batch, pass one task: `jax.tree.map(lambda leaf: leaf[0], tasks)`."


def _parts(task: Any) -> list[list[np.ndarray]]:
    if not isinstance(task, Task):
        raise TypeError(f"`task` is a {type(task).__name__}. Pass a `data.Task`.")
    return [list(map(np.asarray, pair)) for pair in (task.support, task.query)]


def _row_by_row(labels: np.ndarray) -> np.ndarray:
    """The order that takes the first example of each class, then the second, and so on."""
    repeats = [np.count_nonzero(labels[:index] == label) for index, label in enumerate(labels)]
    return np.lexsort((labels, repeats))
