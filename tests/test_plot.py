import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from matplotlib import pyplot
from matplotlib.figure import Figure

import metagrad as mg
from metagrad import diagnostics, plot
from tests.support import assert_close


def drawn(draw, report, **options):
    ax = Figure().subplots()
    assert draw(report, ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def run(step):
    return diagnostics.trajectory(step, 2.0, mg.repeat(None, 4), lambda x, _: x**2)


def test_trajectory_draws_the_norms_and_marks_a_nan():
    report = run(lambda x, _: (3 * x, None))
    ax = drawn(plot.trajectory, report, label="fast")
    assert_close(ax.lines[0].get_ydata(), report.norms)
    assert legend(ax) == ["fast"]
    ax = drawn(plot.trajectory, run(lambda x, _: (jnp.log(x), None)))
    assert list(ax.lines[1].get_xdata()) == [2, 2]
    assert legend(ax) == ["first non-finite value: state"]


def test_gradient_check_draws_each_leafs_error():
    def fn(meta):
        return meta["a"] ** 2 + meta["b"] * lax.stop_gradient(meta["b"]) + jnp.sqrt(meta["c"])

    report = diagnostics.check_gradient(fn, {"a": 1.0, "b": 1.0, "c": 0.0})
    ax = drawn(plot.gradient_check, report)
    errors = [float(bar.lines[0].get_xdata()[0]) for bar in ax.containers]
    assert_close(errors, [0.0, -0.5], atol=1e-4)
    assert legend(ax) == ["right", "wrong"]


def test_smoothness_makes_its_own_axes():
    pyplot.switch_backend("agg")
    report = diagnostics.smoothness(jnp.square, 1.0)
    ax = plot.smoothness(report)
    pyplot.close(ax.figure)
    assert_close(np.asarray(ax.lines[0].get_ydata()), 1 - report.lengths / 2, 1e-5)


def test_the_wrong_report_is_named():
    with pytest.raises(TypeError, match=r"diagnostics\.trajectory"):
        plot.trajectory([1.0, 2.0])


def test_a_learning_curve_takes_the_history_of_fit_and_keeps_given_labels():
    ax = Figure().subplots()
    ax.set_ylabel("error")
    assert plot.learning_curve(mg.Info(jnp.arange(6.0), None), ax, label="run", points=3) is ax
    assert ax.lines[0].get_xydata().tolist() == [[1.5, 0.5], [3.5, 2.5], [5.5, 4.5]]
    assert (ax.get_xlabel(), ax.get_ylabel(), legend(ax)) == ("step", "error", ["run"])


def test_adaptation_draws_each_curve_from_left_to_right():
    x = np.array([[2.0], [0.0], [1.0]])
    task = mg.data.Task(support=(x[:1], x[:1]), query=(x, 3 * x))
    truth, guess, support = drawn(lambda t, ax: plot.adaptation(t, {"g": -x}, ax), task).lines
    assert truth.get_xydata().tolist() == [[0, 0], [1, 3], [2, 6]]
    assert guess.get_xydata().tolist() == [[0, 0], [1, -1], [2, -2]]
    assert support.get_xydata().tolist() == [[2, 2]]


def test_an_episode_has_a_column_per_class_and_marks_its_mistakes():
    labels = np.array([0, 0, 1, 1])
    pair = np.ones((4, 2, 2, 3)) * labels[:, None, None, None], labels
    ax = drawn(plot.episode, mg.data.Task(support=pair, query=pair), predicted=[0, 1, 1, 1])
    assert [image.get_array().max() for image in ax.images] == [0, 1] * 4
    assert [image.get_extent()[0] > 0 for image in ax.images] == [False, True] * 4
    mistakes = [i for i, text in enumerate(ax.texts) if text.get_color() == "tab:red"]
    assert mistakes == [6]  # the second query of class 0
    assert ax.texts[6].get_text() == "called 1"


BATCH = mg.data.Task(*[(np.zeros((2, 5, 1)), np.zeros((2, 5)))] * 2)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.learning_curve(np.ones((3, 2))), "one number per step"),
        (lambda: plot.adaptation(BATCH, {}), "pass one task"),
        (lambda: plot.episode(BATCH), "pass one task"),
        (lambda: plot.episode(()), r"data\.Task"),
        (lambda: plot.images(np.ones((2, 784))), r"\[count, height, width\]"),
        (lambda: plot.images(np.ones((2, 4, 4)), captions="a"), "Pass 2"),
    ],
)
def test_what_cannot_be_drawn_is_named(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
