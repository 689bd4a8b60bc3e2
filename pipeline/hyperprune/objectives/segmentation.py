"""Semantic segmentation: cross-entropy with a Dice loss, scored by the mean intersection over union.

The Dice loss: Milletari, Navab and Ahmadi, V-Net, 3DV 2016.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.accelerators import double
from hyperprune.config.data import IGNORED
from hyperprune.objectives.accuracy import CLASS_EXAMPLES, CLASS_SCORE
from hyperprune.objectives.columns import ERROR, Averaged
from hyperprune.objectives.distillation import distillation
from hyperprune.protocols import Batch, Forward, Metric, Metrics

MIOU = Averaged("miou", "mIoU", beside=(Metric("pixel_accuracy", "pixel accuracy", percent=True),))


def _pixels(logits: Tensor) -> Tensor:
    """A row for each pixel."""
    return logits.movedim(1, -1).flatten(0, -2)


def pixel_distillation(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    """Also where the masks have no label."""
    return distillation(_pixels(ours), _pixels(theirs), temperature)


def confusions(logits: Tensor, masks: Tensor) -> Tensor:
    """For each picture, its labelled pixels by true class and predicted class."""
    count, classes = logits.shape[:2]
    pictures = torch.arange(count, device=masks.device).view(-1, 1, 1)
    cells = ((pictures * classes + masks) * classes + logits.argmax(1))[masks != IGNORED]
    return cells.bincount(minlength=count * classes**2).view(count, classes, classes)


def class_ious(confusion: np.ndarray) -> dict[int, float]:
    """From 0 to 1, of the classes that have labelled pixels."""
    from sklearn.metrics import jaccard_score

    (true, predicted), present = confusion.nonzero(), confusion.sum(1).nonzero()[0]
    if not len(present):
        return {}
    weights = confusion[true, predicted]
    ious = jaccard_score(true, predicted, labels=present, average=None, sample_weight=weights)
    return dict(zip(present.tolist(), ious.tolist(), strict=True))


@dataclass(frozen=True)
class Segmentation:
    smoothing: float = 0.0  # of the labels, in training
    metric: Metric = MIOU

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        """In the cross-entropy a class counts by the root of its pixels, and in the Dice loss all alike.

        The Dice loss alone would not bring back a rare class that the network has given up.
        """
        logs, labels = _pixels(forward(batch.inputs)).float().log_softmax(1), batch.labels.flatten()
        labelled = labels != IGNORED
        members = labels[:, None] == torch.arange(logs.shape[1], device=labels.device)
        shares, sizes = logs.exp() * labelled[:, None], members.sum(0)
        smoothed = logs.lerp(logs.mean(1, keepdim=True), self.smoothing) if self.smoothing else logs
        entropies = -(smoothed * members).sum(0) / sizes.clamp(min=1)
        entropy = (entropies * sizes.sqrt()).sum() / sizes.sqrt().sum().clamp(min=1)
        dice = 2 * (shares * members).sum(0) / (shares.sum(0) + sizes).clamp(min=1)
        missed = ((1 - dice) * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)
        return {"loss": entropy + missed}

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        """All are sums, so that no client's picture can be told from another."""
        logits, masks = forward(batch.inputs).float(), batch.labels
        each = double(confusions(logits, masks))
        hits = each.diagonal(dim1=1, dim2=2)
        areas = torch.cat([hits, each.sum(1) + each.sum(2) - hits], 1)  # intersections, then unions
        return {
            "loss": F.cross_entropy(_pixels(logits), masks.flatten(), ignore_index=IGNORED, reduction="sum"),
            "nonfinite": 100 * logits.isfinite().flatten(1).all(1).logical_not().sum(),
            "confusion": each.sum(0),
            "area_products": areas.T @ areas,
        }

    def scores(self, statistics: Metrics) -> dict[str, float]:
        """The mean is over the classes that the masks have, so it is over the same ones for every network."""
        confusion = statistics["confusion"].numpy()
        sizes, ious = confusion.sum(1), class_ious(confusion)
        pixels, scale = max(1.0, float(sizes.sum())), 100 / max(1, len(ious))
        # The delta method, over draws of the pictures: how the mean moves with each of the areas.
        unions, slopes = sizes + confusion.sum(0) - confusion.diagonal(), np.zeros((2, len(sizes)))
        for k, iou in ious.items():
            slopes[:, k] = 1 / unions[k], -iou / unions[k]
        variance = slopes.ravel() @ statistics["area_products"].numpy() @ slopes.ravel()
        return {
            "miou": scale * sum(ious.values()),
            "pixel_accuracy": 100 * float(confusion.trace()) / pixels,
            "constant_score": scale * float(sizes.max()) / pixels,
            ERROR: scale * max(0.0, float(variance)) ** 0.5,
            "loss": float(statistics["loss"]) / pixels,
            "nonfinite": float(statistics["nonfinite"] / statistics["examples"]),
            **{f"{CLASS_SCORE}/{k}": 100 * iou for k, iou in ious.items()},
            **{f"{CLASS_EXAMPLES}/{k}": float(sizes[k]) for k in ious},
        }
