"""Keeping a split's pictures for later stages: as a copy of bytes, or as the names of their own files."""

import hashlib
import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from hyperprune.config.data import DataConfig
from hyperprune.data.examples import Collection, Originals
from hyperprune.data.framing import stored_sizes
from hyperprune.data.geometry import Geometry, Intake, choose_augmentation, choose_geometry
from hyperprune.data.info import (
    SPLITS,
    UNLABELLED,
    Augmentation,
    InPlace,
    files_path,
    images_path,
    root_of,
    setting_of,
    sizes_path,
)
from hyperprune.data.originals import save_files
from hyperprune.data.reading import preprocessing_line, value_line
from hyperprune.data.shared import shared
from hyperprune.data.splits import Part
from hyperprune.data.tones import Tones, choose_tones
from hyperprune.data.unlabelled import read_unlabelled
from hyperprune.errors import InputError

log = logging.getLogger("hyperprune")
_CHUNK_BYTES = 2**23
_OBJECT_BYTES = 2**11  # allowed for the objects around each picture, which outweigh a tiny one
_MEASURED_BYTES = 2**32  # of picture files, for the mean and the deviation: about 10,000 photos


class Stored(NamedTuple):
    """The part of a `DataInfo` that tells of the inputs."""

    shape: tuple[int, ...]
    mean: list[float]
    std: list[float]
    preprocess: dict[str, Any]
    augmentation: Augmentation
    reading: list[str]
    unlabelled: int
    in_place: dict[str, InPlace]


def store_pictures(
    source: Collection,
    parts: dict[str, list[Part]],
    config: DataConfig,
    folder: Path,
    intake: Intake,
    output: Path | None,
) -> Stored:
    looks = [split.looks for split in source.splits.values()]
    tones = choose_tones(looks, config.source, config, source.arrays, Tones.of(intake.trained_with or {}))
    if source.arrays and intake.frames(source.splits["train"].sizes[0, :2].tolist(), config):
        source = replace(source, arrays=False)
    geometry = choose_geometry(source, config, tones, intake)
    augmentation = choose_augmentation(source, config, geometry)
    extra = read_unlabelled(config, source, parts["val"] + parts["test"], geometry.depth, folder, output)
    splits = [Split(split, source, parts[split], tones, geometry) for split in SPLITS]
    if extra:
        own = choose_tones([extra[0].splits["train"].looks], str(config.unlabelled), config, False, tones)
        splits.append(Split(UNLABELLED, extra[0], [extra[1]], own, geometry))
    in_place, keeping = _in_place(splits, config)
    roots = {key: how.root for key, how in in_place.items()}
    kept = [split.keep(folder, output, roots.get(setting_of(split.name))) for split in splits]
    mean, std = moments(np.load(levels_path(folder)), geometry.shape[0])
    preprocess = geometry.framing.saved(geometry.depth) | tones.saved()
    if source.arrays:
        del preprocess["framing"]
    elif all(kept):
        log.info("The pictures are those that an earlier run read, so none was decoded.")
    reading = [
        value_line(source, tones),
        preprocessing_line(preprocess, augmentation, geometry.shape, source.splits["train"].sizes),
        *keeping,
    ]
    unlabelled = len(extra[1].indices) if extra else 0
    return Stored(geometry.shape, mean, std, preprocess, augmentation, reading, unlabelled, in_place)


def levels_path(folder: Path) -> Path:
    """How often each channel of the training pictures has each value."""
    return folder / "train-levels.npy"


