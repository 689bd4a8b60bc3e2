"""Boxes as offsets from anchors: RetinaNet (Lin et al., ICCV 2017) and SSD (Liu et al., ECCV 2016)."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.models.detection.losses import centres, giou_loss, iou, objects_in
from hyperprune.models.detection.one_stage import BACKGROUND, IGNORED, Coding, OneStage, Pyramid
from hyperprune.models.detection.points import Points
from hyperprune.protocols import Metrics
from hyperprune.structure.resize import Size

_GROWTH = math.log(1000 / 16)  # the most, as in torchvision


def padded(size: Size, multiple: int) -> Size:
    return size[0] + -size[0] % multiple, size[1] + -size[1] % multiple


@dataclass(frozen=True)
class Generated:
    """The anchors of one of torchvision's generators, for pictures that are padded to a `multiple`."""

    generator: Any
    multiple: int

    def __call__(self, pyramid: Pyramid, device: torch.device) -> Tensor:
        from torchvision.models.detection.image_list import ImageList

        size = padded(pyramid.sizes.seen, self.multiple)
        picture, *maps = (torch.empty(1, 0, *each, device=device) for each in (size, *pyramid.grids))
        return self.generator.forward(ImageList(picture, [size]), maps)[0]


@dataclass(frozen=True, kw_only=True)
class GeneratedPoints(Points):
    """torchvision's FCOS."""

    generated: Generated

    def anchors(self, pyramid: Pyramid, device: torch.device) -> Tensor:
        return self.generated(pyramid, device)


@dataclass(frozen=True)
class Anchored(Coding):
    generated: Generated
    weights: tuple[float, float]  # of the offsets of the centre, and of the logarithms of the sides
    high: float  # the IoU from which an anchor has an object

    def anchors(self, pyramid: Pyramid, device: torch.device) -> Tensor:
        return self.generated(pyramid, device)

    def encoded(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        sides = anchors[..., 2:] - anchors[..., :2]
        growth = (boxes[..., 2:] - boxes[..., :2]) / sides
        shift = (centres(boxes) - centres(anchors)) / sides
        return torch.cat([self.weights[0] * shift, self.weights[1] * growth.log()], -1)

    def decoded(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        sides = anchors[..., 2:] - anchors[..., :2]
        middle = centres(anchors) + offsets[..., :2] / self.weights[0] * sides
        half = (offsets[..., 2:] / self.weights[1]).clamp(max=_GROWTH).exp() * sides / 2
        return torch.cat([middle - half, middle + half], -1)

    def matched(self, pyramid: Pyramid, anchors: Tensor, labels: Tensor) -> Tensor:
        """Picture by picture, as there may be 100,000 anchors."""
        overlaps = (iou(anchors[:, None], each[:, :4]).where(objects_in(each), -1) for each in labels)
        return torch.stack([self.matched_by(each) for each in overlaps])

    @abstractmethod
    def matched_by(self, overlaps: Tensor) -> Tensor:
        """From the IoU of each anchor with each row of a picture's labels."""


@dataclass(frozen=True)
class RetinaAnchors(Anchored):
    low: float  # the IoU below which an anchor has none
    rescues: bool  # whether each object's best anchors count, however poor
    box_loss: str

    scales: ClassVar[bool] = False

    def matched_by(self, overlaps: Tensor) -> Tensor:
        best, row = overlaps.max(1)
        rescued = ((overlaps == overlaps.amax(0)) & (overlaps > 0)).any(1) & self.rescues
        return row.where((best >= self.high) | rescued, torch.where(best < self.low, BACKGROUND, IGNORED))

    def losses(self, raw: OneStage, anchors: Tensor, truth: Tensor, matched: Tensor) -> Metrics:
        positive = matched >= 0
        parts = {
            "class_loss": self.focal_loss(raw.logits, truth, matched),
            "box_loss": (self._box_losses(raw.offsets, anchors, truth[..., :4]) * positive).sum(1),
        }
        return {name: (part / positive.sum(1).clamp(min=1)).mean() for name, part in parts.items()}

    def _box_losses(self, offsets: Tensor, anchors: Tensor, boxes: Tensor) -> Tensor:
        from torchvision import ops

        if self.box_loss in ("l1", "smooth_l1"):
            beta = float(self.box_loss == "smooth_l1")
            return F.smooth_l1_loss(offsets, self.encoded(boxes, anchors), reduction="none", beta=beta).sum(2)
        losses = {"giou": giou_loss, "ciou": ops.complete_box_iou_loss, "diou": ops.distance_box_iou_loss}
        return losses[self.box_loss](self.decoded(offsets, anchors), boxes)


@dataclass(frozen=True)
class DefaultBoxes(Anchored):
    """SSD's. Its first output is the background."""

    negatives: float  # the hardest are learnt, so many for each positive

    def scores(self, logits: Tensor, centredness: Tensor | None) -> Tensor:
        return logits.softmax(-1)[..., 1:]

    def divergence(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return F.kl_div(ours.log_softmax(2), theirs.log_softmax(2), reduction="none", log_target=True).sum(2)

    def matched_by(self, overlaps: Tensor) -> Tensor:
        """Each object also takes its best anchor."""
        (best, row), (most, anchor) = overlaps.max(1), overlaps.max(0)
        rows = torch.arange(len(most), device=most.device).where(most >= 0, BACKGROUND)
        taken = torch.full_like(row, BACKGROUND).scatter_reduce(0, anchor, rows, "amax")
        return taken.where(taken >= 0, row.where(best >= self.high, BACKGROUND))

    def losses(self, raw: OneStage, anchors: Tensor, truth: Tensor, matched: Tensor) -> Metrics:
        positive, negative = matched >= 0, matched == BACKGROUND
        wanted = (truth[..., 4].long() + 1) * positive
        entropy = -raw.logits.log_softmax(2).gather(2, wanted[..., None])[..., 0]
        rank = entropy.detach().where(negative, -torch.inf).argsort(1, descending=True).argsort(1)
        hard = negative & (rank < self.negatives * positive.sum(1, keepdim=True))
        boxes = F.smooth_l1_loss(raw.offsets, self.encoded(truth[..., :4], anchors), reduction="none").sum(2)
        parts = {"class_loss": entropy * (positive | hard), "box_loss": boxes * positive}
        return {name: part.sum() / positive.sum().clamp(min=1) for name, part in parts.items()}
