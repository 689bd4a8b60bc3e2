"""torchvision's one-stage detectors: how each runs up to its decoding, and where it has its classes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.models.detection.anchors import (
    DefaultBoxes,
    Generated,
    GeneratedPoints,
    RetinaAnchors,
    padded,
)
from hyperprune.models.detection.one_stage import Coding, OneStage, Pyramid
from hyperprune.models.detection.raw import Raw, Selection, Sizes

_CANDIDATES = 1000  # over all levels and classes, at least


class Kind(NamedTuple):
    forward: Callable[[Any, Tensor], Raw]  # given the network and a batch of normalised pictures
    # By path, the layers whose outputs are laid out as anchors × classes × values: the first and the last.
    class_layers: Callable[[Any], dict[str, tuple[int, int]]]
    background: bool = False  # whether the first of those classes is the background
    equip: Callable[[Any], None] | None = None  # refuses what cannot run, and adds what `forward` needs


def pyramid_of(net: Any, pictures: Tensor, sizes: Sizes) -> dict[str, Tensor]:
    """The backbone's maps. The pictures are padded as the network's own transform pads them."""
    height, width = padded(sizes.seen, net.transform.size_divisible)
    if (height, width) != sizes.seen:
        pictures = F.pad(pictures, (0, width - sizes.seen[1], 0, height - sizes.seen[0]))
    maps = net.backbone(pictures)
    return {"0": maps} if isinstance(maps, Tensor) else maps


def _raw(net: Any, pictures: Tensor, coding: Coding) -> OneStage:
    maps = list(pyramid_of(net, pictures, sizes := Sizes.of(net, pictures)).values())
    pyramid = Pyramid.of(sizes, maps, net.anchor_generator.num_anchors_per_location())
    outputs = net.head(maps)
    logits, offsets = outputs["cls_logits"], outputs["bbox_regression"]
    return OneStage(logits, offsets, outputs.get("bbox_ctrness"), pyramid, coding)


def _selection(net: Any) -> Selection:
    candidates = max(net.topk_candidates, _CANDIDATES, 3 * net.detections_per_img)
    return Selection(net.score_thresh, net.nms_thresh, net.detections_per_img, candidates)


def _generated(net: Any) -> Generated:
    return Generated(net.anchor_generator, net.transform.size_divisible)


def _fcos(net: Any, pictures: Tensor) -> OneStage:
    coding = GeneratedPoints(
        _selection(net), (), radius=net.center_sampling_radius, generated=_generated(net)
    )
    return _raw(net, pictures, coding)


def _retinanet(net: Any, pictures: Tensor) -> OneStage:
    matcher, loss = net.proposal_matcher, net.head.regression_head._loss_type
    matching = matcher.high_threshold, matcher.low_threshold, matcher.allow_low_quality_matches
    coding = RetinaAnchors(_selection(net), _generated(net), net.box_coder.weights[::2], *matching, loss)
    return _raw(net, pictures, coding)


def _ssd(net: Any, pictures: Tensor) -> OneStage:
    matching = net.proposal_matcher.high_threshold, net.neg_to_pos_ratio
    coding = DefaultBoxes(_selection(net), _generated(net), net.box_coder.weights[::2], *matching)
    return _raw(net, pictures, coding)


def _shared_layer(net: Any) -> dict[str, tuple[int, int]]:
    return {"head.classification_head.cls_logits": (net.anchor_generator.num_anchors_per_location()[0], 1)}


def _layer_of_each_level(net: Any) -> dict[str, tuple[int, int]]:
    layers = {}
    for level, anchors in enumerate(net.anchor_generator.num_anchors_per_location()):
        block = f"head.classification_head.module_list.{level}"
        inside = net.get_submodule(block).named_modules(prefix=block)
        layers[[path for path, each in inside if isinstance(each, nn.Conv2d)][-1]] = anchors, 1
    return layers


ONE_STAGE = {
    "FCOS": Kind(_fcos, _shared_layer),
    "RetinaNet": Kind(_retinanet, _shared_layer),
    "SSD": Kind(_ssd, _layer_of_each_level, background=True),
}
