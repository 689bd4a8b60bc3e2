"""Masks and boxes: how each is stored, comes in batches, and moves with its pictures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperprune.config.data import IGNORED
from hyperprune.data.framing import Size, resized
from hyperprune.data.rows import RowFile
from hyperprune.data.stores import Store, to_device

Fetch = Callable[[Iterable[np.ndarray]], Iterator[Tensor]]  # the labels at each array of indices
_LEAST_VISIBLE = 0.25  # of a box's area; one that a crop leaves less of is dropped


class Move(NamedTuple):
    """For each picture, a point (y, x) in pixels goes to `scale` × (y, x) + `shift`. Both are N×2."""

    scale: Tensor
    shift: Tensor

    def sources(self, size: Size) -> tuple[Tensor, Tensor]:
        """Where the centre of each new row, and of each new column, comes from."""
        down, across = (
            (torch.arange(side, device=self.scale.device) + 0.5 - self.shift[:, [axis]])
            / self.scale[:, [axis]]
            for axis, side in enumerate(size)
        )
        return down, across

    def outside(self, size: Size) -> Tensor:
        """An N×H×W mask of the new pixels that come from beyond the picture."""
        down, across = self.sources(size)
        return ((down < 0) | (down >= size[0]))[:, :, None] | ((across < 0) | (across >= size[1]))[:, None, :]


class Layer(ABC):
    """The labels that lie over a picture."""

    noun: ClassVar[str]
    unit: ClassVar[str]  # in which a class's size is counted
    depth: ClassVar[int]  # bytes that are stored for each pixel

    @abstractmethod
    def fitted(self, labels: np.ndarray, own: Size, size: Size, numbers: np.ndarray) -> np.ndarray:
        """Those of a picture of the size `own`, stretched to `size`. Class k becomes `numbers[k]`."""

    @abstractmethod
    def sizes(self, labels: np.ndarray, classes: int) -> np.ndarray:
        """How much of each class one picture has."""

    @abstractmethod
    def write(self, folder: Path, split: str, fitted: Iterable[np.ndarray]) -> None: ...

    @abstractmethod
    def opened(
        self,
        folder: Path,
        split: str,
        rows: range,
        size: Size,
        device: torch.device,
        hold: Callable[[RowFile], Store],
    ) -> Fetch:
        """These `rows` of a split. `hold` keeps a file as the pictures are kept."""

    @abstractmethod
    def moved(self, labels: Tensor, move: Move, size: Size) -> Tensor: ...

    @abstractmethod
    def flipped(self, labels: Tensor, axis: int, size: Size) -> Tensor:
        """Upside down for the `axis` 0, and mirrored for 1."""

    @abstractmethod
    def transformed(
        self, transform: Callable[..., Any], inputs: Tensor, labels: Tensor
    ) -> tuple[Any, Tensor]:
        """By one of torchvision's `transforms.v2`, which moves what it knows to be masks or boxes."""

    @abstractmethod
    def lopsided(self, count: int, size: Size) -> Tensor:
        """A batch of labels that any move changes."""

    @abstractmethod
    def fault(self, given: Tensor, labels: Tensor, classes: int) -> str | None:
        """What to return instead, if a user's function has `given` no fit labels for these."""


