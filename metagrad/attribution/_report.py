"""One page on which rows taught each query, and which worked against it."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from html import escape
from importlib import resources
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from metagrad._finetuning.finetuning import Finetuning
from metagrad.attribution._check import Retraining
from metagrad.attribution._page.rows import Turn, as_html, name_of, turns_of
from metagrad.data import Texts

_SHOWN_ROWS, _SHOWN_GROUPS = 5, 20
_MOST_ROWS, _MOST_SCORES = 10_000, 10**6  # that a browser searches quickly
_SETTINGS = """
    model lora lora_alpha optimizer rate weight_decay clip warmup schedule adam_eps epochs
    batch_size steps max_length seed
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def report(
    finetuning: Finetuning | Texts | Sequence[str],
    queries: Texts | Sequence[str],
    scores: ArrayLike,
    retraining: Retraining | None = None,
    *,
    losses: tuple[ArrayLike, ArrayLike] | None = None,
    groups: Sequence[Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    note: str = "",
) -> str:
    """One HTML page, which needs no network, with each query's strongest rows and a search of all.

    Args:
        finetuning: The `Finetuning` that was attributed. For any other training, its examples as
            `Texts`, or a string for each.
        queries: The same for the measurements.
        scores: What `influence` gave: queries by rows, and perhaps by tokens.
        retraining: What `check` gave, for a plot of each query's predicted and retrained changes.
        losses: The queries' losses before training, and after it.
        groups: For each row its source, by which the scores are also added up.
        settings: To list, beside those of a `Finetuning`.
        note: A sentence for the top of the page.

    >>> "Taught this" in report(["a cat", "a dog"], ["a kitten"], [[-2.0, 0.5]])
    True
    """
    job = finetuning if isinstance(finetuning, Finetuning) else None
    texts, asked = (_as_texts(x) for x in (job.texts if job else finetuning, queries))
    by_token, shape = np.asarray(scores), (len(asked), len(texts))
    if by_token.shape[:2] != shape or (job and by_token.shape[2:] not in ((), job.shape[1:])):
        raise ValueError(
            f"`scores` has shape {by_token.shape}, but it must be {shape}, queries by rows, or "
            "have tokens as a third axis. Pass what `influence` gave for these queries."
        )
    if groups is not None and len(groups) != len(texts):
        raise ValueError(f"There are {len(groups)} `groups` for {len(texts)} rows. Give each one.")
    totals, has_label = by_token.reshape(*shape, -1).sum(-1), not job or bool(job.classes)

    def line(query: int, row: int) -> tuple[str, float, str]:
        pieces = job.tokens(row) if job and by_token.ndim == 3 else None
        turns = turns_of(texts, row, has_label=has_label)
        return name_of(texts, row), totals[query, row], as_html(turns, pieces, by_token[query, row])

    parts = [_head(job, settings, len(texts), retraining, note)]
    for query, own in enumerate(totals):
        ranked = np.argsort(own, kind="stable")
        taught = [line(query, row) for row in ranked[:_SHOWN_ROWS] if own[row] < 0]
        against = [line(query, row) for row in ranked[::-1][:_SHOWN_ROWS] if own[row] > 0]
        parts += [
            f"<section><h2>Query {escape(name_of(asked, query))}</h2>",
            f'<blockquote class="text">{as_html(turns_of(asked, query, has_label=has_label))}',
            "</blockquote>",
            "" if losses is None else _losses(*(np.ravel(x)[query] for x in losses)),
            f'<div class="sides">{_table("Taught this", taught)}',
            f"{_table('Worked against this', against)}</div>",
            "" if groups is None else _groups(groups, own),
            "" if retraining is None else _plot(retraining, query),
            "</section>",
        ]
    parts.append(_all_rows(texts, asked, totals, has_label))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Training data attribution</title><style>{_file('style.css')}</style>"
        f'<main class="metagrad">{"".join(parts)}</main></html>\n'
    )


def _as_texts(rows: Any) -> Texts:
    return rows if isinstance(rows, Texts) else Texts(rows)


