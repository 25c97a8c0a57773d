"""Loading, on a miniature Omniglot and on the real one. Downloads come from a loopback server."""

import functools
import hashlib
import http.server
import shutil
import threading
import zipfile

import jax
import numpy as np
import pytest
from PIL import Image

from metagrad import data
from metagrad.data import _omniglot

SETS = {"images_background": 3, "images_evaluation": 2}
DRAWING = "images_evaluation/Ålphabet one/character01/0001_03.png"


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def served(tmp_path_factory, monkeypatch):
    """The folder that stands in for the official source. It starts empty."""
    folder = tmp_path_factory.mktemp("served")
    handler = functools.partial(QuietHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        monkeypatch.setattr(_omniglot, "_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()
        thread.join()


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("originals"), np.random.default_rng(0)
    for name, count in SETS.items():
        for character, drawing in np.ndindex(count, 20):
            path = folder / name / f"Ålphabet one/character{character:02}"
            path.mkdir(parents=True, exist_ok=True)
            paper = np.kron(rng.random((15, 15)) > 0.1, np.ones((7, 7), bool))
            Image.fromarray(paper).save(path / f"{character:04}_{drawing:02}.png")
    return folder


@pytest.fixture
def unpacked(originals, tmp_path, monkeypatch):
    monkeypatch.setattr(_omniglot, "_CHARACTERS", SETS)
    monkeypatch.setattr(_omniglot, "_NON_TEST_CHARACTERS", 3)
    return shutil.copytree(originals, tmp_path / "unpacked")


def load(folder):
    return np.concatenate(jax.tree.leaves(data.omniglot(folder, validation=1)))


def pack(source, target):
    target.mkdir(parents=True, exist_ok=True)
    for name in SETS:
        with zipfile.ZipFile(target / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted((source / name).rglob("*"), reverse=True):
                archive.write(path, path.relative_to(source))
            archive.writestr(f"__MACOSX/{name}/._drawing.png", "a resource fork")
    return target


def test_pixels_are_pillows_lanczos_with_ink_as_one(unpacked):
    ink = 1 - np.asarray(Image.open(unpacked / DRAWING), np.float32)
    expected = np.asarray(Image.fromarray(ink).resize((28, 28), Image.Resampling.LANCZOS))
    errors = np.abs(load(unpacked)[:, 3, :, :, 0] - expected.clip(0, 1)).max(axis=(1, 2))
    assert (errors < 1e-5).sum() == 1


def test_validation_comes_out_of_training_only(unpacked):
    whole, split = (data.omniglot(unpacked, size=7, validation=count) for count in (0, 2))
    assert [len(part) for part in jax.tree.leaves(split)] == [1, 2, 2]
    np.testing.assert_array_equal(whole.test, split.test)
    np.testing.assert_array_equal(whole.train, np.concatenate([split.train, split.validation]))


def test_every_packing_loads_alike_and_nothing_is_written(unpacked, tmp_path, monkeypatch):
    expected = load(unpacked)
    zipped = pack(unpacked, tmp_path / "data" / "omniglot")
    (unpacked / DRAWING).rename((unpacked / DRAWING).with_suffix(".PNG"))
    (unpacked / DRAWING).with_name("._0001_03.png").write_text("a resource fork")
    shutil.copytree(unpacked / "images_background", tmp_path / "twice" / "images_background" / "x")
    shutil.copy(zipped / "images_evaluation.zip", tmp_path / "twice")
    monkeypatch.setenv("METAGRAD_DATA", str(zipped.parent))
    before = sorted(tmp_path.rglob("*"))
    for folder in (unpacked, zipped, str(zipped.parent), tmp_path / "twice", None):
        np.testing.assert_array_equal(load(folder), expected)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "0001_03.png is not an Omniglot"),
        (lambda path: Image.new("1", (28, 28)).save(path), "0001_03.png.*28x28"),
        (lambda path: Image.new("1", (105, 105)).save(path), "0001_03.png.*dark strokes"),
        (lambda path: path.unlink(), "character01 has 19 drawings"),
        (lambda path: shutil.rmtree(path.parent), "holds 1 characters.*has 2"),
    ],
)
def test_supplied_files_are_checked_by_contents(unpacked, tmp_path, damage, message):
    damage(unpacked / DRAWING)
    for folder in (unpacked, pack(unpacked, tmp_path / "zipped")):
        with pytest.raises(ValueError, match=message):
            load(folder)


def test_a_broken_archive_is_named_and_kept(unpacked, tmp_path):
    archive = pack(unpacked, tmp_path / "zipped") / "images_background.zip"
    archive.write_bytes(cut := archive.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"images_background\.zip is not a whole zip"):
        load(archive.parent)
    assert archive.read_bytes() == cut


def test_a_download_is_kept_only_with_the_right_md5(unpacked, served, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    pack(unpacked, served)
    with pytest.raises(FileNotFoundError, match="MD5"):
        load(cache)
    assert not list((cache / "omniglot").iterdir())
    md5s = {name: hashlib.md5((served / f"{name}.zip").read_bytes()).hexdigest() for name in SETS}
    monkeypatch.setattr(_omniglot, "_MD5", md5s)
    np.testing.assert_array_equal(load(cache), load(unpacked))
    (served / "images_background.zip").unlink()
    np.testing.assert_array_equal(load(cache), load(unpacked))


def test_a_failed_download_says_which_files_go_where(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        load(tmp_path)
    for part in (tmp_path / "omniglot", *(f"{name}.zip" for name in SETS), "METAGRAD_DATA"):
        assert str(part) in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"size": 106}, ValueError, "size"),
        ({"validation": 1200}, ValueError, "none of the 1200"),
        ({"validation": 0.1}, TypeError, "validation"),
        ({"folder": 28}, TypeError, "must be a path"),
        ({"folder": __file__}, ValueError, "is a file"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        data.omniglot(**arguments)


@pytest.mark.costly
def test_real_splits_share_no_drawing_even_when_turned(real_data):
    splits = jax.device_get(jax.tree.leaves(data.omniglot(real_data)))
    assert [part.shape for part in splits] == [(n, 20, 28, 28, 1) for n in (1100, 100, 423)]
    images = np.concatenate(splits)
    assert (images.dtype, images.min(), images.max()) == (np.float32, 0, 1)
    assert 0.05 < images.mean() < 0.12
    turned = {np.rot90(image, turns).tobytes() for image in images[:, 0] for turns in range(4)}
    assert len(turned) == 4 * 1623
