import json
import runpy
import sys

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import metagrad as mg
from metagrad import data
from metagrad._cli import classify, networks, recipes, sinusoid
from metagrad._cli.main import main
from metagrad._store import migrations

CROSS_ENTROPY = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def retrieve(*args, **kwargs):
        raise ConnectionError("no network")

    monkeypatch.setattr("pooch.retrieve", retrieve)


def metrics(out):
    return json.loads((out / "metrics.json").read_text())


@pytest.mark.slow
def test_sinusoid_learns_to_adapt_and_runs_twice(tmp_path, capsys, float32):
    flags = ["sinusoid", "--out", str(tmp_path), "--episodes", "100"]
    assert main([*flags, "--steps", "800"]) == 0
    first = metrics(tmp_path)
    assert first["mse_before"] > 4 * first["mse_after"] > 4 * first["mse_after_ci95"] > 0
    assert first["steps"] == 800
    with Image.open(tmp_path / "sinusoid.png") as image:
        assert np.asarray(image).std() > 10

    assert main([*flags, "--steps", "800"]) == 0
    assert main([*flags, "--steps", "800", "--seed", "1"]) == 1
    assert "seed was 0 and is now 1" in capsys.readouterr().err
    assert metrics(tmp_path) == first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "split"), [(["--validate"], "validation"), (["--network=conv"], "test")]
)
def test_omniglot_scores_the_right_split(tmp_path, monkeypatch, float32, flags, split):
    """Only the scored split has classes that can be told apart."""

    def fake(folder, *, validation):
        assert (folder, validation) == (tmp_path, 100 if split == "validation" else 0)
        blank = np.zeros((5, 2, 28, 28, 1), np.float32)
        distinct = blank + np.random.default_rng(0).random((5, 1, 28, 28, 1), np.float32)
        return data.Splits(blank, blank, blank).replace(**{split: distinct})

    monkeypatch.setattr(data, "omniglot", fake)
    monkeypatch.chdir(tmp_path)
    assert (
        main(["omniglot", f"--data={tmp_path}", "--steps=1", "--episodes=7", "--tasks=2", *flags])
        == 0
    )
    (out,) = (tmp_path / "runs").iterdir()
    assert metrics(out)[f"{split}_accuracy"] > 0.7
    assert metrics(out)["episodes"] == 7
    assert (out / "omniglot.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    "recipe",
    [*recipes.CLASSIFICATION.values(), *recipes.REGRESSION.values()],
    ids=lambda r: r.method,
)
def test_every_recipe_fits_its_network(recipe, float32):
    def step(key):
        if recipe in recipes.REGRESSION.values():
            method = recipes.build(recipe, networks.mlp, optax.squared_error, None)
            params, tasks = sinusoid.init(key), data.sinusoids(key, 2)
        else:
            method = recipes.build(recipe, networks.fully_connected, CROSS_ENTROPY, 2)
            params = networks.init_layers(key, [3, 3, 2])
            tasks = data.episodes(key, np.ones((2, 2, 3)), 2, ways=2)
        return method.loss(method.init(params)[0], tasks, mg.Context(0, None, None, True)).value

    assert jax.eval_shape(step, jax.random.key(0)).shape == ()


OLD = {"command": "images", "method": "reptile", "outer_rate": 0.001, "tasks": 16}


@pytest.mark.parametrize(
    ("saved", "shots", "batches"),
    [
        (OLD | {"inner_rate": 0.4, "inner_steps": 5}, 5, 1),
        (OLD | {"inner_rate": 0.3, "inner_steps": 3, "is_revised": True}, 3, 3),
    ],
)
def test_a_saved_run_keeps_the_recipe_that_it_began_with(saved, shots, batches):
    old = {"step": 1, "settings": dict(saved), "fingerprint": {"feed": []}}
    migrated = migrations.migrated("fit", old)["settings"]
    recipe = recipes.from_flags(recipes.for_classes("fc", migrated), {"method": "reptile"})
    numbers = {k: v for k, v in migrated.items() if k not in ("command", "defaults")}
    assert recipe.settings() == numbers | {"test_steps": 10}
    assert (recipe.inner_rate, recipe.inner_steps) == (saved["inner_rate"], saved["inner_steps"])
    splits = data.Splits(*[np.zeros((2, 9, 4, 4, 1))] * 3)
    problem = classify.Problem("fc", 2, 1, None, validate=False)
    experiment = classify._prepare(recipe, problem, splits, rotate=False)
    assert jax.eval_shape(experiment.sample, jax.random.key(0)).support[1].shape == (16, 2 * shots)
    assert experiment.method.batches == batches


