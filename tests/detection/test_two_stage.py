"""Faster R-CNN, against torchvision's own forward."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.detection import MaskRCNN

import hyperprune
from detection import others
from detection.boxed import boxed, fitted, scene
from hyperprune import InputError
from hyperprune.models.detection.adapters import raw_detector
from hyperprune.models.detection.raw import Detecting
from hyperprune.models.zoo import build_network
from hyperprune.protocols import Batch
from hyperprune.runtimes.onnx_file import session
from hyperprune.structure.copying import duplicate
from hyperprune.structure.recalibration import recalibrate
from hyperprune.structure.reconstruction import refit
from hyperprune.structure.resolution import resizing, smaller_sizes
from structure.checks import randomised

PICTURES = torch.tensor(np.stack([scene(np.random.default_rng(n))[0] for n in (5, 6)])).movedim(3, 1) / 255
PLAIN = {"image_mean": [0] * 3, "image_std": [1] * 3}
PADDING = [0, 0, 0, 0, -1, 0]


@torch.no_grad()
def pair(**more):
    """torchvision's, and the same weights giving raw outputs."""
    theirs = randomised(lambda: others.rcnn(4, **PLAIN | more))
    for layer in (
        theirs.rpn.head.bbox_pred,
        theirs.rpn.head.cls_logits,
        *theirs.roi_heads.box_predictor.children(),
    ):
        layer.weight /= 8
    return theirs, raw_detector(duplicate(theirs), 3, {})


@torch.no_grad()
def boxes_of(theirs):
    return [each | {"labels": each["labels"] - 1} for each in theirs(list(PICTURES))]


@pytest.mark.parametrize(
    "more",
    [{}, {"convolutions": True, "rpn_post_nms_top_n_test": 500}, {"rpn_score_thresh": 0.67}],
    ids=["plain", "too few proposals", "threshold"],
)
@torch.no_grad()
def test_the_boxes_are_torchvisions(more):
    theirs, ours = pair(**more)
    raw, expected = ours(PICTURES), boxes_of(theirs)
    assert bool(raw.real.all()) == (not more) and all(len(each["boxes"]) > 3 for each in expected)
    found = [each._asdict() for each in raw.detections().pictures()]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("samples", [1000, 8], ids=["all", "sampled"])
@torch.no_grad()
def test_the_losses_are_torchvisions_mean_on_the_same_proposals(samples, monkeypatch):
    theirs, ours = pair(rpn_batch_size_per_image=samples, box_batch_size_per_image=samples)
    raw = ours(PICTURES)
    first, second = (raw.regions[0, [1, 5]] + 0.5).tolist()
    labels = torch.tensor([[[*first, 2, 0], PADDING, [*second, 0, 0]], [PADDING] * 3])
    targets = [
        {"boxes": torch.tensor([first, second]), "labels": torch.tensor([3, 1])},
        {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()},
    ]
    theirs.training = theirs.rpn.training = theirs.roi_heads.training = True
    monkeypatch.setattr(theirs.rpn, "filter_proposals", lambda *_: (list(raw.regions), None))
    monkeypatch.setattr(theirs.roi_heads, "add_gt_proposals", lambda proposals, _: proposals)
    draws = torch.tensor(
        [[*theirs(list(PICTURES), targets).values()] for _ in range(1 if samples > 8 else 60)]
    )
    parts = raw.loss(labels)
    found = torch.stack([parts[f"{name}_loss"] for name in ("class", "box", "objectness", "proposal")])
    noise = 4 * draws.std(0, correction=0) / len(draws) ** 0.5
    assert (found > 0).all() and ((found - draws.mean(0)).abs() <= noise + 1e-4).all()


def test_a_student_asks_its_teacher_about_its_own_regions():
    _, teacher = pair()
    student = duplicate(teacher)
    student.rpn._post_nms_top_n["testing"] = 7
    assert student(PICTURES).distance(teacher(PICTURES), 2.0) < 1e-6
    nn.init.normal_(student.roi_heads.box_predictor.cls_score.weight)
    student(PICTURES).distance(teacher(PICTURES), 2.0).backward()
    assert student.roi_heads.box_predictor.cls_score.weight.grad.any()
    assert all(each.grad is None for each in teacher.roi_heads.parameters())


