"""What is kept of a segmenter's test split: a few numbers for each picture, and masks only for the report."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperprune.config.data import IGNORED
from hyperprune.objectives.gallery import Scene
from hyperprune.objectives.predictions import Listed, save_sheet


class KeepsMasks:
    """The part of a `TaskKind` that does so."""

    def predictions(self, outputs: Tensor, labels: Tensor) -> list[Any]:
        return [_scores(*masks) for masks in _masks(outputs, labels)]

    def scenes(self, outputs: Tensor, labels: Tensor) -> Iterator[Scene]:
        for truth, found in _masks(outputs, labels):
            yield Scene(int(np.count_nonzero(_pixels(truth))), truth.copy(), found.copy())

    def save(self, folder: Path, listed: Listed, predictions: Sequence[Any]) -> None:
        rows = ((name, *scores) for name, scores in zip(listed.names, predictions, strict=True))
        save_sheet(folder, ("picture", "miou", "pixel_accuracy", "labelled_pixels"), rows)


def _masks(logits: Tensor, labels: Tensor) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    truth, found = (each.to("cpu", torch.uint8).numpy() for each in (labels, logits.max(1).indices))
    return zip(truth, found, strict=True)


def _pixels(mask: np.ndarray) -> np.ndarray:
    """Of each class."""
    return np.bincount(mask.ravel(), minlength=IGNORED)[:IGNORED]


def _scores(truth: np.ndarray, found: np.ndarray) -> tuple[float | None, float | None, int]:
    """The mean is over the classes that the picture has, as a split's is."""
    true, said, both = _pixels(truth), _pixels(found[truth != IGNORED]), _pixels(truth[truth == found])
    if not (has := true > 0).any():
        return None, None, 0
    miou, accuracy = np.mean(both[has] / (true + said - both)[has]), both.sum() / true.sum()
    return round(100 * float(miou), 4), round(100 * float(accuracy), 4), int(true.sum())
