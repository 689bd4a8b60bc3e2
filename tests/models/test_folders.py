import json
from dataclasses import replace

import pytest
import torch

import hyperprune
from hyperprune.models.classifier import Card, Classifier
from hyperprune.models.zoo import build_network
from hyperprune.store.folder import save_model
from hyperprune.store.onnx_file import session, to_onnx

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
    return Classifier(space.extract(structure), replace(card, cuts=[space.cut(structure).to_json()])).eval()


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
