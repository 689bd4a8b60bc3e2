"""Scoring whole videos from several views, by one network or an ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperprune.config.video import ViewsConfig
from hyperprune.data.video import VideoData
from hyperprune.engine.replicas import merged
from hyperprune.engine.scores import measure, scored
from hyperprune.protocols import Batch, Forward, Objective


@dataclass(frozen=True)
class Verdicts:
    """Of every video of a split, in order."""

    scores: Tensor
    labels: Tensor

    def figures(self, objective: Objective) -> dict[str, float]:
        """There is no loss, as an ensemble's scores are no logits."""
        batches = map(Batch.of, self.scores.split(1024), self.labels.split(1024))
        scores = scored(objective, [measure(objective, lambda given: given, batches)])
        return {name: value for name, value in scores.items() if name != "loss"}


@torch.no_grad()
def judge(
    model: Forward,
    preprocess: dict[str, Any],
    data: VideoData,
    split: str,
    views: ViewsConfig,
    batch_size: int,
) -> Verdicts:
    """Each video's logits are the mean over its views."""
    own = {
        index: (torch.cat([model(part).float() for part in clips.split(batch_size)]).mean(0).cpu(), label)
        for index, label, clips in data.views(split, preprocess, views)
    }
    scores, labels = zip(*merged(own, data.replica).values(), strict=True)
    return Verdicts(torch.stack(scores), torch.tensor(labels))


def combined(verdicts: Sequence[Verdicts], weights: Sequence[float], softmax: bool) -> Verdicts:
    scores = torch.stack([each.scores.softmax(1) if softmax else each.scores for each in verdicts])
    shares = torch.tensor(weights) / sum(weights)
    return Verdicts((shares[:, None, None] * scores).sum(0), verdicts[0].labels)
