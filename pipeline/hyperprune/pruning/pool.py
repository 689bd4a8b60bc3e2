"""A fair sample of a loader that cannot be asked to shuffle, in bounded time and memory."""

import heapq
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from hyperprune.errors import InputError
from hyperprune.structure.calls import map_tensors, tensors_in

MOST_BYTES = 2**30
ENOUGH, UNLABELLED, MOST = 1_000, 5_000, 20_000  # batches read: if labels look mixed; if there are none; ever
_OPENING = 8  # batches that show whether to mix their examples


@dataclass(order=True)
class _Item:
    """One example as its tensors or, without a `form`, a whole batch."""

    lot: float
    form: str | None = field(compare=False)
    content: Any = field(compare=False)


class Pool:
    """Holds about `wanted` batches. With `normalises`, the model takes statistics over each batch."""

    def __init__(
        self, loader: Iterable[Any], wanted: int, seed: int, normalises: bool, classes: bool
    ) -> None:
        self._random = random.Random(seed)
        self._resident = isinstance(loader, list | tuple)  # then it takes no memory of its own
        self._items: list[_Item] = []  # a heap: the lowest lot makes way
        self._forms: dict[str, tuple[Any, int]] = {}  # a batch of each form, without data, and its size
        self._bytes, self._lowest, self._room = 0, 0.0, 0

        if isinstance(loader, Sequence):
            places = self._random.sample(range(len(loader)), min(len(loader), max(wanted, ENOUGH)))
            batches: Iterator[Any] = (loader[place] for place in places)
        else:
            batches = _read(loader, wanted, classes)
        opening = [self._own(batch) for batch in islice(batches, _OPENING)]
        columns = [column for batch in opening for column in _labels(batch)]
        in_runs = any(2 * (c[1:] == c[:-1]).sum() > len(c) - 1 > 0 for c in columns)
        mix = (in_runs or (normalises and not columns)) and all(map(_separable, opening))
        self.read = 0  # batches
        for batch in chain(opening, batches):
            self.read += 1
            self._add(batch, wanted, mix and _separable(batch))
        self.needless = not (mix or in_runs) and all(size_of(batch) > 1 for batch in opening)  # for shuffling
        forms = {item.form for item in self._items}
        self.mixed = not in_runs or (len(forms) == 1 and None not in forms)

    def _own(self, thing: Any) -> Any:
        """A loader may write its next batch over this one, and a row would keep its whole batch alive."""
        return thing if self._resident else map_tensors(lambda x: x.detach().to("cpu", copy=True), thing)

    def _add(self, batch: Any, wanted: int, separate: bool) -> None:
        size, form, tensors = size_of(batch) if separate else 1, None, list[Tensor]()

        def emptied(x: Tensor) -> Tensor:
            tensors.append(x)
            return x.new_empty(0, *x.shape[1:])

        if separate:
            blank = map_tensors(emptied, batch)
            form = repr(blank)
            self._forms[form] = blank, max(size, self._forms.get(form, (None, 0))[1])
        self._room = max(self._room, size * wanted)
        for row in range(size):
            if (lot := self._random.random()) > self._lowest:
                content = self._own([x[row] for x in tensors] if separate else batch)
                heapq.heappush(self._items, _Item(lot, form, content))
                self._bytes += self._weight(content)
        while len(self._items) > (size if self._bytes > MOST_BYTES else self._room):
            gone = heapq.heappop(self._items)
            self._bytes, self._lowest = self._bytes - self._weight(gone.content), gone.lot

    def _weight(self, content: Any) -> int:
        return 0 if self._resident else sum(x.numel() * x.element_size() for x in tensors_in(content))

    def __iter__(self) -> Iterator[Any]:
        """All that it holds, in new batches and a new order. Those of one example come last."""
        by_form = defaultdict(list)
        for item in self._random.sample(self._items, len(self._items)):
            by_form[item.form].append(item.content)
        chunks: list[tuple[str | None, Any]] = [(None, batch) for batch in by_form.pop(None, [])]
        for form, rows in by_form.items():
            count = math.ceil(len(rows) / self._forms[str(form)][1])
            chunks += [(form, rows[i::count]) for i in range(count)]
        self._random.shuffle(chunks)
        chunks.sort(key=lambda chunk: (size_of(chunk[1]) if chunk[0] is None else len(chunk[1])) == 1)
        for form, content in chunks:
            yield content if form is None else _stacked(self._forms[form][0], content)

    def kinds(self) -> list[Any]:
        """A batch for each set of keys, and of entries that are None."""
        found: dict[Any, Any] = {}
        for batch in () if len(self._forms) == 1 and all(item.form for item in self._items) else self:
            if len(found) < _OPENING:
                found.setdefault(_outline(batch), batch)
        return list(found.values())


