"""Deep values, transparency and extra bands keep what the image shows."""

import itertools
import struct
import zlib

import numpy as np
import pytest
import torch

from commands import quick, unmanaged
from data.samples import arrays, as_inputs, noise, save_image, save_npz, whole
from hyperprune.config.data import DataConfig
from hyperprune.data.geometry import Intake
from hyperprune.data.images import load_input
from hyperprune.data.prepare import prepare_data
from hyperprune.errors import InputError

GREY, COLOUR, FOUR = (noise(12, 10, 10, channels) for channels in (1, 3, 4))


def png(values):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = values.shape
    head = struct.pack(">IIBB3x", width, height, 8 * values.itemsize, (0, 4, 2, 6)[channels - 1])
    rows = b"".join(b"\0" + row.astype(values.dtype.newbyteorder(">")).tobytes() for row in values)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", head)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def tiff(values, order="<", packed=False, extra=None):
    height, width, channels = values.shape
    body = values.astype(values.dtype.newbyteorder(order)).tobytes()
    body = zlib.compress(body) if packed else body
    tags = {
        256: width,
        257: height,
        258: 8 * values.itemsize,
        259: 8 if packed else 1,
        262: 1 + (channels > 2),
    }
    tags |= {273: 200, 277: channels, 278: height, 279: len(body)}
    tags |= ({} if extra is None else {338: extra}) | {339: "uif".index(values.dtype.kind) + 1}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return (head + entries).ljust(200, b"\0") + body


@pytest.fixture
def folder(tmp_path):
    """Twelve images, of which the last four are the test split."""

    def write(images, encode=tiff, **options):
        for number, image in enumerate(images):
            path = tmp_path / "set" / ("train" if number < 8 else "test") / "ab"[number // 2 % 2]
            path.mkdir(parents=True, exist_ok=True)
            (path / f"{number}.{encode.__name__}").write_bytes(encode(image, **options))
        return tmp_path / "set"

    return write


def check(data, root, expected, levels=1):
    """Evaluation and prediction both see the `expected` bytes."""
    inputs = whole(data, "test")[0]
    assert (inputs - as_inputs(expected[8:])).abs().max() <= (levels + 0.01) / 255
    paths = sorted((root / "test").glob("*/*"))
    assert torch.equal(
        inputs, torch.stack([load_input(path, data.info.preprocess, data.info.shape) for path in paths])
    )


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("encode", "options"), [(png, {}), (tiff, {}), (tiff, {"order": ">", "packed": True})]
)
def test_16_bit_files_keep_every_level(prepare, folder, bits, images, encode, options):
    root = folder((images / 255 * (2**bits - 1)).round().astype(np.uint16), encode, **options)
    data = prepare(root)
    assert data.info.preprocess["range"] == [0, 2**bits - 1]
    check(data, root, images, levels=0)


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("f4", 0, 1),
        ("f4", 0, 4080),
        ("f4", -3.5, 2),
        ("f4", 0, 0.002),
        ("u2", 29_000, 31_000),
        ("i1", -128, 127),
        ("i2", -1024, 3071),
        ("i4", 0, 255),
        ("i4", -(2**31), 2**31 - 1),
        ("u4", 0, 2**32 - 1),
    ],
)
def test_one_range_serves_the_whole_set(prepare, folder, kind, low, high):
    images = GREY.copy()
    images[9] //= 8  # stays darker than the others
    values = (low + images / 255 * (high - low)).round(9 if kind == "f4" else 0).astype(kind)
    for order, packed in itertools.product("<" if kind == "u4" else "<>", (False, True)):
        root = folder(values, order=order, packed=packed)
        check(prepare(root), root, images)


def test_an_overshoot_or_a_nan_changes_no_other_pixel(prepare, folder):
    values, images = GREY / np.float32(255), GREY.copy()
    values[9, 0, :3, 0], images[9, 0, :3, 0] = (1.001, np.nan, np.inf), (255, 0, 255)
    root = folder(values)
    check(prepare(root), root, images, levels=0)


