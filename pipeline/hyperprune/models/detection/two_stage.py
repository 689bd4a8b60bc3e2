"""Faster R-CNN (Ren, He, Girshick and Sun, NeurIPS 2015): the raw outputs of torchvision's class.

The forward pass knows no labels, so the box head learns from the best proposals alone, to which torchvision
adds the true boxes. In their place, an object that no proposal overlaps enough takes the one that does most.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.errors import InputError
from hyperprune.models.detection.anchors import Generated, RetinaAnchors, padded
from hyperprune.models.detection.kinds import Kind, pyramid_of
from hyperprune.models.detection.losses import binary_divergence, in_crowds, iou, objects_in
from hyperprune.models.detection.one_stage import BACKGROUND, IGNORED, OneStage, Pyramid
from hyperprune.models.detection.raw import Detections, Raw, Selection, Sizes, clipped, registered
from hyperprune.models.detection.regions import Pooling, Proposing
from hyperprune.protocols import Metrics
from hyperprune.structure.copying import in_mode

_NEAR = 0.25  # the IoU from which a proposal may stand in for a better one
_CANDIDATES = 3000
_THINNEST = 1e-2  # pixels, of a box that is reported


def _box_loss(ours: Tensor, wanted: Tensor) -> Tensor:
    return F.smooth_l1_loss(ours, wanted, reduction="none", beta=1 / 9).sum(-1)


@dataclass(frozen=True)
class Sampled(RetinaAnchors):
    """Either stage. torchvision draws a sample with enough objects in it; its mean loss is taken here."""

    samples: int  # from each picture
    share: float  # of them that are objects, at most

    def chances(self, matched: Tensor) -> Tensor:
        """Of each anchor or region to be drawn, over the number that the whole batch draws."""
        positive, negative = matched >= 0, matched == BACKGROUND
        objects, others = (each.sum(1, keepdim=True) for each in (positive, negative))
        drawn = objects.clamp(max=int(self.samples * self.share))
        chances = positive * drawn / objects.clamp(min=1)
        chances = chances + negative * others.minimum(self.samples - drawn) / others.clamp(min=1)
        return chances / chances.sum().clamp(min=1)

    def losses(self, raw: OneStage, anchors: Tensor, truth: Tensor, matched: Tensor) -> Metrics:
        positive, chances = matched >= 0, self.chances(matched)
        objects = F.binary_cross_entropy_with_logits(raw.logits[..., 0], positive.float(), reduction="none")
        boxes = _box_loss(raw.offsets, self.encoded(truth[..., :4], anchors)) * positive
        return {"objectness_loss": (chances * objects).sum(), "proposal_loss": (chances * boxes).sum()}


@dataclass(frozen=True, eq=False)
class TwoStage(Raw):
    first: OneStage  # the region proposal network's
    regions: Tensor  # N×R×4, in the pixels that the network saw
    real: Tensor  # N×R; the others only fill the rows
    logits: Tensor  # N×R×(1 + K), the background first
    offsets: Tensor  # N×R×(1 + K)×4
    coding: Sampled
    ask: Callable[[Tensor], tuple[Tensor, Tensor]]  # the logits and offsets of any other regions

    def __len__(self) -> int:
        return len(self.logits)

    def loss(self, labels: Tensor) -> Metrics:
        parts = self.first.loss(labels)
        del parts["loss"]
        labels = torch.cat([self.first.pyramid.sizes.to_seen(labels[..., :4]), labels[..., 4:]], 2)
        matched = torch.stack(
            [self._matched(*each) for each in zip(self.regions, self.real, labels, strict=True)]
        )
        positive, chances = matched >= 0, self.coding.chances(matched)
        truth = labels.gather(1, matched.clamp(min=0)[..., None].expand(-1, -1, 6))
        columns = ((truth[..., 4].long() + 1) * positive)[..., None]
        wanted = self.coding.encoded(truth[..., :4].where(positive[..., None], self.regions), self.regions)
        offsets = self.offsets.float().gather(2, columns[..., None].expand(-1, -1, 1, 4))[:, :, 0]
        parts["class_loss"] = -(chances * self.logits.float().log_softmax(2).gather(2, columns)[..., 0]).sum()
        parts["box_loss"] = (chances * positive * _box_loss(offsets, wanted)).sum()
        return {"loss": torch.stack([*parts.values()]).sum(), **parts}

    def _matched(self, regions: Tensor, real: Tensor, labels: Tensor) -> Tensor:
        overlaps = iou(regions[:, None], labels[:, :4])
        near = overlaps >= min(_NEAR, self.coding.low)
        matched = self.coding.matched_by(overlaps.where(near & objects_in(labels) & real[:, None], -1))
        crowded = (matched == BACKGROUND) & in_crowds(regions, labels[None])[0]
        return matched.masked_fill(crowded | ~real, IGNORED)

    def found(self, picture: int) -> Detections:
        selection, sizes = self.coding.selection, self.first.pyramid.sizes
        scores = self.logits[picture].float().softmax(1)[:, 1:] * self.real[picture][:, None]
        scores, places, labels = selection.best(scores)
        offsets = self.offsets[picture].flatten(0, 1)[places * int(self.logits.shape[2]) + labels + 1]
        boxes = clipped(self.coding.decoded(offsets.float(), self.regions[picture][places]), sizes.seen)
        sides = boxes[:, 2:] - boxes[:, :2]
        (kept,) = torch.where((sides[:, 0] >= _THINNEST) & (sides[:, 1] >= _THINNEST))
        return selection.suppressed(sizes.to_given(boxes[kept]), scores[kept], labels[kept], sizes.given)

    def distance(self, teacher: Raw | Detections, temperature: float) -> Tensor:
        """Both stages, with the teacher's box head on our regions (Chen et al., NeurIPS 2017)."""
        if not (isinstance(teacher, TwoStage) and self._is_like(teacher)):
            return super().distance(teacher, temperature)
        given = self.first.pyramid.sizes.to_given(self.regions)
        logits, offsets = (x.float() for x in teacher.ask(teacher.first.pyramid.sizes.to_seen(given)))
        ours, theirs = ((x / temperature).log_softmax(2) for x in (self.logits.float(), logits))
        classes = temperature**2 * F.kl_div(ours, theirs, reduction="none", log_target=True).sum(2)
        boxes = (logits.softmax(2) * _box_loss(self.offsets.float(), offsets))[..., 1:].sum(2)
        second = ((classes + boxes) * self.real).sum() / self.real.sum().clamp(min=1)
        return second + self._proposal_distance(teacher, temperature)

    def _proposal_distance(self, teacher: "TwoStage", temperature: float) -> Tensor:
        """The teacher's objects weigh as much as the rest. At another size, its anchors mean other things."""
        ours, theirs = self.first, teacher.first
        if ours.pyramid != theirs.pyramid:
            return ours.loss(teacher.detections().as_labels())["loss"]
        logits = [each.logits[..., 0].float() for each in (ours, theirs)]
        objects, others = (
            x / (2 * x.sum().clamp(min=1)) for x in (logits[1].sigmoid() ** 2, (-logits[1]).sigmoid())
        )
        scores = temperature**2 * binary_divergence(*(x / temperature for x in logits))
        boxes = _box_loss(ours.offsets.float(), theirs.offsets.float())
        return ((objects + others) * scores + objects * boxes).sum()

    def _is_like(self, other: "TwoStage") -> bool:
        ours, theirs = (
            (each.logits.shape[2], each.coding.weights, each.first.pyramid.sizes.given)
            for each in (self, other)
        )
        return ours == theirs


