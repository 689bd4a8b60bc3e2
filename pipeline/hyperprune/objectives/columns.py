"""What objectives share whose labels are a row of numbers, and whose metric is a mean over the columns."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from hyperprune.protocols import ROWS, Batch, Forward, Metric, Metrics, Scores

ERROR = "standard_error"  # among the scores: the metric's, over draws of the examples
Z = NormalDist().inv_cdf(0.975)
_OUTPUTS, _LABELS = f"output{ROWS}", f"label{ROWS}"


@dataclass(frozen=True)
class ColumnMean(Metric):
    percent: bool = True
    rounding: float = 1e-6

    def guess(self, scores: Scores) -> float:
        return scores["constant_score"]

    def noise(self, scores: Scores, other: Scores) -> float:
        """A standard error of the difference."""
        return math.hypot(scores[ERROR], other[ERROR])

    def significantly_worse(self, scores: Scores, other: Scores, level: float) -> bool:
        lead = self.value(other) - self.value(scores)
        return lead > NormalDist().inv_cdf(1 - level) * self.noise(scores, other) + self.rounding

    def has_learnt(self, scores: Scores) -> bool:
        return self.value(scores) >= (self.guess(scores) + 100) / 2

    def logged(self, scores: Scores) -> dict[str, float]:
        return {name: scores[name] for name in (self.key, "loss", "nonfinite")}


class Averaged(ColumnMean):
    """A mean over classes, of scores for the whole set."""

    def interval(self, scores: Scores) -> tuple[float, float]:
        value, reach = self.value(scores), Z * scores[ERROR]
        return max(0, value - reach), min(100, value + reach)

    def logged(self, scores: Scores) -> dict[str, float]:
        return super().logged(scores) | {each.key: scores[each.key] for each in self.beside}


class ByColumn(ABC):
    """Every example's outputs and labels are kept until all are in, so the scores are exact."""

    metric: Metric

    @abstractmethod
    def pair(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Both as a loss takes them, in float32."""

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each example's, from a `pair`."""

    @abstractmethod
    def column(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor] | None:
        """A column's score from 0 to 1, if it has one, and the derivative by each example's weight."""

    @abstractmethod
    def baseline(self, labels: Tensor) -> dict[str, float]:
        """The "constant_score", and any other that the labels alone decide."""

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        return {"loss": self.losses(*self.pair(forward(batch.inputs), batch.labels)).mean()}

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        outputs = forward(batch.inputs).float()
        loss = self.losses(*self.pair(outputs, batch.labels)).sum()
        return {"loss": loss, _OUTPUTS: outputs, _LABELS: batch.labels}

    def scores(self, statistics: Metrics) -> dict[str, float]:
        """The standard error is the infinitesimal jackknife's."""
        outputs, labels = statistics[_OUTPUTS], statistics[_LABELS]
        values, influence = [], torch.zeros(len(labels), dtype=torch.float64)
        for ours, true in zip(outputs.T, labels.T, strict=True):
            if found := self.column(ours.double(), true.double()):
                values.append(float(found[0]))
                influence += found[1]
        scale = 100 / max(1, len(values))
        return self.baseline(labels) | {
            self.metric.key: scale * math.fsum(values),
            ERROR: scale * float(influence.norm()),
            "loss": float(statistics["loss"]) / len(labels),
            "nonfinite": 100 * float(outputs.isfinite().all(1).logical_not().double().mean()),
        }
