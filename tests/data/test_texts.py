import json

import pytest

from metagrad import data
from metagrad.data import _texts

TEXT, LABEL = ["Good, and café", 'Two\n"lines"; NA', "", "007"], ["1", "0", "1", "0"]
CLEAN = 'text,label\n"Good, and café",1\n"Two\n""lines""; NA",0\n,1\n007,0\n'
LINES = "".join(
    json.dumps({"text": t, "label": int(n)}) + "\n" for t, n in zip(TEXT, LABEL, strict=True)
)
SAVED = {
    "clean.csv": CLEAN,
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "decomposed.csv": CLEAN.replace("é", "e\u0301"),
    "semicolons.csv": '\nLabel; Text ;\n1;Good, and café;\n0;"Two\n""lines""; NA";\n1\n0;007\n',
    "title.csv": '"Reviews, with text",\n\n' + CLEAN.replace(",1\n", ",1\n,\n\n"),
    "tabs.tsv": 'TEXT\tlabel\nGood, and café\t1\n"Two\n""lines""; NA"\t0\n\t1\n007\t0',
    "clean.jsonl": LINES,
    "loose.jsonl": "\ufeff"
    + LINES.replace("1}", "1.0}\r\n").replace('""', "null").replace("te", "Te"),
}


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return data.texts(folder / name)


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(name, tmp_path):
    found = read(tmp_path, name, SAVED[name])
    assert (found.text, found.label) == (TEXT, LABEL)


def test_parquet_keeps_the_other_columns(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    table = pyarrow.table({"Text": TEXT, "label": [1, 0, 1, 0], "tags": [[n] for n in range(4)]})
    parquet.write_table(table, tmp_path / "a.parquet")
    found = data.texts(tmp_path / "a.parquet")
    assert (found.text, found.label, found[3:].rows[0]["tags"]) == (TEXT, LABEL, [3])
    with pytest.raises(ValueError, match="is not Parquet"):
        read(tmp_path, "b.parquet", CLEAN)


@pytest.mark.parametrize(("name", "head"), [("a.txt", ""), ("a.csv", "text\r\n")])
def test_a_single_column_is_not_cut_at_commas(name, head, tmp_path):
    found = read(tmp_path, name, head + "One, two\r\n\r\n \r\nThree; four\u2028five")
    assert (found.text, found.label) == (["One, two", "Three; four\u2028five"], None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "review,label\nGood,1\n", "no `text` column, only 'review,label'"),
        ("a.jsonl", '{"review": "Good"}', "no `text` column, only 'review'"),
        ("a.csv", "text,label\nGood, really,1\n", "line 2 .* 3 cells, and the header 2"),
        ("a.csv", 'text,label\n"Good,1\nBad,0\n', "unexpected end of data"),
        ("a.csv", "text,Text\na,b\n", "more than one plain value"),
        ("a.jsonl", '{"text": "a"}\n["b"]', "Line 2 .* not a JSON object"),
        ("a.jsonl", '{"text": "a", "label": [1]}', "Row 0 .* for `label`"),
        ("a.jsonl", '{"text": "a \\ud83d"}', "half of a character"),
        ("a.txt", "café".encode("cp1252"), "not text in UTF-8"),
        ("a.csv", "text\n", "has no rows"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)


def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "large.txt").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match="limit of 1 GiB"):
        data.texts(tmp_path / "large.txt")
    monkeypatch.setattr(_texts, "_MOST_ROWS", 3)
    with pytest.raises(ValueError, match="limit of 3 rows"):
        read(tmp_path, "a.csv", CLEAN)
