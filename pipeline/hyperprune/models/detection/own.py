"""A detector of the user's own, which gives scored boxes and leaves assignment, loss and suppression to us.

Each object goes to the predictions that suit it best, by score and overlap together (Feng et al., TOOD,
ICCV 2021), so no anchors need be known. The loss is that of Li et al., Generalized Focal Loss, NeurIPS 2020.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.models.detection.losses import binary_divergence, giou_loss, in_crowds, iou, objects_in
from hyperprune.models.detection.raw import LIMIT, Detections, Raw, Selection, Sizes, registered
from hyperprune.protocols import Metrics
from hyperprune.structure.calls import tensors_in

CONTRACT = (
    'Given N×C×H×W pictures, and in training mode too, it has to return {"logits": N×A×K, "boxes": N×A×4}: '
    "for each of A places, a logit for each class and x1, y1, x2, y2 in those pictures' pixels, before any "
    "threshold or suppression."
)
_HOOK = -2  # its key, which torch's own numbers never replace
_TAKEN, _SCORE_POWER, _OVERLAP_POWER = 10, 0.5, 6  # predictions for each object, and what ranks them
_BOX_WEIGHT = 2.0


@dataclass(frozen=True, eq=False)
class ScoredBoxes(Raw):
    logits: Tensor  # N×A×K
    boxes: Tensor  # N×A×4, in the pixels that the network saw
    sizes: Sizes
    selection: Selection

    def __len__(self) -> int:
        return len(self.logits)

    def fault(self, pictures: int, classes: int) -> str | None:
        """How these outputs break the `CONTRACT`."""
        shapes, places = [list(x.shape) for x in (self.logits, self.boxes)], self.boxes.shape[1:2]
        if shapes != [[pictures, *places, classes], [pictures, *places, 4]]:
            return f"gives the shapes {shapes[0]} and {shapes[1]} for N={pictures} and K={classes}"
        if self.boxes.abs().amax() < min(self.sizes.seen) / 4:
            return "gives boxes that all lie at the picture's origin, as fractions or offsets would"
        if (self.boxes[..., 2:] < self.boxes[..., :2]).any(2).float().mean() > 0.5:
            return "gives boxes that mostly end before they start, as centres and sizes would"
        return None

    def _given(self, boxes: Tensor) -> Tensor:
        """With their corners in order, which training may have crossed."""
        first, second = boxes[..., :2].float(), boxes[..., 2:].float()
        return self.sizes.to_given(torch.cat([first.minimum(second), first.maximum(second)], -1))

    def loss(self, labels: Tensor) -> Metrics:
        logits, boxes = self.logits.float(), self._given(self.boxes)
        pictures = zip(logits.detach(), boxes.detach(), labels, strict=True)
        truth, weights, wanted, counted = map(
            torch.stack, zip(*(_assigned(*each) for each in pictures), strict=True)
        )
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        parts = {
            "class_loss": (entropy * (logits.sigmoid() - wanted).square()).sum(2) * counted,
            "box_loss": _BOX_WEIGHT * weights * giou_loss(boxes, truth),
        }
        parts = {name: part.sum() / weights.sum().clamp(min=1) for name, part in parts.items()}
        return {"loss": torch.stack([*parts.values()]).sum(), **parts}

    def found(self, picture: int) -> Detections:
        scores, places, labels = self.selection.best(self.logits[picture].float().sigmoid())
        boxes = self._given(self.boxes[picture][places])
        return self.selection.suppressed(boxes, scores, labels, self.sizes.given)

    def distance(self, teacher: Raw | Detections, temperature: float) -> Tensor:
        """Place by place, from a teacher with the same places."""
        alike = isinstance(teacher, ScoredBoxes) and teacher.sizes == self.sizes
        if not (isinstance(teacher, ScoredBoxes) and alike and teacher.logits.shape == self.logits.shape):
            return super().distance(teacher, temperature)
        ours, theirs = self.logits.float(), teacher.logits.float()
        classes = temperature**2 * binary_divergence(ours / temperature, theirs / temperature).sum(2)
        weights = theirs.sigmoid().amax(2).square()
        boxes = weights * giou_loss(self._given(self.boxes), teacher._given(teacher.boxes))
        return (classes / 4 + _BOX_WEIGHT * boxes).sum() / weights.sum().clamp(min=len(self))


registered(ScoredBoxes, static=("sizes", "selection"))


def _assigned(logits: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each place of one picture: its object's box, its weight, its scores, and whether those count."""
    classes, pairs = labels[:, 4].long().clamp(min=0), (boxes[:, None], labels[:, :4])
    nearness = 1 - giou_loss(*pairs) / 2  # unlike the IoU, it ranks boxes that do not touch the object too
    merit = (logits.sigmoid()[:, classes] ** _SCORE_POWER * nearness**_OVERLAP_POWER).clamp(min=1e-30)
    best = merit.topk(min(_TAKEN, len(boxes)), 0).indices
    claimed = torch.zeros_like(merit, dtype=torch.bool).scatter(0, best, True) & objects_in(labels)
    row = nearness.where(claimed, -1).argmax(1)  # a place that several objects claim goes to the nearest
    taken = claimed & (row[:, None] == torch.arange(len(labels), device=row.device))
    shares = merit * taken / (merit * taken).amax(0).clamp(min=1e-30)
    scores = (shares * (iou(*pairs) * taken).amax(0)).sum(1)
    own = classes[row, None] == torch.arange(logits.shape[1], device=row.device)
    counted = taken.any(1) | ~in_crowds(boxes, labels[None])[0]
    return labels[row, :4], shares.sum(1), own * scores[:, None], counted


@dataclass(frozen=True)
class _Reading:
    """A forward hook. What it cannot read it passes on, and `prepare` says what is wrong."""

    selection: Selection

    def __call__(self, net: nn.Module, args: Any, kwargs: Any, outputs: Any) -> Any:
        logits, boxes = (
            outputs.get(key) if isinstance(outputs, Mapping) else None for key in ("logits", "boxes")
        )
        if not (isinstance(logits, Tensor) and isinstance(boxes, Tensor)):
            return outputs
        return ScoredBoxes(logits, boxes, Sizes.of(net, next(tensors_in((args, kwargs)))), self.selection)


def own_detector(net: nn.Module, options: Mapping[str, Any]) -> nn.Module:
    limit = int(options.get("limit", LIMIT))
    net._forward_hooks[_HOOK] = _Reading(
        Selection(threshold=0.05, overlap=0.6, limit=limit, candidates=10 * limit)
    )
    net._forward_hooks_with_kwargs[_HOOK] = True
    vars(net)["answers_in_input_pixels"] = True
    return net