@pytest.mark.slow
def test_a_folder_of_images(tmp_path, capsys, float32):
    for label, index in np.ndindex(4, 3):
        (folder := tmp_path / "my photos" / f"class {label}").mkdir(parents=True, exist_ok=True)
        colour = (255 * (label % 2), 255 * (label // 2), index)
        Image.new("RGB", (9 + index, 9), colour).save(folder / f"{index}.JPG")
    out = tmp_path / "out"
    flags = ["images", str(folder.parent), f"--out={out}", "--size=8", "--episodes=6", "--tasks=2"]
    flags += ["--steps=2", "--method=protonet", "--network=fc", "--outer-rate=1e-3"]

    assert main(flags) == 1
    assert "4 classes, but 5-way episodes need 10" in capsys.readouterr().err
    assert main([*flags, "--ways=2", "--shots=2"]) == 1
    assert "holds only 3" in capsys.readouterr().err
    assert not out.exists()

    flags += ["--ways=2", "--shots=2", "--queries=1"]
    assert main(flags) == 0
    assert metrics(out)["test_accuracy"] == 1
    assert (out / "images.png").stat().st_size > 10_000
    Image.new("RGB", (9, 9)).save(folder / "0.JPG")
    assert main(flags) == 1
    assert f"other images than {folder.parent} has now" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    [
        "",
        "mnist",
        "sinusoid --steps 0",
        "sinusoid --steps 1e3",
        "sinusoid --seed -1",
        "sinusoid --seed 99999999999999999999",
        "sinusoid --save-every 0",
        "sinusoid --episodes 1",
        "sinusoid --network fc",
        "omniglot --network resnet",
        "omniglot --ways 1",
        "omniglot --inner-rate nan",
        "sinusoid --method protonet",
        "images",
    ],
)
def test_bad_flags(capsys, line):
    with pytest.raises(SystemExit) as caught:
        main(line.split())
    assert caught.value.code == 2
    assert "error:" in capsys.readouterr().err


MARKS = {"sinusoid": "run.json", "attribute": "replay/replay.json", "select": "selected.jsonl"}
MARKS["something else"] = "metrics.json"


@pytest.mark.parametrize("command", ["sinusoid", "attribute", "select"])
def test_no_command_writes_among_the_files_of_another(command, tmp_path, capsys):
    flags = {"attribute": ["--queries=b"], "select": ["--target=b"]}.get(command, [])
    flags += ["--model=m", "--train=a"] * bool(flags)
    for owner in MARKS.keys() - {command}:
        (mark := tmp_path / owner / MARKS[owner]).parent.mkdir(parents=True)
        mark.touch()
        assert main([command, *flags, f"--out={tmp_path / owner}"]) == 1
        assert f"of {owner}" in capsys.readouterr().err
        assert [path for path in (tmp_path / owner).rglob("*") if path.is_file()] == [mark]


def test_missing_data_is_a_message(tmp_path, monkeypatch, capsys):
    flags = ["omniglot", "--data", str(tmp_path), "--out", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", ["metagrad", *flags])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module("metagrad", run_name="__main__")
    assert "images_background.zip" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_ctrl_c_is_a_message(monkeypatch, capsys):
    def interrupted(*args, **flags):
        raise KeyboardInterrupt

    monkeypatch.setattr(sinusoid, "regress", interrupted)
    assert main(["sinusoid"]) == 130
    assert "same command" in capsys.readouterr().err
