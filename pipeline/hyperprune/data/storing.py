"""Keeping a split's pictures for later stages: as a copy of bytes, or as the names of their own files."""

import hashlib
import math
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hyperprune.data.examples import Collection, Originals
from hyperprune.data.framing import stored_sizes
from hyperprune.data.geometry import Geometry
from hyperprune.data.info import files_path, images_path, sizes_path
from hyperprune.data.originals import save_files
from hyperprune.data.shared import shared
from hyperprune.data.splits import Part
from hyperprune.data.tones import Tones
from hyperprune.errors import InputError

_CHUNK_BYTES = 2**23
_OBJECT_BYTES = 2**11  # allowed for the objects around each picture, which outweigh a tiny one
_MEASURED_BYTES = 2**32  # of picture files, for the mean and the deviation: about 10,000 photos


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
            _check_room(images.parent, self.lengths, self.source.has_originals)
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


def _check_room(folder: Path, lengths: np.ndarray, has_originals: bool) -> None:
    needed, free = lengths.sum(), shutil.disk_usage(folder).free
    if needed > free:
        other = (
            "set data.store_mb=0 to read them from their own files"
            if has_originals
            else "lower data.image_size or data.limit. Pictures that are given as files need no copy"
        )
        raise InputError(
            f"data.source: {len(lengths):,} images need {needed / 1e9:.1f} GB, and the disk of "
            f"{folder.parent} has {free / 1e9:.1f} GB free. Put `output` on a larger disk, or {other}."
        )
