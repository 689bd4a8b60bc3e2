"""A user's own loader, as the engine needs it: endless, and shuffled whatever its own order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from hyperprune.errors import HyperpruneError, InputError, gist
from hyperprune.protocols import Batch
from hyperprune.pruning.pool import ENOUGH, Pool, length_of, size_of
from hyperprune.structure.calls import map_tensors

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_SETTINGS = ["batch_size", "collate_fn", "drop_last", "num_workers", "worker_init_fn", "prefetch_factor"]
_SETTINGS += ["persistent_workers", "multiprocessing_context", "pin_memory", "timeout"]
_MOST_PERMUTED = 10**7  # more examples than this are drawn with replacement
_SAMPLE, _SAMPLE_BATCHES = 1024, 64  # at most, of the examples that stand in for a validation loader


class Endless:
    """The user's loaders as a `Source`. Their batches keep the size that they come in."""

    def __init__(
        self,
        loader: Iterable[Any],
        val_loader: Iterable[Any] | None,
        read: Callable[[Any], Batch],
        device: torch.device,
        pool: Callable[..., Pool],
        wanted: int,
    ) -> None:
        """`pool(loader, wanted)` samples so many batches, where that is the only way to shuffle them."""
        _require_batches("loader", loader)
        self.device, self._loader, self._read, self._pool, self._wanted = device, loader, read, pool, wanted
        self._source = _shuffled(loader)
        self._stream: Iterable[Any] = ()  # read in place of the source, while it has batches
        self._batches = self._endless()
        self.samples = list(islice(self.epoch(), 4))  # for trying the model out
        if not self.samples:
            raise InputError("loader: yields no batch. Give one with data in it.")
        if isinstance(self._source, Pool) and len(kinds := self._source.kinds()) > 1:
            self.samples += map(self._placed, kinds)
        self.batch_size = max(1, *(size_of(batch) for batch in self.samples))
        self.validates = val_loader is not None
        self._val = () if val_loader is None else _repeatable(val_loader)

    @property
    def representative(self) -> bool:
        """Whether statistics over one batch can stand for those of the data."""
        return (not isinstance(self._source, Pool) or self._source.mixed) and size_of(self.samples[0]) != 1

    @property
    def length(self) -> int:
        """The batches of an epoch."""
        if not isinstance(pool := self._source, Pool):
            return length_of(pool or ()) or 1
        return length_of(self._loader) or pool.read

    def use_all(self) -> int:
        """From now on, draw on all of the loader that can still be read. Returns the batches of an epoch."""
        if not isinstance(pool := self._source, Pool):
            return self.length
        loader, length = self._loader, self.length
        if pool.needless and not isinstance(loader, Sequence):
            self._stream = loader
        elif length > self._wanted and not isinstance(loader, Iterator):
            self._source = larger if (larger := self._pool(loader, length)).read else pool
        self._batches = self._endless()
        return length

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
        with _reading("loader"):
            if self._source is None:
                self._source = self._pool(self._loader, self._wanted)
            streamed = False
            for batch in self._stream:
                streamed = True
                yield batch
            yield from () if streamed else self._source

    def _placed(self, batch: Any) -> Batch:
        """A copy, since a model or a loss may write to its batch."""
        return self._read(map_tensors(lambda x: x.to(self.device, copy=True), batch))

    def _endless(self) -> Iterator[Batch]:
        while True:
            yield from self.epoch()

    @cached_property
    def sample(self) -> list[Any]:
        """Training batches that stand in for a validation loader."""
        return list(islice(self._drawn(), min(_SAMPLE_BATCHES, max(1, _SAMPLE // self.batch_size))))

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        return map(self._placed, self.sample) if stream == "sample" else self._batches

    def batches(self, split: str = "val", batch_size: int = 0) -> Iterator[Batch]:
        with _reading("val_loader"):
            yield from map(self._placed, self._val)


def _require_batches(name: str, loader: Any) -> None:
    readable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if not readable or isinstance(loader, Tensor | str | bytes | Mapping | type):
        raise InputError(
            f"{name}: expected batches, not {type(loader).__name__}. "
            "Give a DataLoader, or a list such as [(inputs, targets)]."
        )


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except HyperpruneError:
        raise
    except Exception as error:
        raise InputError(f"{name}: fails ({gist(error)}). Check that it can be read.") from error


def _repeatable(loader: Iterable[Any]) -> Iterable[Any]:
    """The validation loader, or a sample of one that may end only once, or never."""
    _require_batches("val_loader", loader)
    with _reading("val_loader"):
        if isinstance(loader, Iterator) or length_of(loader) is None:
            loader = list(Pool(loader, ENOUGH, seed=0, normalises=False, classes=False))
        if next(iter(loader), None) is None:
            raise InputError("val_loader: yields no batch. Give one with data in it, or none.")
    return loader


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
