"""Losses and decoding against torchvision's own forward, and following a teacher."""

import pickle
from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map

import hyperprune
from detection import one_stage
from hyperprune.errors import InputError
from hyperprune.models.detection.adapters import kind_of, raw_detector
from hyperprune.models.detection.losses import centres
from hyperprune.models.detection.one_stage import OneStage
from hyperprune.models.detection.raw import Detections
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.protocols import Batch
from hyperprune.structure.copying import duplicate
from hyperprune.structure.resize import Resize, Shrink

BUILDERS = {name: getattr(one_stage, name) for name in ("fcos", "retinanet", "ssd")}
VARIANTS = {name: partial(one_stage.retinanet, box_loss=name) for name in ("giou", "smooth_l1", "diou")}
NONE = [0, 0, 0, 0, -1, 0]
LABELS = torch.tensor(
    [
        [[3.3, 4.1, 21.2, 19.7, 0, 0], NONE, [12.5, 8.2, 61.9, 45.4, 2, 0]],
        [NONE, NONE, NONE],
        [[40.2, 30.6, 51.1, 44.3, 1, 0], [30.7, 20.4, 56.3, 46.8, 1, 0], NONE],
    ]
)
PICTURES = torch.rand(3, 3, 48, 64, generator=torch.Generator().manual_seed(0))


def pair(build, size=(48, 64)):
    """torchvision's, with weights that find something, and ours of a copy."""
    torch.manual_seed(0)
    background = kind_of(build(3)).background
    theirs = build(3 + background)
    for weight in theirs.head.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=0.08)
    mean, std = theirs.transform.image_mean, theirs.transform.image_std
    card = Card("own", {}, list("abc"), [3, *size], mean, std, {}, task="detection")
    return theirs, Model(raw_detector(deepcopy(theirs), 3, {}), card), background


def shrunk(model, size):
    small = duplicate(model)
    Resize(Shrink(3, (48, 64), size)).apply(small.net)
    return small


def built_in():
    torch.manual_seed(0)
    options = {"backbone": "timm:test_resnet", "channels": 3, "side": 64}
    card = Card("fcos", options, list("abc"), [3, 48, 64], [0.5] * 3, [0.25] * 3, {}, task="detection")
    return Model(build_network("fcos", 3, options), card)


@pytest.mark.parametrize("name", [*BUILDERS, *VARIANTS])
def test_the_loss_and_its_gradients_are_torchvisions(name):
    theirs, ours, background = pair((BUILDERS | VARIANTS)[name])
    rows = [each[each[:, 4] >= 0] for each in LABELS]
    targets = [{"boxes": each[:, :4], "labels": each[:, 4].long() + background} for each in rows]
    expected, found = sum(theirs(list(PICTURES), targets).values()), ours(PICTURES).loss(LABELS)["loss"]
    torch.testing.assert_close(found, expected)
    (expected + found).backward()
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_boxes_are_torchvisions(name):
    theirs, ours, background = pair(BUILDERS[name])
    raw = ours.eval()(PICTURES)
    scores = raw.coding.scores(raw.logits, raw.centredness).flatten(1).topk(41).values.detach()
    theirs.score_thresh = ours.net.score_thresh = float(scores[:, -2:].mean(1).min())
    theirs.topk_candidates = ours.net.topk_candidates = 10**4
    assert type(ours.net) is type(theirs) and ours.net.state_dict().keys() == theirs.state_dict().keys()
    found = ours.eval()(PICTURES).detections().pictures()
    for (boxes, scores, labels), expected in zip(found, theirs.eval()(list(PICTURES)), strict=True):
        assert len(boxes) > 5 and torch.equal(labels + background, expected["labels"])
        torch.testing.assert_close((boxes, scores), (expected["boxes"], expected["scores"]))


@pytest.mark.parametrize("name", BUILDERS)
def test_a_crowd_is_neither_an_object_nor_background(name):
    raw = pair(BUILDERS[name])[1](PICTURES)
    crowded = LABELS.clone()
    crowded[0, 1] = torch.tensor([-99, -99, 99, 99, 1, 1])
    places = [
        torch.autograd.grad(raw.loss(each)["loss"], raw.logits)[0][0].ne(0).any(1)
        for each in (LABELS, crowded)
    ]
    positive = raw.coding.matched(raw.pyramid, raw.coding.anchors(raw.pyramid, "cpu"), LABELS)[0] >= 0
    assert places[0].sum() > positive.sum() > 0 and torch.equal(places[1], positive)


@pytest.mark.parametrize("name", BUILDERS)
def test_with_a_lower_resolution_boxes_stay_in_the_inputs_pixels(name):
    model = pair(BUILDERS[name])[1].eval()
    model.net.score_thresh = 0.0
    halved, half = torch.nn.functional.avg_pool2d(PICTURES, 2), torch.tensor([0.5] * 4 + [1, 1])
    inside, outside = shrunk(model, (24, 32))(PICTURES), model(halved)
    torch.testing.assert_close(inside.found(0).boxes, 2 * outside.found(0).boxes, atol=1e-2, rtol=0)
    small = LABELS[2:, :1]  # a large object keeps its level in FCOS, and so differs
    losses = (
        Batch.of(inside).split(3)[2].inputs.loss(small),
        Batch.of(outside).split(3)[2].inputs.loss(half * small),
    )
    torch.testing.assert_close(*losses, atol=1e-3, rtol=1e-3)


