"""Batches from a prepared folder."""

import copy
import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hyperprune.data.info import UNLABELLED, Augmentation, DataInfo, images_path, labels_path
from hyperprune.data.rows import RowFile
from hyperprune.data.stores import Cached, Direct, Joined, Store, Streamed, to_device
from hyperprune.data.transforms import DRAWS, augmented, plain
from hyperprune.data.views import VIEW_DRAWS, Views, two_views
from hyperprune.protocols import Batch, Replica, Source

_ORDER, _AUGMENTATION = 0, 1
_ALONE = Replica()


class _Rows:
    """A range of each split's rows: all of them, or one client's. A split is opened when it is first read."""

    _draws: tuple[int, ...] = (DRAWS,)  # the random numbers that augment one image

    def __init__(
        self,
        folder: Path,
        info: DataInfo,
        replica: Replica,
        rows: dict[str, range],
        client: int | None = None,
    ) -> None:
        self.folder, self.info, self.replica = folder, info, replica
        self._rows, self._client = rows, client
        self._among: dict[str, np.ndarray] = {}  # the training rows of streams that do not draw from all
        self._opened: dict[str, tuple[Store, np.ndarray]] = {}

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        """This process's share of endless, full, augmented batches, from batch number `start`."""
        store, labels = self._pool()
        if self._client is not None:
            stream = f"{stream}/client{self._client}"
        among = self._among.get(stream)
        order = shuffled(len(labels if among is None else among), batch_size, seed, stream, start)
        if among is not None:
            order = map(among.take, order)
        wanted, ahead = itertools.tee(map(self._share, order))
        for number, indices, images in zip(itertools.count(start), wanted, store.fetch(ahead)):
            draws = batch_draws(seed, stream, number, (batch_size, *self._draws))
            inputs = self._augmented(images, self._share(draws))
            yield Batch(inputs, to_device(labels[indices], self.replica.device), batch_size)

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        """Each example once over all processes, which take whole batches in turn."""
        if not (wanted := turns(len(self._rows[split]), batch_size, self.replica)):
            return
        store, labels = self._open(split)
        for indices, images in zip(wanted, store.fetch(wanted), strict=True):
            inputs = plain(images, self.info.preprocess, self.info.shape)
            yield Batch(inputs, to_device(labels[indices], self.replica.device), len(indices))

    def _pool(self) -> tuple[Store, np.ndarray]:
        """The images and labels that `feed` draws from."""
        return self._open("train")

    def _augmented(self, images: Tensor, draws: np.ndarray) -> Tensor:
        info, device = self.info, self.replica.device
        if not len(images):
            return torch.empty(0, *info.shape, device=device)
        return augmented(images, to_device(draws, device), info.augmentation, info.preprocess, info.shape)

    def _share(self, rows: np.ndarray) -> np.ndarray:
        rank, count, _ = self.replica
        return rows if count == 1 else np.array_split(rows, count)[rank]

    def _open(self, split: str) -> tuple[Store, np.ndarray]:
        if split not in self._opened:
            counts, rows = self.info.counts, self._rows[split]
            file = self._file(split, counts[split]).part(rows.start, len(rows))
            store = self._store(file, sum(counts.values()))
            labels = np.load(labels_path(self.folder, split), mmap_mode="r")
            self._opened[split] = store, np.array(labels[rows.start : rows.stop])
        return self._opened[split]

    def _file(self, name: str, count: int) -> RowFile:
        file = RowFile(images_path(self.folder, name), (count, *self.info.preprocess["stored"]))
        file.check()
        return file

    def _store(self, file: RowFile, total: int) -> Store:
        """The file is kept on the device if `total` images would fit in the cache."""
        info, device = self.info, self.replica.device
        if total * math.prod(file.shape[1:]) <= info.cache_mb * 2**20:
            return Cached(file, device)
        return Streamed(file, device, info.workers) if self._client is None else Direct(file, device)


