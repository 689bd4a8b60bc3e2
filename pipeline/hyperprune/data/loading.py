"""Batches from a prepared folder."""

import copy
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperprune.data.info import UNLABELLED, Augmentation, DataInfo, labels_path
from hyperprune.data.jitter import jittered
from hyperprune.data.layers import LAYERS, Fetch
from hyperprune.data.prepared import Prepared
from hyperprune.data.rows import RowFile
from hyperprune.data.stores import Cached, Joined, Store, Streamed, to_device
from hyperprune.data.transforms import DRAWS, augmented, plain
from hyperprune.data.views import VIEW_DRAWS, Views, two_views
from hyperprune.data.whole import Resized
from hyperprune.protocols import Batch, Replica, Source

_ORDER, _AUGMENTATION = 0, 1
_ALONE = Replica()


class _Held(NamedTuple):
    store: Store
    labels: np.ndarray
    sizes: np.ndarray  # each row's height and width, as its augmentation needs them
    layer: Fetch | None = None  # of its masks or boxes


class _Rows:
    """A range of each split's rows: all of them, or one client's. A split is opened when it is first read."""

    _draws: tuple[int, ...] = (DRAWS,)  # the random numbers that augment one image

    def __init__(
        self,
        prepared: Prepared,
        info: DataInfo,
        replica: Replica,
        rows: dict[str, range],
        client: int | None = None,
    ) -> None:
        self._prepared, self.folder, self.info, self.replica = prepared, prepared.folder, info, replica
        self._rows, self._client = rows, client
        self._layer = LAYERS.get(info.task)
        self._among: dict[str, np.ndarray] = {}  # the training rows of streams that do not draw from all
        self._opened: dict[tuple[str, str], _Held] = {}

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        """This process's share of endless, full, augmented batches, from batch number `start`."""
        held = self._pool()
        if self._client is not None:
            stream = f"{stream}/client{self._client}"
        among = self._among.get(stream)
        order = shuffled(len(held.labels if among is None else among), batch_size, seed, stream, start)
        if among is not None:
            order = map(among.take, order)
        wanted, ahead, labelled = itertools.tee(map(self._share, order), 3)
        fetched = zip(wanted, held.store.fetch(ahead), self._targets(held, labelled), strict=True)
        for number, (indices, images, labels) in enumerate(fetched, start):
            draws = self._share(batch_draws(seed, stream, number, (batch_size, *self._draws)))
            inputs = self._augmented(images, draws, held.sizes[indices])
            if self._layer and labels is not None and len(inputs):
                how, fill = self.info.augmentation, self.info.mean
                inputs, labels = jittered(inputs, labels, draws, how, self._layer, fill)
            yield Batch(inputs, labels, batch_size)

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        """Each example once over all processes, which take whole batches in turn."""
        return self._plain(split, self._turns(split, batch_size))

    def _turns(self, split: str, batch_size: int) -> list[np.ndarray]:
        return turns(len(self._rows[split]), batch_size, self.replica)

    def _plain(self, split: str, wanted: list[np.ndarray]) -> Iterator[Batch]:
        if not wanted:
            return
        held = self._open(split)
        for images, labels in zip(held.store.fetch(wanted), self._targets(held, wanted), strict=True):
            yield Batch(plain(images, self.info.preprocess, self.info.shape), labels, len(images))

    def _targets(self, held: _Held, batches: Iterable[np.ndarray]) -> Iterator[Tensor | None]:
        if held.layer:
            return held.layer(batches)
        device = self.replica.device
        return (None if self.info.imitates else to_device(held.labels[rows], device) for rows in batches)

    def _pool(self) -> _Held:
        """What `feed` draws from."""
        return self._open("train", self._fed_form())

    def _fed_form(self) -> str:
        how = self.info.augmentation
        return "stretched" if how.min_area else "covering" if how.padding else "framed"

    def _augmented(self, images: Tensor, draws: np.ndarray, sizes: np.ndarray) -> Tensor:
        info, device = self.info, self.replica.device
        if not len(images):
            return torch.empty(0, *info.shape, device=device)
        if self._layer:  # they are augmented together with it
            return plain(images, info.preprocess, info.shape)
        drawn, own = to_device(draws, device), to_device(sizes, device)
        return augmented(images, drawn, info.augmentation, info.preprocess, info.shape, own)

    def _share(self, rows: np.ndarray) -> np.ndarray:
        rank, count, _ = self.replica
        return rows if count == 1 else np.array_split(rows, count)[rank]

    def _open(self, split: str, form: str = "framed") -> _Held:
        form = form if self._prepared.has_pictures(split) else "arrays"
        if (split, form) not in self._opened:
            (file, sizes), labels = self._prepared.rows(split, form), self._labels(split)
            first = self._rows[split].start if split in self._rows else 0
            total = sum(self.info.counts.values()) + (split == UNLABELLED) * len(labels)
            store = self._store(file.part(first, len(labels)), total)
            layer = self._open_layer(split, isinstance(store, Cached))
            self._opened[split, form] = _Held(store, labels, sizes[first : first + len(labels)], layer)
        return self._opened[split, form]

    def _open_layer(self, split: str, cached: bool) -> Fetch | None:
        if not self._layer:
            return None
        device = self.replica.device

        def hold(file: RowFile) -> Store:
            return Cached(file, device) if cached else Streamed(file, device, self.info.workers)

        return self._layer.opened(self.folder, split, self._rows[split], self.info.shape[1:], device, hold)

    def _labels(self, split: str) -> np.ndarray:
        if split == UNLABELLED:
            return np.full(self.info.unlabelled, -1, np.int64)
        rows = self._rows[split]
        return np.array(np.load(labels_path(self.folder, split), mmap_mode="r")[rows.start : rows.stop])

    def _store(self, file: RowFile | Resized, total: int) -> Store:
        """It is kept on the device if `total` images would fit in the cache, and none needs decoding."""
        info, device = self.info, self.replica.device
        if total * math.prod(file.shape[1:]) <= info.cache_mb * 2**20 and not _decodes(file):
            return Cached(file, device)
        return Streamed(file, device, info.workers)


