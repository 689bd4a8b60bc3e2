import functools
import shutil
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from data.samples import as_inputs, class_folders, noise, save_image, whole
from hyperprune.config.paths import STATE
from hyperprune.data import decoding
from hyperprune.data.images import images_in, load_input
from hyperprune.datasets import listing
from hyperprune.errors import InputError
from hyperprune.plan.fingerprints import fingerprint


def test_folders_read_as_torchvision_reads_them(prepare, tmp_path):
    class_folders(tmp_path, ("train", "test"), ("10", "2", "Zebra", "ant", "é f"), size=(80, 100))
    data = prepare(tmp_path, image_size=70)
    expected = ImageFolder(
        tmp_path / "test", v2.Compose([v2.Resize(80), v2.CenterCrop(70), v2.PILToTensor()])
    )
    inputs, labels = whole(data, "test")
    assert data.info.classes == expected.classes
    assert labels.tolist() == expected.targets
    assert torch.equal(inputs, torch.stack([image for image, _ in expected]) / 255)


@pytest.mark.parametrize("size", [(20, 20), (20, 31), (400, 700)])
@pytest.mark.parametrize("image_size", [32, 72])
def test_prediction_sees_what_evaluation_saw(prepare, tmp_path, size, image_size):
    for seed, name in enumerate(["train/a/0", "train/b/0", "test/a/0", "test/b/0"]):
        save_image(tmp_path / f"{name}.jpg", noise(*size, 3, seed=seed))
    data = prepare(tmp_path, image_size=image_size, validation=0)
    loaded = [
        load_input(path, data.info.preprocess, data.info.shape) for path in images_in(tmp_path / "test")
    ]
    assert torch.equal(torch.stack(loaded), whole(data, "test")[0])


@pytest.mark.parametrize(
    ("size", "model_size", "fixed", "side"),
    [
        ((28, 40), 224, False, 28),
        ((150, 200), 224, False, 160),
        ((150, 200), 32, False, 32),
        ((28, 40), 48, True, 48),
    ],
)
def test_input_size(prepare, tmp_path, size, model_size, fixed, side):
    class_folders(tmp_path, size=size)
    assert prepare(tmp_path, model_size, fixed).info.shape == (3, side, side)


@pytest.mark.parametrize(
    ("splits", "drawn"),
    [
        ([""], ["val", "test"]),
        (["train"], ["val", "test"]),
        (["Train", "Test"], ["val"]),
        (["train", "val"], ["val"]),
        (["train", "valid", "test"], []),
        (["training", "validation", "testing"], []),
    ],
)
def test_split_folders(prepare, tmp_path, splits, drawn):
    class_folders(tmp_path, splits, each=10, size=(4, 4))
    info = prepare(tmp_path).info
    assert info.drawn == drawn and sum(info.counts.values()) == 20 * len(splits)
    assert [count == 20 for count in info.counts.values()] == [not drawn, not drawn, "test" not in drawn]


def test_train_may_be_a_class(prepare, tmp_path):
    class_folders(tmp_path, classes=("bus", "train"))
    assert prepare(tmp_path).info.classes == ["bus", "train"]


def test_a_class_missing_from_test_shifts_no_label(prepare, tmp_path):
    class_folders(tmp_path, ["train"], "abc")
    class_folders(tmp_path, ["test"], "c", each=2)
    assert whole(prepare(tmp_path), "test")[1].tolist() == [2, 2]


