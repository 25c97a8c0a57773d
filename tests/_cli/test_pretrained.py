import json
import re
from pathlib import Path

import numpy as np
import pytest

from metagrad._cli.main import main
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("float32", "in_scratch")

MARKUP = "<script>alert(1)</script> & the cat runs"


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(command, model, *flags):
    other = "--queries" if command == "attribute" else "--target"
    files = ["--train", "train.jsonl", other, "other.jsonl", "--out", "out"]
    return main([command, "--model", model, *files, *flags])


@pytest.mark.slow
def test_attribute_scores_each_row_and_resumes(tiny_models, rows, capsys):
    write("train.jsonl", [{"text": "", "id": -1}, *rows, {"text": MARKUP}])
    write("other.jsonl", [{"text": MARKUP}, {"text": "a mop cuts"}, {"text": "", "id": 1}])
    flags = "--rate", "0.01", "--max-length", "8", "--check", "8"
    assert run("attribute", tiny_models["language"], *flags) == 0
    said, scores = capsys.readouterr().err, np.load("out/scores.npy")
    assert re.search(r"Expect about \d+ minutes and [\d.]+ GB of memory, and up to [\d.]+ GB", said)
    assert "1 training rows are empty. Cut to 8 tokens: 1 training rows, and 1 rows" in said
    assert scores.shape == (3, 18)
    assert scores[:2].argmin(1).tolist() == [17, 16]
    assert not scores[:, 0].any()
    assert not scores[2].any()
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["rank_correlation"] == np.mean(metrics["rank_correlations"][:2]) > 0.8
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script>alert|https?:", page)
    assert page.count("<img") == 3

    assert run("attribute", tiny_models["language"], *flags) == 0
    assert "Replaying" not in capsys.readouterr().err
    assert run("attribute", tiny_models["language"], "--rate", "0.02", *flags[2:]) == 1
    assert "--rate was 0.01 and is now 0.02" in capsys.readouterr().err
    write("train.jsonl", rows)
    assert run("attribute", tiny_models["language"], *flags) == 1
    assert "train.jsonl has other rows than --train had" in capsys.readouterr().err
    assert (np.load("out/scores.npy") == scores).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_kept_run_answers_new_queries_on_chats(tiny_models, rows, capsys, monkeypatch):
    import peft
    import torch

    from tests._finetuning.tiny import chat

    rows = [
        {"talk": chat(*x["text"].rsplit(" ", 1)), "kind": x["label"], "scores": 7} for x in rows
    ]
    write("train.jsonl", rows)
    flags = ["--columns", "messages=talk", "--by", "kind", "--lora", "2", "--lora-alpha", "4"]
    flags += ["--optimizer", "adamw", "--adam-eps", "0.01", "--rate", "0.02", "--clip", "9"]

    def scores(numbers, *more):
        write("other.jsonl", [{"messages": rows[n]["talk"]} for n in numbers])
        assert run("attribute", tiny_models["language"], *flags, *more) == 0
        return np.load("out/scores.npy"), capsys.readouterr()

    first, said = scores([0, 9])
    assert re.search(r"scores predict a real change.*\n.*\n.*kept takes \d+ MB", said.out)
    assert_close(np.load("out/token_scores.npy").sum(-1), first)
    lines = list(map(json.loads, Path("out/scores.jsonl").read_text().splitlines()))
    assert [{k: line[k] for k in rows[0]} for line in lines] == rows
    assert_close(np.array([line["metagrad_scores"] for line in lines]), first.T)
    tools = json.loads(Path("out/sources.json").read_text())["tool"]
    assert_close(
        np.array([tools["rows"], *tools["scores"]]), np.array([8, *first[:, 8:].sum(1)]), 1e-5
    )
    ids = torch.tensor([[2, 2, 6, 0, 3, 4, 0]])
    model = peft.AutoPeftModelForCausalLM.from_pretrained("out/model")
    loss = model(ids, labels=ids.where(torch.arange(7) > 4, -100)).loss.item()
    assert lines[0]["loss_before"] > lines[0]["loss_after"] == pytest.approx(loss, rel=1e-4)

    monkeypatch.setattr("metagrad._drivers.replay.programs.Programs.advance", None)
    second, said = scores([3, 9, 0])
    assert "2 of 3 answers are in" in said.err
    assert "Retraining" not in said.err
    assert "for the first queries of this run" in said.out
    assert (second[:0:-1] == first).all()
    assert_close(scores([3, 9, 0], "--mean")[0], second.mean(0, keepdims=True), 1e-3, 1e-5)


