"""Reading the datasets that a user's `FILE.py:function` returns.

Each example is fetched twice, for its label and size and later for its pixels, under the same seed.
"""

import logging
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from hyperprune.config.data import MAX_SIDE
from hyperprune.config.listing import MAX_IMAGES
from hyperprune.config.usercode import blame, load_function
from hyperprune.data.arrays import MAX_CHANNELS
from hyperprune.data.examples import Collection, Examples
from hyperprune.data.images import fitted, opened, size_of
from hyperprune.data.info import Shape
from hyperprune.data.labels import checked_labels
from hyperprune.data.returned import class_names, datasets_of
from hyperprune.errors import InputError

_KEY = "data.source"
_IMAGE_KEYS, _LABEL_KEYS = ("image", "img", "pixel_values", "x"), ("label", "labels", "target", "y")
_SLACK = 1e-3  # resampling can overshoot [0, 1] a little
log = logging.getLogger("hyperprune")


def read_function(source: str, seed: int) -> Collection:
    with _own_randomness():
        _seed(seed)
        function = load_function(_KEY, source)
        _seed(seed)
        with blame(_KEY, source):
            datasets = datasets_of(function(), source)
            readers = {name: _Reader(dataset, source, name) for name, dataset in datasets.items()}
    splits = {name: reader.examples for name, reader in readers.items()}
    sizes = np.unique(np.concatenate([split.sizes for split in splits.values()]), axis=0)
    arrays = len(sizes) == 1 and all(reader.arrays for reader in readers.values())
    if not arrays and not np.isin(sizes[:, 2], (1, 3, 4)).all():
        raise InputError(
            f"{source}: images that are neither grey nor colour must have one size. Resize them."
        )
    if not arrays:
        for split in splits.values():
            split.sizes[:, 2] = split.sizes[:, 2].clip(max=3)
    return Collection(splits, arrays, _classes(datasets, splits, source))


def _classes(datasets: dict[str, Any], splits: dict[str, Examples], source: str) -> list[str] | None:
    names, labels = class_names(datasets["train"]), splits["train"].labels
    for split, dataset in datasets.items():
        if names and class_names(dataset) not in (None, names):
            raise InputError(
                f"{source}: the train and {split} splits list different classes, so a label would mean two "
                "things. Give both the same classes, or name their folder as data.source."
            )
    return names if names and labels.dtype.kind != "U" and labels.max() == len(names) - 1 else None


class _Reader:
    """One split. `examples` describes it, and `arrays` tells whether its images are all arrays."""

    def __init__(self, dataset: Any, source: str, split: str) -> None:
        self.dataset, self.source, self.place = dataset, source, f"{source}: {split}"
        if len(dataset) > MAX_IMAGES:
            raise InputError(f"{self.place}: has over {MAX_IMAGES:,} images, the limit. Use a part of them.")
        self.arrays, self.scale = True, 255
        labels, sizes = [], []
        for index in tqdm(range(len(dataset)), desc=f"listing {split}", leave=False, disable=None):
            image, label = self._fetch(index, seed=index)
            labels.append(label)
            sizes.append(self._survey(image, index))
        if len({(label.shape, label.dtype.kind == "U") for label in labels}) > 1:
            raise InputError(f"{self.place}: has labels of several kinds. Give one class for each image.")
        self.labels = np.array(labels)
        self.examples = Examples(self.place, checked_labels(labels, self.place), np.array(sizes), self._read)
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
            image = _channels_last(image, f"{self.place}[{index}]")
        return image, np.array(label.tolist() if isinstance(label, torch.Tensor) else label)

    def _survey(self, image: Any, index: int) -> Shape:
        """The image's size. Notes on the way whether floats run to 1 or to 255."""
        if not isinstance(image, np.ndarray):
            self.arrays = False
            if isinstance(image, Image.Image):
                return size_of(image)
            with opened(image) as file:
                return size_of(file)
        if image.dtype not in (np.uint8, np.uint16):
            low, high = float(image.min()), float(image.max())
            # Values a little over 1 are more likely scaled by a deviation than nearly black.
            levels = high > 1 + _SLACK and high <= 255 and (high > 16 or (image == image.round()).all())
            if not (low >= -_SLACK and (high <= 1 + _SLACK or levels)):
                raise InputError(
                    f"{self.place}[{index}]: has values from {low:.3g} to {high:.3g}, not from 0 to 1 or to "
                    "255. Remove Normalize: the model does that, with data.mean and data.std if you set them."
                )
            if levels:
                self.scale = 1
        return image.shape[0], image.shape[1], image.shape[2]

    def _warn_if_random(self) -> None:
        for index in range(min(len(self.labels), 8)):
            if not np.array_equal(self._fetch(index, seed=0)[0], self._fetch(index, seed=index + 1)[0]):
                log.warning(
                    "%s: has random transforms, of which one draw is stored for all epochs. "
                    "Remove them: training crops and flips by itself (data.augment).",
                    self.place,
                )
                return

    def _read(self, indices: np.ndarray, stored: Shape) -> np.ndarray:
        with _own_randomness(), blame(_KEY, self.source):
            return np.stack([self._pixels(index, stored) for index in indices.tolist()])

    def _pixels(self, index: int, stored: Shape) -> np.ndarray:
        image, label = self._fetch(index, seed=index)
        if not np.array_equal(label, self.labels[index]):
            raise InputError(
                f"{self.place}[{index}]: has another label each time it is read. Make [i] a fixed example."
            )
        if isinstance(image, np.ndarray):
            if image.dtype != np.uint8:
                scale = 1 / 257 if image.dtype == np.uint16 else self.scale
                image = (image.astype(np.float32) * scale).round().clip(0, 255).astype(np.uint8)
            if image.shape == stored:
                return image.copy()  # the dataset may fill the same buffer again
            image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        if isinstance(image, Image.Image):
            return fitted(image, stored)
        with opened(image) as file:
            return fitted(file, stored)


def _channels_last(image: Any, place: str) -> np.ndarray:
    """Tensors are taken as C×H×W and arrays as H×W×C, unless the shape shows otherwise."""
    first = isinstance(image, torch.Tensor)
    if first:
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    pixels = np.asarray(image)
    if pixels.dtype.kind not in "biuf" or pixels.ndim not in (2, 3) or not pixels.size:
        raise InputError(
            f"{place}: is a {type(image).__name__} of shape {pixels.shape}, not an image. "
            "Give a Pillow image, a path, or an array or tensor with a height and a width."
        )
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    else:
        leading, trailing = pixels.shape[0] in (1, 3), pixels.shape[2] in (1, 3)
        if leading if leading != trailing else first:
            pixels = pixels.transpose(1, 2, 0)
    if max(pixels.shape) > MAX_SIDE or pixels.shape[2] > MAX_CHANNELS:
        raise InputError(
            f"{place}: has shape {tuple(np.shape(image))}, and the limit is {MAX_SIDE} pixels a side and "
            f"{MAX_CHANNELS} channels. Give a smaller image."
        )
    return pixels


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
