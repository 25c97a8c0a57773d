"""Results as Markdown tables and plots."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers.contest import PEERS, Result

SIDES = ("metagrad", "hand-tuned", "JAX by hand", *PEERS, "training alone")
VARIANTS = ("metagrad, mixed_mode=False", "metagrad, checkpoints=32")
_COLOURS = {side: f"C{index}" for index, side in enumerate((*SIDES, *VARIANTS))}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(name: str, results: list[Result], matmul_rate: float) -> str:
    """One row per side, with ratios to the first."""
    lines = [
        f"| {name} | ms | range | ratio | compile, s | MB | matmul rate | gradient differs by |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for result in results:
        cells = [
            result.side + f" ({result.remark})" * bool(result.remark),
            _number(1e3 * result.median),
            f"{_number(1e3 * min(result.seconds))} to {_number(1e3 * max(result.seconds))}",
            f"{result.median / results[0].median:.2f}",
            "" if result.compile_seconds is None else f"{result.compile_seconds:.2f}",
            _number(result.memory_bytes / 1e6),
            f"{result.flops / result.median / matmul_rate:.0%}",
            f"{result.disagreement:.0e}" if result.disagreement else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def plot_workloads(results: dict[str, list[Result]], path: Path) -> None:
    """Each side's time, as a multiple of metagrad's."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    bars = {}
    for position, rows in enumerate(results.values()):
        shown = [row for row in rows if row.side in SIDES[:-1]]
        for index, row in enumerate(shown):
            x, ratio = position + 0.14 * (index - (len(shown) - 1) / 2), row.median / rows[0].median
            bars[row.side] = axes.bar(x, ratio, 0.13, color=_COLOURS[row.side])
            axes.bar_label(bars[row.side], [f"{ratio:.{int(ratio < 9.95)}f}"], fontsize=6)
    axes.set_xticks(range(len(results)), list(results))
    axes.set(yscale="log", ylabel="time of a meta-gradient / metagrad's")
    axes.set_ylim(bottom=0.5)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(bars.values(), bars, ncols=len(bars), frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)


def plot_lengths(results: dict[int, list[Result]], path: Path) -> None:
    """Time per step and memory against the length of the unroll."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    for side, colour in _COLOURS.items():
        points = [(n, row) for n, rows in results.items() for row in rows if row.side == side]
        if points:
            steps = [n for n, _ in points]
            time_axes.plot(steps, [1e3 * row.median / n for n, row in points], "o-", color=colour)
            megabytes = [row.memory_bytes / 1e6 for _, row in points]
            memory_axes.plot(steps, megabytes, "o-", color=colour, label=side)
    for axes, label in ((time_axes, "ms per step"), (memory_axes, "memory, MB")):
        axes.set(xscale="log", xlabel="steps in the unroll", ylabel=label)
        axes.xaxis.set_major_formatter("{x:,.0f}")
    time_axes.set_ylim(bottom=0)
    memory_axes.set_yscale("log")
    memory_axes.yaxis.set_major_formatter("{x:,g}")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
