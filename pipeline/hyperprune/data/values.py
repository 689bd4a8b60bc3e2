"""Arrays that reach the model as they are: checking their values, and storing them unchanged."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hyperprune.config.data import MAX_AXES, MAX_VALUES, DataConfig
from hyperprune.data.examples import ArrayRows, Collection
from hyperprune.data.info import SPLITS, Augmentation, images_path
from hyperprune.data.looks import FIELDS
from hyperprune.data.reading import augmentation_words, by
from hyperprune.data.splits import Part
from hyperprune.data.storing import Stored, check_room
from hyperprune.datasets.listing import MAX_IMAGES
from hyperprune.errors import InputError

_CHUNK_VALUES = 2**22
_MOST_CHANNELS = 1024  # a longer first axis is time, and is measured as a whole


def may_be_values(shape: tuple[int, ...], dtype: np.dtype, config: DataConfig) -> bool:
    """For one example. Bytes in a picture's shape are pictures, unless the user says otherwise."""
    if config.arrays or dtype.kind not in "biuf":
        return config.arrays == "as_is"
    return dtype.itemsize > 1 or len(shape) not in (2, 3)


def check_shape(shape: tuple[int, ...], dtype: np.dtype, place: str) -> None:
    if dtype.kind not in "biuf":
        raise InputError(f"{place}: holds {dtype}, not real numbers. Save it as float32.")
    if len(shape) < 2 or min(shape) < 1:
        raise InputError(f"{place}: has shape {shape}. Give at least one example, as N×L, N×C×L and so on.")
    if shape[0] > MAX_IMAGES or math.prod(shape[1:]) > MAX_VALUES or len(shape[1:]) > MAX_AXES:
        raise InputError(
            f"{place}: has shape {shape}, and the limits are {MAX_IMAGES:,} examples, each of {MAX_AXES} "
            f"axes and {MAX_VALUES:,} values. Use a part of it."
        )


def surveyed_values(rows: ArrayRows, place: str) -> np.ndarray:
    """Each example's digest and range, as a `Look`. What float32 cannot hold is an error."""
    looks = np.zeros(rows.shape[0], FIELDS)
    for indices, given in _chunks(rows, np.arange(len(looks))):
        floats = as_floats(given, place, indices) + np.float32(0)  # so that -0 is 0
        flat, own = floats.reshape(len(floats), -1), given.reshape(len(floats), -1)
        low, high = flat.min(1), flat.max(1)
        if len(lost := np.flatnonzero((low == high) & (own.min(1) < own.max(1)))):
            raise InputError(
                f"{place}[{indices[lost[0]]}]: does not fit float32, where all its values would be "
                f"{low[lost[0]]:g}. Subtract their offset, or rescale them."
            )
        looks["low"][indices], looks["high"][indices] = low, high
        looks["digest"][indices] = [int.from_bytes(hashlib.sha256(x.data).digest()[:8]) for x in flat]
    return looks


def as_floats(given: np.ndarray, place: str, rows: np.ndarray | None = None) -> np.ndarray:
    """`given` is the array at `place`, or these `rows` of it."""
    with np.errstate(over="ignore"):
        floats = np.array(given, "<f4", order="C")
    if not (finite := np.isfinite(floats)).all():
        first, *inner = index = np.unravel_index(finite.argmin(), finite.shape)
        why = "does not fit float32. Rescale" if np.isfinite(given[index]) else "is no value. Fill in"
        raise InputError(
            f"{place}[{', '.join(map(str, [first if rows is None else rows[first], *inner]))}]: is "
            f"{given[index]}, which {why} such entries, or leave those examples out."
        )
    return floats


def _chunks(rows: ArrayRows, indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    step = max(_CHUNK_VALUES // math.prod(rows.shape[1:]), 1)
    for start in range(0, len(indices), step):
        yield indices[start : start + step], rows[indices[start : start + step]]


class _Moments:
    """Of each channel, which is a place along an example's first axis."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.channels, self.count = shape[0] if shape[0] <= _MOST_CHANNELS else 1, 0
        self.mean, self.squares = np.zeros((2, self.channels))
        self.low, self.high = np.full(self.channels, np.inf), np.full(self.channels, -np.inf)

    def add(self, rows: np.ndarray) -> None:
        x = rows.reshape(len(rows), self.channels, -1).astype(np.float64)
        count, gap = x.size // self.channels, x.mean((0, 2)) - self.mean
        share = count / (self.count + count)
        self.squares += x.var((0, 2)) * count + gap**2 * self.count * share
        self.mean, self.count = self.mean + gap * share, self.count + count
        self.low, self.high = np.minimum(self.low, x.min((0, 2))), np.maximum(self.high, x.max((0, 2)))

    def saved(self) -> dict[str, list[float]]:
        std = np.where(self.low < self.high, np.sqrt(self.squares / self.count), 1)
        found = {"low": self.low, "high": self.high, "mean": self.mean, "std": std}
        return {name: [float(f"{x:.7g}") for x in values] for name, values in found.items()}


def store_values(
    source: Collection, parts: dict[str, list[Part]], config: DataConfig, folder: Path
) -> Stored:
    """Types of up to 16 bits are kept, and wider ones become float32, as all do on the device."""
    arrays = {name: split.array.rows for name, split in source.splits.items() if split.array}
    shape, given = tuple(arrays["train"].shape[1:]), np.result_type(*(x.dtype for x in arrays.values()))
    dtype = np.dtype(given.name if given.itemsize <= 2 else np.float32)
    augmentation, moments = _augmentation(shape, config), _Moments(shape)
    count = sum(len(part.indices) for own in parts.values() for part in own)
    check_room(folder, count, count * math.prod(shape) * dtype.itemsize, "lower data.limit")
    for split in SPLITS:
        with images_path(folder, split).open("wb") as file:
            for origin, indices in parts[split]:
                for _, rows in _chunks(arrays[origin], indices):
                    file.write(np.ascontiguousarray(rows, dtype).data)
                    if split == "train":
                        moments.add(rows)
    seen = moments.saved()
    lines = [
        f"Values: {given.name}, from {min(seen['low']):g} to {max(seen['high']):g}. The model gets them as "
        f"they are, as float32 of {by(['N', *shape])} (data.arrays).",
        f"Augmentation: {augmentation_words(augmentation) if config.augment else 'none'} (data.augment).",
    ]
    preprocess = {"stored": list(shape), "values": {"dtype": dtype.name, **seen}}
    return Stored(shape, seen["mean"], seen["std"], preprocess, augmentation, lines, 0, {})


def _augmentation(shape: tuple[int, ...], config: DataConfig) -> Augmentation:
    """None, unless it is asked for."""
    crop, flip = (name in (config.augment or ()) for name in ("crop", "flip"))
    is_image = len(shape) == 3 and (shape[1] == shape[2] or shape[0] < min(shape[1:]))
    spatial = [name for name in config.augment or () if name in ("crop", "flip", "vflip", "cutmix")]
    if spatial and not is_image:
        raise InputError(
            f"data.augment: {spatial[0]} is for images of C×H×W, and these examples are "
            f"{by(shape)}. Remove it, or give a FILE.py:function of your own in its place."
        )
    if config.padding and not (crop and config.padding < min(shape[1:])):
        raise InputError("data.padding: needs data.augment=[crop], and a longer side than that. Remove it.")
    padding = (min(shape[1:]) // 8 if config.padding is None else config.padding) if crop else 0
    return Augmentation(flip, padding)