def test_fcos_has_a_point_for_every_object():
    raw = built_in()(PICTURES)
    labels = torch.tensor(
        [[[10.2, 10.2, 11.7, 11.7, 0, 0], [0.0, 30.2, 64, 31.5, 1, 0], [0, 0, 64, 48, 2, 0]]]
    )
    matched = raw.coding.matched(raw.pyramid, raw.coding.anchors(raw.pyramid, "cpu"), labels)
    assert set(matched.flatten().tolist()) == {-1, 0, 1, 2}
    assert raw.loss(labels.expand(3, -1, -1))["loss"].isfinite()


def test_no_box_of_fcos_ends_before_it_starts():
    raw = built_in().eval()(PICTURES)
    boxes = replace(raw, logits=raw.logits + 9, offsets=raw.offsets - 2).detections().boxes
    assert boxes.numel() and (boxes[..., 2:] >= boxes[..., :2]).all()


def test_fcos_is_pruned_whole_and_every_weight_learns():
    model = pickle.loads(pickle.dumps(built_in()))
    with torch.autocast("cpu", torch.bfloat16):
        raw = model(PICTURES)
        loss = raw.loss(LABELS)["loss"]
    loss.backward()
    assert (raw.logits.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    assert raw.detections().boxes.dtype == torch.float32
    assert all(each.grad is not None and each.grad.isfinite().all() for each in model.parameters())
    space = hyperprune.trace(model.net, PICTURES)
    small = space.extract(space.sample(0.5, seed=0))
    for part in ("backbone", "neck", "heads"):
        dense, cut = (
            sum(p.numel() for p in net.get_submodule(part).parameters()) for net in (model.net, small)
        )
        assert cut < 0.4 * dense


@pytest.mark.parametrize("call", [(list(PICTURES),), (PICTURES, [{}] * 3)])
def test_a_call_in_torchvisions_way_is_told_where_boxes_come_from(call):
    with pytest.raises(InputError, match=r"This SSD takes one batch.*hyperprune\.load"):
        pair(one_stage.ssd)[1].net(*call)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_copy_runs_on_its_own_weights(name):
    model = pair(BUILDERS[name])[1].eval()
    for twin in (duplicate(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(PICTURES).logits, model(PICTURES).logits)
        next(twin.net.head.classification_head.parameters()).data.zero_()
        assert not torch.allclose(twin(PICTURES).logits, model(PICTURES).logits)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_student_is_nearest_to_its_teacher_when_it_is_the_same(name):
    raw = pair(BUILDERS[name])[1].eval()(PICTURES)
    raw = replace(raw, offsets=raw.offsets + 1)  # so that every box has an area
    assert float(raw.distance(raw, 1).detach()) == pytest.approx(0, abs=1e-5)
    for field in ("logits", "offsets"):
        other = replace(raw, **{field: getattr(raw, field) + torch.rand_like(getattr(raw, field))})
        assert other.distance(raw, 1) > raw.distance(raw, 1) + 1e-4
    sure = Detections(LABELS[..., :4], torch.full((3, 3), 0.9), LABELS[..., 4].long())
    torch.testing.assert_close(raw.distance(sure, 1), raw.loss(LABELS)["loss"])
    doubtful = sure._replace(scores=sure.scores / 9)
    torch.testing.assert_close(raw.distance(doubtful, 1), raw.loss(LABELS[[1, 1, 1]])["loss"])


def test_a_teacher_is_read_at_the_places_of_a_student_with_smaller_pictures():
    """Where both answer with the same function of a place in the input, nothing is left to learn."""

    def by_place(raw, shift=0.0):
        anchors = raw.coding.anchors(raw.pyramid, "cpu")
        x, y = centres(raw.pyramid.sizes.to_given(anchors)).unbind(1)
        logits = torch.stack([(x + shift) / 8 - 4, y / 8 - 4, 0 * x - 4], 1).expand(3, -1, -1)
        middle, box = centres(anchors), raw.pyramid.sizes.to_seen(torch.tensor([-20.0, -20, 120, 120]))
        offsets = torch.cat([middle - box[:2], box[2:] - middle], 1) / (anchors[:, 2:3] - anchors[:, :1])
        return OneStage(
            logits, offsets.log1p().expand(3, -1, -1), 0 * logits[..., :1] + 3, raw.pyramid, raw.coding
        )

    model = built_in().eval()
    teacher, student = (tree_map(torch.detach, each(PICTURES)) for each in (model, shrunk(model, (36, 48))))
    aligned, shifted = (by_place(student, shift).distance(by_place(teacher), 1) for shift in (0.0, 8.0))
    assert aligned < shifted / 5
