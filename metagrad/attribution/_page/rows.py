"""Show a row of text: a chat as its turns, and each token in the colour of its score."""

import itertools
from html import escape
from typing import Any, NamedTuple

import numpy as np

from metagrad.data import Texts

_TAUGHT, _AGAINST = "0,114,178", "213,94,0"  # told apart with any colour vision
_LONGEST = 4000  # characters of a turn


class Turn(NamedTuple):
    speaker: str
    text: str
    kind: str  # its classes in the style sheet


def name_of(texts: Texts, row: int) -> str:
    """Its number, and its own id if it has one."""
    ids = [x for name, x in texts.rows[row].items() if str(name).casefold() in ("id", "idx", "uid")]
    return f"{row} ({ids[0]})" if ids and str(ids[0]) != str(row) else str(row)


def turns_of(texts: Texts, row: int, *, has_label: bool = True) -> list[Turn]:
    """The parts of a row, in order."""
    roles = "messages", "prompt", "completion"
    cells = {role: x[row] for role in roles if (x := getattr(texts, role)) is not None}
    if not cells:
        cells = {"": texts.text[row]} | ({"pair": texts.text_pair[row]} if texts.text_pair else {})
        if has_label and texts.label is not None:
            cells["label"] = str(texts.label[row])
    found: list[tuple[str, Any]] = []
    for role, cell in cells.items():
        chat = [{"role": role, "content": cell}] if isinstance(cell, str) else cell
        found += [(x["role"], x.get("content") or x.get("tool_calls") or "") for x in chat]
    kinds = {"": "", "assistant": "turn answer", "completion": "turn answer"}
    return [Turn(role, _short(str(text)), kinds.get(role, "turn")) for role, text in found]


def as_html(turns: list[Turn], pieces: list[str] | None = None, scores: Any = None) -> str:
    """With the `pieces` that the model read, each is coloured where it falls in a turn."""
    bodies = [escape(turn.text) for turn in turns]
    if pieces is not None:
        whole, end = "".join(pieces), 0
        owners = np.repeat(np.arange(len(pieces)), list(map(len, pieces)))
        for number, turn in enumerate(turns):
            text = turn.text if turn.text in whole else turn.text.strip()  # as a template may
            if turn.speaker == "label" or (start := _place(whole, text, end, turn)) < 0:
                continue
            end = start + len(text)
            pairs = zip(owners[start:end], text, strict=True)
            runs = itertools.groupby(pairs, lambda pair: pair[0])
            bodies[number] = "".join(
                _token("".join(x for _, x in run), scores, owner, owner == len(pieces) - 1)
                for owner, run in runs
            )
    return "".join(
        f'<div class="{turn.kind}">'
        + f'<span class="speaker">{escape(turn.speaker)}</span>' * bool(turn.speaker)
        + f'<div dir="auto">{body}</div></div>'
        for turn, body in zip(turns, bodies, strict=True)
    )


def _place(whole: str, text: str, start: int, turn: Turn) -> int:
    """A short turn may also occur in the template's own words, which come before its speaker."""
    named = whole.find(turn.speaker, start)
    after = whole.find(text, named + len(turn.speaker)) if named >= 0 else -1
    return (
        after if after >= 0 and turn.speaker in ("user", "assistant") else whole.find(text, start)
    )


def _token(text: str, scores: np.ndarray, position: int, is_cut: bool) -> str:
    if is_cut:
        return f'<span class="faint" title="not trained on">{escape(text)}</span>'
    if not (score := scores[position]):
        return escape(text)
    colour = f"{_TAUGHT if score < 0 else _AGAINST},{0.55 * abs(score) / np.abs(scores).max():.2f}"
    return f'<span title="{score:+.3g}" style="background:rgba({colour})">{escape(text)}</span>'


def _short(text: str) -> str:
    return text[:_LONGEST] + "…" * (len(text) > _LONGEST)
