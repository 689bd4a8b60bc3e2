"""The few test pictures that an evaluation keeps for the report, with their labels and its predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from hyperprune.files import read_json, write_json

SAMPLES = "samples"  # a folder in an evaluation
_INDEX, _FORMAT = "samples.json", 1
_PARTS = ("truth", "prediction")
_SIDE = 480  # the longer one, at most


@dataclass(frozen=True)
class Sample:
    """Its `truth` and `prediction` are masks of bytes, or else boxes.

    A box is x1, y1, x2 and y2 as shares of the picture's sides, its class, and its score or crowd flag.
    """

    name: str
    picture: Image.Image
    truth: np.ndarray
    prediction: np.ndarray

    @property
    def has_masks(self) -> bool:
        return self.truth.dtype == np.uint8


def save_samples(folder: Path, samples: Sequence[Sample], sizes: np.ndarray, classes: Sequence[str]) -> None:
    """`sizes` are the pictures' own heights and widths, whose proportions they get back."""
    (folder := folder / SAMPLES).mkdir(parents=True, exist_ok=True)
    listed = []
    for number, (sample, own) in enumerate(zip(samples, sizes, strict=True)):
        scale = min(_SIDE, max(sample.picture.size)) / max(own)
        size = max(round(own[1] * scale), 1), max(round(own[0] * scale), 1)
        sample.picture.resize(size, Image.Resampling.BILINEAR).save(
            folder / f"{number}.jpg", quality=90, subsampling=0
        )
        parts = {part: getattr(sample, part) for part in _PARTS}
        if sample.has_masks:
            for part, mask in parts.items():
                small = Image.fromarray(mask).resize(size, Image.Resampling.NEAREST)
                small.save(folder / f"{number}-{part}.png")
            parts = {}
        listed.append(
            {"name": sample.name} | {k: v.astype(float).round(4).tolist() for k, v in parts.items()}
        )
    write_json(folder / _INDEX, {"classes": list(classes), "samples": listed}, _FORMAT)


def read_samples(folder: Path) -> tuple[list[Sample], list[str]]:
    """With the classes' names. An evaluation that kept none gives none."""
    if not (index := folder / SAMPLES / _INDEX).exists():
        return [], []
    content, samples = read_json(index, _FORMAT), []
    for number, entry in enumerate(content["samples"]):
        parts = (
            np.reshape(entry[part], (-1, 6))
            if part in entry
            else np.asarray(_opened(index.with_name(f"{number}-{part}.png")))
            for part in _PARTS
        )
        samples.append(Sample(entry["name"], _opened(index.with_name(f"{number}.jpg")), *parts))
    return samples, content["classes"]


def _opened(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.copy()
