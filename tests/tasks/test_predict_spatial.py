"""`hyperprune predict` with a segmenter and a detector, whose answers a test can work out."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, save
from PIL import Image
from torch.nn.functional import interpolate

from hyperprune.cli import main
from hyperprune.config.data import DataConfig
from hyperprune.data import Data
from hyperprune.data.framing import Framing
from hyperprune.data.prepare import prepare_data
from hyperprune.models.model import Card
from hyperprune.report.colours import colour_of
from hyperprune.store.cards import save_card

CLASSES, SIZE = ["red", "green", "blå"], (8, 16)
BOXES = {
    "boxes": np.array([[8, 0, 16, 2], [2, 2, 6, 6], [0, 0, 1, 1]], np.float32),
    "scores": np.array([0.625, 0.875, 0.25], np.float32),
    "labels": np.array([0, 2, 1]),
}


def _save_model(folder, task, nodes, outputs):
    ports = [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()]
    picture = helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 3, *SIZE])
    preprocess = Framing(SIZE, SIZE, "squash", side=256).saved(3)
    save_card(Card("toy", {}, CLASSES, [3, *SIZE], [0] * 3, [1] * 3, preprocess, task=task), Path(folder))
    graph = helper.make_graph(nodes, "toy", [picture], ports)
    save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]),
        f"{folder}/model.onnx",
    )


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    """The segmenter's logits are the picture's colours, and the detector always finds `BOXES`."""
    monkeypatch.chdir(tmp_path)
    same = helper.make_node("Identity", ["input"], ["logits"])
    _save_model("segmenter", "segmentation", [same], {"logits": TensorProto.FLOAT})
    nodes = [
        helper.make_node("Constant", [], [k], value=numpy_helper.from_array(v)) for k, v in BOXES.items()
    ]
    kinds = {name: helper.np_dtype_to_tensor_dtype(each.dtype) for name, each in BOXES.items()}
    _save_model("detector", "detection", nodes, kinds)

    def run(*words, status=0):
        monkeypatch.setattr("sys.argv", ["hyperprune", "predict", *words])
        try:
            code = main()
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed
        return printed.err if status else [line.split("\t") for line in printed.out.splitlines()]

    return run


def _picture(name, pixels=None, **options):
    pixels = np.zeros((40, 64, 3), np.uint8) if pixels is None else pixels
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, **options)


def _files(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("[!.]*.*")}


def test_logits_are_resized_before_the_argmax(predict):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 37, 3), np.uint8)
    _picture("a.png", pixels)
    ((picture, file, *shares),) = predict("segmenter", "a.png")
    small = np.array(Image.fromarray(pixels).resize(SIZE[::-1], Image.Resampling.BILINEAR))
    logits = torch.from_numpy(small).permute(2, 0, 1)[None] / 255
    expected = interpolate(logits, (50, 37), mode="bilinear")[0].argmax(0).numpy()
    assert (picture, Path(file)) == ("a.png", Path("predictions/masks/a.png"))
    assert (np.asarray(Image.open(file)) != expected).mean() < 0.002  # ties
    assert float(shares[shares.index("red") + 1]) == pytest.approx((expected == 0).mean(), abs=0.003)
    assert Image.open("predictions/drawn/a.jpg").size == (37, 50)


def test_the_masks_are_read_back_as_data_also_of_turned_pictures(predict, tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6  # the stored left side is the top
    noise = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for number in range(3):
            pixels = noise.integers(0, 60, (40, 64, 3), np.uint8)
            pixels[:, :16, 0] = pixels[:, 16:, 2] = 255
            _picture(f"data/{split}/images/{number}.png", pixels, exif=turned)
        predict("segmenter", f"data/{split}/images", "--output", f"data/{split}")
    mask = np.asarray(Image.open("data/test/masks/0.png"))
    assert mask.shape == (64, 40) and (mask[:15] == 0).all() and (mask[17:] == 2).all()
    info = prepare_data(
        DataConfig(source="data", image_size=[64, 40]), tmp_path / "made", 32, task="segmentation"
    )
    assert info.classes == CLASSES
    assert (next(Data(tmp_path / "made").batches("test", 1)).labels[0].numpy() == mask).all()


def test_boxes_are_in_the_pictures_own_pixels(predict):
    _picture("a.png", np.zeros((400, 160, 3), np.uint8))
    lines = predict("detector", "a.png", "--output", "out")
    assert lines[0] == ["a.png", "blå", "0.875", "20.0", "100.0", "60.0", "300.0"] and len(lines) == 2
    content = json.loads(Path("out/boxes/a.json").read_text())
    assert content["boxes"][1] == {"class": "red", "label": 0, "score": 0.625, "box": [80, 0, 160, 100]}
    assert (content["height"], content["width"]) == (400, 160)
    drawn = Image.open("out/drawn/a.jpg")
    assert drawn.getpixel((20, 200)) == pytest.approx(colour_of(2), abs=25)
    assert len(predict("detector", "a.png", "--threshold", "0.25")) == 3
    assert predict("detector", "a.png", "--threshold", "0", "--top", "1") == lines[:1]
    assert predict("detector", "a.png", "--threshold", "0.9") == [["a.png"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shapes"),
    [("segmenter", {"logits": (1, 3, *SIZE)}), ("detector", {k: v.shape for k, v in BOXES.items()})],
)
def test_mlflows_signature_is_that_of_the_file(predict, model, shapes, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.pyfunc

    from hyperprune.tracking.artifacts import save_model

    save_model(Path(model, "model.onnx"), Path("logged"))
    logged = mlflow.pyfunc.load_model("logged")
    answers = logged.predict({"input": np.zeros((1, 3, *SIZE), np.float32)})
    assert {name: each.shape for name, each in answers.items()} == shapes
    for spec, (name, each) in zip(logged.metadata.signature.outputs, answers.items(), strict=True):
        assert (spec.name, spec.type, spec.shape) == (name, each.dtype, (-1, *each.shape[1:]))


def test_grey_deep_and_transparent_pictures_are_drawn_as_the_model_saw_them(predict):
    ramp = np.tile(np.linspace(0, 1, 64), (40, 1))
    _picture("in/grey.png", (255 * ramp).astype(np.uint8))
    _picture("in/deep.png", (4095 * ramp).astype(np.uint16))
    _picture("in/clear.png", np.dstack([0 * ramp] * 3 + [255 - 255 * ramp]).astype(np.uint8))
    Path("in/broken.png").write_text("no picture")
    assert "broken.png: is empty, or is not an image" in predict(
        "detector", "in", "--threshold", "1", status=2
    )
    for name in ("grey", "deep", "clear"):
        drawn = np.asarray(Image.open(f"predictions/drawn/{name}.jpg"))
        assert np.abs(drawn - 255 * ramp[..., None]).max() < 6


def test_equal_stems_get_files_of_their_own(predict):
    for name in ("one/a.png", "one/a.jpg", "one/b.png", "two/b.png"):
        _picture(name)
    predict("segmenter", "one", "two", "--output", "out")
    assert _files("out/masks") == {"one/a.png.png", "one/a.jpg.png", "one/b.png", "two/b.png"}


def test_only_its_own_untouched_files_are_replaced_and_none_is_taken_for_a_picture(predict):
    _picture("photos/a.png")
    for _ in range(2):
        assert len(predict("segmenter", "photos", "--output", "photos/out")) == 1
    assert "one of the pictures" in predict(
        "segmenter", "photos/out/drawn/a.jpg", "--output", "photos/out", status=2
    )
    for folder in ("photos/out", "labelled"):
        _picture(f"{folder}/masks/a.png", np.ones((40, 64), np.uint8))
        assert "a.png would be replaced" in predict("segmenter", "photos/a.png", "--output", folder, status=2)
        assert (np.asarray(Image.open(f"{folder}/masks/a.png")) == 1).all()
    assert _files("labelled") == {"masks/a.png"}
    Path("classes.txt").write_text("mine")
    assert "classes.txt would be replaced" in predict("segmenter", "photos/a.png", "--output", ".", status=2)


@pytest.mark.parametrize(
    ("model", "option", "value"),
    [("segmenter", "--threshold", "0.5"), ("segmenter", "--top", "2"), ("detector", "--threshold", "50")],
)
def test_an_option_that_does_not_apply_is_refused(predict, model, option, value):
    _picture("a.png")
    assert f"{option}: " in predict(model, "a.png", option, value, status=2)
