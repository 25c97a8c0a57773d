"""The rows of a file or a folder of text, as dicts. The name's ending tells the format."""

import contextlib
import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]

MOST_BYTES = 2**30
_MOST_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_BOM = "\ufeff"
_OTHER_PROGRAMS = ".xlsx .xls .ods .numbers .doc .docx .rtf .pdf .zip .tar .bz2 .xz .zst"
_SAVE_AGAIN = "Save it as JSON Lines, CSV or plain text in UTF-8, or as Parquet."


def rows_of(path: Path, names: Collection[str], *, is_streamed: bool = False) -> Iterator[Row]:
    """Each row. A table's header is the first line that has one of `names`.

    If it `is_streamed`, the limit is for what must be in memory at once: a line, or a JSON array.
    """
    files = _parts(path) if path.is_dir() else [path]
    if not files[0].is_file():
        raise FileNotFoundError(f"There is no file {files[0]}. Check its name and folder.")
    if not is_streamed and sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise _too_large(path)
    for file in files:
        if (ending := _ending(file)) in _OTHER_PROGRAMS.split():
            raise ValueError(f"{file} is a {ending} file, which is not read. {_SAVE_AGAIN}")
        try:
            yield from _READERS.get(ending, _plain)(file, names, is_streamed)
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not text in UTF-8. {_SAVE_AGAIN}") from error
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise ValueError(f"{file} is not a whole gzip file. Copy it again.") from error


def is_named(cell: str, name: str) -> bool:
    """Whether a header's cell is this name, in any letter case."""
    return cell.strip().casefold() == name.strip().casefold()


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parts(folder: Path) -> list[Path]:
    """The files of a folder that `datasets` or Spark saved."""
    if (splits := folder / "dataset_dict.json").is_file():
        names = json.loads(splits.read_bytes())["splits"]
        raise ValueError(f"{folder} holds the splits {names}. Pass one, as in {folder / names[0]}.")
    if (state := folder / "state.json").is_file():
        return [folder / x["filename"] for x in json.loads(state.read_bytes())["_data_files"]]
    if parts := sorted(folder.glob("part-*")):
        return parts
    raise ValueError(f"{folder} is a folder that `datasets` did not save. Pass a file in it.")


def _too_large(path: Path) -> ValueError:
    return ValueError(f"{path} is larger than the limit of 1 GiB. Pass a sample of it.")


def _lines(path: Path, is_streamed: bool = False) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8") as file:
        room = MOST_BYTES
        while line := file.readline(room + 1):
            if (room := room - len(line)) < 0:
                raise _too_large(path)
            room = MOST_BYTES if is_streamed else room
            if "\0" in line:
                raise ValueError(f"{path} holds zero bytes, as UTF-16 does. {_SAVE_AGAIN}")
            yield line.removeprefix(_BOM)  # on any line, since files may have been joined


