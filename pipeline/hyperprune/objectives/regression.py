"""Numbers to predict: the squared error of standardised targets, and R²."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hyperprune.objectives.columns import ERROR, ByColumn, ColumnMean, Z
from hyperprune.protocols import Metric, Scores


@dataclass(frozen=True)
class _RSquared(ColumnMean):
    def interval(self, scores: Scores) -> tuple[float, float]:
        """A normal one for the logarithm of the share of the variance that is left."""
        left = 100 - self.value(scores)
        factor = math.exp(min(Z * scores[ERROR] / left, 50)) if left > 0 else 1
        return 100 - left * factor, 100 - left / factor


R2 = _RSquared("r2", "R²")


@dataclass(frozen=True)
class Regression(ByColumn):
    """Outputs and labels come in their own units. `mean` and `std` are each target's in training."""

    mean: Sequence[float]
    std: Sequence[float]
    metric: Metric = R2
    _placed: dict[torch.device, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def standardised(self, values: Tensor) -> Tensor:
        """Labels are of float64, and are rounded only once their mean is gone."""
        if values.device not in self._placed:
            self._placed[values.device] = torch.tensor([self.mean, self.std], device=values.device)
        mean, std = self._placed[values.device]
        return ((values - mean) / std).float()

    def pair(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self.standardised(outputs), self.standardised(labels)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return (outputs - labels).square().mean(1)

    def column(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """As in scikit-learn, labels that are all alike give 1 for exactly that answer, and else 0."""
        errors, deviations = (outputs - labels).square(), (labels - labels.mean()).square()
        if labels.min() == labels.max():
            return (errors.sum() == 0).double(), torch.zeros_like(labels)
        left = errors.sum() / deviations.sum()
        return 1 - left, (left * deviations - errors) / deviations.sum()

    def baseline(self, labels: Tensor) -> dict[str, float]:
        return {"constant_score": 0.0}
