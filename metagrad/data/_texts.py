"""Passages, prompts with completions, and chats, with their labels and other columns."""

import dataclasses
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from metagrad._checks import local_path, whole_number
from metagrad.data._tables import Row, is_named, rows_of

Chat: TypeAlias = Sequence[Mapping[str, Any]]

_MOST_ROWS = 10**6
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# The roles that make up a row, in each of its forms.
_FORMS = ("text",), ("prompt", "completion"), ("messages",)
_ROLES = "text", "text_pair", "label", "prompt", "completion", "messages"
_SPEAKERS = "system", "developer", "user", "assistant", "tool"


@dataclasses.dataclass(frozen=True)
class Texts:
    """Rows of text. `texts` reads them from a file, row numbers pick some, and `+` joins two.

    Give `text`, or `prompt` with `completion`, or `messages`, each with one entry per row.

    Attributes:
        text: Passages, which may be empty. For the other two forms, each row spelled for reading.
        label: For a classifier: a class, a number to predict, or a list of classes.
        rows: Each row as the file has it, with all its columns. By default, the roles given.
        text_pair: A second passage, for a classifier of pairs.
        prompt: What a language model reads, as a string or a chat.
        completion: What it learns to answer, in the same form.
        messages: Chats, which are lists of dicts with a `role` and a `content`.

    >>> Texts(["good", "bad", "fine"], label=["yes", "no", "yes"])[[2, 0]].text
    ['fine', 'good']
    >>> Texts(messages=[[{"role": "user", "content": "Hello"}]]).text
    ['user: Hello']
    """

    text: Sequence[str] = ()
    label: Sequence[Any] | None = None
    rows: Sequence[Row] = dataclasses.field(default=(), repr=False)
    _: dataclasses.KW_ONLY
    text_pair: Sequence[str] | None = dataclasses.field(default=None, repr=False)
    prompt: Sequence[str | Chat] | None = dataclasses.field(default=None, repr=False)
    completion: Sequence[str | Chat] | None = dataclasses.field(default=None, repr=False)
    messages: Sequence[Chat] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        given = {role: x for role in _ROLES if (x := getattr(self, role)) is not None}
        if not len(self.text) and given.keys() & {"prompt", "completion", "messages"}:
            del given["text"]
        _require_one_form(list(given), "These texts have")
        for role, column in given.items():
            _require_column(role, column)
        if len({*map(len, given.values())}) > 1:
            counts = " but ".join(f"{len(x)} of `{role}`" for role, x in given.items())
            raise ValueError(f"There are {counts}. Give one of each for every row.")
        rows = [dict(zip(given, cells, strict=True)) for cells in zip(*given.values(), strict=True)]
        if "text" not in given:
            object.__setattr__(self, "text", list(map(_for_reading, rows)))
        if not self.rows:
            object.__setattr__(self, "rows", rows)

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, numbers: Any) -> Self:
        numbers = range(len(self))[numbers] if isinstance(numbers, slice) else list(numbers)
        picked: Any = {name: [x[n] for n in numbers] for name, x in self._columns().items()}
        return type(self)(**picked)

    def __add__(self, other: Self) -> Self:
        own, more = self._columns(), other._columns()
        if own.keys() - {"label"} != more.keys() - {"label"}:
            first, second = (", ".join(f"`{x}`" for x in list(y)[:-1]) for y in (own, more))
            raise ValueError(
                f"Rows with {second} cannot join rows with {first}. Give both one form."
            )
        joined: Any = {
            name: [*own.get(name, [""] * len(self)), *more.get(name, [""] * len(other))]
            for name in own | more
        }
        return type(self)(**joined)

    def _columns(self) -> dict[str, Any]:
        is_spelled = self.prompt is not None or self.messages is not None
        columns = {name: getattr(self, name) for name in (*_ROLES[is_spelled:], "rows")}
        return {name: column for name, column in columns.items() if column is not None}


