"""From `model.name` and `model.weights` to a network whose labels are the data's classes."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from torchvision.ops import FrozenBatchNorm2d

import hyperprune
from commands import unmanaged
from detection import one_stage
from detection.boxed import CLASSES, FILE, boxed, fitted, scene, trained
from hyperprune import InputError
from hyperprune.data import DataInfo
from hyperprune.models.detection.published import DETECTORS, coco_classes, with_present_keys
from hyperprune.models.model import Model
from hyperprune.objectives.teacher import Teacher
from hyperprune.store.folder import save_model

PICTURES = torch.tensor(np.stack([scene(np.random.default_rng(n))[0] for n in (5, 6)])).movedim(3, 1) / 255
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return boxed(tmp_path_factory.mktemp("boxes") / "set")


@pytest.fixture(scope="module")
def shuffled():
    """Its labels 1 to 3 are the kite, the apple and the car."""
    torch.manual_seed(0)
    return trained(one_stage.fcos(4), [2, 3, 1], 60)


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", None)


def saved(net, folder):
    torch.save({"model": net.state_dict(), "epoch": 3}, folder / "weights.pt")
    return str(folder / "weights.pt")


def stirred(net):
    for key, tensor in net.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim == 1 or key.startswith("head")):
            tensor.add_(torch.rand_like(tensor) / 50)
    return net.eval()


def head_of(net):
    """torchvision's logits."""
    return net.head(list(net.backbone(net.transform(list(PICTURES))[0].tensors).values()))["cls_logits"]


def test_a_head_in_another_order_is_named_and_then_read_so(source, tmp_path, shuffled):
    given = {"name": f"{FILE}:fcos", "weights": saved(shuffled, tmp_path)}
    with pytest.raises(InputError, match=re.escape("model.classes=[unused0,kite,apple,car]")):
        fitted(source, tmp_path, **given)
    for names in (["unused0", "kite", "apple", "car"], ["kite", "apple", "car"]):
        model, _ = fitted(source, tmp_path, **given, classes=names)
        torch.testing.assert_close(model(PICTURES).logits, head_of(shuffled)[..., [2, 3, 1]])
    with pytest.raises(InputError, match="names 2 classes"):
        fitted(source, tmp_path, **given, classes=["a", "b"])


@pytest.mark.parametrize(
    ("name", "outputs", "columns"),
    [
        ("retinanet", 3, [0, 1, 2]),
        ("retinanet", 4, [1, 2, 3]),
        pytest.param("retinanet", 91, [53, 3, 38], marks=slow),
        ("ssd", 4, [0, 1, 2, 3]),
        ("ssd", 91, [0, 53, 3, 38]),
    ],
)
def test_a_head_keeps_the_datas_classes(source, tmp_path, name, outputs, columns):
    net = stirred(getattr(one_stage, name)(outputs))
    model, _ = fitted(source, tmp_path, trains=True, name=f"{FILE}:{name}", weights=saved(net, tmp_path))
    torch.testing.assert_close(model(PICTURES).logits, head_of(net)[..., columns], atol=1e-4, rtol=1e-4)
    save_model(model, tmp_path / "saved")
    found = hyperprune.load(tmp_path / "saved", getattr(one_stage, name))(PICTURES)
    torch.testing.assert_close(found, [each._asdict() for each in model(PICTURES).detections().pictures()])


def test_a_pruned_folder_gives_its_head_to_fewer_classes(source, tmp_path):
    wide = boxed(tmp_path / "wide", [*CLASSES[::-1], "bus"], count=8)
    model, _ = fitted(wide, tmp_path, trains=True, name=f"{FILE}:ssd")
    space = hyperprune.trace(model.net, PICTURES)
    cut = space.cut(space.sample(0.5, seed=0))
    pruned = Model(stirred(cut.apply(model.net)), replace(model.card, cuts=[cut.to_json()]))
    save_model(pruned, tmp_path / "pruned")
    taken, _ = fitted(source, tmp_path, name=f"{FILE}:ssd", weights=str(tmp_path / "pruned"))
    save_model(taken, tmp_path / "taken")
    columns = [0, *(1 + pruned.card.classes.index(name) for name in CLASSES)]
    found = hyperprune.load(tmp_path / "taken", one_stage.ssd).raw(PICTURES)
    torch.testing.assert_close(found.logits, pruned(PICTURES).logits[..., columns])


def test_older_files_have_the_keys_that_torchvision_renames():
    net = one_stage.retinanet(3)
    old = {re.sub(r"(_blocks\.\d)\.0", r"\1", key): x for key, x in net.state_dict().items()}
    old = {re.sub(r"conv\.(\d)\.0", lambda m: f"conv.{2 * int(m[1])}", key): x for key, x in old.items()}
    assert net.load_state_dict(old) and old.keys() != net.state_dict().keys()
    torch.testing.assert_close(with_present_keys(old, net), dict(net.state_dict()))


