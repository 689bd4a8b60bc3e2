"""Reading the datasets that a user's `FILE.py:function` returns.

Each example is fetched twice, for a look at it and later for its pixels, under the same seed.
"""

import logging
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from hyperprune.config.data import DataConfig
from hyperprune.data.arrays import axes_of, check_values
from hyperprune.data.decoding import decoded
from hyperprune.data.examples import Array, Collection, Examples, Originals
from hyperprune.data.images import scaled_down
from hyperprune.data.info import Shape
from hyperprune.data.labels import Check, checked_labels
from hyperprune.data.looks import FIELDS, Look, look
from hyperprune.data.pictures import stored_picture, surveyed, surveyed_file
from hyperprune.data.returned import class_names, datasets_of
from hyperprune.data.tones import Tones, eight_bits
from hyperprune.data.values import check_shape, may_be_values, surveyed_values
from hyperprune.datasets.entries import Paths
from hyperprune.datasets.listing import MAX_IMAGES
from hyperprune.errors import InputError
from hyperprune.plan.usercode import blame, load_function

_KEY = "data.source"
_IMAGE_KEYS, _LABEL_KEYS = ("image", "img", "pixel_values", "x"), ("label", "labels", "target", "y")
_RANDOM = (
    "%s: has random transforms, of which one draw is stored for all epochs. "
    "Remove them: training does its own augmentation (data.augment)."
)
log = logging.getLogger("hyperprune")


def read_function(config: DataConfig, checked: Check = checked_labels) -> Collection:
    source, seed = config.source, config.split_seed
    with _own_randomness():
        _seed(seed)
        function = load_function(_KEY, source)
        _seed(seed)
        with blame(_KEY, source):
            datasets = datasets_of(function(), source, config.labelled is not False)
            if as_is := _as_they_are(datasets, config, checked):
                return Collection(as_is, True, _classes(datasets, as_is, source))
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


class _UnlikeError(InputError):
    """An example is no array of the first one's shape and type."""


def _as_they_are(datasets: dict[str, Any], config: DataConfig, checked: Check) -> dict[str, Examples] | None:
    """The splits, if all their examples are arrays of one shape that need not be pictures."""
    first = _item(datasets["train"], 0, 0, f"{config.source}: train", config)[0]
    if not _is_array(first) or not may_be_values((like := _numbers(first)).shape, like.dtype, config):
        return None
    try:
        return {
            name: _Arrays(dataset, config, name, checked, first).examples
            for name, dataset in datasets.items()
        }
    except _UnlikeError:
        if config.arrays or like.ndim not in (2, 3):
            raise
        return None


class _Arrays:
    """One split as one array, whose examples are like `first`."""

    def __init__(self, dataset: Any, config: DataConfig, split: str, checked: Check, first: Any) -> None:
        self.dataset, self.config, self.place = dataset, config, f"{config.source}: {split}"
        self.shape, self.dtype = (len(dataset), *_numbers(first).shape), _numbers(first).dtype
        check_shape(self.shape, self.dtype, self.place)
        self._labels: dict[int, np.ndarray] = {}
        looks = surveyed_values(self, self.place)
        labels = checked(_of_one_kind([*self._labels.values()], self.place), self.place)
        array = Array(self, partial(self._pictures, split, checked), isinstance(first, torch.Tensor))
        self.examples = Examples.as_is(self.place, labels, looks, array)
        for index in range(min(len(dataset), 8)):
            if not np.array_equal(self._row(index, index).copy(), self._row(index, index + 1)):
                log.warning(_RANDOM, self.place)
                break

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        with _own_randomness(), blame(_KEY, self.config.source):
            for place, index in enumerate(indices.tolist()):
                rows[place] = self._row(index, index)
        return rows

    def _row(self, index: int, seed: int) -> np.ndarray:
        given, label = _item(self.dataset, index, seed, self.place, self.config)
        if seed == index:
            _check_fixed(label, self._labels.setdefault(index, label), f"{self.place}[{index}]")
        row = _numbers(given) if _is_array(given) else np.asarray(None)
        if row.shape != self.shape[1:] or not np.can_cast(row.dtype, self.dtype):
            raise _UnlikeError(
                f"{self.place}[{index}]: is {row.dtype} of shape {row.shape}, and the first training example "
                f"{self.dtype} of {self.shape[1:]}. Give all one type, and pad or cut them to one shape."
            )
        return row

    def _pictures(self, split: str, checked: Check) -> Examples:
        with _own_randomness(), blame(_KEY, self.config.source):
            return _Reader(self.dataset, self.config, split, checked, warns=False).examples


