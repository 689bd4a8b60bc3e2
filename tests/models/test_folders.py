import json
import shutil
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import hyperprune
from commands import ROOT, quick
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.runtimes.onnx_file import session, to_onnx
from hyperprune.store.folder import save_model
from toys import Blobs, convnet

BATCH = {"channels": 3, "norm": "batch"}


@pytest.mark.parametrize(
    ("name", "classes", "params"),
    [
        ("resnet32", 10, 464_154),
        ("resnet110", 10, 1_727_962),
        ("mobilenetv2", 10, 2_297_754),
        ("resnet34", 1000, 21_797_672),
    ],
)
def test_built_in_models_have_the_published_sizes(name, classes, params):
    assert sum(p.numel() for p in build_network(name, classes, BATCH).parameters()) == params


def cut_model(name, options):
    torch.manual_seed(0)
    card = Card(name, options, list("abc"), [3, 32, 32], [0.4, 0.5, 0.6], [0.2, 0.3, 0.4], {})
    space = hyperprune.trace(build_network(name, 3, options).eval(), torch.rand(2, 3, 32, 32))
    structure = space.sample()
    return Model(space.extract(structure), replace(card, cuts=[space.cut(structure).to_json()])).eval()


@pytest.mark.parametrize(
    ("name", "options"),
    [("resnet20", BATCH | {"norm": "group"}), ("torchvision:squeezenet1_1", {}), ("timm:test_convnext", {})],
)
def test_a_moved_folder_and_its_onnx_give_the_same_logits(tmp_path, name, options):
    model, images = cut_model(name, options), torch.rand(5, 3, 32, 32)
    save_model(model, tmp_path / "here")
    loaded = hyperprune.load((tmp_path / "here").rename(tmp_path / "there"))
    mean, std = torch.tensor([0.4, 0.5, 0.6])[:, None, None], torch.tensor([0.2, 0.3, 0.4])[:, None, None]
    expected = model.net((images - mean) / std)
    assert not loaded.training
    torch.testing.assert_close(loaded(images), expected)
    onnx = session(to_onnx(loaded, loaded.example())).run(None, {"input": images.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(onnx), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "Upgrade"),
        ({"name": "CODE:build"}, "build=function"),
        ({"name": "timm:local-dir:somewhere"}, "no image classifier"),
        ({"name": "resnet32"}, "does not fit"),
    ],
)
def test_a_folder_that_cannot_be_opened_says_why_and_runs_nothing(tmp_path, change, message):
    save_model(cut_model("resnet20", BATCH), tmp_path)
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    card = json.dumps(json.loads((tmp_path / "model.json").read_text()) | change)
    (tmp_path / "model.json").write_text(card.replace("CODE", str(tmp_path / "code.py")))
    with pytest.raises(hyperprune.InputError, match=message):
        hyperprune.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def result():
    data = Blobs(16)
    return hyperprune.prune(convnet(), [(data.images, data.labels)], method="magnitude")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("saved_before", "name"),
    [
        *((False, name) for name in ("model.safetensors", "model.json", "model.onnx", ".done-0123", "")),
        *((True, name) for name in ("model.safetensors", "model.json", "model.onnx", "model.int8.onnx")),
    ],
)
def test_save_neither_overwrites_nor_outdates_a_file_that_it_did_not_write(
    tmp_path, result, saved_before, name
):
    if saved_before:
        result.save(tmp_path)
    if name:
        save_file({"mine": torch.ones(3)}, tmp_path / name)
    else:
        save_model(cut_model("resnet20", BATCH), tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(hyperprune.InputError, match="another folder"):
        result.save(tmp_path)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("old", [False, True])
def test_save_replaces_its_own_files_and_leaves_the_users(tmp_path, result, old):
    if old:
        shutil.copytree(ROOT / "tests/formats/version1/bare", tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.txt").write_text("mine")
    for value in (1, 2):
        nn.init.constant_(result.model[-1].bias, value)
        result.save(tmp_path)
        assert hyperprune.apply(tmp_path, convnet())[-1].bias.tolist() == [value] * 4
    with pytest.raises(hyperprune.InputError, match="another folder"):
        result.save(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_save_keeps_an_earlier_save_from_weights_that_are_not_finite(tmp_path, result):
    result.save(tmp_path)
    before, diverged = files_in(tmp_path), replace(result, model=deepcopy(result.model))
    nn.init.constant_(diverged.model[0].bias, torch.nan)
    with pytest.raises(hyperprune.InputError, match=r"0\.bias holds NaN"):
        diverged.save(tmp_path)
    assert files_in(tmp_path) == before


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("served"), cut_model("convnet", BATCH)
    model.card = replace(model.card, preprocess={"stored": [32, 32, 3], "crop": [32, 32]})
    save_model(model, folder)
    (folder / "model.onnx").write_bytes(to_onnx(model, model.example()))
    Image.new("RGB", (40, 40), "teal").save(folder / "a.png")
    return folder


def edited(served, folder, change):
    shutil.copytree(served, folder, dirs_exist_ok=True)
    (folder / "model.json").write_text(json.dumps(json.loads((served / "model.json").read_text()) | change))
    return folder


@pytest.mark.parametrize(
    "change",
    [
        {"classes": ["a", "b"]},
        {"classes": "abc"},
        {"classes": ["a", None, "b"]},
        {"std": [0, 0, 0]},
        {"std": 0},
        {"mean": [0.5, 0.5]},
        {"mean": [float("nan")] * 3},
        {"input_shape": [3, "32", 32]},
        {"options": {}},
        {"options": {"channels": "three", "norm": "batch"}},
        {"name": None},
        {"preprocess": None},
        {"cuts": [{}]},
    ],
    ids=str,
)
def test_load_names_a_damaged_card(served, tmp_path, change):
    with pytest.raises(hyperprune.InputError, match=r"model\.json"):
        hyperprune.load(edited(served, tmp_path, change))


@pytest.mark.parametrize(
    "change",
    [
        {"classes": ["a", "b"]},
        {"preprocess": {}},
        {"preprocess": {"stored": [32, 32, 3], "crop": [64, 64]}},
        {"std": [0, 0, 0]},
        {"input_shape": [3, 16, 16]},
    ],
    ids=str,
)
def test_predict_names_a_damaged_card(served, tmp_path, change):
    assert "model.json: is damaged" in quick(
        "predict", edited(served, tmp_path, change), served / "a.png", status=2
    )


def test_predict_gives_no_label_from_outputs_that_are_not_finite(served, tmp_path):
    model = hyperprune.load(served)
    nn.init.constant_(model.net.linear.bias, torch.nan)
    save_model(model, tmp_path)
    printed = quick("predict", tmp_path, served / "a.png", status=2)
    assert "not finite" in printed and "\tnan" not in printed
