"""Objectives without labels: the dense network's outputs stand in for them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.objectives.accuracy import AGREEMENT
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.distillation import (
    FIDELITY,
    IMITATION,
    distillation,
    fidelity,
    relative_error,
    squares,
    values_in,
)
from hyperprune.protocols import Batch, Forward, Metric, Metrics


def targets(dense: Forward, batch: Batch) -> Any:
    """A batch has labels only if the dense network has been run on it already."""
    with torch.no_grad():
        return dense(batch.inputs) if batch.labels is None else batch.labels


@dataclass(frozen=True)
class Agreement:
    """A classifier is to answer as the dense network does."""

    dense: Forward
    metric: Metric = AGREEMENT

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        theirs, ours = targets(self.dense, batch), forward(batch.inputs)
        agreed = (ours.argmax(1) == theirs.argmax(1)).float().mean()
        return {"loss": distillation(ours, theirs, 1.0), "agreement": 100 * agreed}

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        theirs, ours = targets(self.dense, batch).float(), forward(batch.inputs).float()
        sums = Classification().statistics(lambda _: ours, batch._replace(labels=theirs.argmax(1)))
        del sums["top5"]
        loss = F.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="sum")
        return {"agreement": sums.pop("top1")} | sums | {"loss": loss}

    def scores(self, statistics: Metrics) -> dict[str, float]:
        return Classification().scores(statistics)


def output_squares(ours: Any, theirs: Any) -> list[Tensor]:
    """For each output of floats, the squared error and the squared size of the teacher's."""
    return [squares(*pair) for pair in zip(values_in(ours), values_in(theirs), strict=True)]


def output_error(ours: Any, theirs: Any, temperature: float = 1.0) -> Tensor:
    """Weighed as a search weighs a feature map's error against its budget. No temperature applies."""
    return IMITATION * relative_error(*torch.stack(output_squares(ours, theirs)).T)


@dataclass(frozen=True)
class Fidelity:
    """Any network is to return what the dense one does."""

    dense: Forward
    metric: Metric = FIDELITY

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        theirs = targets(self.dense, batch)
        return {"loss": output_error(forward(batch.inputs), theirs)}

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        sums = output_squares(forward(batch.inputs), targets(self.dense, batch))
        return {f"output{i}": each for i, each in enumerate(sums)}

    def scores(self, statistics: Metrics) -> dict[str, float]:
        return {"fidelity": fidelity(each for name, each in statistics.items() if name.startswith("output"))}
