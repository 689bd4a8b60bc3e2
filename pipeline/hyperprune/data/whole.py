"""Whole pictures on disk, each of its own size, and the rows of one size that a model makes of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch.nn import functional

from hyperprune.data.framing import Framing, Size
from hyperprune.data.info import InPlace, Shape, files_path, images_path, sizes_path
from hyperprune.data.rows import RowFile
from hyperprune.data.threads import in_order


@dataclass(frozen=True)
class Pictures:
    own: np.ndarray  # each one's height and width in its file
    shapes: np.ndarray  # H, W and C as stored
    read: Callable[[int], np.ndarray]
    copy: Path | None  # the file of their bytes, unless they are decoded from their own

    @classmethod
    def stored(cls, folder: Path, split: str) -> Self:
        sizes, path = np.load(sizes_path(folder, split)), images_path(folder, split)
        shapes, ends = sizes[:, 2:], sizes[:, 2:].prod(1).cumsum()
        RowFile(path, (int(ends.max(initial=0)),)).check()

        def read(index: int) -> np.ndarray:
            length = int(shapes[index].prod())
            return np.fromfile(path, np.uint8, length, offset=ends[index] - length).reshape(shapes[index])

        return cls(sizes[:, :2], shapes, read, path)

    @classmethod
    def in_place(cls, folder: Path, split: str, how: InPlace, root: str) -> Self:
        from hyperprune.data.originals import OwnFiles  # jobs on arrays start sooner without Pillow

        sizes = np.load(sizes_path(folder, split))
        return cls(
            sizes[:, :2], sizes[:, 2:], OwnFiles(files_path(folder, split), how, int(sizes[0, 4]), root), None
        )


@dataclass(frozen=True)
class Resized:
    """Reads like a `RowFile`. `sizes` are the heights and widths that augmentation needs, for the split."""

    pictures: Pictures
    shape: tuple[int, ...]
    change: Callable[[np.ndarray, list[int]], np.ndarray]  # takes a picture, and its size in its file
    sizes: np.ndarray
    first: int = 0

    def read(self, indices: np.ndarray, rows: np.ndarray) -> None:
        for row, index in zip(rows, (indices + self.first).tolist(), strict=True):
            changed = self.change(self.pictures.read(index), self.pictures.own[index].tolist())
            if changed.shape != row.shape:
                row.fill(0)
            row[: changed.shape[0], : changed.shape[1]] = changed

    def _row(self, index: int) -> np.ndarray:
        self.read(np.array([index]), rows := np.empty((1, *self.shape[1:]), np.uint8))
        return rows[0]

    def whole(self) -> np.ndarray:
        count, kind = self.shape[0], np.dtype((np.uint8, self.shape[1:]))
        return np.fromiter(in_order(self._row, count), kind, count)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(row.data for row in in_order(self._row, self.shape[0]))

    def part(self, first: int, count: int) -> Self:
        return replace(self, shape=(count, *self.shape[1:]), first=self.first + first)


def framed(pictures: Pictures, framing: Framing) -> Resized:
    """What evaluation sees."""
    sizes = np.broadcast_to(framing.crop, pictures.own.shape)
    return Resized(pictures, _shape(pictures, framing.crop), framing.applied, sizes)


def covering(pictures: Pictures, framing: Framing) -> Resized:
    """Uncut at evaluation's scale, each in the top left corner of its row, for shifts by whole pixels."""
    distinct, kinds = np.unique(pictures.own, axis=0, return_inverse=True)
    sizes = np.array([_uncut(framing, own) for own in distinct.tolist()])[kinds.ravel()]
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
