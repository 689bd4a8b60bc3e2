"""Another run's detector as a teacher."""

import torch

from hyperprune.models.detection.raw import Detections, Raw, Sizes
from hyperprune.models.model import Card


def for_student(found: Raw | Detections, card: Card, rows: list[int], size: list[int]) -> Raw | Detections:
    """What the teacher of `card` has `found`, for a student of this input `size` and these of its classes."""
    if rows == list(range(len(card.classes))) and size == card.input_shape[1:]:
        return found
    boxes, scores, labels = found.detections()
    places = [rows.index(row) if row in rows else -1 for row in range(len(card.classes))]
    classes = torch.tensor([*places, -1], device=labels.device)[labels]
    sizes = Sizes((size[0], size[1]), (card.input_shape[1], card.input_shape[2]))
    return Detections(sizes.to_given(boxes), scores, classes)