class _Reader:
    """One split. `examples` describes it, and `arrays` tells whether its images are all arrays."""

    def __init__(
        self, dataset: Any, config: DataConfig, split: str, checked: Check, warns: bool = True
    ) -> None:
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
        classes = checked(_of_one_kind(labels, self.place), self.place)
        self.arrays, self.labels = all(given), np.array(labels)
        if any(given):
            check_values(looks, self.place, config)
        originals = Originals(paths, checksums) if len(paths) == len(dataset) else None
        self.examples = Examples(self.place, classes, sizes, looks, self._read, originals=originals)
        if warns:
            self._warn_if_random()

    def _fetch(self, index: int, seed: int) -> tuple[Any, np.ndarray]:
        """The image as a path, a Pillow image or an H×W×C array, and the label."""
        image, label = _item(self.dataset, index, seed, self.place, self.config)
        if not isinstance(image, Image.Image | str | os.PathLike):
            image = _channels_last(image, self.config.layout, f"{self.place}[{index}]")
        return image, label

    def _warn_if_random(self) -> None:
        for index in range(min(len(self.labels), 8)):
            if len({_survey(self._fetch(index, seed)[0])[1].digest for seed in (0, index + 1)}) > 1:
                log.warning(_RANDOM, self.place)
                return

    def _read(self, indices: np.ndarray, depth: int, tones: Tones, side: int) -> list[np.ndarray]:
        with _own_randomness(), blame(_KEY, self.config.source):
            return [self._pixels(index, depth, tones, side) for index in indices.tolist()]

    def _pixels(self, index: int, depth: int, tones: Tones, side: int) -> np.ndarray:
        image, label = self._fetch(index, seed=index)
        _check_fixed(label, self.labels[index], f"{self.place}[{index}]")
        if not isinstance(image, np.ndarray | Image.Image):
            return stored_picture(image, depth, tones, side)
        values = image if isinstance(image, np.ndarray) else decoded(image)
        if self.arrays and values.shape[2] == depth:
            return eight_bits(values, tones.range).copy()  # the dataset may fill the same buffer again
        return scaled_down(values, (values.shape[0], values.shape[1]), depth, tones, side).copy()


def _item(dataset: Any, index: int, seed: int, place: str, config: DataConfig) -> tuple[Any, np.ndarray]:
    """An example's input, as the dataset gives it, and its label."""
    _seed(seed)
    item = dataset[index]
    if isinstance(item, Mapping):
        item = [
            item[key] for keys in (_IMAGE_KEYS, _LABEL_KEYS) for key in [k for k in keys if k in item][:1]
        ]
    if config.labelled is False and (len(item) if isinstance(item, tuple | list) else True):
        item = item[0] if isinstance(item, tuple | list) else item, 0
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"{place}[{index}]: is no (image, label) pair. Return one for each example.")
    image, label = item[:2]
    return image, np.array(label.tolist() if isinstance(label, torch.Tensor) else label)


def _of_one_kind(labels: list[np.ndarray], place: str) -> list[np.ndarray]:
    if len({(label.shape, label.dtype.kind == "U") for label in labels}) > 1:
        odd = next(
            index
            for index, label in enumerate(labels)
            if (label.shape, label.dtype.kind) != (labels[0].shape, labels[0].dtype.kind)
        )
        raise InputError(
            f"{place}: has labels of several kinds, such as {labels[0].tolist()!r} and, at [{odd}], "
            f"{labels[odd].tolist()!r}. Give each image one class, or as many numbers as the others,"
            " and leave unlabelled images out."
        )
    return labels


def _check_fixed(label: np.ndarray, earlier: np.ndarray, place: str) -> None:
    if not np.array_equal(label, earlier, equal_nan=label.dtype.kind == "f"):
        raise InputError(f"{place}: has another label each time it is read. Make [i] a fixed example.")


def _is_array(given: Any) -> bool:
    return isinstance(given, np.ndarray | torch.Tensor | list)


def _numbers(given: Any) -> np.ndarray:
    if isinstance(given, torch.Tensor):
        return (given.float() if given.dtype == torch.bfloat16 else given).numpy(force=True)
    return np.asarray(given)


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
            "Give a Pillow image, a path, or an array or tensor with a height and a width. "
            "Other shapes need a model of your own, FILE.py:function."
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
