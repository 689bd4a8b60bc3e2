"""Examples that come as arrays."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from hyperprune.config.data import MAX_SIDE, DataConfig
from hyperprune.data.examples import Array, Collection, Examples
from hyperprune.data.info import SPLITS
from hyperprune.data.labels import Check, checked_labels
from hyperprune.data.looks import gathered, look
from hyperprune.data.rows import RowFile
from hyperprune.data.tones import Tones, eight_bits
from hyperprune.data.values import check_shape, may_be_values, surveyed_values
from hyperprune.datasets.listing import MAX_IMAGES
from hyperprune.errors import InputError

MAX_CHANNELS = 16
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # Pillow's weights, so that arrays and files agree
_CHUNK_VALUES = 2**22


def axes_of(shape: tuple[int, ...], layout: str | None, place: str, tensor: bool = False) -> tuple[int, ...]:
    """The order that makes H×W×C of one image's three axes. Tensors usually have their channels first."""
    first, middle, last = shape
    if layout is not None:
        leading = layout == "chw"
    elif (first <= MAX_CHANNELS) != (last <= MAX_CHANNELS):
        leading = first <= MAX_CHANNELS
    elif (first in (1, 3)) != (last in (1, 3)) and (last in (1, 3) or middle == last or tensor):
        leading = first in (1, 3)
    elif (
        (first in (1, 3) and last in (1, 3))
        or first > MAX_CHANNELS
        or (first < last or middle == last if tensor else last < first or first == middle)
    ):
        leading = tensor
    else:
        raise InputError(
            f"data.layout: an image of {place} has the shape {first}×{middle}×{last}. Set it to chw for "
            f"{first} channels of {middle}×{last}, or to hwc for {last} channels of {first}×{middle}."
        )
    axes = (1, 2, 0) if leading else (0, 1, 2)
    if max(shape) > MAX_SIDE or shape[axes[2]] > MAX_CHANNELS:
        raise InputError(
            f"{place}: an image has the shape {first}×{middle}×{last}, and the limit is {MAX_SIDE} pixels a "
            f"side and {MAX_CHANNELS} channels. Give smaller images."
        )
    return axes


def image_axes(shape: tuple[int, ...], dtype: np.dtype, layout: str | None, place: str) -> tuple[int, ...]:
    """As `axes_of`, for a whole array of images, which this checks without reading it."""
    if dtype.kind not in "biuf":
        raise InputError(f"{place}: holds {dtype}, not numbers. Save the images' pixels.")
    if len(shape) not in (3, 4) or min(shape) < 1:
        raise InputError(
            f"{place}: has shape {shape}. Give at least one image, as N×H×W or N×H×W×C. "
            "Other shapes need a model of your own, FILE.py:function."
        )
    if shape[0] > MAX_IMAGES:
        raise InputError(f"{place}: has over {MAX_IMAGES:,} images, which is the limit. Use a part of them.")
    return axes_of((*shape[1:], 1)[:3], layout if len(shape) == 4 else "hwc", place)


def check_count(labels: int, images: int, place: str) -> None:
    if labels != images:
        raise InputError(f"{place}: has {labels} labels for {images} images. Give one for each.")


def check_values(looks: np.ndarray, place: str, config: DataConfig) -> None:
    """Refuse arrays whose numbers are no longer pixels."""
    if len(broken := np.flatnonzero(looks["holes"])):
        raise InputError(
            f"{place}[{broken[0]}]: has NaN or infinite pixels, as do {len(broken):,} of the {len(looks):,} "
            "images. Fill them in, as numpy.nan_to_num does, or leave these images out."
        )
    floats = looks[looks["floating"]]
    if config.value_range is None and len(floats):
        low, high = floats["low"].min(), floats["high"].max()
        if low < -0.01 * high:
            raise InputError(
                f"{place}: has values from {low:.3g} to {high:.3g}. Remove Normalize, or whatever centred "
                "them: the model does that, with data.mean and data.std if you set them. If these are "
                "measured values, set data.value_range to the lowest and highest that matter. "
                "A model of your own can take them as they are, with data.arrays=as_is."
            )


def array_examples(
    images: np.ndarray | RowFile,
    labels: Any,
    place: str,
    keys: tuple[str, str],
    config: DataConfig,
    checked: Check = checked_labels,
) -> Examples:
    """Check an array against its labels. `keys` are the names of the two in `place`."""
    images_place, labels_place = (f"{place}: {key}" for key in keys)
    check_array(images.shape, images.dtype, config, images_place)
    labels = checked(labels, labels_place)
    check_count(len(labels), len(images), labels_place)
    pictures = partial(_pictures, images, labels, images_place, config)
    if not may_be_values(images.shape[1:], images.dtype, config):
        return pictures()
    return Examples.as_is(
        images_place, labels, surveyed_values(images, images_place), Array(images, pictures)
    )


def check_array(shape: tuple[int, ...], dtype: np.dtype, config: DataConfig, place: str) -> tuple[int, ...]:
    """Without reading it. Returns the size that the examples of all splits must share."""
    if may_be_values(shape[1:], dtype, config):
        check_shape(shape, dtype, place)
        return shape[1:]
    return tuple((*shape[1:], 1)[axis] for axis in image_axes(shape, dtype, config.layout, place))


def _pictures(images: np.ndarray | RowFile, labels: np.ndarray, place: str, config: DataConfig) -> Examples:
    axes = image_axes(images.shape, images.dtype, config.layout, place)
    own = (*images.shape[1:], 1)[:3]
    size = tuple(own[axis] for axis in axes)

    def values(indices: np.ndarray) -> np.ndarray:
        rows = images[indices].reshape(-1, *own).transpose(0, *(axis + 1 for axis in axes))
        return rows.astype(rows.dtype.newbyteorder("="), copy=False)

    def read(indices: np.ndarray, depth: int, tones: Tones, side: int) -> np.ndarray:
        rows = eight_bits(values(indices), tones.range)
        return rows if depth == size[2] else ((rows @ _LUMA + 2**15) >> 16).astype(np.uint8)[..., None]

    every, step = np.arange(len(labels)), max(_CHUNK_VALUES // int(np.prod(own)), 1)
    looks = gathered(look(image) for start in every[::step] for image in values(every[start : start + step]))
    check_values(looks, place, config)
    return Examples(place, labels, np.broadcast_to(size, (len(labels), 3)), looks, read)


def array_collection(arrays: Mapping[str, Any], place: str) -> Collection:
    """A named set's splits, from the keys x_train, y_train and so on."""
    keys = {split: (f"x_{split}", f"y_{split}") for split in SPLITS if f"x_{split}" in arrays}
    splits = {
        split: array_examples(arrays[x], arrays[y], place, (x, y), DataConfig(arrays="pictures"))
        for split, (x, y) in keys.items()
    }
    return Collection(splits, arrays=True)