class _TwoViews(_Rows):
    """Feeds two views of each training image and of each unlabelled one, whose label is −1."""

    _draws = (2, VIEW_DRAWS)

    def __init__(self, data: _Rows, views: Views) -> None:
        super().__init__(data._prepared, data.info, data.replica, data._rows)
        self._opened, self._views = data._opened, views

    def _pool(self) -> _Held:
        train = self._open("train", "stretched")
        if not self.info.unlabelled:
            return train
        extra = self._open(UNLABELLED, "stretched")
        labels, sizes = (np.concatenate(pair) for pair in zip(train[1:3], extra[1:3], strict=True))
        return _Held(Joined(train.store, len(train.labels), extra.store), labels, sizes)

    def _augmented(self, images: Tensor, draws: np.ndarray, sizes: np.ndarray) -> Tensor:
        shape, stretch = self.info.shape, sizes[:, 1] * images.shape[1] / (sizes[:, 0] * images.shape[2])
        if "framing" in self.info.preprocess:  # a view of a strip is a strip
            stretch *= shape[1] / shape[2]
        return two_views(images, draws, self._views, shape, stretch)


class Data(_Rows):
    """One process's view of the data. `feed` and `batches` pool the clients, if there are any.

    `settings` is the `data` section of today, which says where pictures lie that were not copied.
    """

    def __init__(
        self, folder: Path, replica: Replica = _ALONE, settings: Mapping[str, Any] | None = None
    ) -> None:
        info = DataInfo.load(folder)
        rows = {split: range(count) for split, count in info.counts.items()}
        super().__init__(Prepared(folder, info, settings or {}), info, replica, rows)
        self._edges = {
            split: [0, *itertools.accumulate(client.counts[split] for client in info.clients)]
            for split in info.counts
        }
        self._clients: dict[int, _Rows] = {}

    def write_rows(self, views: bool, store_mb: int) -> None:
        """Resize a large set of pictures now, so that no job or batch waits for that. `views` will be fed."""
        forms = {("train", self._fed_form()), ("val", "framed"), ("test", "framed")}
        forms |= {("train", "stretched"), (UNLABELLED, "stretched")} if views else set()
        self._prepared.write_rows(forms, store_mb)

    def decoding(self, count: int) -> Callable[[], None] | None:
        """What a reader does for `count` examples of a feed, if it has to decode them."""
        file = self._prepared.rows("train", self._fed_form())[0]
        if not _decodes(file):
            return None
        indices = np.linspace(0, file.shape[0] - 1, count, dtype=np.int64)
        return partial(file.read, indices, np.empty((count, *file.shape[1:]), np.uint8))

    def spaced(self, split: str, batch_size: int, every: int) -> Iterator[Batch]:
        """One in `every` of this process's batches, or of its clients' in turn. The others are not read."""
        clients, skipped = len(self.info.clients), 0
        for source in map(self.client, self.replica.hosted(clients)) if clients else [self]:
            wanted = source._turns(split, batch_size)
            yield from source._plain(split, wanted[skipped::every])
            skipped = (skipped - len(wanted)) % every

    def halves(self) -> Source:
        """The streams "train" and "search" each get a fixed half of the training split, alike in classes."""
        halved = copy.copy(self)
        labels = self._labels("train")
        order = np.lexsort((np.random.default_rng(0).random(len(labels)), *labels.reshape(len(labels), -1).T))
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

    def client(self, index: int) -> _Rows:
        """One client's examples, whole and in the same order on whichever process asks."""
        if index not in self._clients:
            if not 0 <= index < len(self.info.clients):
                raise IndexError(f"{self.folder} has {len(self.info.clients)} clients, so no client {index}.")
            rows = {split: range(edges[index], edges[index + 1]) for split, edges in self._edges.items()}
            alone = Replica(device=self.replica.device)
            self._clients[index] = _Rows(self._prepared, self.info, alone, rows, index)
        return self._clients[index]


def _decodes(file: RowFile | Resized) -> bool:
    return isinstance(file, Resized) and file.pictures.copy is None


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