def _require_one_form(roles: Sequence[str], subject: str) -> None:
    found = tuple(role for role in roles if any(role in form for form in _FORMS))
    if found not in _FORMS or ("text_pair" in roles and found != ("text",)):
        example = "messages=messages" if "messages" in roles else "prompt=text completion=answer"
        raise ValueError(
            f"{subject} {', '.join(f'`{x}`' for x in roles)}, but a row is `text`, or `prompt` "
            "with `completion`, or `messages`. Say which columns to read as what, as in "
            f"`--columns {example}`, or `columns=` in Python."
        )


def _require_column(role: str, column: Any) -> None:
    if isinstance(column, str):
        raise TypeError(f"`{role}` must be a list, with an entry for each row.")
    for number, cell in enumerate(column if role != "label" else ()):
        if isinstance(cell, str) and (role != "messages" or not cell):
            continue
        if role.startswith("text"):
            raise TypeError(f"`{role}` must be a list of strings, with one passage in each.")
        if not (isinstance(cell, list | tuple) and all(map(_is_message, cell))):
            raise ValueError(
                f"In row {number}, counting from 0, `{role}` is not a chat. Make it a list of "
                '{"role": ..., "content": "..."}, whose roles are ' + f"{', '.join(_SPEAKERS)}."
            )


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or message.get("role") not in _SPEAKERS:
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))


def _for_reading(row: Row) -> str:
    parts = [row[role] for role in ("prompt", "completion", "messages") if role in row]
    if all(isinstance(part, str) for part in parts):
        return "".join(parts)
    if any(part and isinstance(part, str) for part in parts):
        raise ValueError("A row has a string beside a chat. Give both in the same form.")
    return "\n".join(f"{x['role']}: {x.get('content') or ''}" for x in itertools.chain(*parts))


def texts(path: str | os.PathLike[str], columns: Mapping[str, str] | None = None) -> Texts:
    """Read JSON, CSV, Parquet, Arrow, a folder from `datasets`, or a passage per line.

    The name's ending tells which, and `.gz` may follow it. A column that is named as one of the
    fields of `Texts`, in any letter case, has that role. A wholly blank line or row is not a row.
    One with other cells and no text is. The limits are 1 GiB and a million rows.

    Args:
        path: The file or folder.
        columns: From a role to the file's own name for it, as in `{"prompt": "question"}`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "a.csv")).write_text("Text;Stars\\nGood, really;4\\n")
    ...     texts(path, {"label": "stars"})
    Texts(text=['Good, really'], label=['4'])
    """
    path, chosen = local_path(path, "path"), dict(columns or {})
    rows = list(itertools.islice(_filled_rows(path, chosen, False), _MOST_ROWS + 1))
    if len(rows) > _MOST_ROWS:
        raise ValueError(f"{path} has more than the limit of {_MOST_ROWS:,} rows. Pass a sample.")
    return _of_rows(path, rows, chosen, {})


def text_batches(
    path: str | os.PathLike[str], columns: Mapping[str, str] | None = None, *, size: int = 10_000
) -> Iterator[Texts]:
    """What `texts` gives, `size` rows at a time, from a file of any size.

    Only a name that ends in `.json` is read whole, and keeps its limit.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "a.txt")).write_text("one\\ntwo\\nthree\\n")
    ...     [part.text for part in text_batches(path, size=2)]
    [['one', 'two'], ['three']]
    """
    path, chosen, present = local_path(path, "path"), dict(columns or {}), dict[str, None]()
    rows = _filled_rows(path, chosen, True)
    for begin in itertools.count(0, whole_number(size, "size", least=1)):
        if not (part := list(itertools.islice(rows, size))) and begin:
            return
        try:
            found = _of_rows(path, part, chosen, present)
        except ValueError as error:
            in_file = re.sub(r"(?<=[Rr]ow )\d+", lambda x: str(begin + int(x[0])), str(error))  # noqa: B023
            raise ValueError(in_file) from None
        yield found


