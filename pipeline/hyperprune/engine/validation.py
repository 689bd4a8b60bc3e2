"""The examples that a network is scored on while it trains."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from hyperprune.protocols import Batch, Source

_CALIBRATION_BATCHES, _CALIBRATION_SIZE = 8, 32


class Validation(NamedTuple):
    """The validation split, or in its stead a `sample` of so many training examples, always the same."""

    batch_size: int
    sample: int = 0

    @property
    def name(self) -> str:
        return "a sample of the training split" if self.sample else "validation"

    def batches(self, source: Source, seed: int, clients: int = 1) -> Iterator[Batch]:
        """This process's part, from the whole data or from that of one of the `clients`."""
        if not self.sample:
            return source.batches("val", self.batch_size)
        size = min(self.batch_size, self.sample)
        batches = islice(source.feed(size, seed, "sample"), max(1, self.sample // clients // size))
        return (batch for batch in batches if batch.size)

    def calibration(self, source: Source, seed: int, processes: int = 1) -> Iterator[Batch]:
        """Training batches that give a network its BatchNorm statistics before it is scored."""
        size = max(2 * processes, min(self.batch_size, _CALIBRATION_SIZE))
        return islice(source.feed(size, seed, "calibration"), _CALIBRATION_BATCHES)
