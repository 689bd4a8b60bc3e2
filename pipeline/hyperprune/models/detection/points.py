"""Boxes as distances from a point to their sides: Tian, Shen, Chen and He, FCOS, ICCV 2019."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.models.detection.losses import areas, centres, giou_loss, objects_in, to_sides
from hyperprune.models.detection.one_stage import BACKGROUND, Coding, OneStage, Pyramid
from hyperprune.protocols import Metrics

_FARTHEST = 8.0  # the logarithm of a distance in strides, which must not overflow


@dataclass(frozen=True)
class Points(Coding):
    """An anchor is a cell of its level, whose side is the unit of its distances."""

    strides: tuple[int, ...]
    reach: float = 8.0  # a level has the objects whose farthest side is from half so many strides to so many
    radius: float = 1.5  # in strides: how far from an object's centre its points may lie

    power: ClassVar[int] = 4  # as its scores are square roots

    def anchors(self, pyramid: Pyramid, device: torch.device) -> Tensor:
        levels = []
        for (height, width), stride in zip(pyramid.grids, self.strides, strict=True):
            down, across = (torch.arange(n, device=device).float() for n in (height, width))
            x, y = across.expand(height, width), down[:, None].expand(height, width)
            levels.append(stride * torch.stack([x, y, x + 1, y + 1], -1).flatten(0, 1))
        return torch.cat(levels)

    def decoded(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        middle, sides = centres(anchors), anchors[..., 2:] - anchors[..., :2]
        return torch.cat([middle - offsets[..., :2] * sides, middle + offsets[..., 2:] * sides], -1)

    def scores(self, logits: Tensor, centredness: Tensor | None) -> Tensor:
        assert centredness is not None
        return (logits.sigmoid() * centredness.sigmoid()).sqrt()

    def matched(self, pyramid: Pyramid, anchors: Tensor, labels: Tensor) -> Tensor:
        """A point that several objects claim goes to the smallest."""
        claims = self.claims(pyramid, anchors, labels[:, None, :, :4]) & objects_in(labels)[:, None]
        smallest, row = areas(labels)[:, None].where(claims, torch.inf).min(2)
        return row.where(smallest.isfinite(), BACKGROUND)

    def claims(self, pyramid: Pyramid, anchors: Tensor, boxes: Tensor) -> Tensor:
        """For each picture, anchor and box. Levels keep their objects when the pictures are shrunk."""
        points, stride = centres(anchors)[:, None], (anchors[:, 2] - anchors[:, 0])[:, None]
        sides = to_sides(points, boxes)
        near = (points - centres(boxes)).abs().amax(-1) < self.radius * stride
        scale = math.sqrt(math.prod(pyramid.sizes.seen) / math.prod(pyramid.sizes.given))
        upper = self.reach * scale * stride
        lower, farthest = upper / 2, sides.amax(-1)
        lower[: pyramid.counts[0]], upper[-pyramid.counts[-1] :] = 0, torch.inf
        return near & (sides.amin(-1) > 0) & (farthest > lower) & (farthest < upper)

    def losses(self, raw: OneStage, anchors: Tensor, truth: Tensor, matched: Tensor) -> Metrics:
        assert raw.centredness is not None
        positive = matched >= 0
        sides = to_sides(centres(anchors), truth[..., :4]).unflatten(-1, (2, 2))
        wanted = self.centredness((sides.amin(-2) / sides.amax(-2)).clamp(min=0).prod(-1).sqrt(), sides)
        centredness = F.binary_cross_entropy_with_logits(raw.centredness[..., 0], wanted, reduction="none")
        weights = self.box_weights(matched, wanted)
        parts = {
            "class_loss": self.focal_loss(raw.logits, truth, matched),
            "box_loss": giou_loss(self.decoded(raw.offsets, anchors), truth[..., :4]) * weights,
            "centredness_loss": centredness * positive,
        }
        return {name: part.sum() / positive.sum().clamp(min=1) for name, part in parts.items()}

    def centredness(self, exact: Tensor, sides: Tensor) -> Tensor:
        return exact

    def box_weights(self, matched: Tensor, centredness: Tensor) -> Tensor:
        """Of each point's box in the loss. They add up to the number of points that have an object."""
        return matched >= 0


@dataclass(frozen=True)
class EveryObject(Points):
    """An object that no point claims, as it is small or thin, gets the nearest of the finest level.

    Distances are learnt as logarithms, and each object's box counts the same, so that small ones fit as well.
    """

    def decoded(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return super().decoded(offsets.clamp(max=_FARTHEST).exp() - 1, anchors)

    def box_weights(self, matched: Tensor, centredness: Tensor) -> Tensor:
        """An object's is shared among its points by their centredness."""
        positive, rows = matched >= 0, matched.clamp(0, matched.shape[1] - 1)
        own = centredness.where(positive, 0)
        totals = torch.zeros_like(own).scatter_add_(1, rows, own)
        shares = own / totals.gather(1, rows).clamp(min=1e-6)
        return shares * positive.sum() / shares.sum().clamp(min=1e-6)

    def claims(self, pyramid: Pyramid, anchors: Tensor, boxes: Tensor) -> Tensor:
        claims = super().claims(pyramid, anchors, boxes)
        finest = centres(anchors[: pyramid.counts[0]])[:, None]
        nearest = (finest - centres(boxes)).square().sum(-1).argmin(1, keepdim=True)
        places = torch.arange(len(anchors), device=anchors.device)[:, None]
        return claims | ((places == nearest) & ~claims.any(1, keepdim=True))

    def centredness(self, exact: Tensor, sides: Tensor) -> Tensor:
        """Such a point may lie outside its box, and must not learn to score nothing."""
        return exact.where(sides.amin((-2, -1)) > 0, 0.5)