def _file(name: str) -> str:
    return resources.files("metagrad.attribution._page").joinpath(name).read_text("utf-8")


def _head(job: Finetuning | None, more: Any, rows: int, retraining: Any, note: str) -> str:
    known = {name: job.settings[name] for name in _SETTINGS.split()} if job else {}
    pairs = [f"{k}: {x}" for k, x in (known | dict(more or {})).items() if x is not None]
    notes = [" · ".join(pairs), note, "" if retraining is None else str(retraining).splitlines()[0]]
    return (
        "<h1>Training data attribution</h1><p>A score is the derivative of a query's loss by a "
        'training row\'s weight. A row with a negative one <span class="taught">taught</span> the '
        'query, be it a good answer or a bad one. A positive one <span class="against">worked '
        f"against</span> it. There are {rows:,} rows, numbered from 0, and you can "
        '<a href="#rows">search them</a>. Point at a coloured token to see its score.</p>'
        + "".join(f'<p class="text">{escape(text)}</p>' for text in notes if text)
    )


def _losses(before: float, after: float) -> str:
    return f"<p>Its loss was {before:.3f} before training, and {after:.3f} after.</p>"


def _table(title: str, lines: list[tuple[str, float, str]]) -> str:
    body = "".join(
        f'<tr><td>{escape(name)}</td><td>{score:+.3g}</td><td class="text">{text}</td></tr>'
        for name, score, text in lines
    )
    head = "<tr><th>row</th><th>score</th><th>text</th></tr>" if lines else "<tr><td>none</td></tr>"
    return f"<table><caption>{title}</caption>{head}{body}</table>"


def _groups(groups: Sequence[Any], scores: np.ndarray) -> str:
    names, members = np.unique(list(map(str, groups)), return_inverse=True)
    sums, counts = np.bincount(members, scores), np.bincount(members)
    shown = sorted(np.argsort(-np.abs(sums))[:_SHOWN_GROUPS], key=sums.__getitem__)
    body = "".join(
        f"<tr><td>{escape(names[n])}</td><td>{sums[n]:+.3g}</td><td>{counts[n]:,}</td></tr>"
        for n in shown
    )
    title = "By source" + f": the strongest {len(shown)} of {len(names):,}" * (
        len(shown) < len(names)
    )
    head = "<tr><th>source</th><th>score</th><th>rows</th></tr>"
    return f'<table class="narrow"><caption>{title}</caption>{head}{body}</table>'


def _all_rows(texts: Texts, queries: Texts, scores: np.ndarray, has_label: bool) -> str:
    sizes = np.abs(scores) / (np.abs(scores).max(1, keepdims=True) + 1e-30)
    most = min(_MOST_ROWS, _MOST_SCORES // len(scores))
    kept = np.sort(np.argsort(-sizes.max(0), kind="stable")[:most]).tolist()
    rows: list[tuple[str, list[Turn]]] = [
        (name_of(texts, row), turns_of(texts, row, has_label=has_label)) for row in kept
    ]
    rounded = [[float(f"{x:.3g}") for x in own] for own in np.nan_to_num(scores[:, kept])]
    data = json.dumps({"rows": rows, "scores": rounded}).replace("<", "\\u003c")
    options = "".join(
        f"<option>Query {n}: {escape(text[:60])}</option>" for n, text in enumerate(queries.text)
    )
    title = "All rows" if len(kept) == len(texts) else f"The {len(kept):,} strongest rows"
    return (
        f'<section id="rows"><h2>{title}</h2><div class="controls">'
        f'<select aria-label="query">{options}</select><select aria-label="order"><option>taught '
        "this first</option><option>worked against this first</option><option>by row</option>"
        '</select><input type="search" placeholder="Search" aria-label="search">'
        "<button>Previous</button><span></span><button>Next</button></div>"
        "<table><thead><tr><th>row</th><th>score</th><th>text</th></tr></thead><tbody></tbody>"
        f'</table><script class="data" type="application/json">{data}</script>'
        f"<script>{_file('rows.js')}</script></section>"
    )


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
