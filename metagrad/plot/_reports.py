"""Figures of what `diagnostics`, `tune` and `attribution.mixture` found."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from metagrad._drivers.tune.driver import Tuned
from metagrad.diagnostics import GradientCheck, Smoothness, Trajectory
from metagrad.plot._axes import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"right": "tab:green", "inconclusive": "tab:orange", "wrong": "tab:red"}


def trajectory(report: Trajectory, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """The meta-gradient's norm at each step, and where it stops being finite.

    Draw several reports on the same axes, each with a `label`, to compare them.

    >>> import metagrad as mg
    >>> from matplotlib.figure import Figure
    >>> step, loss = lambda x, _: (2 * x, None), lambda x, _: x
    >>> report = mg.diagnostics.trajectory(step, 1.0, mg.repeat(None, 9), loss)
    >>> trajectory(report, Figure().subplots()).get_yscale()
    'log'
    """
    ax = _axes(ax, report, Trajectory, "diagnostics.trajectory")
    shown = np.where(np.isfinite(report.norms) & (report.norms > 0), report.norms, np.nan)
    (line,) = ax.plot(shown, label=label)
    if found := report.nonfinite:
        name = f"first non-finite {found.kind}: {found.leaf}"
        ax.axvline(max(found.step, 0), color=line.get_color(), linestyle=":", label=name)
    if np.isfinite(shown).any():
        ax.set_yscale("log")
    ax.set(xlabel="inner step", ylabel="meta-gradient norm")
    ax.update_datalim([(0, 1), (len(shown) - 1, 1)], updatey=False)
    ax.autoscale_view()
    if label or found:
        ax.legend()
    return ax


def smoothness(report: Smoothness, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """Actual over predicted change against the step's length. A ring marks the real step.

    >>> import metagrad as mg
    >>> from matplotlib.figure import Figure
    >>> report = mg.diagnostics.smoothness(lambda x: x**2, 1.0)
    >>> smoothness(report, Figure().subplots()).get_xlabel()
    'step length'
    """
    ax = _axes(ax, report, Smoothness, "diagnostics.smoothness")
    if not ax.patches:
        ax.axhspan(0.5, 1.5, color="0.9", zorder=0)
    low, high = -1.0, 2.5  # ratios beyond these are drawn at the edge
    (line,) = ax.plot(report.lengths, report.ratios.clip(low, high), ".-", label=label)
    real = np.clip(report.ratio, low, high)
    ax.plot(report.step_length, real, "o", color=line.get_color(), fillstyle="none", markersize=11)
    ax.set(xscale="log", xlabel="step length", ylabel="actual / predicted change")
    ax.set_ylim(low - 0.1, high + 0.1)
    if label:
        ax.legend()
    return ax


def gradient_check(report: GradientCheck, ax: Axes | None = None) -> Axes:
    """The error along each direction, with its error bar, relative to the leaf's largest slope.

    >>> import metagrad as mg
    >>> from matplotlib.figure import Figure
    >>> report = mg.diagnostics.check_gradient(lambda meta: meta["lr"] ** 2, {"lr": 1.0})
    >>> gradient_check(report, Figure().subplots()).get_yticklabels()[0].get_text()
    'meta/lr'
    """
    ax = _axes(ax, report, GradientCheck, "diagnostics.check_gradient")
    leaves = list(dict.fromkeys(row.leaf for row in report.directions))
    for place, leaf in enumerate(leaves):
        rows = [row for row in report.directions if row.leaf == leaf]
        sizes = np.array([(row.claimed, row.measured, row.uncertainty) for row in rows])
        scale = np.abs(sizes[np.isfinite(sizes)]).max(initial=0) or 1.0
        for number, row in enumerate(rows):
            height = place + 0.5 * (number - (len(rows) - 1) / 2) / len(rows)
            gap, bar = (row.claimed - row.measured) / scale, row.uncertainty / scale
            colour = _COLOURS[row.verdict]
            if np.isfinite(gap):
                ax.errorbar(gap, height, xerr=bar, fmt="o", markersize=4, color=colour)
            else:
                ax.text(0, height, " not finite", color=colour, verticalalignment="center")
    for verdict in dict.fromkeys(row.verdict for row in report.directions):
        ax.plot([], [], "o", color=_COLOURS[verdict], label=verdict)
    ax.axvline(0, color="0.6", linewidth=1, zorder=0)
    ax.set_yticks(range(len(leaves)), leaves)
    ax.set(xlabel="relative error of the gradient", ylim=(len(leaves) - 0.5, -0.5))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def tuning(result: Tuned, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """Each run's value, and the best so far. A cross at the top is a run far worse, or not finite.

    >>> import metagrad as mg
    >>> from matplotlib.figure import Figure
    >>> result = mg.tune(lambda x: (x - 3) ** 2, 1.0, progress=False)
    >>> tuning(result, Figure().subplots()).get_xlabel()
    'run'
    """
    ax = _axes(ax, result, Tuned, "tune")
    values = np.array([run.value for run in result.history])
    values[~np.isfinite(values)] = np.nan
    runs, best = np.arange(1, len(values) + 1), np.fmin.accumulate(values)
    top = max(np.nanmax(best), np.nanmedian(values))
    is_shown = values <= 2 * top - result.value
    (line,) = ax.step(runs, best, where="post", label=label)
    ax.plot(runs[is_shown], values[is_shown], "o", color=line.get_color(), markersize=4)
    far, edge = runs[~is_shown], ax.get_xaxis_transform()
    ax.plot(far, np.ones(len(far)), "x", color=line.get_color(), transform=edge, clip_on=False)
    ax.set(xlabel="run", ylabel="value", xlim=(0.5, max(ax.get_xlim()[1], len(runs) + 0.5)))
    ax.locator_params("x", integer=True)
    if label:
        ax.legend()
    return ax


def mixture(report: Any, ax: Axes | None = None) -> Axes:
    """The ten largest shares of an `attribution.Mixture` over the rounds. A line marks the best.

    >>> from matplotlib.figure import Figure
    >>> from metagrad.attribution import Mixture
    >>> found = Mixture({"a": 0.7, "b": 0.3}, np.array([[0.5, 0.5], [0.7, 0.3]]), np.array([2, 1]))
    >>> [text.get_text() for text in mixture(found, Figure().subplots()).get_legend().get_texts()]
    ['a: 70.0%', 'b: 30.0%']
    """
    if not hasattr(report, "shares"):
        raise TypeError(f"`report` is a {type(report).__name__}. Pass what `mixture` returns.")
    ax, names = given_or_new(ax), list(report.shares)
    rounds, shares = np.arange(len(report.history)) + 1, np.array([*report.shares.values()])
    largest = np.argsort(-shares, kind="stable")[:10]
    lines = ax.plot(rounds, report.history[:, largest], marker=".")
    ax.axvline(1 + int(np.argmin(report.measured)), color="grey", linestyle=":")
    labels = [f"{str(names[n])[:40]}: {shares[n]:.1%}" for n in largest]
    for text in ax.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
        text.set_parse_math(False)  # a source's name is the user's own text
    ax.set(xlabel="round", ylabel="share of training", ylim=(0, None))
    ax.locator_params("x", integer=True)
    return ax


def _axes(ax: Axes | None, report: object, kind: type, maker: str) -> Axes:
    if not isinstance(report, kind):
        raise TypeError(
            f"`report` is a {type(report).__name__}, but it must be a {kind.__name__}. "
            f"Pass what `{maker}` returns."
        )
    return given_or_new(ax)
