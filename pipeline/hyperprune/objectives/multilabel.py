"""Any number of labels for each example: binary cross-entropy, and mean average precision."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.objectives.accuracy import CLASS_EXAMPLES, class_counts, wilson
from hyperprune.objectives.columns import ERROR, ByColumn, ColumnMean
from hyperprune.protocols import Metric, Scores


@dataclass(frozen=True)
class _MeanAveragePrecision(ColumnMean):
    def interval(self, scores: Scores) -> tuple[float, float]:
        """Wilson's, for a share with this standard error. A perfect score is one of all positives."""
        share, error = self.value(scores) / 100, scores[ERROR] / 100
        trials = share * (1 - share) / error**2 if error > 1e-9 else sum(class_counts(scores).values())
        low, high = wilson(share, max(trials, 1))
        return max(0, 100 * low), min(100, 100 * high)


MAP = _MeanAveragePrecision("map", "mAP")


def binary_distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """τ² · KL(teacher ‖ student) of each label's two outcomes, summed over labels, as a batch's mean."""
    ours, theirs = student.float() / temperature, teacher.float() / temperature
    present = theirs.sigmoid() * (F.logsigmoid(theirs) - F.logsigmoid(ours))
    absent = (-theirs).sigmoid() * (F.logsigmoid(-theirs) - F.logsigmoid(-ours))
    return (present + absent).sum(1).mean() * temperature**2


@dataclass(frozen=True)
class Multilabel(ByColumn):
    smoothing: float = 0.0  # of the labels, towards a half
    metric: Metric = MAP

    def pair(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.float(), labels.float()

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Summed over the labels, so that each pulls as hard as a classifier's one does."""
        wanted = labels * (1 - self.smoothing) + self.smoothing / 2
        return F.binary_cross_entropy_with_logits(outputs, wanted, reduction="none").sum(1)

    def column(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """Average precision, without interpolation. Examples with equal outputs share one threshold."""
        if not (positives := labels.sum()):
            return None
        _, level, sizes = (-outputs.nan_to_num()).unique(return_inverse=True, return_counts=True)
        hits, taken = level.bincount(labels), sizes.cumsum(0)
        precision = hits.cumsum(0) / taken
        average = (hits * precision).sum() / positives
        # An example counts in the precision at its own threshold, and at every lower one.
        lower = torch.stack([hits / taken, hits * precision / taken]).flip(1).cumsum(1).flip(1)[:, level]
        return average, (labels * (precision[level] - average + lower[0]) - lower[1]) / positives

    def baseline(self, labels: Tensor) -> dict[str, float]:
        counts = {f"{CLASS_EXAMPLES}/{k}": float(n) for k, n in enumerate(labels.sum(0).tolist()) if n}
        return counts | {"constant_score": 100 * sum(counts.values()) / max(1, len(counts)) / len(labels)}
