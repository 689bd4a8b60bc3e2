"""The raw outputs of detectors that score each place of a feature pyramid: FCOS, RetinaNet and SSD.

The losses equal torchvision's, but take a padded batch whole, and know crowds.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.models.detection.losses import binary_divergence, centres, giou_loss, in_crowds
from hyperprune.models.detection.raw import Detections, Raw, Selection, Sizes, registered
from hyperprune.protocols import Metrics
from hyperprune.structure.resize import Size

BACKGROUND, IGNORED = -1, -2  # in place of the label that an anchor is matched to
_ALPHA = 0.25  # the focal loss's weight of an object, which brings a teacher's term to the same scale


@dataclass(frozen=True)
class Pyramid:
    sizes: Sizes
    grids: tuple[Size, ...]  # of each level, the finest first
    depths: tuple[int, ...]  # its anchors at each cell

    @classmethod
    def of(cls, sizes: Sizes, maps: Sequence[Tensor], depths: Sequence[int]) -> Self:
        return cls(sizes, tuple((int(x.shape[2]), int(x.shape[3])) for x in maps), tuple(depths))

    @property
    def counts(self) -> list[int]:
        return [height * width * n for (height, width), n in zip(self.grids, self.depths, strict=True)]

    def maps(self, rows: Tensor) -> list[Tensor]:
        """From N×anchors×C to each level's N×(depth·C)×H×W."""
        levels = zip(rows.split(self.counts, 1), self.grids, strict=True)
        return [level.reshape(len(rows), *grid, -1).permute(0, 3, 1, 2) for level, grid in levels]