@pytest.mark.slow
def test_a_rough_training_is_called_so(tiny_models, rows, capsys):
    write("train.jsonl", rows)
    write("other.jsonl", rows[:2])
    Path("out/model").mkdir(parents=True)
    for earlier in "scores.npy", "model/adapter_config.json":
        Path("out", earlier).touch()
    assert run("attribute", tiny_models["language"], "--rate", "10") == 0
    assert not Path("out/model/adapter_config.json").exists()
    assert re.search("do NOT predict .* Lower --rate to 2.5", capsys.readouterr().out)
    assert "do NOT predict" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_select_drops_wrong_labels_and_keeps_the_other_columns(tiny_models, rows):
    flipped = [row | {"label": "tool", "id": -1} for row in rows[:4]]
    write("train.jsonl", [*flipped, {"text": "", "id": -2}, *rows])
    write("other.jsonl", rows)
    assert run("select", tiny_models["encoder"], "--keep", "0.7", "--rate", "0.02") == 0
    kept = [json.loads(line) for line in Path("out/selected.jsonl").read_text().splitlines()]
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert len(kept) == 14
    assert all(row in rows for row in kept)
    assert metrics["loss_selected"] < min(metrics["loss_all"], metrics["loss_random"])


@pytest.mark.slow
def test_select_may_keep_all(tiny_models, rows):
    write("train.jsonl", rows)
    write("other.jsonl", rows[:4])
    assert run("select", tiny_models["language"], "--keep", "1", "--epochs", "1") == 0
    assert Path("out/selected.jsonl").read_text() == Path("train.jsonl").read_text()
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["loss_selected"] == metrics["loss_all"] != metrics["loss_before"]


@pytest.mark.parametrize(
    ("model", "train", "other", "message"),
    [
        ("no such/folder/here", {}, {}, "Cannot load a model from the name"),
        (".", {}, {}, "Cannot load a model from the folder"),
        ("encoder", {"label": None}, {}, r"train\.jsonl: Row 0, .* has text but no label"),
        ("encoder", {"label": "Tool"}, {}, r"train\.jsonl: The labels 'Tool' and 'tool' differ"),
        ("encoder", {}, {"label": "Tool"}, r"other\.jsonl: Row 0, .* 'Tool', which is not one of"),
        ("language", {}, {"text": " "}, r"other\.jsonl: No row has any text"),
    ],
)
@pytest.mark.costly
def test_a_fault_gets_one_line_before_training(
    model, train, other, message, tiny_models, rows, capsys
):
    write("train.jsonl", [rows[0] | train, *rows])
    write("other.jsonl", [rows[0] | other])
    assert run("attribute", tiny_models.get(model, model)) == 1
    assert re.search(f"^error: .*{message}.*\n\\Z", capsys.readouterr().err, re.MULTILINE)
    assert not Path("out").exists()


def test_no_code_from_a_models_folder_is_run(rows, capsys):
    Path("model").mkdir()
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    Path("model/config.json").write_text(json.dumps(config))
    Path("model/own.py").write_text("open('ran', 'w').close()")
    write("train.jsonl", rows)
    write("other.jsonl", rows)
    assert run("attribute", "model") == 1
    assert "needs no code of its own" in capsys.readouterr().err
    assert not Path("ran").exists()
