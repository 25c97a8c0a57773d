import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import metagrad as mg
from metagrad._cli.main import main

pytestmark = pytest.mark.usefixtures("float32")
RELEASED = Path(__file__).parents[1] / "released" / "92319c0" / "images"


def draw(folder, classes, count, seed):
    """Each class is a coarse pattern of its own, under noise."""
    rng = np.random.default_rng(seed)
    for label, index in np.ndindex(classes, count):
        pattern = np.random.default_rng(label).integers(2, size=(4, 4, 3)).repeat(2, 0).repeat(2, 1)
        (folder / f"class {label}").mkdir(parents=True, exist_ok=True)
        pixels = 220 * pattern + rng.integers(30, size=(8, 8, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"class {label}" / f"{index}.png")
    return folder


def assert_right_alone_and_together(run, folder, classes, capsys, *flags):
    support = draw(folder / "support", classes, 2, seed=1)
    images = sorted(draw(folder / "new", classes, 2, seed=2).rglob("*.png"))
    capsys.readouterr()
    for paths in (images, images[-1:]):
        assert main(["predict", str(run), f"--support={support}", *flags, *map(str, paths)]) == 0
    *together, alone = (line.split("\t") for line in capsys.readouterr().out.splitlines())
    assert [row[:2] for row in together] == [[str(path), path.parent.name] for path in images]
    assert alone[:2] == together[-1][:2]
    assert 1 / classes < float(alone[2]) == pytest.approx(float(together[-1][2]), abs=2e-3)


def test_a_released_run(tmp_path, capsys):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    assert_right_alone_and_together(run, tmp_path, 2, capsys)
    image, support = str(tmp_path / "new" / "class 0" / "0.png"), tmp_path / "support"
    (tmp_path / "bad.png").write_text("<html>")
    for flags, words in [
        ([run, "--support", draw(tmp_path / "many", 4, 1, 0), image], "train with --ways 4"),
        ([run, "--support", support, "--size=9", image], "trained at 8"),
        ([run, "--support", support, tmp_path], "is not a file"),
        ([run, "--support", support, tmp_path / "bad.png"], "bad.png cannot be loaded"),
        ([support, "--support", support, image], "holds no run"),
        ([RELEASED.with_name("sinusoid"), "--support", support, image], "holds no classifier"),
    ]:
        assert main(["predict", *map(str, flags)]) == 1
        assert words in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "network", "classes"), [("maml++", "fc", 2), ("protonet", "conv", 4)]
)
def test_a_validated_run_keeps_its_best_state(tmp_path, capsys, method, network, classes):
    run, photos = tmp_path / "run", draw(tmp_path / "photos", 9, 2, seed=0)
    flags = ["images", str(photos), f"--out={run}", "--size=8", "--ways=3", "--tasks=2"]
    flags += ["--steps=4", "--save-every=2", "--episodes=4", f"--network={network}"]
    assert main([*flags, f"--method={method}", "--validate"]) == 0
    lines = map(json.loads, (run / "history.jsonl").read_text().splitlines())
    best = min(lines, key=lambda line: line["callback/validation_error"])["step"]
    assert json.loads((run / "metrics.json").read_text())["best_step"] == best
    assert mg.load(run, best=True)["0"]["step"] == best
    assert_right_alone_and_together(run, tmp_path, classes, capsys)
