"""A page of the rows that help and harm each query the most."""

import base64
import io
from html import escape

import numpy as np
from jax.typing import ArrayLike

from metagrad._finetuning.finetuning import Finetuning
from metagrad.attribution._check import Retraining
from metagrad.data import Texts

_SHOWN_ROWS, _SHOWN_TAIL = 5, 200
_HELPS, _HARMS = "0,114,178", "213,94,0"  # told apart with any colour vision
_STYLE = f"""
.metagrad {{ font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: auto; padding: 0 1em;
  color: #222; background: #fff }}
.metagrad section {{ border-top: 1px solid #bbb; margin-top: 2em }}
.metagrad .sides {{ display: flex; flex-wrap: wrap; gap: 0 2em; align-items: flex-start }}
.metagrad table {{ flex: 1 1 24em; border-collapse: collapse }}
.metagrad caption {{ text-align: left; font-weight: 600; padding: .4em }}
.metagrad th, .metagrad td {{ padding: .3em .4em; text-align: left; vertical-align: top;
  border-top: 1px solid #eee }}
.metagrad td:nth-child(2) {{ white-space: nowrap }}
.metagrad .text {{ white-space: pre-wrap; overflow-wrap: anywhere }}
.metagrad blockquote {{ margin: 0 0 1em; padding: .5em 1em; background: #f3f3f3 }}
.metagrad .faint {{ color: #767676 }}
.metagrad img {{ width: 24em; max-width: 100% }}
.metagrad .helps {{ background: rgba({_HELPS},.4) }}
.metagrad .harms {{ background: rgba({_HARMS},.4) }}
"""


def report(
    finetuning: Finetuning, queries: Texts, scores: ArrayLike, retraining: Retraining | None = None
) -> str:
    """One HTML page, which needs no network, with the most helpful and harmful rows per query.

    Args:
        finetuning: The training that was attributed.
        queries: The texts whose losses were.
        scores: What `influence` gave for `finetuning.shape`: queries by rows by tokens.
        retraining: What `check` gave, for a plot of each query's predicted and retrained changes.

    >>> scores = influence(job.train, job.loss, job.shape, queries=rows)  # doctest: +SKIP
    >>> Path("report.html").write_text(report(job, queries, scores), "utf-8")  # doctest: +SKIP
    """
    scores, shape = np.asarray(scores), (len(queries), *finetuning.shape)
    if scores.shape != shape:
        raise ValueError(
            f"`scores` has shape {scores.shape}, but it must be {shape}: queries by rows by "
            "tokens. Pass `finetuning.shape` to `influence` as its `examples`."
        )
    sections = []
    for number, own in enumerate(scores):
        label = _label(finetuning, queries, number)
        sections += [
            f"<section><h2>Query {number}</h2>",
            f'<blockquote class="text" dir="auto">{escape(queries.text[number])}{label}',
            "</blockquote>",
            f'<div class="sides">{_tables(finetuning, own)}</div>',
            "" if retraining is None else _plot(retraining, number),
            "</section>",
        ]
    checked = "" if retraining is None else f"<p>{escape(str(retraining).splitlines()[0])}</p>"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>Training data attribution</title><style>{_STYLE}</style><main class="metagrad">'
        "<h1>Training data attribution</h1><p>A score is the derivative of a query's loss by a "
        'training row\'s weight. A negative one <span class="helps">helps</span>, and a positive '
        'one <span class="harms">harms</span>. The scores of a row\'s tokens add up to its own: '
        f"point at one to see it. There are {shape[1]:,} rows, numbered from 0.</p>{checked}"
        f"{''.join(sections)}</main></html>\n"
    )


def _label(finetuning: Finetuning, texts: Texts, row: int) -> str:
    if not finetuning.classes or texts.label is None:
        return ""
    return f' <span class="faint">[{escape(str(texts.label[row]))}]</span>'


def _tables(finetuning: Finetuning, scores: np.ndarray) -> str:
    totals = scores.sum(1)
    ranked = np.argsort(totals, kind="stable")
    sides = {
        "Most helpful": [row for row in ranked[:_SHOWN_ROWS] if totals[row] < 0],
        "Most harmful": [row for row in ranked[::-1][:_SHOWN_ROWS] if totals[row] > 0],
    }
    tables = []
    for title, rows in sides.items():
        lines = [
            f"<tr><td>{row}</td><td>{totals[row]:+.3g}</td>"
            f'<td class="text" dir="auto">{_coloured(finetuning.tokens(row), scores[row])}'
            f"{_label(finetuning, finetuning.texts, row)}</td></tr>"
            for row in rows
        ]
        head = "<tr><th>row</th><th>score</th><th>text</th></tr>" if rows else "<tr><td>none</tr>"
        tables.append(f"<table><caption>{title}</caption>{head}{''.join(lines)}</table>")
    return "".join(tables)


def _coloured(pieces: list[str], scores: np.ndarray) -> str:
    *tokens, rest = pieces
    spans = [
        f'<span title="{score:+.3g}" style="background:rgba({_HELPS if score < 0 else _HARMS},'
        f'{0.55 * abs(score) / np.abs(scores).max():.2f})">{escape(token)}</span>'
        for token, score in zip(tokens, scores, strict=False)
    ]
    tail = rest[:_SHOWN_TAIL] + "…" * (len(rest) > _SHOWN_TAIL)
    return f'{"".join(spans)}<span class="faint" title="cut off">{escape(tail)}</span>'


def _plot(retraining: Retraining, query: int) -> str:
    from matplotlib.figure import Figure

    predicted, actual = (np.atleast_2d(x)[query] for x in (retraining.predicted, retraining.actual))
    title = f"Rank correlation {retraining.rank_correlations[query]:.3f}"
    figure, image = Figure(figsize=(4, 3), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    axes.axline((predicted.mean(),) * 2, slope=1, color="0.7", linewidth=1)
    axes.scatter(predicted, actual, s=18, color="#0072b2", zorder=2)
    axes.set(xlabel="predicted change in the loss", ylabel="change on retraining", title=title)
    axes.locator_params(nbins=4)
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<p><img alt="Predicted against retrained. {title}" src="{source}"></p>'
