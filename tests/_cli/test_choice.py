import json
import re
from pathlib import Path

import numpy as np
import pytest

from metagrad._cli.main import main
from tests._cli.test_pretrained import write

pytestmark = pytest.mark.usefixtures("float32", "in_scratch")


def run(command, model, *flags):
    files = ["--train", "train.jsonl", "--target", "target.jsonl", "--out", "out"]
    return main([command, "--model", model, *files, *flags])


def as_chat(row):
    from tests._finetuning.tiny import chat

    return {"messages": chat(*row["text"].rsplit(" ", 1)), "id": row["id"]}


def wrong(row):
    return row | {"text": row["text"].rsplit(" ", 1)[0] + " cat", "id": -1}


@pytest.mark.slow
def test_a_pool_is_scored_once_for_any_share(tiny_models, rows, capsys):
    pool = [*map(as_chat, [*map(wrong, rows), *rows]), {"messages": [], "id": -1}]
    write("train.jsonl", map(as_chat, rows[::3]))
    write("target.jsonl", map(as_chat, 3 * rows))
    write("pool.jsonl", pool)
    flags = [
        tiny_models["language"],
        "--optimizer",
        "sgd",
        "--rate",
        "0.01",
        "--pool",
        "pool.jsonl",
    ]
    assert run("select", *flags, "--keep", "0.25", "--temperature", "0") == 0
    assert "too small to guide a choice: with 48 rows" in capsys.readouterr().out
    kept = list(map(json.loads, Path("out/selected.jsonl").read_text().splitlines()))
    scores, metrics = (
        np.load("out/pool_scores.npy"),
        json.loads(Path("out/metrics.json").read_text()),
    )
    assert len(kept) == 8
    assert kept == [pool[16 + x["id"]] | {"score": scores[16 + x["id"]]} for x in kept]
    assert np.isnan(scores).tolist() == [False] * 32 + [True]
    assert metrics["loss_selected"] < metrics["loss_random"]

    assert run("select", *flags, "--keep", "1") == 0
    assert "Replaying" not in capsys.readouterr().err
    assert len(Path("out/selected.jsonl").read_text().splitlines()) == 32
    write("pool.jsonl", pool[1:])
    assert run("select", *flags) == run("select", *flags[:-2]) == 1
    assert re.search("(?s)other rows than --pool had.*select with --pool", capsys.readouterr().err)


@pytest.mark.slow
def test_mix_starves_a_bad_source_and_goes_on(tiny_models, rows, capsys):
    bad = [wrong(row) | {"label": r"$\bad$"} for row in rows]
    write("train.jsonl", [*rows, *bad, {"text": "", "label": "none"}])
    write("target.jsonl", 8 * rows)
    flags = tiny_models["language"], "--by", "LABEL", "--rate", "0.005", "--rounds"
    assert run("mix", *flags, "2") == run("mix", *flags, "4") == 0
    assert capsys.readouterr().err.count("Replaying") == 4
    shares = json.loads(Path("out/weights.json").read_text())
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert (len(shares), sum(shares.values())) == (3, pytest.approx(1))
    assert shares[r"$\bad$"] < 0.1
    assert metrics["loss_learned"] < metrics["loss_equal"] < metrics["loss_natural"]
    assert Path("out/mix.png").exists()


@pytest.mark.costly
@pytest.mark.parametrize(
    ("flags", "pool", "message"),
    [
        (["mix", "--by", "kind"], [], "has no column 'kind'"),
        (["mix", "--by", "site"], [], "1 distinct 'site'"),
        (["select", "--temperature", "0"], [], "is for the draw from a --pool"),
        (["select"], [], "pool.jsonl has no rows"),
        (["select"], [{"text": " ", "id": 1}], "No row of pool.jsonl has any text"),
        (["select"], [{"body": "a cat"}], "pool.jsonl has no `text`"),
        (["select"], [{"prompt": "a", "completion": "cat"}], "cannot join rows with `text`"),
        (["select"], [{"text": "a", "label": x} for x in ("tool", "pet")], "Row 1, .* 'pet'"),
    ],
)
def test_a_fault_gets_one_line_before_training(flags, pool, message, tiny_models, rows, capsys):
    write("train.jsonl", [row | {"site": "one"} for row in rows])
    write("target.jsonl", rows)
    write("pool.jsonl", pool)
    assert run(flags[0], tiny_models["encoder"], *flags[1:] or ["--pool", "pool.jsonl"]) == 1
    assert re.search(f"^error: .*{message}.*\n\\Z", capsys.readouterr().err, re.MULTILINE)
    assert not Path("out").exists()