@pytest.mark.parametrize("stray", [-9999, 65535])
def test_a_filler_or_hot_pixel_asks_for_the_range(prepare, folder, stray):
    values, images = GREY.astype(np.int32), GREY.copy()
    values[:, 0], images[:, 0] = stray, np.clip(stray, 0, 255)
    root = folder(values)
    with pytest.raises(InputError, match=r"data\.value_range: .* Set it to \[\d,25\d\] to clip"):
        prepare(root)
    check(prepare(root, value_range=[0, 255]), root, images, levels=0)


@pytest.mark.parametrize("fault", ["a few images", "the test split", "the training split", "hot pixels"])
def test_a_set_that_would_keep_a_sliver_asks_for_the_range(folder, tmp_path, fault):
    values = GREY * np.uint16(4)
    if fault == "hot pixels":
        values[:2, 0, :8, 0] = 50_000 + 100 * np.arange(8)
    else:
        values[{"a few images": slice(2), "the test split": slice(8, 12)}.get(fault, slice(8))] *= 64
    settings = [f"data.source={folder(values, png)}", "model.name=tinynet", "latency.runtime=pytorch"]
    printed = unmanaged(*settings, cwd=tmp_path, until="prepare", status=2)
    assert "data.value_range" in printed and "would keep 5 levels" in printed and "to clip" in printed


def test_a_window_that_training_saw_is_no_fault_in_prediction(prepare, folder):
    root = folder(GREY * np.uint16(16), png)
    check(prepare(root, value_range=[0, 1020]), root, (GREY * 4.0).clip(max=255).astype(np.uint8))


def test_a_flat_bright_shape_is_no_hot_pixel(prepare, folder):
    images = GREY // 16
    images[:, :4, :4] = 255
    root = folder(images * np.uint16(16))
    check(prepare(root), root, images)


@pytest.mark.parametrize("values", [GREY[0] / np.float32(255), GREY[0] + np.uint16(30_000)])
def test_prediction_refuses_a_file_on_another_scale(tmp_path, values):
    path = save_image(tmp_path / "a.tif", values[..., 0])
    with pytest.raises(InputError, match="the model takes 0 to 4095"):
        load_input(path, {"stored": [10, 10, 1], "crop": [10, 10], "range": [0, 4095]}, (1, 10, 10))


@pytest.mark.parametrize("span", [[3, 3], [1], "wide", ["0", "1"]])
def test_a_damaged_range_is_named(tmp_path, span):
    with pytest.raises(InputError, match="damaged `range`"):
        load_input(tmp_path / "a.png", {"stored": [4, 4, 1], "crop": [4, 4], "range": span}, (1, 4, 4))


def test_a_glyph_that_is_all_soft_edges_is_still_a_glyph(prepare, folder):
    root = folder(np.concatenate([np.full_like(COLOUR, 255), GREY], 3), png)
    check(prepare(root), root, GREY, levels=0)


def test_a_function_may_keep_deep_files_open(prepare, folder, tmp_path):
    root = folder(COLOUR * np.uint16(1), png)
    (tmp_path / "own.py").write_text(
        "from pathlib import Path\nfrom PIL import Image\ndef load():\n    return [\n"
        f"        [(Image.open(p), p.parent.name) for p in sorted(Path('{root}', split).glob('*/*'))]\n"
        "        for split in ('train', 'test')]"
    )
    check(prepare(tmp_path / "own.py:load"), root, COLOUR, levels=0)


@pytest.mark.parametrize("span", [[1], [5, 5], [0, 1, 2]])
def test_a_range_is_two_rising_numbers(span, tmp_path):
    printed = unmanaged(f"data.value_range={span}", cwd=tmp_path, until="prepare", status=2)
    assert "data.value_range: [" in printed and "is no range" in printed


@pytest.mark.parametrize(("kind", "scale"), [("u2", 16), (">u2", 257), ("i8", 1), ("f2", 1 / 255), ("f8", 1)])
def test_deep_arrays_do_not_wrap(prepare, tmp_path, kind, scale):
    content = arrays()
    deep = {key: (x * float(scale)).astype(kind) if key[0] == "x" else x for key, x in content.items()}
    inputs = whole(prepare(save_npz(tmp_path, deep)), "test")[0]
    assert (inputs - as_inputs(content["x_test"])).abs().max() < 1.01 / 255


