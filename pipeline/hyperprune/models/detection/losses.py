"""Terms that detectors' losses share. They mask and never index, so that a step does not wait for a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

_EPS = 1e-7


def areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def to_sides(points: Tensor, boxes: Tensor) -> Tensor:
    """The distances to the left, top, right and bottom. All are positive for a point inside its box."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def _shared_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    sides = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared, areas(first) + areas(second) - shared


def iou(first: Tensor, second: Tensor) -> Tensor:
    shared, union = _shared_and_union(first, second)
    return shared / (union + _EPS)


def giou_loss(first: Tensor, second: Tensor) -> Tensor:
    """Of each pair of boxes: Rezatofighi et al., Generalized Intersection over Union, CVPR 2019."""
    shared, union = _shared_and_union(first, second)
    corners = first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])
    hull = areas(torch.cat(corners, -1))
    return 1 - shared / (union + _EPS) + (hull - union) / (hull + _EPS)


def binary_divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """KL(theirs ‖ ours) of each logit's two outcomes."""
    present = theirs.sigmoid() * (F.logsigmoid(theirs) - F.logsigmoid(ours))
    return present + (-theirs).sigmoid() * (F.logsigmoid(-theirs) - F.logsigmoid(-ours))


def objects_in(labels: Tensor) -> Tensor:
    """Which rows are to be learnt: neither padding nor crowds."""
    return (labels[..., 4] >= 0) & (labels[..., 5] == 0)


def in_crowds(anchors: Tensor, labels: Tensor) -> Tensor:
    """For each picture and anchor, whether its centre lies in a crowd, where nothing is background."""
    x, y = centres(anchors)[:, None].unbind(-1)
    left, top, right, bottom, classes, crowd = labels[:, None].unbind(-1)
    return ((x > left) & (x < right) & (y > top) & (y < bottom) & (classes >= 0) & (crowd > 0)).any(2)