registered(TwoStage, static=("coding", "ask"))


def _coding(net: Any, stage: Any, selection: Selection) -> Sampled:
    matcher, sampler = stage.proposal_matcher, stage.fg_bg_sampler
    anchors = Generated(net.rpn.anchor_generator, net.transform.size_divisible)
    matching = matcher.high_threshold, matcher.low_threshold, True
    sampling = sampler.batch_size_per_image, sampler.positive_fraction
    return Sampled(selection, anchors, stage.box_coder.weights[::2], *matching, "smooth_l1", *sampling)


def _forward(net: Any, pictures: Tensor) -> TwoStage:
    rpn, heads, sizes = net.rpn, net.roi_heads, Sizes.of(net, pictures)
    maps, limit = pyramid_of(net, pictures, sizes), heads.detections_per_img
    selection = Selection(heads.score_thresh, heads.nms_thresh, limit, max(_CANDIDATES, 10 * limit))
    pyramid = Pyramid.of(sizes, [*maps.values()], rpn.anchor_generator.num_anchors_per_location())
    logits, offsets = (
        torch.cat([x.permute(0, 2, 3, 1).reshape(len(x), -1, values) for x in levels], 1)
        for levels, values in zip(rpn.head([*maps.values()]), (1, 4), strict=True)
    )
    first, coding = (
        OneStage(logits, offsets, None, pyramid, _coding(net, rpn, selection)),
        _coding(net, heads, selection),
    )
    regions, real = net.proposing(first, rpn, coding.samples)
    outputs = _box_head(net, maps, sizes, regions)
    return TwoStage(first, regions, real, *outputs, coding, partial(_asked, net, maps, sizes))


