import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from metagrad import data
from metagrad._cli.main import main
from tests._cli.test_predict import assert_right_alone_and_together, draw
from tests.support import assert_close

hf = pytest.importorskip("transformers", reason="needs the `torch` extra")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32", "in_scratch")]

SIZES = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.3}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
MODELS = {
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**VISION)), lambda m, x: m(x).pooler_output),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**VISION)),
        lambda m, x: m.vit(x).last_hidden_state[:, 0],
    ),
    "resnet": (
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])),
        lambda m, x: m(x).pooler_output.flatten(1),
    ),
    "clip": (
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=SIZES, vision_config=VISION)),
        lambda m, x: m.visual_projection(m.vision_model(x).pooler_output),
    ),
}


def saved(name="dinov2", seed=0):
    import torch

    torch.manual_seed(seed)
    model, processor = MODELS[name][0](), hf.ViTImageProcessorPil(size={"height": 8, "width": 8})
    model.save_pretrained("model"), processor.save_pretrained("model")
    return model.eval(), processor


@pytest.mark.parametrize("name", MODELS)
def test_the_features_are_the_models_own_and_are_computed_once(name, monkeypatch):
    (model, processor), folder = saved(name), draw(Path("photos"), 2, 2, 0)
    Image.open(first := folder / "class 0" / "0.png").resize((30, 9)).save(first)
    pictures = [Image.open(path).convert("RGB") for path in sorted(folder.rglob("*.png"))]
    expected = MODELS[name][1](model, processor(pictures, return_tensors="pt")["pixel_values"])
    classes = data.images(folder, backbone=data.Backbone("model", cache="cache"))
    assert_close(classes.examples, expected.detach().numpy(), 1e-4, 1e-5)

    (cache,) = Path("cache").iterdir()
    cache.write_bytes(b"\xff" * 20 + cache.read_bytes()[20:-1])
    again, calls = data.Backbone("model", cache="cache"), []
    compute = again._features
    monkeypatch.setattr(again, "_features", lambda x: calls.append(x) or compute(x))
    assert_close(data.images(folder, backbone=again).examples, classes.examples, 1e-6, 1e-6)
    assert_close(data.image(first, classes, backbone=again), classes.examples[0], 1e-6, 1e-6)
    assert len(calls) == 2


def test_predict_needs_no_run(tmp_path, capsys):
    saved()
    assert_right_alone_and_together("--backbone=model", tmp_path, 3, capsys)


@pytest.mark.parametrize(("rate", "kept"), [("0.03", "trained"), ("1e-12", "frozen")])
def test_images_keeps_the_better_on_validation_classes(rate, kept, tmp_path, capsys):
    saved()
    rng = np.random.default_rng(0)
    for path in draw(Path("photos"), 30, 6, 0).rglob("*.png"):  # a tint that tells nothing
        tinted = np.asarray(Image.open(path)) // 2 + rng.integers(128, size=3)
        Image.fromarray(tinted.astype(np.uint8)).save(path)
    command = ["images", "photos", "--backbone=model", "--steps=100", "--episodes=200", "--out=run"]
    assert main([*command, "--method=protonet", f"--outer-rate={rate}"]) == 0
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["kept"], metrics["test_accuracy"]) == (kept, metrics[f"test_{kept}_accuracy"])
    assert (metrics["test_accuracy"] > metrics["test_frozen_accuracy"]) == (kept == "trained")
    assert_right_alone_and_together("run", tmp_path, 2, capsys)
    saved(seed=1)
    assert main(command) == main(["predict", "run", "--support=support", "new/class 0/0.png"]) == 1
    assert "no longer the model" in capsys.readouterr().err


def test_what_is_no_backbone_is_refused(tiny_models, capsys):
    from safetensors import torch as files

    saved()
    weights = files.load_file("model/model.safetensors")
    del weights["layernorm.bias"]
    files.save_file(weights, "model/model.safetensors")
    for flags, words in [
        (["--backbone=model"], "lacks layernorm.bias"),
        ([f"--backbone={tiny_models['language']}"], "as a backbone"),
        (["--backbone=model", "--size=9"], "--size has no meaning"),
        (["--backbone=model", "--method=maml"], "--method is ridge or protonet"),
    ]:
        assert main(["images", str(draw(Path("photos"), 2, 2, 0)), *flags]) == 1
        assert words in capsys.readouterr().err
