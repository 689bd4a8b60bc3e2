"""Whole pictures on disk, each of its own size, and the rows of one size that a model makes of them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from hyperprune.data.framing import Framing, Size
from hyperprune.data.info import Shape, images_path, sizes_path
from hyperprune.data.rows import RowFile


@dataclass(frozen=True)
class Pictures:
    """All that batches need of a split is `own` and `[index]`, so another class may decode files instead."""

    path: Path
    own: np.ndarray  # each one's height and width in its file
    shapes: np.ndarray  # H, W and C as stored
    starts: np.ndarray

    @classmethod
    def open(cls, folder: Path, split: str) -> Self:
        sizes, path = np.load(sizes_path(folder, split)), images_path(folder, split)
        lengths = sizes[:, 2:].prod(1)
        RowFile(path, (int(lengths.sum()),)).check()
        return cls(path, sizes[:, :2], sizes[:, 2:], lengths.cumsum() - lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        shape = self.shapes[index]
        return np.fromfile(self.path, np.uint8, shape.prod(), offset=self.starts[index]).reshape(shape)


@dataclass(frozen=True)
class Resized:
    """Reads like a `RowFile`. `sizes` are the heights and widths that augmentation needs, for the split."""

    pictures: Pictures
    shape: tuple[int, ...]
    change: Callable[[np.ndarray, list[int]], np.ndarray]  # takes a picture, and its size in its file
    sizes: np.ndarray
    first: int = 0

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(indices), *self.shape[1:]), np.uint8)
        for row, index in zip(rows, (indices + self.first).tolist(), strict=True):
            changed = self.change(self.pictures[index], self.pictures.own[index].tolist())
            row[: changed.shape[0], : changed.shape[1]] = changed
        return rows

    def whole(self) -> np.ndarray:
        return self[np.arange(self.shape[0])]

    def write(self, path: Path) -> None:
        with path.open("wb") as file, ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            for chunk in np.array_split(np.arange(self.shape[0]), self.shape[0] // (32 * threads) + 1):
                file.writelines(rows.data for rows in pool.map(self.__getitem__, chunk[:, None]))

    def part(self, first: int, count: int) -> Self:
        return replace(self, shape=(count, *self.shape[1:]), first=self.first + first)


def framed(pictures: Pictures, framing: Framing) -> Resized:
    """What evaluation sees."""
    return Resized(
        pictures,
        _shape(pictures, framing.crop),
        framing.applied,
        np.tile(framing.crop, (len(pictures.own), 1)),
    )


def covering(pictures: Pictures, framing: Framing) -> Resized:
    """Uncut at evaluation's scale, each in the top left corner of its row, for shifts by whole pixels."""
    sizes = np.array([_uncut(framing, own) for own in pictures.own.tolist()])
    return Resized(pictures, _shape(pictures, sizes.max(0).tolist()), partial(_cover, framing), sizes)


def stretched(pictures: Pictures, size: Size) -> Resized:
    """Each fills its row. Resized crops undo that, as they know the picture's own aspect."""
    return Resized(pictures, _shape(pictures, size), partial(_stretch, size), pictures.own)


def typical_size(pictures: Pictures, framing: Framing) -> Size:
    """Of the median picture at evaluation's scale, or as stored if that is smaller."""
    order = np.argsort(pictures.own[:, 0] / pictures.own[:, 1], kind="stable")
    height, width = _uncut(framing, pictures.own[order[len(order) // 2]].tolist())
    most = pictures.shapes.max(0).tolist()
    return min(height, most[0]), min(width, most[1])


def _shape(pictures: Pictures, size: Size) -> tuple[int, *Shape]:
    return len(pictures.own), size[0], size[1], int(pictures.shapes[0, 2])


def _uncut(framing: Framing, own: list[int]) -> Size:
    """The rare picture that is over twice as long is squeezed, or every row would be as long."""
    (height, width), (rows, columns) = framing.resized_size(own), framing.resize
    return min(height, 2 * rows), min(width, 2 * columns)


def _cover(framing: Framing, picture: np.ndarray, own: list[int]) -> np.ndarray:
    size = _uncut(framing, own)
    return framing._replace(resize=size, crop=size, mode="squash").applied(picture, own)


def _stretch(size: Size, picture: np.ndarray, own: list[int]) -> np.ndarray:
    """Several times as fast as Pillow, which counts where a set streams."""
    planes = torch.from_numpy(picture)[None].permute(0, 3, 1, 2)
    return functional.interpolate(planes, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()
