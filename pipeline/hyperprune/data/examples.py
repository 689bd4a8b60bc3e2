"""What every kind of source is read into."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from hyperprune.data.tones import Tones
from hyperprune.datasets.entries import Paths


class Originals(NamedTuple):
    """The files that alone decide a split's pixels."""

    paths: Paths
    checksums: np.ndarray


class ArrayRows(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


class Array(NamedTuple):
    """A split as the numbers that the source gives."""

    rows: ArrayRows
    pictures: Callable[[], "Examples"]  # the same split, read as those
    tensors: bool = False


@dataclass
class Examples:
    """One split, as the source gives it. Pixels are read again later, a few images at a time."""

    place: str  # for messages
    labels: np.ndarray  # whole numbers or names
    sizes: np.ndarray  # each image's H, W and C, upright
    looks: np.ndarray  # each image's `Look`
    # Indices, channels, tones and a shorter side → each image's bytes. Arrays of one size keep it.
    read: Callable[[np.ndarray, int, Tones, int], Iterable[np.ndarray]]
    clients: np.ndarray | None = None  # each image's client by name, where the data's own are used
    files: Paths | None = None  # each image's path, for folders and tables
    originals: Originals | None = None  # likewise, and for a function that gives paths
    name: str = ""  # what the source calls the split
    array: Array | None = None  # if it is read as it is; it then has no `sizes` and nothing to `read`
    # A picture's mask or boxes, in its own upright pixels. `labels` is then N×K: its amount of each class.
    layer: Callable[[int], np.ndarray] | None = None
    ids: list[int | str] | None = None  # each picture's, in a COCO file

    @classmethod
    def as_is(cls, place: str, labels: np.ndarray, looks: np.ndarray, array: Array) -> "Examples":
        return cls(place, labels, np.empty((0, 3), np.int64), looks, lambda *_: (), array=array)

    @property
    def digests(self) -> np.ndarray:
        return self.looks["digest"]

    def where(self, index: int) -> str:
        return self.files[index] if self.files else f"{self.place}[{index}]"


def attach_boxes(split: Examples, boxes: Sequence[np.ndarray], classes: int) -> None:
    """For each picture, M rows of x1, y1, x2, y2, class and crowd."""
    rows = [np.reshape(each, (-1, 6)) for each in boxes]
    counts = [np.bincount(each[each[:, 5] == 0, 4].astype(int), minlength=classes) for each in rows]
    split.labels, split.layer = np.array(counts, np.int32).reshape(-1, classes), rows.__getitem__


@dataclass
class Collection:
    splits: dict[str, Examples]  # "train", and perhaps "val" and "test"
    arrays: bool  # the images have one size, which is kept
    classes: list[str] | None = None  # the names of labels 0, 1, ..., where the source has them
    flip: bool = False  # a mirror image is known to keep its class
    labelled: bool = True  # if not, all are of one class
    fixed: bool = False  # a published set, to which no image is ever added
    listed: bool = False  # it is a folder or a table, so runs can share what is made of its files
    reading: list[str] = field(default_factory=list)  # for the user: what was understood, or left out
    class_ids: dict[str, int | str] = field(default_factory=dict)  # by name, in a COCO file

    @property
    def as_is(self) -> bool:
        return self.splits["train"].array is not None

    @property
    def has_originals(self) -> bool:
        return all(split.originals for split in self.splits.values())
