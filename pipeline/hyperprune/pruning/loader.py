"""A user's own loader, as the engine needs it: endless, and shuffled whatever its own order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.protocols import Batch
from hyperprune.pruning.pool import Pool, size_of
from hyperprune.structure.calls import map_tensors

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_SETTINGS = ["batch_size", "collate_fn", "drop_last", "num_workers", "worker_init_fn", "prefetch_factor"]
_SETTINGS += ["persistent_workers", "multiprocessing_context", "pin_memory", "timeout"]
_MOST_PERMUTED = 10**7  # more examples than this are drawn with replacement


class Endless:
    """The user's loader as a `Source`. Each of its batches counts as one example."""

    def __init__(self, loader: Iterable[Any], device: torch.device, pool: Callable[[], Pool]) -> None:
        """`pool` samples the loader, where that is the only way to shuffle it."""
        if not _iterable(loader):
            raise InputError(
                f"loader: expected batches, not {type(loader).__name__}. "
                "Give a DataLoader, or a list such as [(inputs, targets)]."
            )
        self._device, self._pool = device, pool
        self._source = _shuffled(loader)
        self._batches = self._endless()
        self.samples = list(islice(self.epoch(), 4))  # for trying the model out
        if not self.samples:
            raise InputError("loader: yields no batch. Give one with data in it.")
        if isinstance(self._source, Pool) and len(kinds := self._source.kinds()) > 1:
            self.samples += map(self._placed, kinds)

    @property
    def representative(self) -> bool:
        """Whether statistics over one batch can stand for those of the data."""
        mixed = not isinstance(self._source, Pool) or self._source.mixed
        return mixed and size_of(self.samples[0].inputs) != 1

    def epoch(self) -> Iterator[Batch]:
        largest = 0
        for batch in self._drawn():
            largest = max(largest, size := size_of(batch))
            if size > 1 or largest <= 1:  # a last batch of one has no statistics
                yield self._placed(batch)

    def _drawn(self) -> Iterator[Any]:
        if isinstance(self._source, data.DataLoader):
            try:
                yield from self._source
                return
            except Exception:  # its examples may stack only in their own order
                self._source = None
        if self._source is None:
            try:
                self._source = self._pool()
            except HyperpruneError:
                raise
            except Exception as error:
                raise InputError(f"loader: fails ({gist(error)}). Check that it can be read.") from error
        yield from self._source

    def _placed(self, batch: Any) -> Batch:
        """A copy, since a model or a loss may write to its batch."""
        return Batch(map_tensors(lambda x: x.to(self._device, copy=True), batch), torch.empty(1), 1)

    def _endless(self) -> Iterator[Batch]:
        while True:
            yield from self.epoch()

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        return self._batches

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        return iter(())


def _iterable(loader: Any) -> bool:
    readable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    return readable and not isinstance(loader, Tensor | str | bytes | Mapping | type)


def _shuffled(loader: Iterable[Any]) -> Iterable[Any] | None:
    """A plain DataLoader of indexed examples can draw them in any order."""
    if not (
        isinstance(loader, data.DataLoader)
        and type(loader).__iter__ is data.DataLoader.__iter__
        and loader.batch_size is not None
        and isinstance(sampler := loader.sampler, Sized)
    ):
        return None
    if isinstance(sampler, _RANDOM) or not len(sampler):
        return loader
    in_order = type(sampler) is data.SequentialSampler
    indices = range(len(sampler)) if in_order else list(islice(sampler, len(sampler)))
    return data.DataLoader(
        data.Subset(loader.dataset, indices),
        sampler=data.RandomSampler(indices, replacement=len(indices) > _MOST_PERMUTED),
        **{name: getattr(loader, name) for name in _SETTINGS},
    )
