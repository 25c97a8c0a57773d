"""Passages of text, with their labels and other columns, from files as people save them."""

import contextlib
import csv
import dataclasses
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from metagrad._checks import local_path

Row: TypeAlias = dict[str, Any]

_MOST_BYTES, _MOST_ROWS = 2**30, 10**6
_MOST_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Texts:
    """Passages. `texts` reads them from a file, and an array of row numbers picks some.

    Attributes:
        text: One passage per row. It may be empty.
        label: One label per row, or None if there is no such column.
        rows: Each row as the file has it, with all its columns. By default, the two above.

    >>> Texts(["good", "bad", "fine"], label=["yes", "no", "yes"])[[2, 0]].text
    ['fine', 'good']
    """

    text: Sequence[str]
    label: Sequence[Any] | None = None
    rows: Sequence[Row] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.text, str) or not all(isinstance(x, str) for x in self.text):
            raise TypeError("`text` must be a list of strings, with one passage in each.")
        if self.label is not None and len(self.label) != len(self):
            raise ValueError(
                f"There are {len(self)} passages but {len(self.label)} labels. Give one for each."
            )
        if not self.rows:
            labels = [{}] * len(self) if self.label is None else [{"label": x} for x in self.label]
            rows = [{"text": text, **label} for text, label in zip(self.text, labels, strict=True)]
            object.__setattr__(self, "rows", rows)

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, numbers: Any) -> Self:
        numbers = range(len(self))[numbers] if isinstance(numbers, slice) else numbers
        text, label, rows = (
            None if column is None else [column[number] for number in numbers]
            for column in (self.text, self.label, self.rows)
        )
        return type(self)(text or [], label, rows or [])


def texts(path: str | os.PathLike[str]) -> Texts:
    """Read JSON Lines, CSV or Parquet with a `text` column, or plain text with a passage per line.

    The name's ending tells which: `.jsonl`, `.ndjson` or `.json`; `.csv` or `.tsv`; `.parquet`.
    Columns are found in any letter case, and `label` is optional. A wholly blank line or row is not
    a row. One with other cells and no text is. The limits are 1 GiB and a million rows.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := pathlib.Path(folder, "a.csv")).write_text("Text;Label\\nGood, really;1\\n")
    ...     texts(path)
    Texts(text=['Good, really'], label=['1'])
    """
    path = local_path(path, "path")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check its name and folder.")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is larger than the limit of 1 GiB. Pass a sample of it.")
    read = _READERS.get(path.suffix.lower(), _plain)
    try:
        filled = (row for row in read(path) if any(map(_spelled, row.values())))
        rows = list(itertools.islice(filled, _MOST_ROWS + 1))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not text in UTF-8. Save it as JSON Lines, CSV or plain text in UTF-8, or "
            "as Parquet."
        ) from error
    if len(rows) > _MOST_ROWS:
        raise ValueError(f"{path} has more than the limit of {_MOST_ROWS:,} rows. Pass a sample.")
    if not rows:
        raise ValueError(f"{path} has no rows. Pass a file with at least one passage.")
    text, label = (_column(path, rows, name) for name in ("text", "label"))
    if text is None:
        raise _no_text(path, rows[0])
    return Texts(text, label, rows)


def _column(path: Path, rows: list[Row], name: str) -> list[str] | None:
    keys = {key for key in set().union(*rows) if _is_named(key, name)}
    cells = []
    for number, row in enumerate(rows if keys else []):
        found = [row[key] for key in keys if key in row]
        if len(found) > 1 or any(isinstance(cell, list | dict | bytes) for cell in found):
            raise ValueError(
                f"Row {number} of {path}, counting from 0, has more than one plain value for "
                f"`{name}`. Keep one column of that name, with a string or a number in each row."
            )
        cells.append(_spelled(found[0]) if found else "")
        if _SURROGATE.search(cells[-1]):
            raise ValueError(
                f"Row {number} of {path}, counting from 0, holds half of a character, as when an "
                "emoji is cut in two. Remove it."
            )
    return cells or None


def _is_named(cell: str, name: str) -> bool:
    return cell.strip().casefold() == name


def _spelled(cell: Any) -> str:
    """A cell as text that does not depend on the program that saved it."""
    if isinstance(cell, float) and (cell != cell or cell.is_integer()):
        cell = None if cell != cell else int(cell)
    lines = ("" if cell is None else str(cell)).replace("\r\n", "\n")
    return unicodedata.normalize("NFC", lines).strip()


def _no_text(path: Path, columns: Iterable[str]) -> ValueError:
    found = ", ".join(repr(name[:30]) for name in itertools.islice(columns, 8))
    return ValueError(f"{path} has no `text` column, only {found}. Name one column `text`.")


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        yield from file


def _plain(path: Path) -> Iterator[Row]:
    return ({"text": line.removesuffix("\n")} for line in _lines(path))


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(path), 1):
        row = None
        with contextlib.suppress(ValueError, RecursionError):
            row = json.loads(line.strip() or "{}")
        if not isinstance(row, dict):
            raise ValueError(
                f"Line {number} of {path} is not a JSON object. Write one on each line, as in "
                '{"text": "..."}.'
            )
        yield row


def _table(path: Path) -> Iterator[Row]:
    skipped, delimiter = _find_header(path)
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_BYTES))
    lines = itertools.islice(_lines(path), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader)
        if len({*filter(None, header)}) < len([*filter(None, header)]):
            raise csv.Error("two columns have the same name")
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
            pairs = enumerate(zip(header, [*cells, *[""] * len(header)], strict=False), 1)
            yield {name or f"column {n}": cell for n, (name, cell) in pairs if name or cell}
    except csv.Error as error:
        raise ValueError(
            f"Cannot read line {skipped + reader.line_num} of {path}: {error}. Give each column "
            "its own name, put cells in quotes, and double any quote within them."
        ) from error


def _find_header(path: Path) -> tuple[int, str]:
    """The number of lines above the one that names `text`, and what separates its cells."""
    top = list(itertools.islice(_lines(path), _MOST_TITLE_LINES + 1))
    for skipped, line in enumerate(top):
        for delimiter in _NO_DELIMITER + _DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            if any(_is_named(cell, "text") for cell in cells):
                return skipped, delimiter
    raise _no_text(path, [next(filter(None, map(str.strip, top)), "")])


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches():
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not Parquet. Save it again.") from error


_READERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json_lines),
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".parquet": _parquet,
}
