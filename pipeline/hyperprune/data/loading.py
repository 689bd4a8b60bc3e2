"""Batches from a prepared folder."""

import itertools
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from hyperprune.data.info import DataInfo, images_path, labels_path
from hyperprune.data.rows import RowFile
from hyperprune.data.stores import Cached, Streamed, to_device
from hyperprune.data.transforms import DRAWS, augmented, plain
from hyperprune.parts import Batch, Replica

_ORDER, _AUGMENTATION = 0, 1
_ALONE = Replica()


class Data:
    """One process's view of the data. A split is opened when it is first read."""

    def __init__(self, folder: Path, replica: Replica = _ALONE) -> None:
        self.folder, self.replica = folder, replica
        self.info = DataInfo.load(folder)
        self._opened: dict[str, tuple[Cached | Streamed, np.ndarray]] = {}

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        """This process's share of endless, full, augmented batches, from batch number `start`."""
        info, device = self.info, self.replica.device
        store, labels = self._open("train")
        order = _shuffled(len(labels), batch_size, seed, stream, start)
        wanted, ahead = itertools.tee(map(self._share, order))
        for number, indices, images in zip(itertools.count(start), wanted, store.fetch(ahead)):
            draws = _random(seed, stream, _AUGMENTATION, number).random((batch_size, DRAWS), np.float32)
            if len(indices):
                own = to_device(self._share(draws), device)
                inputs = augmented(images, own, info.augmentation, info.preprocess, info.shape)
            else:
                inputs = torch.empty(0, *info.shape, device=device)
            yield Batch(inputs, to_device(labels[indices], device), batch_size)

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        """Each example once over all processes, which take whole batches in turn."""
        count = self.info.counts[split]
        starts = range(0, count, batch_size)[self.replica.rank :: self.replica.count]
        if not starts:
            return
        store, labels = self._open(split)
        wanted = [np.arange(start, min(start + batch_size, count)) for start in starts]
        for indices, images in zip(wanted, store.fetch(wanted), strict=True):
            inputs = plain(images, self.info.preprocess, self.info.shape)
            yield Batch(inputs, to_device(labels[indices], self.replica.device), len(indices))

    def _share(self, rows: np.ndarray) -> np.ndarray:
        return np.array_split(rows, self.replica.count)[self.replica.rank]

    def _open(self, split: str) -> tuple[Cached | Streamed, np.ndarray]:
        if split not in self._opened:
            info, device = self.info, self.replica.device
            stored = info.preprocess["stored"]
            file = RowFile(images_path(self.folder, split), (info.counts[split], *stored))
            file.check()
            fits = sum(info.counts.values()) * math.prod(stored) <= info.cache_mb * 2**20
            store = Cached(file, device) if fits else Streamed(file, device, info.workers)
            self._opened[split] = store, np.load(labels_path(self.folder, split))
        return self._opened[split]


def _random(seed: int, stream: str, purpose: int, number: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(stream.encode()), purpose, number, seed % 2**64])


def _shuffled(count: int, batch_size: int, seed: int, stream: str, start: int) -> Iterator[np.ndarray]:
    """The indices of each global batch. A set smaller than a batch is repeated to fill it."""
    per_epoch = max(count // batch_size, 1)
    first, skipped = divmod(start, per_epoch)
    for epoch in itertools.count(first):
        order = np.resize(_random(seed, stream, _ORDER, epoch).permutation(count), (per_epoch, batch_size))
        yield from order[skipped if epoch == first else 0 :]