@dataclass(frozen=True)
class Split:
    """The examples of `source` that are kept under `name`."""

    name: str
    source: Collection
    parts: list[Part]
    tones: Tones
    geometry: Geometry

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each picture's bytes."""
        return stored_sizes(self._own(), self.geometry.framing.side).prod(1) * self.geometry.depth

    def _own(self) -> np.ndarray:
        return np.concatenate([self.source.splits[origin].sizes[rows, :2] for origin, rows in self.parts])

    def _originals(self) -> list[tuple[Originals, np.ndarray]]:
        return [(own, rows) for origin, rows in self.parts if (own := self.source.splits[origin].originals)]

    def _checksums(self) -> np.ndarray:
        return np.concatenate([own.checksums[rows] for own, rows in self._originals()])

    def _names(self) -> Iterator[str]:
        return (own.paths[row] for own, rows in self._originals() for row in rows)

    def keep(self, folder: Path, output: Path | None, root: str | None) -> bool:
        """With a `root`, the pictures stay in their files there. True if none had to be decoded."""
        own, depth, side = self._own(), self.geometry.depth, self.geometry.framing.side
        if not self.source.arrays:
            sizes = np.column_stack([own, stored_sizes(own, side), np.full(len(own), depth)])
            np.save(sizes_path(folder, self.name), sizes)
        if root:
            save_files(files_path(folder, self.name), root, self._names, self._checksums())
        images = None if root else images_path(folder, self.name)
        levels = levels_path(folder) if self.name == "train" else None
        if not (files := [path for path in (images, levels) if path]):
            return True
        if not (output and self.source.listed):
            self._write(images, levels)
            return False
        # The side counts only where it shrinks a picture, so that any model shares a set of small ones.
        key = [
            *(hashlib.sha256(self._checksums().data).hexdigest(), [path.name for path in files], depth),
            *(self.tones.range, self.tones.alpha, min(side, int(own.min(1).max(initial=0)))),
        ]
        return shared(output, key, files, lambda: self._write(images, levels))

    def _measured(self) -> np.ndarray:
        """A mask of the pictures whose levels count. A large set's are drawn by content, stored or not."""
        if not self.source.has_originals or (total := int(self.lengths.sum())) <= _MEASURED_BYTES:
            return np.ones(len(self.lengths), bool)
        digests = np.concatenate([self.source.splits[origin].digests[rows] for origin, rows in self.parts])
        return digests <= np.sort(digests)[math.ceil(len(digests) * _MEASURED_BYTES / total) - 1]

    def _write(self, images: Path | None, levels: Path | None) -> None:
        depth, count = self.geometry.depth, len(self.lengths)
        measured = self._measured() if levels else np.zeros(count, bool)
        wanted, histogram = np.ones(count, bool) if images else measured, np.zeros((depth, 256), np.int64)
        if images:
            other = (
                "set data.store_mb=0 to read them from their own files"
                if self.source.has_originals
                else "lower data.image_size or data.limit. Pictures that are given as files need no copy"
            )
            check_room(images.parent, count, int(self.lengths.sum()), other)
        doing = f"{'storing' if images else 'measuring'} {self.name}"
        bar = tqdm(total=int(wanted.sum()), desc=doing, unit="image", leave=False, disable=None)
        with images.open("wb") if images else nullcontext() as file, bar:
            for places, pictures in self._chunks(wanted):
                rows = [picture.reshape(-1, depth) for picture in pictures]
                if [len(row) * depth for row in rows] != self.lengths[places].tolist():
                    raise InputError(
                        "data.source: an image had another size when it was read again. Run the same command "
                        "again, and have a function give a fixed example for each [i]."
                    )
                if file:
                    file.write(np.ascontiguousarray(np.concatenate(rows)).data)
                if counted := [row for row, counts in zip(rows, measured[places], strict=True) if counts]:
                    histogram += [
                        np.bincount(channel, minlength=256) for channel in np.concatenate(counted).T
                    ]
                bar.update(len(rows))
        if levels:
            np.save(levels, histogram)

    def _chunks(self, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """The `wanted` pictures, some megabytes at a time, with their places in the split."""
        first, depth, side = 0, self.geometry.depth, self.geometry.framing.side
        for origin, rows in self.parts:
            chosen, read = np.flatnonzero(wanted[first : first + len(rows)]), self.source.splits[origin].read
            numbers = (self.lengths[first + chosen] + _OBJECT_BYTES).cumsum() // _CHUNK_BYTES
            for chunk in np.split(chosen, np.flatnonzero(np.diff(numbers)) + 1) if len(chosen) else ():
                yield first + chunk, list(read(rows[chunk], depth, self.tones, side))
            first += len(rows)


def check_room(folder: Path, count: int, needed: int, other_fix: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"data.source: {count:,} examples need {needed / 1e9:.1f} GB, and the disk of "
            f"{folder.parent} has {free / 1e9:.1f} GB free. Put `output` on a larger disk, or {other_fix}."
        )


def _in_place(splits: list[Split], config: DataConfig) -> tuple[dict[str, InPlace], list[str]]:
    """The picture files that are too many to copy, by setting, and what the user is told of that."""
    files = [split for split in splits if split.source.has_originals]
    if (size := sum(int(split.lengths.sum()) for split in files)) <= config.store_mb * 2**20:
        return {}, []
    in_place = {}
    for split in files:
        key, (span, alpha, _) = setting_of(split.name), split.tones
        root = root_of(getattr(config, key))
        in_place[key] = InPlace(root, split.geometry.framing.side, list(span) if span else None, alpha)
    return in_place, [
        f"Storage: a copy would take {size / 2**20:,.0f} MB, over data.store_mb, so jobs read the pictures' "
        "own files. Leave those as they are until the run ends."
    ]


def moments(histogram: np.ndarray, channels: int) -> tuple[list[float], list[float]]:
    """Each input channel's mean and deviation. A channel that never varies gets a deviation of 1."""
    shares = np.broadcast_to(histogram / histogram.sum(1, keepdims=True), (channels, 256))
    levels = np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1)).round(6)
    return mean.round(6).tolist(), np.where(std > 0, std, 1.0).tolist()
