"""Where a split's images wait during a job: on the device, or on disk."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hyperprune.data.rows import RowFile
from hyperprune.data.threads import reader_count, readers
from hyperprune.data.whole import Resized

_AHEAD = 2  # batches
_TASK = 16  # rows at most, so that the threads soon stop for a feed that is dropped


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Only from pinned memory is a copy sure not to wait for the GPU."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Cached:
    def __init__(self, file: RowFile | Resized, device: torch.device) -> None:
        self.images = torch.from_numpy(file.whole()).to(device)

    def fetch(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """The images at each array of indices."""
        for indices in batches:
            yield self.images.index_select(0, to_device(indices, self.images.device))


class Rows(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and the shape of each."""

    def read(self, indices: np.ndarray, rows: np.ndarray, /) -> None:
        """Fill `rows`, which are bytes. Several threads call this at once."""


class Streamed:
    """Threads share out each batch, and read it straight into the buffer from which it goes to the device.

    Every batch has a buffer of its own. Those for CUDA come from torch's pool of pinned memory, which hands a
    buffer out again only once the copies from it have ended.
    """

    def __init__(self, file: Rows, device: torch.device, workers: int | None) -> None:
        self.file, self.device, self.workers = file, device, reader_count(workers)

    def fetch(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """The images at each array of indices."""
        filled = self._read_ahead(iter(batches)) if self.workers else map(self._read, batches)
        return (buffer.to(self.device, non_blocking=True) for buffer in filled)

    def _buffer(self, count: int) -> Tensor:
        shape, pinned = (count, *self.file.shape[1:]), self.device.type == "cuda"
        return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def _read(self, indices: np.ndarray) -> Tensor:
        buffer = self._buffer(len(indices))
        self.file.read(indices, buffer.numpy())
        return buffer

    def _read_ahead(self, batches: Iterator[np.ndarray]) -> Iterator[Tensor]:
        """It begins to read ahead at the second batch, as many callers take only one."""
        pending: deque[tuple[Tensor, list[Future[None]]]] = deque()

        def finished() -> Tensor:
            buffer, tasks = pending.popleft()
            for task in tasks:
                task.result()
            return buffer

        with readers(self.workers, wait=False) as pool:
            for number, indices in enumerate(batches):
                buffer = self._buffer(len(indices))
                count = max(min(len(indices), self.workers), math.ceil(len(indices) / _TASK), 1)
                parts = zip(
                    np.array_split(indices, count), np.array_split(buffer.numpy(), count), strict=True
                )
                pending.append((buffer, [pool.submit(self.file.read, *part) for part in parts]))
                if not number or len(pending) > max(_AHEAD, self.workers // count):
                    yield finished()
            while pending:
                yield finished()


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


Store = Cached | Streamed | Joined