def size_of(batch: Any) -> int:
    return next((len(x) for x in tensors_in(batch) if x.ndim), 0)


def length_of(loader: Iterable[Any]) -> int | None:
    with suppress(TypeError):  # a DataLoader has a length only if its data set has
        return len(loader) if isinstance(loader, Sized) else None
    return None


def _stacked(blank: Any, rows: list[list[Tensor]]) -> Any:
    columns = zip(*rows, strict=True)
    return map_tensors(lambda _: torch.stack(next(columns)), blank)


def _outline(thing: Any, top: bool = True) -> Any:
    if isinstance(thing, Mapping):
        return tuple((key, _outline(value, False)) for key, value in thing.items())
    return (
        tuple(_outline(item, False) for item in thing)
        if top and isinstance(thing, list | tuple)
        else type(thing)
    )


def _separable(batch: Any) -> bool:
    """Whether it is just tensors with a row for each example, unlike a detector's lists of images."""
    size = size_of(batch)

    def rows(thing: Any) -> bool:
        if isinstance(thing, Mapping):
            return all(map(rows, thing.values()))
        if isinstance(thing, list | tuple):
            return len(thing) != size and all(map(rows, thing))
        return thing is None or (isinstance(thing, Tensor) and thing.shape[:1] == (size,))

    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    parts = parts if isinstance(parts, list | tuple) else [parts]
    return any(isinstance(part, Tensor) for part in parts) and all(map(rows, parts))


def _labels(batch: Any) -> list[Tensor]:
    """What may be class labels: tensors of one whole number for each row."""
    return [
        x.flatten()
        for x in tensors_in(batch)
        if x.ndim and 0 < x.numel() == len(x) and not (x.is_floating_point() or x.is_complex())
    ]


class _Order:
    """Of one column of labels, as far as it has been read."""

    def __init__(self) -> None:
        self.seen: set[int] = set()
        self.last: int | None = None
        self.runs = self.examples = 0

    def add(self, labels: Tensor) -> None:
        heads = labels.unique_consecutive().tolist()
        self.runs += len(heads) - (heads[0] == self.last)
        self.examples += len(labels)
        self.seen.update(heads)
        self.last = heads[-1]

    @property
    def sorted(self) -> bool:
        """They come in runs, and classes have not come round again."""
        return self.runs < min(2 * len(self.seen), self.examples / 2)


def _read(loader: Iterable[Any], wanted: int, classes: bool) -> Iterator[Any]:
    """To its end, or until more would show nothing new. With `classes`, one label alone cannot be all."""
    orders, length = defaultdict[int, _Order](_Order), length_of(loader) or math.inf
    for count, batch in enumerate(loader, 1):
        yield batch
        for place, labels in enumerate(_labels(batch)):
            orders[place].add(labels)
        unfinished = [order for order in orders.values() if order.sorted]
        enough = ENOUGH if orders else MOST if length <= MOST else UNLABELLED
        if count >= max(wanted, MOST if unfinished else enough):
            if count < length and any(classes or len(order.seen) > 1 for order in unfinished):
                raise InputError(
                    f"loader: its first {count:,} batches are sorted by label, and it has not ended, so "
                    "they cannot stand for the rest. Shuffle it, or give a DataLoader of indexed examples."
                )
            return
