"""What is kept of a detector's test split: each picture's hits and misses, and all boxes as COCO JSON."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperprune.data import DataInfo
from hyperprune.files import write_text
from hyperprune.models.detection.raw import Detections, Raw
from hyperprune.objectives.gallery import Scene
from hyperprune.objectives.predictions import Listed, save_sheet
from hyperprune.plan.jobs import CONFIDENT

_OVERLAP = 0.5  # the IoU from which a box is a hit


class KeepsBoxes:
    """The part of a `TaskKind` that does so. Boxes are rows, as a `Sample` has them."""

    info: DataInfo

    def predictions(self, outputs: Raw | Detections, labels: Tensor) -> list[Any]:
        boxes, scores, classes = outputs.detections()
        found = torch.cat([boxes.float(), classes[..., None].float(), scores[..., None].float()], 2)
        height, width = self.info.shape[1:]
        sides = np.array([width, height, width, height, 1, 1], np.float64)
        pairs = zip(labels.cpu().numpy(), found.cpu().numpy(), strict=True)
        return [tuple(rows[rows[:, 4] >= 0] / sides for rows in pair) for pair in pairs]

    def scenes(self, outputs: Raw | Detections, labels: Tensor) -> Iterator[Scene]:
        for truth, found in self.predictions(outputs, labels):
            yield Scene(len(set(truth[:, 4])), truth, found[found[:, 5] >= CONFIDENT])

    def save(self, folder: Path, listed: Listed, predictions: Sequence[Any]) -> None:
        rows = ((name, *_counts(*pair)) for name, pair in zip(listed.names, predictions, strict=True))
        save_sheet(folder, ("picture", "f1", "objects", "found", "missed", "false"), rows)
        truth, results = _as_coco(listed, self.info.classes, predictions)
        write_text(folder / "annotations.json", json.dumps(truth) + "\n")
        write_text(folder / "detections.json", "[" + ",\n".join(map(json.dumps, results)) + "]\n")


def _counts(truth: np.ndarray, found: np.ndarray) -> tuple[float | None, int, int, int, int]:
    """Confident boxes take objects of their class, the surest first. One in a crowd counts for nothing."""
    crowd = truth[:, 5] > 0
    free, false = ~crowd, 0
    for box in sorted(found[found[:, 5] >= CONFIDENT], key=lambda box: -box[5]):
        sides = np.minimum(truth[:, 2:4], box[2:4]) - np.maximum(truth[:, :2], box[:2])
        shared = sides.clip(0).prod(1) * (truth[:, 4] == box[4])
        own, theirs = (box[2:4] - box[:2]).prod(), (truth[:, 2:4] - truth[:, :2]).prod(1)
        overlaps = shared / np.maximum(np.where(crowd, own, own + theirs - shared), 1e-12)
        if (overlaps[free] >= _OVERLAP).any():
            free[np.argmax(overlaps * free)] = False
        elif not (overlaps[crowd] >= _OVERLAP).any():
            false += 1
    objects, missed = int((~crowd).sum()), int(free.sum())
    hits = objects - missed
    f1 = round(200 * hits / (2 * hits + missed + false), 4) if objects or false else None
    return f1, objects, hits, missed, false


def _as_coco(
    listed: Listed, classes: Sequence[str], predictions: Sequence[Any]
) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
    """The labels and the results, in each picture's own pixels. Rounding must make no scores tie."""
    images, categories = listed.ids, listed.category_ids or range(len(classes))

    def entries(which: int) -> Iterator[tuple[dict[str, Any], float]]:
        for image, (height, width), pair in zip(images, listed.sizes, predictions, strict=True):
            for x1, y1, x2, y2, k, last in (pair[which] * [width, height, width, height, 1, 1]).tolist():
                box = [round(each, 3) for each in (x1, y1, x2 - x1, y2 - y1)]
                yield {"image_id": image, "category_id": categories[int(k)], "bbox": box}, last

    truth = {
        "info": {"description": "The test split, as hyperprune read it"},
        "images": [
            {"id": image, "file_name": name, "height": height, "width": width}
            for image, name, (height, width) in zip(images, listed.names, listed.sizes.tolist(), strict=True)
        ],
        "categories": [{"id": k, "name": name} for k, name in zip(categories, classes, strict=True)],
        "annotations": [
            {"id": number, **entry, "area": entry["bbox"][2] * entry["bbox"][3], "iscrowd": int(crowd)}
            for number, (entry, crowd) in enumerate(entries(0), 1)
        ],
    }
    return truth, (entry | {"score": float(str(np.float32(score)))} for entry, score in entries(1))
