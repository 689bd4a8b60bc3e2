"""Supervised classification."""

from dataclasses import dataclass
from functools import cache
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.engine.scores import means
from hyperprune.objectives.accuracy import CLASS_EXAMPLES, CLASS_HITS, TOP1
from hyperprune.protocols import Batch, Forward, Metric, Metrics


def hits(logits: Tensor, labels: Tensor) -> Metrics:
    """Of a mixed example, the greater part counts."""
    classes = labels.argmax(1) if labels.ndim == logits.ndim else labels
    return {"top1": (logits.argmax(1) == classes).float().mean() * 100}


def supervised(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Metrics:
    return {"loss": F.cross_entropy(logits.float(), labels, label_smoothing=smoothing)} | hits(logits, labels)


@cache
def _on_device(offsets: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(offsets, device=device)


@dataclass(frozen=True)
class Classification:
    smoothing: float = 0.0  # of the labels, in training
    metric: Metric = TOP1
    offsets: tuple[float, ...] = ()  # of the logits, in the loss alone

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        return supervised(self._adjusted(forward(batch.inputs)), batch.labels, self.smoothing)

    def _adjusted(self, logits: Tensor) -> Tensor:
        return logits.float() + _on_device(self.offsets, logits.device) if self.offsets else logits.float()

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        """An example with a NaN or infinite logit is a miss."""
        logits, labels = forward(batch.inputs).float(), batch.labels
        finite = logits.isfinite().all(1)
        first = (logits.argmax(1) == labels) & finite
        five = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) & finite
        members = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)  # −100 is in none
        shares = {"top1": first, "top5": five | first}
        return {name: 100 * which.sum() for name, which in (shares | {"nonfinite": ~finite}).items()} | {
            "loss": F.cross_entropy(self._adjusted(logits), labels, reduction="sum"),
            CLASS_EXAMPLES: members.sum(0),
            CLASS_HITS: members.mul(first[:, None]).sum(0),
        }

    def scores(self, statistics: Metrics) -> dict[str, float]:
        """The means, and for the classes that occur, their counts and mean accuracy.

        "commonest_share" is the top-1 of always guessing the commonest. A prefix like `width0.5/` is kept.
        """
        counts = {k: count for k, count in enumerate(statistics[CLASS_EXAMPLES].tolist()) if count}
        scores = means(statistics) | {f"{CLASS_EXAMPLES}/{k}": count for k, count in counts.items()}
        for name in [name for name in statistics if name.endswith(CLASS_HITS)]:
            right, prefix = statistics[name].tolist(), name.removesuffix(CLASS_HITS)
            scores |= {f"{name}/{k}": right[k] for k in counts}
            scores[f"{prefix}mean_class_top1"] = fmean(100 * right[k] / count for k, count in counts.items())
        return scores | {"commonest_share": 100 * max(counts.values()) / sum(counts.values())}
