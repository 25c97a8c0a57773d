"""Loading, on a miniature MNIST and on the real one. Downloads come from a loopback server."""

import gzip
import hashlib
import http.server
import threading
import zipfile

import numpy as np
import pytest

from metagrad import data
from metagrad.data import _mnist

rng = np.random.default_rng(0)
ARRAYS = {
    f"{part}-{kind}-ubyte": rng.integers(top, size=(count, *shape), dtype=np.uint8)
    for part, count in (("train", 5), ("t10k", 3))
    for kind, top, shape in (("images-idx3", 256, (28, 28)), ("labels-idx1", 10, ()))
}
FILES = {
    name: bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">u4").tobytes() + x.tobytes()
    for name, x in ARRAYS.items()
}
PACKED = {name: gzip.compress(content) for name, content in FILES.items()}


@pytest.fixture
def server(monkeypatch):
    """The official source of a miniature MNIST. Set `fault` to break it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        fault = None

        def do_GET(self):
            body = PACKED[self.path[1:-3]]
            body = b"<html>Sign in</html>" if self.fault == "portal" else body
            self.send_response(503 if self.fault == "busy" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

        def log_message(self, *args):
            pass

    monkeypatch.setattr(_mnist, "_COUNTS", {"train": 5, "t10k": 3})
    monkeypatch.setattr(_mnist, "_MD5", {n: hashlib.md5(c).hexdigest() for n, c in PACKED.items()})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        monkeypatch.setattr(_mnist, "_URL", f"http://127.0.0.1:{running.server_port}")
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield Handler
        running.shutdown()
        thread.join()


def assert_loads(folder):
    splits = data.mnist(folder, validation=2)
    x, y, test_x, test_y = ARRAYS.values()
    expected = (x[:3], y[:3]), (x[3:], y[3:]), (test_x, test_y)
    for actual, (pixels, labels) in zip(
        (splits.train, splits.validation, splits.test), expected, strict=True
    ):
        np.testing.assert_allclose(actual[0], pixels[..., None] / 255, rtol=1e-6)
        np.testing.assert_array_equal(actual[1], labels)


@pytest.mark.parametrize("fault", ["cut", "portal", "busy"])
def test_a_broken_download_leaves_no_cache(server, tmp_path, fault):
    server.fault = fault
    with pytest.raises(FileNotFoundError, match=r"train-images-idx3-ubyte\.gz"):
        data.mnist(tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    server.fault = None
    assert_loads(tmp_path)


def zipped(path, content):
    with zipfile.ZipFile(f"{path}.zip", "w") as archive:
        archive.writestr(path.name, content)
        archive.writestr("__MACOSX/._fork", "litter")


def in_a_folder(path, content):
    path.mkdir()
    (path / "digits.idx").write_bytes(content)


@pytest.mark.parametrize(
    "save",
    [
        lambda path, content: path.write_bytes(content),
        lambda path, content: path.with_suffix(".gz").write_bytes(gzip.compress(content)),
        lambda path, content: path.with_suffix(".gz").write_bytes(content),  # by a browser
        lambda path, content: path.with_name(path.name.replace("-idx", ".idx")).write_bytes(
            content
        ),
        zipped,
        in_a_folder,
    ],
)
def test_every_packing_loads_alike(server, tmp_path, save):
    server.fault = "busy"
    for name, content in FILES.items():
        save(tmp_path / name, content)
    assert_loads(tmp_path)


@pytest.mark.parametrize(
    "damage", [lambda c: c[:-1], lambda c: c[:-1] + b"\xff", lambda c: gzip.compress(c)[:-9]]
)
def test_a_damaged_file_is_named(server, tmp_path, damage):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(damage(content) if "t10k-labels" in name else content)
    with pytest.raises(ValueError, match="t10k-labels-idx1-ubyte is not MNIST's"):
        data.mnist(tmp_path)


def test_the_real_digits(real_data):
    if not (real_data / "mnist").is_dir():
        pytest.skip("needs mnist/ in METAGRAD_DATA")
    splits = data.mnist(real_data)
    assert splits.train[0].shape == (60_000, 28, 28, 1)
    assert splits.train[1][:5].tolist() == [5, 0, 4, 1, 9]
    assert splits.test[1][:5].tolist() == [7, 2, 1, 0, 4]
    assert np.asarray(splits.train[0]).mean() == pytest.approx(0.1307, abs=1e-4)
