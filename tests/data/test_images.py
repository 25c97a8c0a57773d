import gzip
import shutil
import struct
import tarfile
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from metagrad import data
from metagrad.data import _archives, _images, _pixels

NAMES = ("crème brûlée", "猫")
PIXELS = np.random.default_rng(0).integers(256, size=(2, 3, 4, 4), dtype=np.uint8)


@pytest.fixture
def folder(tmp_path):
    for label, index in np.ndindex(2, 3):
        (tmp_path / "photos" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[label, index]).save(
            tmp_path / "photos" / NAMES[label] / f"a {index}.png"
        )
    return tmp_path / "photos"


def each_image(change):
    def apply(folder):
        for path in list(folder.rglob("*.png")):
            change(path)
        return folder

    return apply


def resave(change, suffix=".png", **options):
    def apply(path):
        with Image.open(path) as image:
            changed = change(image.copy())
        path.unlink()
        changed.save(path.with_suffix(suffix), **options)

    return each_image(apply)


def gzipped(path):
    path.with_suffix(".png.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def littered(folder):
    for name in (
        ".DS_Store",
        "README.txt",
        "猫/Thumbs.db",
        "猫/._a 0.png",
        "__MACOSX/猫/a.png",
        ".git/a.png",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("litter")
    (folder / "empty").mkdir()
    return folder


def decomposed(folder):
    (folder / NAMES[0]).rename(folder / unicodedata.normalize("NFD", NAMES[0]))
    return folder


def looped(folder):
    (folder / "猫" / "back").symlink_to(folder)
    return folder


def archived(kind):
    return lambda folder: shutil.make_archive(folder, kind, littered(folder).parent, folder.name)


def zipped_by_an_old_tool(folder):
    """UTF-8 names with no flag that says so, and backslashes."""

    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(), 0

    with zipfile.ZipFile(folder.parent / "PHOTOS.ZIP", "w") as archive:
        for path in sorted(folder.rglob("*.png"), reverse=True):
            archive.writestr(Unflagged(f"{path.parent.name}\\{path.name}"), path.read_bytes())
    return folder.parent / "PHOTOS.ZIP"


def turned_by_a_camera():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return resave(lambda image: image.transpose(Image.Transpose.ROTATE_90), exif=exif)


def ink_on_nothing(image):
    ink = Image.new("RGBA", image.size, "black")
    ink.putalpha(image.point(lambda value: 255 - value))
    return ink


def deep(bits, dtype=np.uint16):
    return lambda image: Image.fromarray((np.asarray(image) / 255 * (2**bits - 1)).astype(dtype))


def in_12_bits(path, mode, kind):
    """Pillow cannot write this."""
    with Image.open(path) as image:
        values = (np.asarray(image.convert(mode)) / 255 * 4095).astype(">u2")
    values[..., 1] |= 0xFFFF * (mode == "LA")
    chunks = [
        b"IHDR" + struct.pack(">2I5B", 4, 4, 16, kind, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def a_tar_that_ends_in_a_zip(folder):
    np.savez(folder.parent / "notes.npz", np.zeros(3))
    with tarfile.open(folder.parent / "photos.tar", "w") as archive:
        archive.add(folder, "photos")
        archive.add(folder.parent / "notes.npz", "photos/notes.npz")
    return folder.parent / "photos.tar"


FORMS = {
    "clean": lambda folder: folder,
    "wrapped": lambda folder: folder.parent,
    "littered": littered,
    "decomposed names": decomposed,
    "a link in a circle": looped,
    "gzipped": each_image(gzipped),
    "upper case": resave(lambda image: image, ".PNG"),
    "bmp": resave(lambda image: image, ".BMP"),
    "rgb": resave(lambda image: image.convert("RGB")),
    "rgba": resave(lambda image: image.convert("RGBA")),
    "palette": resave(lambda image: image.convert("P")),
    "cmyk": resave(lambda image: image.convert("CMYK"), ".tif"),
    "16 bits": resave(lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257)),
    "10 bits": resave(deep(10)),
    "12 bits": resave(deep(12), ".tif"),
    "12-bit colour": each_image(lambda path: in_12_bits(path, "RGB", 2)),
    "12 bits and alpha": each_image(lambda path: in_12_bits(path, "LA", 4)),
    "int32": resave(deep(8, np.int32), ".tif"),
    "int32 of 16 bits": resave(deep(16, np.int32), ".tif"),
    "a large profile": resave(lambda image: image, icc_profile=bytes(2**21)),
    "a tar that ends in a zip": a_tar_that_ends_in_a_zip,
    "transparent": resave(ink_on_nothing),
    "turned": turned_by_a_camera(),
    "old zip": zipped_by_an_old_tool,
    **{kind: archived(kind) for kind in ("zip", "tar", "gztar", "xztar")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_loads_alike(folder, form):
    source = FORMS[form](folder)
    for channels in (1, 3):
        classes = data.images(source, size=4, channels=channels)
        assert (classes.names, classes.counts) == (NAMES, (3, 3))
        expected = np.repeat(PIXELS.reshape(6, 4, 4, 1), channels, -1) / 255
        np.testing.assert_allclose(classes.examples, expected, atol=1e-6)


def test_another_size_is_cropped_to_its_centre_and_scaled(folder):
    wide = Image.new("RGB", (600, 100), "blue")
    wide.paste("red", (150, 0, 450, 100))
    wide.save(folder / "猫" / "z.JPEG", quality=100)
    classes = data.images(folder, size=4)
    assert classes.counts == (3, 4)
    np.testing.assert_allclose(
        classes.examples[-1], np.broadcast_to([1, 0, 0], (4, 4, 3)), atol=0.02
    )


def test_a_dark_image_stays_darker_than_the_others(folder):
    Image.fromarray(np.full((4, 4), 200, np.uint16)).save(resave(deep(12))(folder) / "猫" / "z.png")
    np.testing.assert_allclose(data.images(folder, size=4).examples[-1], 200 / 4095, atol=1 / 255)


def test_a_corrupt_xz_archive_is_named(folder):
    (folder / "z.bin").write_bytes(np.random.default_rng(0).bytes(2**16))
    content = (path := folder.parent / archived("xztar")(folder)).read_bytes()
    path.write_bytes(content[:40_000] + bytes(9) + content[40_009:])
    with pytest.raises(ValueError, match="is not a whole"):
        data.images(path)


def test_nested_folders_need_a_depth(folder):
    shutil.copytree(folder, folder.parent / "scans")
    with pytest.raises(ValueError, match=r"class is unclear.*`depth`"):
        data.images(folder.parent)
    assert data.images(folder.parent, depth=1).names == ("photos", "scans")
    assert data.images(folder.parent, depth=2).names[-1] == "scans/猫"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("猫/bad.jpg", lambda png: b"<html>", "猫/bad.jpg cannot be loaded: it is no image"),
        ("猫/cut.png", lambda png: png[:50], "猫/cut.png cannot be loaded"),
        ("猫/none.png", lambda png: b"", "猫/none.png cannot be loaded"),
        ("猫/phone.HEIC", lambda png: b"", "phone.HEIC cannot be read.*Convert"),
        ("loose.png", lambda png: png, "loose.png is not in a class's folder"),
    ],
)
@pytest.mark.parametrize("form", ["clean", "zip", "gztar"])
def test_a_bad_file_is_named(folder, form, name, content, words):
    (folder / name).write_bytes(content((folder / "猫" / "a 0.png").read_bytes()))
    with pytest.raises(ValueError, match=words):
        data.images(FORMS[form](folder))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_a_cut_archive_is_named(folder, kind):
    path = folder.parent / archived(kind)(folder)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 1024 * 512 or 200])
    with pytest.raises(ValueError, match=f"{path.name} is not a whole"):
        data.images(path)


@pytest.mark.parametrize(
    ("module", "limit", "words"),
    [
        (_pixels, "MOST_PIXELS", r"\.png cannot be loaded: it has 4x4 pixels, past the limit"),
        (_pixels, "MOST_FILE_BYTES", r"\.png cannot be loaded: it is past the limit"),
        (_images, "MOST_LOADED_BYTES", "6 images.*Lower `size`"),
        (_archives, "MOST_ARCHIVE_BYTES", r"photos\.zip is past the limit"),
        (_archives, "MOST_FILES", r"photos\.zip is past the limit of 10 files"),
    ],
)
def test_limits(folder, monkeypatch, module, limit, words):
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(ValueError, match=words):
        data.images(archived("zip")(folder))


def test_the_wrong_place_is_explained(folder):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        data.images(folder / "nowhere")
    with pytest.raises(ValueError, match="at least two classes"):
        data.images(folder / "猫")
    with pytest.raises(ValueError, match="holds no image"):
        data.images(littered(folder) / "empty")


def two_classes(folder, pictures, names=("cat", "dog")):
    for name in names:
        (folder / name).mkdir()
        for file, pixels in pictures.items():
            Image.fromarray(pixels).save(folder / name / file, None if "tga" in file else "PNG")
    return folder


def test_no_file_is_left_out_in_silence(tmp_path, caplog):
    names = "a.png", "b", "c.png.1", "d.jpg@w=300", "e.tga"
    two_classes(tmp_path, dict.fromkeys(names, np.zeros((4, 4), np.uint8)))
    (tmp_path / "cat" / "notes").write_text("Not a picture.")
    assert len(data.images(tmp_path).examples) == 10
    assert "left out as no images: cat/notes (1 in all)" in caplog.text
    (tmp_path / "owl.zip").touch()
    with pytest.raises(ValueError, match=r"owl\.zip is an archive"):
        data.images(tmp_path)


def test_classes_that_differ_only_in_case_are_refused(tmp_path):
    (tmp_path / "A").mkdir()
    if (tmp_path / "a").exists():
        pytest.skip("this file system ignores case")
    with pytest.raises(ValueError, match="'Cat' and 'cat' differ only"):
        data.images(two_classes(tmp_path, {"a.png": np.zeros((4, 4), np.uint8)}, ("cat", "Cat")))


def test_white_ink_shows_and_a_hot_pixel_darkens_nothing(tmp_path):
    ink, deep = np.full((4, 4, 4), 255, np.uint8), np.full((4, 4), 4095, np.uint16)
    ink[:2, :, 3], deep[0, 0] = 0, 65535
    found = data.images(two_classes(tmp_path, {"a.png": ink, "b.png": deep}), size=4, channels=1)
    assert found.examples[0, :, 0, 0].tolist() == [0, 0, 1, 1]
    assert found.examples[1].min() == 1