def _filled_rows(path: Path, chosen: dict[str, str], is_streamed: bool) -> Iterator[Row]:
    if unknown := chosen.keys() - _ROLES:
        raise ValueError(f"{min(unknown)!r} is not a role. The roles are {', '.join(_ROLES)}.")
    names = _names(chosen)
    headings = [names[role] for form in _FORMS for role in form if role in names]
    rows = rows_of(path, headings, is_streamed=is_streamed)
    return (row for row in rows if not all(map(_is_blank, row.values())))


def _of_rows(path: Path, rows: list[Row], chosen: dict[str, str], seen: dict[str, None]) -> Texts:
    """`seen` has the columns of earlier rows, and gains those of these."""
    if not rows:
        raise ValueError(f"{path} has no rows. Pass a file with at least one passage.")
    seen |= dict.fromkeys(itertools.chain(*rows))
    names, present = _names(chosen), list(seen)
    keys = {role: [key for key in present if is_named(key, name)] for role, name in names.items()}
    found = {role: _column(path, rows, role, own) for role, own in keys.items() if own}
    missing = [chosen[role] for role in chosen if role not in found]
    if missing or not found.keys() - {"label"}:
        wanted = f"column {missing[0]!r}" if missing else "`text`, `prompt` or `messages` column"
        raise ValueError(
            f"{path} has no {wanted}, only {', '.join(repr(x[:30]) for x in present[:8])}. Say "
            "which to read as what, as in `--columns text=review`, or `columns=` in Python."
        )
    _require_one_form(list(found), f"{path} has")
    try:
        return Texts(rows=rows, **found)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _names(chosen: dict[str, str]) -> dict[str, str]:
    """Each role's column. To name one form's column is to leave the other forms out."""
    others = [form for form in _FORMS if chosen.keys().isdisjoint(form)]
    unused = {*itertools.chain(*others)} if len(others) < len(_FORMS) else set()
    unused |= {role for role in _ROLES for name in chosen.values() if is_named(name, role)}
    return {x: chosen.get(x, x) for x in _ROLES if x in chosen or x not in unused}


def _column(path: Path, rows: list[Row], role: str, keys: list[str]) -> list[Any]:
    cells = []
    for number, row in enumerate(rows):
        found = [row[key] for key in keys if key in row] or [None]
        nests = isinstance(found[0], list) and role.startswith("text")
        if len(found) > 1 or nests or isinstance(found[0], dict | bytes):
            raise ValueError(
                f"Row {number} of {path}, counting from 0, has more than one plain value for "
                f"`{role}`. Keep one column of that name, with a string or a number in each row."
            )
        try:
            cells.append(_cell(found[0], role))
        except UnicodeError:
            raise ValueError(
                f"Row {number} of {path}, counting from 0, holds half of a character, as when an "
                "emoji is cut in two. Remove it."
            ) from None
    return cells


def _cell(cell: Any, role: str) -> Any:
    """A prompt keeps the space at its end, and code its indentation."""
    if isinstance(cell, list):
        return [_cell(x, role) if role == "label" else _message(x) for x in cell]
    text = _spelled(cell)
    return text.strip() if role == "label" else text.rstrip() if role.startswith("text") else text


def _message(message: Any) -> Any:
    """Without the nulls that Arrow gives for the fields of other messages."""
    if not isinstance(message, dict):
        return message
    parts = message.get("content")  # as multimodal models have it
    if isinstance(parts, list) and all(isinstance(x, dict) and x.get("text") for x in parts):
        message = message | {"content": "".join(str(x["text"]) for x in parts)}
    return {
        k: _spelled(x) if isinstance(x, str) else x for k, x in message.items() if x is not None
    }


def _is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def _spelled(cell: Any) -> str:
    """A cell as text that does not depend on the program that saved it."""
    if isinstance(cell, float) and (cell != cell or cell.is_integer()):
        cell = None if cell != cell else int(cell)
    text = ("" if cell is None else str(cell)).replace("\r\n", "\n")
    if _SURROGATE.search(text):
        raise UnicodeError
    return unicodedata.normalize("NFC", text)