def _json(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _plain(path: Path, names: Collection[str], is_streamed: bool) -> Iterator[Row]:
    first = next(filter(None, map(str.strip, _lines(path))), "")
    if first.startswith("{\\rtf"):
        raise ValueError(f"{path} is RTF, as TextEdit and WordPad save it. {_SAVE_AGAIN}")
    is_json = isinstance(_json(first), dict) or re.match(r'\[\s*(\{|$)|\{\s*("|$)', first)
    cells = [cell.strip('" ') for cell in re.split(f"[{_DELIMITERS}]", first)]
    is_table = len(cells) > 1 and any(is_named(x, name) for x in cells for name in names)
    if is_json or is_table:
        kind, ending = ("JSON", ".json") if is_json else ("a table's header", ".csv")
        raise ValueError(
            f"{path} begins with {kind}, but its name says that each line is a passage. End the "
            f"name in {ending}, or if the lines are passages, put them in a `text` column."
        )
    return ({"text": line.removesuffix("\n")} for line in _lines(path, is_streamed))


def _json_lines(path: Path, names: Collection[str], is_streamed: bool) -> Iterator[Row]:
    for number, line in enumerate(_lines(path, is_streamed), 1):
        if not isinstance(row := _json(line.strip() or "{}"), dict):
            raise ValueError(
                f"Line {number} of {path} is not a JSON object. Write one on each line, as in "
                '{"text": "..."}, or all in one array in a file whose name ends in .json.'
            )
        yield row


def _json_document(path: Path, names: Collection[str], is_streamed: bool) -> Iterator[Row]:
    found = _json("".join(_lines(path)))
    if isinstance(found, dict) and found and all(isinstance(x, dict) for x in found.values()):
        index = dict.fromkeys(itertools.chain(*found.values()))  # by columns, as pandas saves it
        found = [{name: column.get(key) for name, column in found.items()} for key in index]
    if found is None:
        yield from _json_lines(path, names, is_streamed)
        return
    for number, row in enumerate(found if isinstance(found, list) else [found]):
        if not isinstance(row, dict):
            raise ValueError(
                f"Item {number} of {path}, counting from 0, is not a JSON object. Write each as "
                'in {"text": "..."}.'
            )
        yield row


def _table(path: Path, names: Collection[str], is_streamed: bool) -> Iterator[Row]:
    skipped, delimiter, line = _find_header(path, names)
    csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
    lines = itertools.islice(_lines(path, is_streamed), skipped, None)
    options: Any = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
    reader = csv.reader(lines, strict=True, **options)
    try:
        header = next(reader)
        if len({*filter(None, header)}) < len([*filter(None, header)]):
            raise csv.Error("two columns have the same name")
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header)}")
            if delimiter == "\t" and _joins_rows(cells, len(header)):
                raise csv.Error("a stray quote joins several rows into one")
            if cells == header and len(header) == 1:
                raise csv.Error("it repeats the header, as when two files are joined")
            pairs = enumerate(zip(header, [*cells, *[""] * len(header)], strict=False), 1)
            if cells not in (header, ["```"]):  # as when files are joined, or pasted from Markdown
                yield {name or f"column {n}": cell for n, (name, cell) in pairs if name or cell}
    except csv.Error as error:
        raise ValueError(
            f"Cannot read line {skipped + reader.line_num} of {path}: {error}. Give each column "
            "its own name, put cells in quotes, and double any quote within them. In R, use "
            "`write.csv`; in Spark, set `escape` to a quote."
        ) from error


def _joins_rows(cells: list[str], columns: int) -> bool:
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and columns > 1 and all(x.count("\t") == columns - 1 for x in lines)


def _find_header(path: Path, names: Collection[str]) -> tuple[int, str, str]:
    """The number of lines above the header, what separates its cells, and the header."""
    top = list(itertools.islice(_lines(path, is_streamed=True), _MOST_TITLE_LINES + 1))

    def cells(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))

    for skipped, line in enumerate(top):
        for delimiter in _NO_DELIMITER + _DELIMITERS:
            found, above = cells(line, delimiter), cells(top[skipped - 1], delimiter)
            # Beneath a line that is as full, this one is a row that happens to hold a name.
            is_row = skipped and len(found) > 1 and len([*filter(None, above)]) == len(found)
            if not is_row and any(is_named(cell, name) for cell in found for name in names):
                return skipped, delimiter, line
    skipped, line = next(((n, x) for n, x in enumerate(top) if x.strip()), (0, ""))
    if not line:
        raise ValueError(f"{path} has no rows. Pass a file with at least one passage.")
    return skipped, max(_DELIMITERS, key=line.count), line


def _columnar(path: Path, names: Collection[str], is_streamed: bool) -> Iterator[Row]:
    import pyarrow
    from pyarrow import ipc, parquet

    kind = "Parquet" if _ending(path) == ".parquet" else "Arrow"
    try:
        with pyarrow.memory_map(str(path)) as source:
            if kind == "Parquet":
                batches = parquet.ParquetFile(source).iter_batches()
            elif source.read_at(6, 0) == b"ARROW1":
                batches = ipc.open_file(source).read_all().to_batches()
            else:
                batches = ipc.open_stream(source)
            for batch in batches:
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is damaged, or is not {kind}. Save it again.") from error


_READERS = {
    ".json": _json_document,
    **dict.fromkeys((".jl", ".jsonl", ".ndjson"), _json_lines),
    **dict.fromkeys((".csv", ".tab", ".tsv"), _table),
    **dict.fromkeys((".arrow", ".feather", ".parquet"), _columnar),
}