def _box_head(net: Any, maps: Mapping[str, Tensor], sizes: Sizes, regions: Tensor) -> tuple[Tensor, Tensor]:
    heads, rows = net.roi_heads, [int(n) for n in regions.shape[:2]]
    levels = [x for name, x in maps.items() if name in heads.box_roi_pool.featmap_names]
    size = padded(sizes.seen, net.transform.size_divisible)
    logits, offsets = heads.box_predictor(
        heads.box_head(net.pooling(levels, regions[:, None], size, heads.box_roi_pool))
    )
    return logits.reshape(*rows, -1), offsets.reshape(*rows, -1, 4)


@torch.no_grad()
def _asked(net: Any, maps: Mapping[str, Tensor], sizes: Sizes, regions: Tensor) -> tuple[Tensor, Tensor]:
    with in_mode(net.roi_heads, False):
        return _box_head(net, maps, sizes, regions)


def _equip(net: Any) -> None:
    from torchvision.models.detection.roi_heads import RoIHeads
    from torchvision.models.detection.rpn import RegionProposalNetwork
    from torchvision.ops import MultiScaleRoIAlign

    heads, place = net.roi_heads, f"model.name: this {type(net).__name__}"
    passed_by = {
        "rpn": RegionProposalNetwork,
        "roi_heads": RoIHeads,
        "roi_heads.box_roi_pool": MultiScaleRoIAlign,
    }
    for path, kind in passed_by.items():
        if type(net.get_submodule(path)) is not kind:
            raise InputError(
                f"{place} has its own class as `{path}`, which would not run. Use {kind.__name__}."
            )
    if heads.has_mask() or heads.has_keypoint():
        raise InputError(
            f"{place} also predicts {'masks' if heads.has_mask() else 'keypoints'}, and task=detection ships "
            "only boxes. Use FasterRCNN, or prune its backbone with hyperprune.prune(part=...)."
        )
    net.proposing, net.pooling = Proposing().train(net.training), Pooling()


def _class_layers(_: Any) -> dict[str, tuple[int, int]]:
    return {"roi_heads.box_predictor.cls_score": (1, 1), "roi_heads.box_predictor.bbox_pred": (1, 4)}


TWO_STAGE = {"FasterRCNN": Kind(_forward, _class_layers, background=True, equip=_equip)}