class _TwoViews(_Rows):
    """Feeds two views of each training image and of each unlabelled one, whose label is −1."""

    _draws = (2, VIEW_DRAWS)

    def __init__(self, data: _Rows, views: Views) -> None:
        super().__init__(data.folder, data.info, data.replica, data._rows)
        self._opened, self._views = data._opened, views

    def _pool(self) -> tuple[Store, np.ndarray]:
        store, labels = self._open("train")
        if not (count := self.info.unlabelled):
            return store, labels
        if UNLABELLED not in self._opened:
            extra = self._store(self._file(UNLABELLED, count), count + sum(self.info.counts.values()))
            self._opened[UNLABELLED] = extra, np.full(count, -1, np.int64)
        extra, unknown = self._opened[UNLABELLED]
        return Joined(store, len(labels), extra), np.concatenate([labels, unknown])

    def _augmented(self, images: Tensor, draws: np.ndarray) -> Tensor:
        return two_views(images, draws, self._views, self.info.shape)


class Data(_Rows):
    """One process's view of the data. `feed` and `batches` pool the clients, if there are any."""

    def __init__(self, folder: Path, replica: Replica = _ALONE) -> None:
        info = DataInfo.load(folder)
        super().__init__(folder, info, replica, {split: range(count) for split, count in info.counts.items()})
        self._edges = {
            split: [0, *itertools.accumulate(client.counts[split] for client in info.clients)]
            for split in info.counts
        }
        self._clients: dict[int, Source] = {}

    def halves(self) -> Source:
        """The streams "train" and "search" each get a fixed half of the training split, alike in classes."""
        halved = copy.copy(self)
        labels = self._open("train")[1]
        order = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))
        halved._among = {"train": order[::2], "search": order[1::2]}
        return halved

    def views(self, views: Views) -> Source:
        """The same data, whose `feed` gives inputs of N×2×C×H×W, and draws the unlabelled images too."""
        return _TwoViews(self, views)

    def unaugmented(self) -> "Data":
        """The same data, whose `feed` shuffles but gives what evaluation sees."""
        unchanged = copy.copy(self)
        unchanged.info, unchanged._clients = replace(self.info, augmentation=Augmentation()), {}
        return unchanged

    def client(self, index: int) -> Source:
        """One client's examples, whole and in the same order on whichever process asks."""
        if index not in self._clients:
            if not 0 <= index < len(self.info.clients):
                raise IndexError(f"{self.folder} has {len(self.info.clients)} clients, so no client {index}.")
            rows = {split: range(edges[index], edges[index + 1]) for split, edges in self._edges.items()}
            alone = Replica(device=self.replica.device)
            self._clients[index] = _Rows(self.folder, self.info, alone, rows, index)
        return self._clients[index]


def _random(seed: int, stream: str, purpose: int, number: int) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(stream.encode()), purpose, number, seed % 2**64])


def turns(count: int, batch_size: int, replica: Replica) -> list[np.ndarray]:
    """The indices of this process's batches, when all take whole ones in turn."""
    starts = range(0, count, batch_size)[replica.rank :: replica.count]
    return [np.arange(start, min(start + batch_size, count)) for start in starts]


def batch_draws(seed: int, stream: str, number: int, shape: tuple[int, ...]) -> np.ndarray:
    """The uniform numbers that augment one global batch."""
    return _random(seed, stream, _AUGMENTATION, number).random(shape, np.float32)


def shuffled(count: int, batch_size: int, seed: int, stream: str, start: int) -> Iterator[np.ndarray]:
    """The indices of each global batch. A set smaller than a batch is repeated to fill it."""
    per_epoch = max(count // batch_size, 1)
    first, skipped = divmod(start, per_epoch)
    for epoch in itertools.count(first):
        order = np.resize(_random(seed, stream, _ORDER, epoch).permutation(count), (per_epoch, batch_size))
        yield from order[skipped if epoch == first else 0 :]