@functools.cache
def _modes():
    colour, grey = noise(6, 6, 3), noise(6, 6, 1)
    palette = Image.fromarray(colour).quantize(16)
    alpha = np.where(grey > 128, 255, 0).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    # Orientation 6 beside a resolution that is text, then a block that is no EXIF at all.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 4, b"300")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    xmp = PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", "<x/>" * 600_000, zip=True)
    return {
        "odd exif.webp": (np.rot90(colour), {"exif": odd, "lossless": True}, colour),
        "no exif.png": (colour, {"exif": b"Exif\0\0garbage, and more"}, colour),
        "long xmp.png": (colour, {"pnginfo": xmp}, colour),
        "turned.tif": (np.rot90(colour), {"exif": exif}, colour),
        "grey.PNG": (grey[..., 0], {}, grey),
        "bits.bmp": (alpha[..., 0] > 0, {}, alpha),
        "palette.gif": (palette, {}, np.asarray(palette.convert("RGB"))),
        "cmyk.tif": (Image.fromarray(colour).convert("CMYK"), {}, colour),
        "alpha.png": (np.dstack([colour, alpha]), {}, np.where(alpha, colour, 255)),
        "grey alpha.png": (np.dstack([grey, alpha]), {}, np.where(alpha, grey, 255)),
        "deep.png": (grey[..., 0].astype(np.uint16) * 257, {}, grey),
        "deep.tiff": ((grey[..., 0].astype(np.uint16) * 257).astype(">u2"), {}, grey),
        "float.tif": (grey[..., 0] / np.float32(255), {}, grey),
        "turned.png": (np.rot90(colour), {"exif": exif}, colour),
        "really a png.JPG": (colour, {"format": "PNG"}, colour),
    }


