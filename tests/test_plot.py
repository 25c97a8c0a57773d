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
