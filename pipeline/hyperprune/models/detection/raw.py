"""What a detector returns before decoding, and the boxes that come of it.

Labels are float32 N×M×6: x1, y1, x2, y2 in the input's pixels, the class (−1 in padding), and 1 for a crowd.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import register_pytree_node

from hyperprune.models.detection.suppression import nms
from hyperprune.protocols import Metrics
from hyperprune.structure.resize import Size, shrink_of

LIMIT = 100  # boxes for a picture, as COCO counts
_SURE = 0.4  # the score from which a teacher's box stands in for a label


class Detections(NamedTuple):
    """Of one picture, or with a first axis of pictures. The best box comes first."""

    boxes: Tensor  # D×4: x1, y1, x2, y2 in the input's pixels
    scores: Tensor
    labels: Tensor  # indices of classes; −1 in padding

    @classmethod
    def of(cls, pictures: Sequence[Sequence[Tensor]]) -> Self:
        """A batch of single pictures' detections, padded to the longest."""
        columns = zip(zip(*pictures, strict=True), (0, 0, -1), strict=True)
        return cls(*(pad_sequence(list(column), True, fill) for column, fill in columns))

    def pictures(self) -> list[Self]:
        """Each picture of a batch, without its padding."""
        return [type(self)(*(x[each[2] >= 0] for x in each)) for each in zip(*self, strict=True)]

    def detections(self) -> Self:
        return self

    def as_labels(self) -> Tensor:
        """The sure ones of a batch, in the form that a loss takes."""
        classes = self.labels.where(self.scores >= _SURE, -1)[..., None]
        rows = torch.cat([self.boxes, classes, torch.zeros_like(classes)], 2)
        return nn.functional.pad(rows, (0, 0, 0, 1), value=-1)  # there may be none


@dataclass(frozen=True)
class Sizes:
    """Heights and widths. They differ where the resolution lever shrinks the pictures."""

    given: Size  # of the caller's pictures, in whose pixels all labels and detections are
    seen: Size  # of those that the network ran on

    @classmethod
    def of(cls, net: nn.Module, pictures: Tensor) -> Self:
        """From within the `forward` of `net`."""
        height, width = map(int, pictures.shape[2:])
        if not (shrink := shrink_of(net)):
            return cls((height, width), (height, width))
        scales = [old / new for old, new in zip(shrink.given, shrink.size, strict=True)]
        return cls((round(height * scales[0]), round(width * scales[1])), (height, width))

    def to_given(self, boxes: Tensor) -> Tensor:
        return _scaled(boxes, self.seen, self.given)

    def to_seen(self, boxes: Tensor) -> Tensor:
        return _scaled(boxes, self.given, self.seen)


def _scaled(boxes: Tensor, old: Size, new: Size) -> Tensor:
    if old == new:
        return boxes
    across, down = new[1] / old[1], new[0] / old[0]
    return torch.stack([x * k for x, k in zip(boxes.unbind(-1), (across, down) * 2, strict=True)], -1)


def clipped(boxes: Tensor, size: Size) -> Tensor:
    return boxes.clamp(min=0).minimum(boxes.new_tensor([size[1], size[0]] * 2))


class Raw(ABC):
    """A frozen dataclass that is `registered`. Its tensors have a row for each picture."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of pictures."""

    @abstractmethod
    def loss(self, labels: Tensor) -> Metrics:
        """In float32: the "loss", and the parts that it is the sum of."""

    @abstractmethod
    def found(self, picture: int) -> Detections:
        """One picture's boxes, decoded and suppressed. It can be traced to ONNX."""

    @torch.no_grad()
    def detections(self) -> Detections:
        return Detections.of([self.found(picture) for picture in range(len(self))])

    def distance(self, teacher: "Raw | Detections", temperature: float) -> Tensor:
        """Any detector can teach by the boxes that it is sure of. A subclass may follow more."""
        return self.loss(teacher.detections().as_labels())["loss"]


R = TypeVar("R", bound=Raw)


def registered(kind: type[R], static: Sequence[str]) -> None:
    """Make a dataclass a pytree. Its `static` fields hold no tensors."""
    dataclass_: Any = kind
    names = [each.name for each in fields(dataclass_) if each.name not in static]

    def flatten(raw: R) -> tuple[list[Any], Any]:
        return [getattr(raw, name) for name in names], tuple(getattr(raw, name) for name in static)

    def unflatten(children: Any, context: Any) -> R:
        return kind(**dict(zip([*names, *static], [*children, *context], strict=True)))

    register_pytree_node(kind, flatten, unflatten)


@dataclass(frozen=True)
class Selection:
    """From every place's boxes and scores to the few that are reported."""

    threshold: float  # of the score
    overlap: float  # the IoU above which the lesser of a class's two boxes is suppressed
    limit: int = LIMIT
    candidates: int = 1000  # at most so many enter the suppression

    def best(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of scores for each place and class, the candidates: their scores, places and classes."""
        places, classes = map(int, scores.shape)
        top, index = scores.flatten().topk(min(self.candidates, places * classes))
        (kept,) = torch.where(top > self.threshold)
        index = index[kept]
        place = index.div(classes, rounding_mode="trunc")
        return top[kept], place, index - place * classes

    def suppressed(self, boxes: Tensor, scores: Tensor, labels: Tensor, size: Size) -> Detections:
        """Non-maximum suppression within each class, of boxes that are clipped to a picture of `size`."""
        boxes = clipped(boxes, size)
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:].maximum(boxes[:, :2])], 1)  # thin sides may cross
        apart = boxes + labels[:, None].to(boxes.dtype) * (max(size) + 1)
        kept = nms(apart, scores, self.overlap, self.limit)
        return Detections(boxes[kept], scores[kept], labels[kept])


class Detecting(nn.Module):
    """What is exported: from a batch of one picture to its `boxes`, `scores` and `labels`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, picture: Tensor) -> Detections:
        return self.model(picture).found(0)
