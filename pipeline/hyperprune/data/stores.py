"""Where a split's images wait during a job: on the device, or on disk."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hyperprune.data.rows import RowFile
from hyperprune.data.whole import Resized


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


class Cached:
    def __init__(self, file: RowFile | Resized, device: torch.device) -> None:
        self.images = torch.from_numpy(file.whole()).to(device)

    def fetch(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """The images at each array of indices."""
        for indices in batches:
            yield self.images.index_select(0, to_device(indices, self.images.device))


class Rows(Protocol):
    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


class Streamed:
    def __init__(self, file: Rows, device: torch.device, workers: int) -> None:
        self.file, self.device, self.workers = file, device, workers

    def fetch(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """The images at each array of indices. Each worker reads two batches ahead."""
        loader: DataLoader[np.ndarray] = DataLoader(
            self.file,  # type: ignore[arg-type]
            batch_size=None,
            sampler=batches,
            num_workers=self.workers,
            collate_fn=_unchanged,
            worker_init_fn=_leave_group,
            generator=torch.Generator(),  # or the loader would draw from the global one
        )
        for images in loader:
            yield to_device(images, self.device)


class Direct:
    """Reads when asked. For feeds so short that starting a worker would take longer than they last."""

    def __init__(self, file: Rows, device: torch.device) -> None:
        self.file, self.device = file, device

    def fetch(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        for indices in batches:
            yield to_device(self.file[indices], self.device)


class Joined:
    """Two stores as one, in which the second's rows follow the `count` rows of the first."""

    def __init__(self, first: "Store", count: int, second: "Store") -> None:
        self.first, self.count, self.second = first, count, second

    def fetch(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        wanted, for_first, for_second = itertools.tee(batches, 3)
        firsts = self.first.fetch(rows[rows < self.count] for rows in for_first)
        seconds = self.second.fetch(rows[rows >= self.count] - self.count for rows in for_second)
        for rows, first, second in zip(wanted, firsts, seconds, strict=True):
            places = np.argsort(rows >= self.count, kind="stable").argsort()
            yield torch.cat([first, second]).index_select(0, to_device(places, first.device))


Store = Cached | Streamed | Direct | Joined


def _unchanged(images: Any) -> Any:
    """Arrays travel by pipe. Tensors would need shared memory, of which containers have little."""
    return images


def _leave_group(worker: int) -> None:
    """torchrun signals a whole process group. A reader that died of it would stop the job before it saves."""
    os.setpgid(0, 0)