@dataclass(frozen=True)
class Coding(ABC):
    """How one kind of head is read and trained. All its boxes are in the pixels that the network saw."""

    selection: Selection

    scales: ClassVar[bool] = True  # whether an object keeps its level and anchor in a smaller picture
    power: ClassVar[int] = 2  # of a teacher's score, which weighs its box; it all but mutes the background

    @abstractmethod
    def anchors(self, pyramid: Pyramid, device: torch.device) -> Tensor:
        """A box for each row of the outputs."""

    @abstractmethod
    def decoded(self, offsets: Tensor, anchors: Tensor) -> Tensor: ...

    @abstractmethod
    def matched(self, pyramid: Pyramid, anchors: Tensor, labels: Tensor) -> Tensor:
        """For each picture and anchor, its row of the labels, or `BACKGROUND` or `IGNORED`."""

    @abstractmethod
    def losses(self, raw: "OneStage", anchors: Tensor, truth: Tensor, matched: Tensor) -> Metrics:
        """`truth` has a row of the labels for each anchor, which counts only where one is `matched`."""

    def scores(self, logits: Tensor, centredness: Tensor | None) -> Tensor:
        return logits.sigmoid()

    def divergence(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """Between the logits of each anchor."""
        return _ALPHA * binary_divergence(ours, theirs).sum(-1)

    def focal_loss(self, logits: Tensor, truth: Tensor, matched: Tensor) -> Tensor:
        """Each picture's sum: Lin et al., Focal Loss for Dense Object Detection, ICCV 2017."""
        from torchvision.ops import sigmoid_focal_loss

        classes = torch.arange(logits.shape[2], device=logits.device)
        wanted = (truth[..., 4:5] == classes) & (matched >= 0)[..., None]
        losses = sigmoid_focal_loss(logits, wanted.float()).sum(2)
        return (losses * (matched != IGNORED)).sum(1)


@dataclass(frozen=True, eq=False)
class OneStage(Raw):
    logits: Tensor  # N×anchors×outputs, level by level; `pyramid.maps` lays them out
    offsets: Tensor  # N×anchors×4
    centredness: Tensor | None  # N×anchors×1 logits, in FCOS
    pyramid: Pyramid
    coding: Coding

    def __len__(self) -> int:
        return len(self.logits)

    def _float(self) -> "OneStage":
        centredness = None if self.centredness is None else self.centredness.float()
        return OneStage(self.logits.float(), self.offsets.float(), centredness, self.pyramid, self.coding)

    def _anchors(self) -> Tensor:
        return self.coding.anchors(self.pyramid, self.logits.device)

    def _boxes(self) -> Tensor:
        """Every anchor's, in the input's pixels."""
        return self.pyramid.sizes.to_given(self.coding.decoded(self.offsets.float(), self._anchors()))

    def loss(self, labels: Tensor) -> Metrics:
        anchors = self._anchors()
        labels = torch.cat([self.pyramid.sizes.to_seen(labels[..., :4]), labels[..., 4:]], 2)
        matched = self.coding.matched(self.pyramid, anchors, labels)
        matched = matched.masked_fill((matched == BACKGROUND) & in_crowds(anchors, labels), IGNORED)
        truth = labels.gather(1, matched.clamp(min=0)[..., None].expand(-1, -1, 6))
        # An anchor without an object gets its own box, so that no masked term is infinite.
        truth = torch.cat([truth[..., :4].where(matched[..., None] >= 0, anchors), truth[..., 4:]], 2)
        parts = self.coding.losses(self._float(), anchors, truth, matched)
        return {"loss": torch.stack([*parts.values()]).sum(), **parts}

    def found(self, picture: int) -> Detections:
        coding, sizes = self.coding, self.pyramid.sizes
        centredness = None if self.centredness is None else self.centredness[picture].float()
        every = coding.scores(self.logits[picture].float(), centredness)
        scores, places, labels = coding.selection.best(every)
        boxes = coding.decoded(self.offsets[picture][places].float(), self._anchors()[places])
        return coding.selection.suppressed(sizes.to_given(boxes), scores, labels, sizes.given)

    def distance(self, teacher: Raw | Detections, temperature: float) -> Tensor:
        """Place by place: the classes everywhere, and the boxes by how sure the teacher is of an object."""
        if not (isinstance(teacher, OneStage) and self._is_like(teacher)):
            return super().distance(teacher, temperature)
        ours, theirs = self._float(), teacher._float()

        here = partial(theirs._sampled, ours)
        # Boxes are never blended, as neighbouring cells may see different objects.
        sure = theirs.coding.scores(theirs.logits, theirs.centredness).amax(2, keepdim=True)
        weights = here(sure, "nearest")[..., 0] ** self.coding.power
        boxes = giou_loss(ours._boxes(), here(theirs._boxes(), "nearest"))
        if ours.centredness is not None and theirs.centredness is not None:
            boxes = boxes + binary_divergence(ours.centredness, here(theirs.centredness))[..., 0]
        classes = self.coding.divergence(ours.logits / temperature, here(theirs.logits) / temperature)
        return (temperature**2 * classes + weights * boxes).sum() / weights.sum().clamp(min=len(self))

    def _sampled(self, other: "OneStage", rows: Tensor, mode: str = "bilinear") -> Tensor:
        """`rows`, which has one for each of our anchors, at the places of the other's."""
        if self.pyramid == other.pyramid:
            return rows
        levels = []
        for values, ours, theirs in zip(self.pyramid.maps(rows), self._cells(), other._cells(), strict=True):
            first, last = ours[:, :1, :1], ours[:, -1:, -1:]
            places = (2 * (theirs - first) / (last - first).clamp(min=1) - 1).expand(len(rows), -1, -1, -1)
            level = F.grid_sample(values, places, mode, "border", align_corners=True)
            levels.append(level.permute(0, 2, 3, 1).reshape(len(rows), -1, rows.shape[2]))
        return torch.cat(levels, 1)

    def _cells(self) -> list[Tensor]:
        """For each level, 1×H×W×2: the x and y of its cells in the input's pixels."""
        points = centres(self.pyramid.sizes.to_given(self._anchors()))
        return [level[:, :2].permute(0, 2, 3, 1) for level in self.pyramid.maps(points[None])]

    def _is_like(self, other: "OneStage") -> bool:
        """Whether each anchor of one answers to an anchor of the other."""
        ours, theirs = self.pyramid, other.pyramid
        return (
            type(self.coding) is type(other.coding)
            and self.logits.shape[2] == other.logits.shape[2]
            and (ours.depths, ours.sizes.given) == (theirs.depths, theirs.sizes.given)
            and (self.coding.scales or ours.sizes.seen == theirs.sizes.seen)
        )


registered(OneStage, static=("pyramid", "coding"))
