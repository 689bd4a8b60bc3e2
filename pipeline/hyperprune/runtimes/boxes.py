"""A detector's file: its outputs, and comparing lists of boxes in any order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from hyperprune.models.model import Model

_TIE, _NEAR = 1e-5, 1e-3  # scores that rounding may reorder; scores, and shares of a picture, that agree
_AGREEING = 0.75  # of the boxes: a tie or a threshold that falls the other way changes a few
_DOUBTFUL = 0.25  # the most that is taken for a detector's threshold
_LEAST_WEIGHT = 0.01  # of a picture, so that a detector that is sure of nothing has nothing to lose


class Found(NamedTuple):
    """In one picture. The fields are the outputs of the file."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def detects(model: nn.Module) -> bool:
    return isinstance(model, Model) and model.card.detects


def finds_boxes(runtime: Any) -> bool:
    """Whether a session is a detector's, which takes one picture at a time."""
    ports = runtime.get_outputs()[: len(Found._fields)]  # calibration adds others
    takes_one = [(port.shape[:1], len(port.shape)) for port in runtime.get_inputs()] == [([1], 4)]
    return tuple(port.name for port in ports) == Found._fields and len(ports[0].shape) == 2 and takes_one


def require_same(found: Sequence[Found], expected: Sequence[Found], side: int) -> None:
    """Most boxes of each side are among the other's. Where scores tie, either box may have been kept."""
    agreeing = []
    for ours, theirs in [*zip(found, expected, strict=True), *zip(expected, found, strict=True)]:
        tied = (np.abs(ours.scores[:, None] - ours.scores) <= _TIE).sum(1) > 1
        scored = np.abs(ours.scores[:, None] - theirs.scores) <= _NEAR
        placed = np.abs(ours.boxes[:, None] - theirs.boxes).max(-1) <= _NEAR * side
        same = placed & (ours.labels[:, None] == theirs.labels)
        agreeing += (scored & (same | tied[:, None])).any(1).tolist()
    if sum(agreeing) < _AGREEING * len(agreeing):
        raise ValueError(f"only {np.mean(agreeing):.0%} of the boxes are the same in the file and in PyTorch")


def disagreement(found: Sequence[Found], expected: Sequence[Found]) -> float:
    """From 0 to 1: the mean over the boxes of both sides of how far the other side's most similar one is.

    Similarity is IoU times the ratio of the scores, within a class. A box counts by the square of its
    score's lead over the lowest, since the doubtful ones come and go, and do little to mAP.
    """
    floor = min(each.scores.min(initial=_DOUBTFUL) for each in (*found, *expected))
    lost, total = 0.0, _LEAST_WEIGHT * len(found)
    for ours, theirs in zip(found, expected, strict=True):
        ratio = np.minimum.outer(ours.scores, theirs.scores) / np.maximum.outer(ours.scores, theirs.scores)
        similar = _overlaps(ours.boxes, theirs.boxes) * ratio * (ours.labels[:, None] == theirs.labels)
        for axis, side in ((1, ours), (0, theirs)):
            weights = (side.scores - floor) ** 2
            lost += float(weights @ (1 - np.nan_to_num(similar).max(axis, initial=0)))
            total += float(weights.sum())
    return lost / total


def _overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """IoU with whole pixels at the edges, so that a box without area equals itself."""

    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (high - low + 1).clip(0).prod(-1)

    a = a[:, None]
    shared = area(np.maximum(a[..., :2], b[:, :2]), np.minimum(a[..., 2:], b[:, 2:]))
    return shared / (area(a[..., :2], a[..., 2:]) + area(b[:, :2], b[:, 2:]) - shared)
