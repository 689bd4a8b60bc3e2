"""A user's own loader, as the engine needs it."""

from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hyperprune.errors import InputError
from hyperprune.parts import Batch


class Endless:
    """The user's loader as an endless `Source`. Each of its batches counts as one example."""

    def __init__(self, loader: Iterable[Any], device: torch.device) -> None:
        self._device = device
        self._batches = self._endless(cycle(loader) if isinstance(loader, Iterator) else loader)

    def _endless(self, loader: Iterable[Any]) -> Iterator[Any]:
        largest = 0
        while True:
            empty = True
            for batch in loader:
                empty = False
                size = next((len(x) for x in tree_leaves(batch) if isinstance(x, Tensor) and x.ndim), 0)
                largest = max(largest, size)
                if size > 1 or largest <= 1:  # a last batch of one has no statistics
                    yield tree_map_only(Tensor, lambda x: x.to(self._device), batch)
            if empty:
                raise InputError("loader: yields no batch. Give one with data in it.")

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]:
        return (Batch(batch, torch.empty(1), 1) for batch in self._batches)

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]:
        return iter(())