@pytest.mark.parametrize("convolutions", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_is_pruned_whole(convolutions):
    _, net = pair(convolutions=convolutions)
    space = hyperprune.trace(net, PICTURES, depth=True)
    structure = space.sample(0.7, blocks=0)
    assert {each.reason for each in space.whole} == {
        "the model returns them",
        "regions are proposed from them",
    }
    assert space.verify(structure, PICTURES) < 1e-4
    small, cut = space.extract(structure), space.cut(structure)
    assert cut.edits and all(
        small.get_parameter(name).numel() < weight.numel()
        for name, weight in net.named_parameters()
        if weight.ndim > 1 and not cut.removes(name)
    )
    pictures = torch.rand(24, 3, 48, 64)
    with torch.no_grad():
        lost = small(PICTURES).distance(net(PICTURES), 1.0)
        refit(net, small, cut, lambda: net(pictures), lambda: small(pictures))
        assert small(pictures).distance(net(pictures), 1.0) < lost / 2


@torch.no_grad()
def test_smaller_pictures_give_boxes_in_the_callers_pixels():
    theirs, ours = pair()
    assert (24, 32) in smaller_sizes(ours, PICTURES)
    small = resizing(ours, PICTURES, (24, 32)).apply(duplicate(ours))
    theirs.transform.min_size = (24,)  # it then shrinks the pictures, and scales its boxes back
    found = [each._asdict() for each in small(PICTURES).detections().pictures()]
    torch.testing.assert_close(found, boxes_of(theirs), atol=1e-3, rtol=1e-4)
    assert 0 < small(PICTURES).distance(ours(PICTURES), 1.0) < torch.inf


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("threshold", [0.0, 0.67, 1.0])
def test_the_onnx_file_finds_the_same(threshold, tmp_path):
    theirs, ours = pair(rpn_score_thresh=threshold)
    torch.onnx.export(Detecting(ours), (PICTURES[:1],), tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    found = session((tmp_path / "m.onnx").read_bytes()).run(None, {"x": PICTURES[1:].contiguous().numpy()})
    expected = [boxes_of(theirs)[1][key] for key in ("boxes", "scores", "labels")]
    torch.testing.assert_close([*map(torch.tensor, found)], expected, atol=1e-3, rtol=1e-4)


def test_masks_are_not_dropped_silently():
    with pytest.raises(InputError, match="MaskRCNN also predicts masks"):
        raw_detector(MaskRCNN(others.Body(), 4), 3, {})


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("Fractions", "as fractions or offsets would"),
        ("Centres", "as centres and sizes would"),
        ("Background", r"\[2, 240, 4\] and \[2, 240, 4\] for N=2 and K=3"),
        ("Listing", "gives no detector"),
        ("OwnLoss", "something else in training mode"),
    ],
)
def test_a_module_that_breaks_the_contract_is_told_it(name, fault, tmp_path):
    with pytest.raises(InputError, match=f'{fault}.\n.* return {{"logits": N×A×K'):
        fitted(boxed(tmp_path / "set", count=4), tmp_path, name=f"{Path(others.__file__)}:{name}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50_fpn", "resnet50_fpn_v2", "mobilenet_v3_large_320_fpn"])
@torch.no_grad()
def test_the_published_architectures_find_the_same_and_are_pruned_whole(name):
    torch.manual_seed(0)
    theirs = build_network(f"torchvision:fasterrcnn_{name}", 3, {"task": "detection"})
    vars(theirs.transform).update(PLAIN, min_size=(48,))
    theirs.rpn._post_nms_top_n = {"training": 6, "testing": 6}
    recalibrate(theirs, [Batch.of(PICTURES)], lambda batch: theirs(list(batch.inputs)))
    net = raw_detector(duplicate(theirs.eval()), 3, {})
    found = [each._asdict() for each in net(PICTURES).detections().pictures()]
    assert len(found[0]["boxes"])
    torch.testing.assert_close(found, boxes_of(theirs), atol=1e-2, rtol=1e-4)
    space = hyperprune.trace(net, PICTURES, depth=True)
    assert len(space.whole) == 4 and space.verify(space.sample(0.5, blocks=0.5), PICTURES) < 1e-4
