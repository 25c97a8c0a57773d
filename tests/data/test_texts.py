import gzip
import json

import pytest

from metagrad import data
from metagrad.data import _tables, _texts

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
    "tabs.tab": 'text\tlabel\nGood, and café\t1\n"Two\n""lines""; NA"\t0\n\t1\n007\t0',
    "joined.csv": CLEAN.replace(",1\n", ",1\n\ufefftext,label\n"),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "from_r.csv": '"","text","label"\n'
    + '"1","Good, and café",1\n"2","Two\n""lines""; NA",0\n"3","",1\n"4","007",0\n',
    "clean.jsonl": LINES,
    "lines.json": LINES,
    "scraped.jl": LINES,
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(list(map(json.loads, LINES.splitlines())), indent=2),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXT)), "label": dict(enumerate(LABEL))}),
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
        ("a.csv", "review,label\nGood,1\n", "no `text`, .* column, only 'review', 'label'"),
        ("a.jsonl", '{"review": "Good"}', "only 'review'. .*--columns"),
        ("a.csv", "text,label\nGood, really,1\n", "line 2 .* 3 cells, and the header 2"),
        ("a.csv", 'text,label\n"Good,1\nBad,0\n', "unexpected end of data"),
        ("a.csv", "text,Text\na,b\n", "more than one plain value"),
        ("a.jsonl", '{"text": "a"}\n["b"]', "Line 2 .* not a JSON object"),
        ("a.jsonl", '{"text": ["a"]}', "Row 0 .* for `text`"),
        ("a.json", '["a"]', "Item 0 .* not a JSON object"),
        ("a.jsonl", '{"text": "a", "completion": "b"}', "has `text`, `completion`, but a row is"),
        ("a.jsonl", '{"prompt": "a"}', "has `prompt`, but a row is"),
        ("a.jsonl", '{"messages": [{"from": "human", "value": "a"}]}', "row 0.* is not a chat"),
        ("a.csv", "messages\n[]\n", "row 0.* is not a chat"),
        ("a.csv", "id,kind\n1,image\n2,text\n3,sound\n", "only 'id', 'kind'"),
        ("a.jsonl", '{"prompt": "a", "messages": []}', "--columns messages=messages"),
        ("rows", LINES, "begins with JSON"),
        ("a.csv.txt", CLEAN, "begins with a table's header"),
        ("a.txt", "{\\rtf1\\ansi a}", "is RTF"),
        ("a.txt", "plain".encode("utf-16-le"), "as UTF-16 does"),
        ("a.xlsx", b"PK", "is a .xlsx file"),
        ("a.txt.gz", gzip.compress(b"a" * 99, mtime=0)[:-9], "not a whole gzip"),
        ("a.tsv", 'text\tlabel\n"Never\t1\nof 27"\t0\n', "a stray quote joins"),
        ("a.csv", "text\na\ntext\nb\n", "repeats the header"),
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
    monkeypatch.setattr(_tables, "MOST_BYTES", 100)
    with pytest.raises(ValueError, match="larger than the limit"):
        read(tmp_path, "a.txt.gz", gzip.compress(b"a" * 999))


def test_indentation_and_a_prompts_last_space_are_kept(tmp_path):
    assert read(tmp_path, "a.csv", 'text\n"  a"\n b \n').text == ["  a", " b"]
    found = read(tmp_path, "a.jsonl", '{"prompt": "Q: ", "completion": " A\\n"}')
    assert (found.prompt, found.completion, found[[0, 0]].text) == (
        ["Q: "],
        [" A\n"],
        ["Q:  A\n"] * 2,
    )


def test_columns_give_a_files_own_names_their_roles(tmp_path):
    (path := tmp_path / "a.csv").write_text("Question,answer,text,kind\nWhy?,So.,Why? So.,x\n")
    found = data.texts(path, {"prompt": "question", "completion": "answer"})
    assert (found.prompt, found.completion, found.rows[0]["kind"]) == (["Why?"], ["So."], "x")
    found = data.texts(path, {"text_pair": "answer", "label": "kind"})
    assert (found.text, found.text_pair, found.label) == (["Why? So."], ["So."], ["x"])
    assert data.texts(path, {"prompt": "text", "completion": "kind"}).text == ["Why? So.x"]
    for columns, message in [
        ({"label": "y"}, "no column 'y'"),
        ({"y": "text"}, "'y' is not a role"),
    ]:
        with pytest.raises(ValueError, match=message):
            data.texts(path, columns)


def test_what_datasets_saves_is_read(tmp_path):
    datasets = pytest.importorskip("datasets")
    from pyarrow import feather

    chats = [[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "name": "c"}]]
    rows = datasets.Dataset.from_dict({"messages": 3 * chats, "id": [0, 1, 2]})
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "all", num_shards={"train": 2})
    feather.write_feather(rows.data.table, tmp_path / "a.arrow")
    for path in tmp_path / "all" / "train", tmp_path / "a.arrow":
        found = data.texts(path)
        assert (found.messages, [row["id"] for row in found.rows]) == (3 * chats, [0, 1, 2])
    with pytest.raises(ValueError, match=r"holds the splits \['train'\]"):
        data.texts(tmp_path / "all")


def test_a_turn_may_come_in_parts(tmp_path):
    turn = {"role": "user", "content": [{"type": "text", "text": x} for x in "ab"]}
    assert read(tmp_path, "a.jsonl", json.dumps({"messages": [turn]})).text == ["user: ab"]


def test_a_folder_of_parts_is_one_table(tmp_path):
    for name in "part-1.csv", "part-0.csv", "_SUCCESS":
        (tmp_path / name).write_text(f"text,label\n{name},1\n")
    assert data.texts(tmp_path).text == ["part-0.csv", "part-1.csv"]


def test_real_files_load_as_they_are(real_data):
    if not (real_data / "gsm8k").is_dir():
        pytest.skip("needs gsm8k/ and banking77/")
    columns = {"prompt": "question", "completion": "answer"}
    assert len(data.texts(real_data / "gsm8k" / "test.jsonl.gz", columns)) == 1319
    found = data.texts(real_data / "banking77" / "test.csv", {"label": "category"})
    assert (len(found), len(set(found.label))) == (3080, 77)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_batches_are_the_rows_of_a_file_of_any_size(name, tmp_path, monkeypatch):
    lines = {"a.jsonl": ['{"text": "one"}', '{"id": 1}', '{"text": "six"}'], "a.csv": ["text,id"]}
    lines["a.csv"] += ["one,", ",1", "six,"]
    (path := tmp_path / name).write_text("\n".join(lines[name]))
    monkeypatch.setattr("metagrad.data._tables.MOST_BYTES", 18)
    first, second, third = data.text_batches(path, size=1)
    assert (first + second + third).text == ["one", "", "six"]
    with pytest.raises(ValueError, match="larger than the limit"):
        data.texts(path)


def test_a_batch_names_a_faulty_row_by_its_place_in_the_file(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n' * 3 + '{"text": ["a"]}')
    with pytest.raises(ValueError, match="Row 3 of"):
        list(data.text_batches(path, size=2))