def test_a_head_for_other_classes_is_new_and_starts_at_the_prior(source, tmp_path):
    net = stirred(one_stage.retinanet(7))
    model, weights = fitted(
        source, tmp_path, trains=True, name=f"{FILE}:retinanet", weights=saved(net, tmp_path)
    )
    assert {key.split(".")[2] for key in net.state_dict().keys() - weights.keys()} == {"cls_logits"}
    assert model.net.head.classification_head.cls_logits.bias.sigmoid().tolist() == pytest.approx([0.01] * 12)


def test_weights_that_find_nothing_are_not_pruned_as_they_are(source, tmp_path):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=r"find only \d of \d+ objects"):
        fitted(source, tmp_path, name=f"{FILE}:fcos", weights=saved(stirred(one_stage.fcos(4)), tmp_path))


@slow
def test_trained_weights_keep_the_scale_of_their_transform(source, tmp_path, shuffled):
    """The function loads them itself, and fails for any other number of classes."""
    (tmp_path / "own.py").write_text(
        f"{FILE.read_text()}\nimport torch\n"
        "def loaded(num_classes):\n"
        "    net = fcos(num_classes + 1, min_size=72, max_size=999)\n"
        f"    net.load_state_dict(torch.load({saved(shuffled, tmp_path)!r})['model'])\n"
        "    return net"
    )
    with pytest.raises(InputError, match=re.escape("Set data.image_size=[72,96]")):
        fitted(source, tmp_path, {"image_size": [48, 64]}, name=f"{tmp_path}/own.py:loaded")
    words = ["task=detection", f"data.source={source}", "model.name=own.py:loaded", "name=own"]
    unmanaged(*words, "model.classes=[kite,apple,car]", cwd=tmp_path, until="prepare")
    assert DataInfo.load(tmp_path / "results/own/prepare/data").shape == (3, 72, 96)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{FILE}:classifier", "is no detector|gives no detector"),
        ("torchvision:resnet18", "none of the detectors"),
        ("torchvision:retinanet_resnet50", "Did you mean 'torchvision:retinanet_resnet50_fpn"),
        ("hf:facebook/detr-resnet-50", "none of the detectors"),
        ("timm:resnet18", "is a classifier"),
    ],
)
def test_other_networks_are_refused(source, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        fitted(source, tmp_path, name=name)


@slow
def test_a_teacher_of_another_size_and_order_answers_for_the_student(source, tmp_path):
    model, _ = fitted(source, tmp_path, backbone="timm:test_resnet")
    for head in model.net.heads:
        head.classes.cls_logits.bias.data = torch.tensor([-9.0, 2, -9])
    save_model(model, tmp_path / "teacher")
    teacher = partial(Teacher, tmp_path / "teacher", device=torch.device("cpu"), task="detection")
    grey, own = torch.full((1, 3, 96, 96), 0.5), model(torch.full((1, 3, 48, 64), 0.5))
    found = teacher(["car", "apple"])(grey)
    assert set(found.labels.flatten().tolist()) == {0}
    torch.testing.assert_close(
        found.boxes.amax(1), torch.tensor([1.5, 2] * 2) * own.detections().boxes.amax(1)
    )
    torch.testing.assert_close(teacher(CLASSES)(PICTURES).logits, model(PICTURES).logits)


@slow
@pytest.mark.parametrize("name", [each for each in DETECTORS if "rcnn" not in each])
def test_published_weights_answer_as_in_torchvision(source, tmp_path, monkeypatch, name):
    """Stirred weights stand in for those that torchvision would download."""
    size = {"ssd300_vgg16": [300, 300], "ssdlite320_mobilenet_v3_large": [320, 320]}.get(name, [48, 64])
    build = torchvision.models.get_model_builder(name)
    state = stirred(build(weights_backbone=None)).state_dict()
    if name.endswith("fpn"):  # frozen BatchNorm
        state = {key: value for key, value in state.items() if "num_batches" not in key}
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: state)
    theirs = build(weights="DEFAULT", **({} if "ssd" in name else one_stage.SIZES)).eval()
    model, _ = fitted(
        source, tmp_path, {"image_size": size}, True, name=f"torchvision:{name}", weights="pretrained"
    )
    columns = [0] * ("ssd" in name) + [coco_classes().index(each) for each in CLASSES]
    pictures = torch.nn.functional.interpolate(PICTURES, size, mode="bilinear")
    save_model(Model(model.net, model.card), tmp_path / "saved")
    loaded = hyperprune.load(tmp_path / "saved")
    with torch.no_grad():
        torch.testing.assert_close(
            loaded.raw(pictures).logits, head_of(theirs)[..., columns], atol=1e-2, rtol=1e-3
        )
    norms = [{m.eps for m in net.modules() if isinstance(m, FrozenBatchNorm2d)} for net in (loaded, theirs)]
    assert norms[0] == norms[1]
