"""`shapes`: generated pictures of discs, squares and triangles, with their masks or their boxes."""

from typing import NamedTuple

import numpy as np

from hyperprune.config.data import GENERATED_SHAPES, SPATIAL
from hyperprune.data.arrays import array_collection
from hyperprune.data.examples import Collection, attach_boxes
from hyperprune.errors import InputError

SIZE = (48, 64)
COUNTS = {"train": 256, "val": 64, "test": 64}
KINDS = ("disc", "square", "triangle")
_COLOURS = np.array([(215, 75, 65), (70, 190, 90), (85, 115, 230)])  # about which each kind's vary
_SIDES = (12, 27)


class _Scene(NamedTuple):
    picture: np.ndarray
    mask: np.ndarray  # 0 is the background
    boxes: np.ndarray


def shapes(task: str) -> Collection:
    if task not in SPATIAL:
        raise InputError(
            f"data.source: {GENERATED_SHAPES} has masks and boxes. Set task={' or task='.join(SPATIAL)}."
        )
    random = np.random.default_rng(0)
    scenes = {split: [_scene(random) for _ in range(count)] for split, count in COUNTS.items()}
    arrays = {f"x_{split}": np.stack([each.picture for each in own]) for split, own in scenes.items()}
    arrays |= {f"y_{split}": np.zeros(count, np.int64) for split, count in COUNTS.items()}
    source = array_collection(arrays, GENERATED_SHAPES)
    classes = ["background"] * (task == "segmentation") + list(KINDS)
    for name, split in source.splits.items():
        if task == "detection":
            attach_boxes(split, [each.boxes for each in scenes[name]], len(classes))
        else:
            masks = [each.mask for each in scenes[name]]
            split.labels = np.stack([np.bincount(mask.ravel(), minlength=len(classes)) for mask in masks])
            split.layer = masks.__getitem__
    said = f"{GENERATED_SHAPES}: generated pictures, for trying things out. Scores on them say little."
    return Collection(source.splits, False, classes, flip=True, fixed=True, reading=[said])


def _scene(random: np.random.Generator) -> _Scene:
    """Up to three shapes that do not touch, on a shaded ground."""
    rows, columns = np.indices(SIZE) + 0.5
    shade = random.uniform(-0.5, 0.5) * (rows - SIZE[0] / 2) + random.uniform(-0.5, 0.5) * (
        columns - SIZE[1] / 2
    )
    picture = shade[..., None] + random.uniform(50, 130) + random.uniform(-12, 12, 3)
    mask, taken, boxes = np.zeros(SIZE, np.uint8), np.zeros(SIZE, bool), []
    for _ in range(3):
        kind, side = int(random.integers(len(KINDS))), int(random.integers(*_SIDES))
        top, left = (int(random.integers(length - side + 1)) for length in SIZE)
        y, x = 2 * (rows - top) / side - 1, 2 * (columns - left) / side - 1
        square = (np.abs(y) < 1) & (np.abs(x) < 1)
        if (taken & square).any():
            continue
        inside = square & (x**2 + y**2 <= 1, square, 2 * np.abs(x) <= y + 1)[kind]
        picture[inside], mask[inside] = _COLOURS[kind] + random.uniform(-35, 35, 3), kind + 1
        taken |= (np.abs(y) < 1.2) & (np.abs(x) < 1.2)
        down, across = np.nonzero(inside)
        boxes.append((across.min(), down.min(), across.max() + 1, down.max() + 1, kind, 0))
    noisy = picture + random.normal(0, 6, picture.shape)
    return _Scene(noisy.clip(0, 255).astype(np.uint8), mask, np.array(boxes, np.float32))
