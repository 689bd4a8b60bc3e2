"""The seams between data, tasks and the engine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

Metrics = dict[str, Tensor]  # means over a batch, left on the device
Schedule = Callable[[float], float]  # share of the run done → factor on the peak rate


class Batch(NamedTuple):
    inputs: Tensor  # float32 in [0, 1]; the model normalises
    labels: Tensor
    total: int  # examples in the global batch, of which this is one process's share


class Replica(NamedTuple):
    """This process among those of a job."""

    rank: int = 0
    count: int = 1  # type: ignore[assignment]
    device: torch.device = torch.device("cpu")


class Source(Protocol):
    """Examples whose order depends on the seed, the stream and the position, never on the rank."""

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]: ...

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]: ...


@dataclass
class Optimiser:
    """One set of parameters, and how they are updated."""

    core: torch.optim.Optimizer
    schedule: Schedule
    batch_size: int
    accumulate: int = 1
    clip: float | None = None


class Step(Protocol):
    """The engine's side of a step: data, precision, accumulation, averaging, clipping and the rate."""

    index: int

    def update(self, optimiser: str, loss: Callable[[Batch], Metrics]) -> None:
        """Draw the optimiser's next batch, and descend the metric named "loss"."""

    def generator(self, purpose: str) -> torch.Generator:
        """Random numbers that all processes share, and that depend only on the seed and `purpose`."""


class Task(Protocol):
    """What is learnt. `module` holds all of its state."""

    module: nn.Module
    optimisers: dict[str, Optimiser]

    def step(self, step: Step) -> None: ...

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        """Sums over the examples, their number being "examples". The engine adds up the processes."""
