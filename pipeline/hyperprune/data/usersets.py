"""Reading the datasets that a user's `FILE.py:function` returns.

Each example is fetched twice, for a look at it and later for its pixels, under the same seed.
"""

import logging
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from hyperprune.config.data import DataConfig
from hyperprune.data.arrays import axes_of, check_values
from hyperprune.data.decoding import decoded
from hyperprune.data.examples import Collection, Examples, Originals
from hyperprune.data.images import scaled_down
from hyperprune.data.info import Shape
from hyperprune.data.labels import Check, checked_labels
from hyperprune.data.looks import FIELDS, Look, look
from hyperprune.data.pictures import stored_picture, surveyed, surveyed_file
from hyperprune.data.returned import class_names, datasets_of
from hyperprune.data.tones import Tones, eight_bits
from hyperprune.datasets.entries import Paths
from hyperprune.datasets.listing import MAX_IMAGES
from hyperprune.errors import InputError
from hyperprune.plan.usercode import blame, load_function

_KEY = "data.source"
_IMAGE_KEYS, _LABEL_KEYS = ("image", "img", "pixel_values", "x"), ("label", "labels", "target", "y")
log = logging.getLogger("hyperprune")


def read_function(config: DataConfig, checked: Check = checked_labels) -> Collection:
    source, seed = config.source, config.split_seed
    with _own_randomness():
        _seed(seed)
        function = load_function(_KEY, source)
        _seed(seed)
        with blame(_KEY, source):
            datasets = datasets_of(function(), source)
            readers = {name: _Reader(dataset, config, name, checked) for name, dataset in datasets.items()}
    splits = {name: reader.examples for name, reader in readers.items()}
    sizes = np.unique(np.concatenate([split.sizes for split in splits.values()]), axis=0)
    arrays = len(sizes) == 1 and all(reader.arrays for reader in readers.values())
    if not arrays and not np.isin(sizes[:, 2], (1, 3, 4)).all():
        raise InputError(
            f"{source}: images that are neither grey nor colour must have one size. Resize them."
        )
    if not arrays:
        for reader in readers.values():
            reader.arrays, reader.examples.sizes[:, 2] = False, reader.examples.sizes[:, 2].clip(max=3)
    return Collection(splits, arrays, _classes(datasets, splits, source))


def _classes(datasets: dict[str, Any], splits: dict[str, Examples], source: str) -> list[str] | None:
    names, labels = class_names(datasets["train"]), splits["train"].labels
    for split, dataset in datasets.items():
        if names and class_names(dataset) not in (None, names):
            raise InputError(
                f"{source}: the train and {split} splits list different classes, so a label would mean two "
                "things. Give both the same classes, or name their folder as data.source."
            )
    if labels.ndim > 1:
        return names if names and len(names) == labels.shape[1] else None
    return names if names and labels.dtype.kind != "U" and labels.max() == len(names) - 1 else None