def test_channels_in_different_units_are_not_lost(prepare, tmp_path):
    content = {key: x * [1 / 255, 16, 16] if key[0] == "x" else x for key, x in arrays().items()}
    with pytest.raises(InputError, match="Scale the channels alike"):
        prepare(save_npz(tmp_path, content))


def test_given_weights_keep_their_range_or_the_run_asks(folder, tmp_path):
    config = DataConfig(str(folder(GREY.astype(np.uint16) * 4)))
    info = prepare_data(config, tmp_path / "out", Intake((32, 32), trained_with={"range": [0, 4095]}))
    assert info.preprocess["range"] == [0, 4095]
    with pytest.raises(InputError, match="from 0 to 1020, and the model takes 0 to 255"):
        prepare_data(config, tmp_path / "out", Intake((32, 32), trained_with={"range": [0, 255]}))


def test_a_model_without_a_range_reads_deep_files_as_it_did(tmp_path):
    path = save_image(tmp_path / "a.png", (GREY[0, ..., 0] / 255 * 4095).round().astype(np.uint16))
    sizes = {"stored": [10, 10, 1], "crop": [10, 10]}
    assert torch.equal(
        load_input(path, sizes, (1, 10, 10)), as_inputs((GREY / 255 * 4095 / 257).round().astype(np.uint8))[0]
    )
    assert torch.equal(load_input(path, sizes | {"range": None}, (1, 10, 10)), as_inputs(GREY)[0])


@pytest.mark.parametrize("depth", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("inks", "background"), [([0], 255), ([255], 0), ([0, 255], 128)])
def test_glyphs_show_on_their_background(prepare, folder, inks, background, channels, depth):
    shape, ink = GREY > 128, np.resize(np.uint8(inks), 12).reshape(12, 1, 1, 1)
    images = np.concatenate([ink + np.zeros_like(COLOUR[..., :channels]), shape * np.uint8(255)], 3)
    root = folder(images * depth, png)
    check(prepare(root), root, np.where(shape, ink, background), levels=0)


@pytest.mark.parametrize("depth", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize(("extra", "packed"), [(None, False), (0, False), (0, True), (2, False)])
def test_a_fourth_band_is_not_taken_for_alpha(prepare, folder, extra, packed, depth):
    root = folder(FOUR * depth, extra=extra, packed=packed)
    with pytest.raises(InputError, match=r"data\.alpha: .* channel if the band is data"):
        prepare(root)
    check(prepare(root, alpha="channel"), root, FOUR, levels=0)
    check(prepare(root, alpha="ignore"), root, FOUR[..., :3], levels=0)


def test_a_band_does_not_weigh_the_colours_in_a_resize(prepare, folder):
    root = folder(np.where([1, 1, 1, 0], FOUR, 0).astype(np.uint8))
    four, three = (
        whole(prepare(root, alpha=alpha, image_size=6), "test")[0] for alpha in ("channel", "ignore")
    )
    assert torch.equal(four[:, :3], three) and not four[:, 3].any()


def test_predict_reads_deep_files_as_training_did(folder, tmp_path):
    """The classes differ only in brightness, within the lowest sixteenth of 16 bits."""
    folder(GREY + 3000 * (np.arange(12, dtype=np.uint16) // 2 % 2).reshape(12, 1, 1, 1), png)
    settings = ["data.source=set", "model.name=convnet", "pretrain.epochs=30", "data.augment=[]"]
    unmanaged(*settings, "latency.runtime=pytorch", cwd=tmp_path, until="pretrain")
    printed = quick("predict", next(tmp_path.glob("results/*/seed0/*/pretrain")), "set/test", cwd=tmp_path)
    assert [line.split("\t")[1] for line in printed.splitlines()] == ["a", "a", "b", "b"]
    save_image(tmp_path / "full.png", GREY[0, ..., 0] * np.uint16(257))
    printed = quick(
        "predict", *tmp_path.glob("results/*/seed0/*/pretrain"), "full.png", cwd=tmp_path, status=2
    )
    assert "the model takes 0 to 4095" in printed
