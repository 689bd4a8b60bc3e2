"""The seams between data, tasks and the engine."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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

    def hosted(self, clients: int) -> range:
        """The clients whose data this process reads, and whose steps it takes."""
        return range(self.rank, clients, self.count)


class Source(Protocol):
    """Examples whose order depends on the seed, the stream and the position, never on the rank."""

    def feed(self, batch_size: int, seed: int, stream: str = "train", start: int = 0) -> Iterator[Batch]: ...

    def batches(self, split: str, batch_size: int) -> Iterator[Batch]: ...


class Clients(NamedTuple):
    """Data that is never pooled."""

    sizes: Sequence[int]  # each client's training examples
    source: Callable[[int], Source]


@dataclass
class Optimiser:
    """One set of parameters, and how they are updated."""

    core: torch.optim.Optimizer
    schedule: Schedule
    batch_size: int
    accumulate: int = 1
    clip: float | None = None
    section: str = "search"  # of the config, for advice


Loss = Callable[[Batch], Metrics]  # the metric named "loss" is descended


class Step(Protocol):
    """The engine's side of a step: data, precision, accumulation, averaging, clipping and the rate."""

    index: int
    progress: float  # the share of the run that is done
    client: int | None  # whose batch a loss is given; None on pooled data
    clients: Sequence[int]  # those that take part in this round

    def update(
        self,
        optimiser: str,
        *losses: Loss,
        also: Tensor | None = None,
        only: Sequence[nn.Parameter] | None = None,
    ) -> None:
        """Descend the sum of `losses` on the optimiser's next batch.

        The leaf `also` gets an `input_gradient`. With `only`, no other parameter is touched or sent.
        """

    def input_gradient(self, optimiser: str, loss: Loss, leaf: Tensor) -> None:
        """Add to `leaf.grad` this process's part of the mean gradient, over one batch of every client."""

    def descend(self, optimiser: str, output: Tensor, leaf: Tensor) -> None:
        """Update the parameters behind `output` by the gradient that its stand-in `leaf` has collected.

        Only that gradient is sent, and clients hold nothing of this optimiser.
        """

    def peek(self, optimiser: str) -> Batch:
        """The batch that the optimiser draws next."""

    def total(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Gradients taken by hand, added up over the processes that share a batch."""

    def places(self, batch: Batch) -> Tensor:
        """Where this process's share lies in the whole batch."""

    def gather(self, rows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """From a row for each of this process's examples: those of the whole batch, and `places`.

        Gradients flow back to the process that made each row.
        """

    def means(self, sums: Metrics) -> dict[str, float]:
        """From this process's sums, as `validate` gives them, the means over all processes."""

    def share_statistics(self) -> None:
        """Processes that share batches take the first one's running statistics. Clients keep their own."""

    def generator(self, purpose: str) -> torch.Generator:
        """Random numbers that depend only on the seed, the client and `purpose`."""


class Task:
    """What is learnt. `module` holds all of its state, and the optimiser "train" its network's weights."""

    module: nn.Module
    optimisers: dict[str, Optimiser]

    @property
    def network(self) -> nn.Module:
        """What batches run through. With the optimiser "train", the part of `module` that clients train."""
        return self.module

    def step(self, step: Step) -> None:
        """What each replica or client does by itself."""

    def after_sync(self, step: Step) -> None:
        """What is done jointly, whenever all have the same weights: after each step, or each round."""

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        """Sums over the examples, their number being "examples". The engine adds up the processes."""
        raise TypeError(f"{type(self).__name__} is not validated.")

    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Take BatchNorm statistics from `batches`, for a client that has none of its own yet."""

    def validated(self, scores: dict[str, float]) -> None:
        """Is told the means of what `validate` gave, over all processes."""

    def figures(self) -> dict[str, float]:
        """What else to log at each report."""
        return {}

    def subnet(self, client: int) -> "ClientSubnet | None":
        """What a client trains, if that is only a part of the network. Clients may share one."""
        return None


@dataclass(eq=False)
class ClientSubnet:
    task: Task  # on a smaller network, with the same names
    cuts: Mapping[str, Callable[[Tensor], Tensor]]  # by name: from the whole network's tensor to the held one