@pytest.mark.parametrize("name", _modes())
def test_kinds_of_image(tmp_path, name):
    image, options, expected = _modes()[name]
    path = save_image(tmp_path / name, image, **options)
    assert images_in(tmp_path) == [path]
    loaded = load_input(path, {"stored": [6, 6, 3], "crop": [6, 6]}, (3, 6, 6))
    assert torch.equal(loaded, as_inputs(expected[None])[0].expand(3, -1, -1))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_are_undone_as_pillow_does(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(tmp_path / "a.jpg", noise(6, 9, 3), exif=exif)
    with Image.open(path) as image, Image.open(path) as again:
        assert np.array_equal(decoding.decoded(image), ImageOps.exif_transpose(again))


def test_a_jpeg_with_a_malformed_resolution_is_read_upright(tmp_path):
    tags = [(274, 3, 1, b"\6"), (282, 2, 2, b"7"), (296, 3, 1, b"\2")]
    exif = b"Exif\0\0II*\0\x08\0\0\0\3\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)
    plain, odd = (save_image(tmp_path / f"{len(data)}.jpg", noise(6, 9), exif=data) for data in (b"", exif))
    with decoding.opened(plain) as image, decoding.opened(odd) as turned:
        assert np.array_equal(np.rot90(image, -1), decoding.decoded(turned)[..., 0])


def test_a_bomb_is_refused_before_any_image_is_decoded(prepare, tmp_path, monkeypatch):
    class_folders(tmp_path)
    (tmp_path / "dog/z.pgm").write_bytes(b"P5 13000 13000 255 ")
    monkeypatch.setattr(decoding, "_values", lambda image: pytest.fail("an image was decoded"))
    with pytest.raises(InputError, match=r"z\.pgm: has over 150 megapixels"):
        prepare(tmp_path)


@pytest.mark.parametrize(("augment", "sides"), [(None, 1), (["crop", "flip"], 2)])
def test_images_are_mirrored_only_when_asked(prepare, tmp_path, augment, sides):
    for number, path in enumerate(class_folders(tmp_path, classes=("left", "right"))):
        pixels = noise(16, 16, 3, seed=number) // 8
        pixels[:, :8] += 200
        save_image(path, pixels if path.parent.name == "left" else pixels[:, ::-1])
    batch = next(prepare(tmp_path, augment=augment).feed(64, 0))
    halves = batch.inputs[batch.labels == 0].unflatten(3, (2, 8)).mean((1, 2, 4))
    assert len(halves.argmax(1).unique()) == sides


def test_a_set_is_grey_only_if_all_its_images_are(prepare, tmp_path):
    paths = [save_image(path, noise(8, 8, seed=n)) for n, path in enumerate(class_folders(tmp_path))]
    assert prepare(tmp_path).info.shape == (1, 8, 8)
    save_image(paths[3], noise(8, 8, 3))
    assert prepare(tmp_path).info.shape == (3, 8, 8)


def test_strays_and_results_change_nothing(prepare, tmp_path):
    class_folders(tmp_path)
    before = fingerprint("data.source", str(tmp_path)), prepare(tmp_path).info
    for name in (
        "cat/._0.png",
        "cat/Thumbs.db",
        "cat/.ipynb_checkpoints/0.png",
        "__MACOSX/cat/0.png",
        "a.png",
        "notes/a.txt",
        f"results/run/{STATE}/plan.json",
        "results/run/report/plot.png",
        "results/mlflow-artifacts/1/plot.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("stray")
    (tmp_path / "cat/loop").symlink_to(tmp_path / "cat")
    assert (fingerprint("data.source", str(tmp_path)), prepare(tmp_path).info) == before


def test_the_fingerprint_follows_the_images(tmp_path):
    root = tmp_path / "set"
    paths = class_folders(root)
    changes = [
        lambda: None,
        lambda: save_image(root / "cat/more/new.png", noise(4, 4)),
        paths[0].unlink,
        lambda: save_image(paths[1], noise(5, 5)),
        lambda: paths[2].rename(root / "dog/moved.png"),
    ]
    seen = []
    for change in changes:
        change()
        seen.append(fingerprint("data.source", str(root)))
    assert len(set(seen)) == len(changes)
    assert fingerprint("data.source", str(root.rename(tmp_path / "moved"))) == seen[-1]


def test_the_fingerprint_of_a_model_folder(tmp_path):
    def both():
        return {
            fingerprint("model.weights", str(path)) for path in (tmp_path, tmp_path / "model.safetensors")
        }

    (tmp_path / "model.json").write_text("1")
    (tmp_path / "model.safetensors").write_text("1")
    first = both()
    (tmp_path / "notes.txt").write_text("1")
    assert both() == first
    (tmp_path / "model.json").write_text("2")
    assert not both() & first


def test_all_broken_images_are_named(prepare, tmp_path):
    paths = class_folders(tmp_path)
    paths[1].write_bytes(paths[1].read_bytes()[:600])
    with pytest.raises(InputError, match=r"1 of 10 images.*\n.*cat/1\.png"):
        prepare(tmp_path)
    paths[3].write_bytes(b"")
    paths[6].write_text("<html>")
    paths[8].unlink()
    paths[8].symlink_to("gone.png")
    fingerprint("data.source", str(tmp_path))
    with pytest.raises(InputError) as error:
        prepare(tmp_path)
    assert [index for index, path in enumerate(paths) if str(path) in str(error.value)] == [1, 3, 6, 8]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.png", "no class folder with images"),
        ("cat/0.heic dog/0.heic", "Convert them"),
        ("cat/0.png", "only the class folder cat/"),
        ("test/a/0.png test/b/0.png", "no train/"),
        ("train/a/0.png val/a/0.png valid/a/0.png", "both val/ and valid/"),
        ("train/a/0.png train/b/0.png test/B/0.png", "no training images:\n  'B'"),
        ("a/0.png b/0.png", "too few images"),
    ],
)
def test_bad_layouts(prepare, tmp_path, files, message):
    for seed, name in enumerate(files.split()):
        save_image(tmp_path / name, noise(4, 4, seed=seed), format="PNG")
    with pytest.raises(InputError, match=message):
        prepare(tmp_path)


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        (decoding, "MAX_PIXELS", 100, "megapixels"),
        (listing, "MAX_IMAGES", 9, "over 9 images"),
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=100), "GB free"),
    ],
)
def test_limits(prepare, tmp_path, monkeypatch, module, name, value, message):
    class_folders(tmp_path)
    monkeypatch.setattr(module, name, value)
    with pytest.raises(InputError, match=message):
        prepare(tmp_path)