class Masks(Layer):
    """A batch is N×H×W classes, with `IGNORED` where there is none."""

    noun, unit, depth = "masks", "pixels", 1

    def fitted(self, labels: np.ndarray, own: Size, size: Size, numbers: np.ndarray) -> np.ndarray:
        table = np.full(256, IGNORED, np.uint8)
        table[: len(numbers)] = numbers
        return np.asarray(table[resized(labels[..., None], size, "nearest")[..., 0]])

    def sizes(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(labels.ravel(), minlength=classes)[:classes]

    def write(self, folder: Path, split: str, fitted: Iterable[np.ndarray]) -> None:
        with (folder / f"{split}-masks.bin").open("wb") as file:
            file.writelines(mask.tobytes() for mask in fitted)

    def opened(
        self,
        folder: Path,
        split: str,
        rows: range,
        size: Size,
        device: torch.device,
        hold: Callable[[RowFile], Store],
    ) -> Fetch:
        file = RowFile(folder / f"{split}-masks.bin", (len(rows), *size), rows.start)
        file.check(whole=False)
        store = hold(file)
        return lambda batches: map(Tensor.long, store.fetch(batches))

    def moved(self, labels: Tensor, move: Move, size: Size) -> Tensor:
        down, across = (
            places.long().clamp(0, side - 1) for places, side in zip(move.sources(size), size, strict=True)
        )
        labels = labels.gather(1, down[:, :, None].expand_as(labels))
        return labels.gather(2, across[:, None, :].expand_as(labels)).masked_fill_(
            move.outside(size), IGNORED
        )

    def flipped(self, labels: Tensor, axis: int, size: Size) -> Tensor:
        return labels.flip(1 + axis)

    def transformed(
        self, transform: Callable[..., Any], inputs: Tensor, labels: Tensor
    ) -> tuple[Any, Tensor]:
        from torchvision.tv_tensors import Mask

        # Whatever it fills in lies below the raised values, and so becomes unlabelled.
        inputs, raised = transform(inputs, Mask(labels + 256))
        labels = raised.as_subclass(Tensor) - 256
        return inputs, labels.masked_fill(labels < 0, IGNORED)

    def lopsided(self, count: int, size: Size) -> Tensor:
        return torch.randint(2, (count, *size), generator=torch.Generator().manual_seed(0))

    def fault(self, given: Tensor, labels: Tensor, classes: int) -> str | None:
        fit = given.shape == labels.shape and given.dtype == labels.dtype
        if fit and (((given >= 0) & (given < classes)) | (given == IGNORED)).all():
            return None
        return f"Return int64 masks of N×H×W, with the classes 0 to {classes - 1}, and {IGNORED} for none."


class Boxes(Layer):
    """A batch is N×M rows of x1, y1, x2, y2, class and crowd. Rows of the class −1 are padding, anywhere."""

    noun, unit, depth = "boxes", "boxes", 0

    def fitted(self, labels: np.ndarray, own: Size, size: Size, numbers: np.ndarray) -> np.ndarray:
        corners = labels[:, :4].astype(np.float64) * (size[::-1] * 2) / (own[::-1] * 2)
        return np.column_stack([corners, numbers[labels[:, 4].astype(int)], labels[:, 5]]).astype(np.float32)

    def sizes(self, labels: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(labels[labels[:, 5] == 0, 4].astype(int), minlength=classes)

    def write(self, folder: Path, split: str, fitted: Iterable[np.ndarray]) -> None:
        each = [np.empty((0, 6), np.float32), *fitted]
        np.save(folder / f"{split}-boxes.npy", np.concatenate(each))
        np.save(folder / f"{split}-boxes-edges.npy", np.cumsum([len(boxes) for boxes in each]))

    def opened(
        self,
        folder: Path,
        split: str,
        rows: range,
        size: Size,
        device: torch.device,
        hold: Callable[[RowFile], Store],
    ) -> Fetch:
        boxes = np.load(folder / f"{split}-boxes.npy")
        edges = np.load(folder / f"{split}-boxes-edges.npy")[rows.start :]

        def padded(indices: np.ndarray) -> Tensor:
            starts, ends = edges[indices], edges[indices + 1]
            batch = np.zeros((len(indices), (ends - starts).max(initial=1), 6), np.float32)
            batch[..., 4] = -1
            for row, start, end in zip(batch, starts, ends, strict=True):
                row[: end - start] = boxes[start:end]
            return to_device(batch, device)

        return lambda batches: map(padded, batches)

    def moved(self, labels: Tensor, move: Move, size: Size) -> Tensor:
        scale, shift = (each.flip(1).repeat(1, 2)[:, None] for each in move)
        whole = labels[..., :4] * scale + shift
        sides = zip(whole.unbind(2), size[::-1] * 2, strict=True)
        visible = torch.stack([place.clamp(0, side) for place, side in sides], 2)
        before, after = ((each[..., 2:] - each[..., :2]).prod(2, keepdim=True) for each in (whole, visible))
        # What is left of a crowd is still no background.
        kept = (after > _LEAST_VISIBLE * before * (1 - labels[..., 5:])) & (labels[..., 4:5] >= 0)
        return torch.cat([visible * kept, labels[..., 4:5].masked_fill(~kept, -1), labels[..., 5:] * kept], 2)

    def flipped(self, labels: Tensor, axis: int, size: Size) -> Tensor:
        columns, low, high = list(labels.unbind(2)), 1 - axis, 3 - axis
        columns[low], columns[high] = size[axis] - columns[high], size[axis] - columns[low]
        return torch.where(labels[..., 4:5] >= 0, torch.stack(columns, 2), labels)

    def transformed(
        self, transform: Callable[..., Any], inputs: Tensor, labels: Tensor
    ) -> tuple[Any, Tensor]:
        from torchvision.tv_tensors import BoundingBoxes

        size = inputs.shape[2], inputs.shape[3]
        given = BoundingBoxes(
            labels[..., :4].flatten(0, 1), format="XYXY", canvas_size=size, clamping_mode=None
        )
        inputs, boxes = transform(inputs, given)
        labels = torch.cat([boxes.as_subclass(Tensor).view(len(labels), -1, 4), labels[..., 4:]], 2)
        return inputs, self.moved(labels, Move(labels.new_ones(1, 2), labels.new_zeros(1, 2)), size)

    def lopsided(self, count: int, size: Size) -> Tensor:
        height, width = size
        return torch.tensor([0.1 * width, 0.2 * height, 0.5 * width, 0.7 * height, 0, 0]).repeat(count, 1, 1)

    def fault(self, given: Tensor, labels: Tensor, classes: int) -> str | None:
        if given.ndim == 3 and given.shape[1] and given.shape[2] == 6 and given.dtype == labels.dtype:
            real = given[given[..., 4] >= 0]
            if (real[:, 2:4] > real[:, :2]).all() and (real[:, 4] < classes).all():
                return None
        return (
            "Return float32 of N×M×6: x1, y1, x2, y2 with some area between them, the class or −1 for no "
            "box, and the crowd flag."
        )


LAYERS: dict[str, Layer] = {"segmentation": Masks(), "detection": Boxes()}
