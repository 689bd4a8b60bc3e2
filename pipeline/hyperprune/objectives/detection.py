"""Object detection: the detector's own loss, scored by COCO's mean average precision."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from hyperprune.models.detection.raw import Raw
from hyperprune.objectives.accuracy import CLASS_EXAMPLES, CLASS_SCORE
from hyperprune.objectives.coco import Picture, average_precisions
from hyperprune.objectives.columns import ERROR, Averaged
from hyperprune.protocols import RANKS, ROWS, Batch, Forward, Metric, Metrics, Scores
from hyperprune.structure.calls import tensors_in

_FOUND, _TRUE, _COUNTS = f"found{ROWS}", f"true{ROWS}", f"count{ROWS}"
_LUCK = 2.0  # points of mAP that a few lucky boxes can earn
_LEARNT = 10.0


class _BoxPrecision(Averaged):
    """A young detector finds a few objects in one epoch and none in the next, which is no collapse."""

    def guess(self, scores: Scores) -> float:
        return 0.0

    def standing(self, scores: Scores) -> int:
        return int(self.is_finite(scores))

    def has_learnt(self, scores: Scores) -> bool:
        return self.value(scores) >= _LEARNT

    def collapsed(self, scores: Scores, earlier: Scores) -> bool:
        fallen = self.standing(scores) < self.standing(earlier)
        return fallen or (self.value(earlier) > _LUCK and super().collapsed(scores, earlier))

    def logged(self, scores: Scores) -> dict[str, float]:
        names = self.key, *(each.key for each in self.beside), "loss", "nonfinite"
        return {name: scores[name] for name in names if name in scores}


BOX_MAP = _BoxPrecision(
    "map", "mAP", beside=(Metric("ap50", "AP50", percent=True), Metric("ap75", "AP75", percent=True))
)


@dataclass(frozen=True)
class Detection:
    metric: Metric = BOX_MAP

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        return forward(batch.inputs).loss(batch.labels)

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        """`forward` gives raw outputs, or else detections, as an ONNX file does. Those have no loss."""
        outputs, labels = forward(batch.inputs), batch.labels
        boxes, scores, classes = (x.to(labels.device) for x in outputs.detections())
        found = torch.cat([boxes.float(), classes[..., None].float(), scores[..., None].float()], 2)
        reported, present = (classes >= 0) & found.isfinite().all(2), labels[..., 4] >= 0
        sound = torch.stack([x.isfinite().unsqueeze(-1).flatten(1).all(1) for x in tensors_in(outputs)])
        loss = {"loss": batch.size * outputs.loss(labels)["loss"]} if isinstance(outputs, Raw) else {}
        return loss | {
            "nonfinite": 100 * sound.all(0).logical_not().sum(),
            _FOUND: found[reported],
            _TRUE: labels[present],
            _COUNTS: torch.stack([reported.sum(1), present.sum(1)], 1),
        }

    def scores(self, statistics: Metrics) -> dict[str, float]:
        """A split without any object scores 0."""
        counts, true = statistics[_COUNTS], statistics[_TRUE]
        pictures = [*map(Picture, _parts(statistics[_FOUND], counts[:, 0]), _parts(true, counts[:, 1]))]
        precisions, error = average_precisions(_in_order(pictures, statistics.get(RANKS)))
        curves, sizes = [*precisions.values()] or [np.zeros(10)], true[true[:, 5] == 0, 4].long().bincount()
        return {
            self.metric.key: 100 * fmean(map(np.mean, curves)),
            "ap50": 100 * fmean(each[0] for each in curves),
            "ap75": 100 * fmean(each[5] for each in curves),
            ERROR: 100 * error,
            **{
                name: float(statistics[name]) / len(counts)
                for name in ("loss", "nonfinite")
                if name in statistics
            },
            **{f"{CLASS_SCORE}/{k}": 100 * float(each.mean()) for k, each in precisions.items()},
            **{f"{CLASS_EXAMPLES}/{k}": float(sizes[k]) for k in precisions},
        }


def _in_order(pictures: list[Picture], ranks: Tensor | None) -> list[Picture]:
    """The same at any number of processes: by their ids, as pycocotools goes, or else by their boxes."""
    if ranks is None:
        return sorted(pictures, key=lambda each: (each.true.tobytes(), each.found.tobytes()))
    return [pictures[place] for place in ranks.argsort().tolist()]


def _parts(rows: Tensor, counts: Tensor) -> list[np.ndarray]:
    return [part.double().numpy() for part in rows.split(counts.tolist())]