class _Reader:
    """One split. `examples` describes it, and `arrays` tells whether its images are all arrays."""

    def __init__(self, dataset: Any, config: DataConfig, split: str, checked: Check) -> None:
        self.dataset, self.config, self.place = dataset, config, f"{config.source}: {split}"
        if len(dataset) > MAX_IMAGES:
            raise InputError(f"{self.place}: has over {MAX_IMAGES:,} images, the limit. Use a part of them.")
        labels, given, paths = [], [], Paths()
        sizes, looks = np.zeros((len(dataset), 3), np.int64), np.zeros(len(dataset), FIELDS)
        checksums = np.zeros(len(dataset), np.uint64)
        for index in tqdm(range(len(dataset)), desc=f"reading {split}", leave=False, disable=None):
            image, label = self._fetch(index, seed=index)
            labels.append(label)
            if isinstance(image, str | os.PathLike):
                sizes[index], looks[index], checksums[index] = surveyed_file(Path(image))
                paths.append(str(Path(image).absolute()))
            else:
                sizes[index], looks[index] = _survey(image)
            given.append(isinstance(image, np.ndarray))
        if len({(label.shape, label.dtype.kind == "U") for label in labels}) > 1:
            odd = next(
                index
                for index, label in enumerate(labels)
                if (label.shape, label.dtype.kind) != (labels[0].shape, labels[0].dtype.kind)
            )
            raise InputError(
                f"{self.place}: has labels of several kinds, such as {labels[0].tolist()!r} and, at [{odd}], "
                f"{labels[odd].tolist()!r}. Give each image one class, or as many numbers as the others,"
                " and leave unlabelled images out."
            )
        self.arrays, self.labels = all(given), np.array(labels)
        if any(given):
            check_values(looks, self.place, config)
        classes = checked(labels, self.place)
        originals = Originals(paths, checksums) if len(paths) == len(dataset) else None
        self.examples = Examples(self.place, classes, sizes, looks, self._read, originals=originals)
        self._warn_if_random()

    def _fetch(self, index: int, seed: int) -> tuple[Any, np.ndarray]:
        """The image as a path, a Pillow image or an H×W×C array, and the label."""
        _seed(seed)
        item = self.dataset[index]
        if isinstance(item, Mapping):
            item = [
                item[key] for keys in (_IMAGE_KEYS, _LABEL_KEYS) for key in [k for k in keys if k in item][:1]
            ]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(
                f"{self.place}[{index}]: is no (image, label) pair. Return one for each example."
            )
        image, label = item[:2]
        if not isinstance(image, Image.Image | str | os.PathLike):
            image = _channels_last(image, self.config.layout, f"{self.place}[{index}]")
        return image, np.array(label.tolist() if isinstance(label, torch.Tensor) else label)

    def _warn_if_random(self) -> None:
        for index in range(min(len(self.labels), 8)):
            if len({_survey(self._fetch(index, seed)[0])[1].digest for seed in (0, index + 1)}) > 1:
                log.warning(
                    "%s: has random transforms, of which one draw is stored for all epochs. "
                    "Remove them: training does its own augmentation (data.augment).",
                    self.place,
                )
                return

    def _read(self, indices: np.ndarray, depth: int, tones: Tones, side: int) -> list[np.ndarray]:
        with _own_randomness(), blame(_KEY, self.config.source):
            return [self._pixels(index, depth, tones, side) for index in indices.tolist()]

    def _pixels(self, index: int, depth: int, tones: Tones, side: int) -> np.ndarray:
        image, label = self._fetch(index, seed=index)
        if not np.array_equal(label, self.labels[index], equal_nan=label.dtype.kind == "f"):
            raise InputError(
                f"{self.place}[{index}]: has another label each time it is read. Make [i] a fixed example."
            )
        if not isinstance(image, np.ndarray | Image.Image):
            return stored_picture(image, depth, tones, side)
        values = image if isinstance(image, np.ndarray) else decoded(image)
        if self.arrays and values.shape[2] == depth:
            return eight_bits(values, tones.range).copy()  # the dataset may fill the same buffer again
        return scaled_down(values, (values.shape[0], values.shape[1]), depth, tones, side).copy()


def _survey(image: Any) -> tuple[Shape, Look]:
    if isinstance(image, np.ndarray):
        return (image.shape[0], image.shape[1], image.shape[2]), look(image)
    return surveyed(image) if isinstance(image, Image.Image) else surveyed_file(image)[:2]


def _channels_last(image: Any, layout: str | None, place: str) -> np.ndarray:
    tensor = isinstance(image, torch.Tensor)
    if tensor:
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    pixels = np.asarray(image)
    if pixels.dtype.kind not in "biuf" or pixels.ndim not in (2, 3) or not pixels.size:
        raise InputError(
            f"{place}: is a {type(image).__name__} of shape {pixels.shape}, not an image. "
            "Give a Pillow image, a path, or an array or tensor with a height and a width."
        )
    if pixels.ndim == 2:
        pixels, layout = pixels[..., None], "hwc"
    return pixels.transpose(axes_of(pixels.shape, layout, place, tensor))


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def _own_randomness() -> Iterator[None]:
    """Put the global generators back as they were."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
