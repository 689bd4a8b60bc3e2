"""The seams between data, objectives, tasks and the engine."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

Metrics = dict[str, Tensor]  # means or sums over a batch, left on the device
Scores = Mapping[str, float]
Forward = Callable[[Any], Any]  # a network, or what stands in for it; takes a batch's inputs
Schedule = Callable[[float], float]  # share of the run done → factor on the peak rate
ROWS = "_rows"  # ends the names of statistics that are joined along their first axis, not added
RANKS = f"rank{ROWS}"  # of the test split: each example's place in the order of their ids


class Batch(NamedTuple):
    """Inputs and labels are pytrees, whose tensors have a row for each example."""

    inputs: Any  # pictures are float32 in [0, 1]; the model normalises
    labels: Any
    total: int  # examples in the global batch, of which this is one process's share

    @classmethod
    def of(cls, inputs: Any, labels: Any = None) -> "Batch":
        """One that no other process shares."""
        return cls(inputs, labels, cls(inputs, labels, sys.maxsize).size)

    @property
    def size(self) -> int:
        """The rows of its first tensor. With a `total` of 1 it is one example, whatever it holds."""
        rows = (len(leaf) for leaf in tree_leaves(self[:2]) if isinstance(leaf, Tensor) and leaf.ndim)
        return min(self.total, next(rows, 1))

    def split(self, count: int) -> list["Batch"]:
        """Into parts of nearly one size. What has no row for each example goes whole into every part."""
        size = self.size

        def part(number: int, leaf: Any) -> Any:
            rows = isinstance(leaf, Tensor) and leaf.shape[:1] == (size,)
            return leaf.tensor_split(count)[number] if rows else leaf

        return [self] if count == 1 else [tree_map(partial(part, number), self) for number in range(count)]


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
    ema: float = 0.0  # the decay of an average of its parameters, which is handed on in their place
    stepping: Callable[[object], AbstractContextManager[Any]] = (
        nullcontext  # around a step; gets a key for it
    )


Loss = Callable[[Batch], Metrics]  # the metric named "loss" is descended


@dataclass(frozen=True)
class Metric:
    """The score that networks are chosen by, and how two networks' scores on the same examples compare.

    A subclass may say what a guess would score, and how much of a difference is noise.
    """

    name: str
    label: str
    higher_is_better: bool = True
    percent: bool = False
    beside: tuple["Metric", ...] = ()  # those that are shown with it, one of which `on` may give
    rounding: float = 0.0  # differences up to this are none

    @property
    def key(self) -> str:
        """Its place among the scores."""
        return self.name

    @property
    def form(self) -> str:
        """In which a value is printed."""
        return ".2f" if self.percent else ".4g"

    def on(self, scores: Scores) -> "Metric":
        """The metric that suits the examples that were scored."""
        return self

    def guess(self, scores: Scores) -> float | None:
        """The value of the best constant answer, if that is known."""
        return None

    def noise(self, scores: Scores, other: Scores) -> float:
        """The largest difference that the draw of the examples could explain."""
        return 0.0

    def interval(self, scores: Scores) -> tuple[float, float] | None:
        """The 95% confidence interval of its value, if it has one."""
        return None

    def logged(self, scores: Scores) -> dict[str, float]:
        return {name: value for name, value in scores.items() if name != "examples"}

    def value(self, scores: Scores) -> float:
        return scores[self.on(scores).key]

    def lead(self, value: float, other: float) -> float:
        return value - other if self.higher_is_better else other - value

    def is_finite(self, scores: Scores) -> bool:
        return not scores.get("nonfinite") and math.isfinite(self.value(scores))

    def beats_guessing(self, scores: Scores) -> bool:
        guess = self.guess(scores)
        return guess is None or self.lead(self.value(scores), guess) > self.rounding

    def only_guesses(self, scores: Scores) -> bool:
        return not self.beats_guessing(scores)

    def standing(self, scores: Scores) -> int:
        """A coarse rank, in which any fall is a collapse."""
        return 1 + self.beats_guessing(scores) if self.is_finite(scores) else 0

    def merit(self, scores: Scores) -> float:
        """Orders networks. The greater is the better."""
        return self.lead(self.value(scores), 0) if self.is_finite(scores) else -math.inf

    def clearly_worse(self, scores: Scores, other: Scores) -> bool:
        return self.lead(self.value(other), self.value(scores)) > self.noise(scores, other) + self.rounding

    def nearly_tied(self, scores: Scores, other: Scores) -> bool:
        """Whether too few examples lie between them for any test to tell which is better."""
        return False

    def significantly_worse(self, scores: Scores, other: Scores, level: float) -> bool:
        """On other examples than `other`, by a test at this level if the metric has one."""
        return self.clearly_worse(scores, other)

    def has_learnt(self, scores: Scores) -> bool:
        """Whether it does well enough to have been trained on such examples."""
        return self.beats_guessing(scores)

    def collapsed(self, scores: Scores, earlier: Scores) -> bool:
        """Whether it has fallen to guessing or to NaN, or has clearly lost half of its lead over guessing."""
        guess = self.guess(scores)
        halved = guess is not None and self.lead(self.value(scores), (self.value(earlier) + guess) / 2) < 0
        fallen = self.standing(scores) < self.standing(earlier)
        return fallen or (halved and self.clearly_worse(scores, earlier))

    def is_worse(self, trained: Scores, given: Scores, strictly: bool) -> bool:
        """Unless `strictly`, a loss that the few examples could explain does not count."""
        if strictly:
            return self.merit(trained) < self.merit(given)
        return self.clearly_worse(trained, given) or self.collapsed(trained, given)

    def described(self, scores: Scores) -> str:
        if not self.is_finite(scores):
            return "outputs that are NaN or infinite"
        return f"{self.on(scores).label} {self.value(scores):{self.form}}"


class Objective(Protocol):
    """What is learnt, and how it is scored."""

    @property
    def metric(self) -> Metric: ...

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        """Means over the batch, of which "loss" is descended."""

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        """Sums over the batch, of any shape, or `ROWS`: added or joined over batches, processes, clients."""

    def scores(self, statistics: Metrics) -> dict[str, float]:
        """From the added statistics, which have gained the number of "examples"."""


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

    def scores(self, statistics: Metrics) -> dict[str, float]:
        """From this process's statistics, as `validate` gives them, the scores over all processes."""

    def share_statistics(self) -> None:
        """Processes that share batches take the first one's running statistics. Clients keep their own."""

    def generator(self, purpose: str) -> torch.Generator:
        """Random numbers that depend only on the seed, the client and `purpose`."""


class Task:
    """What is learnt. `module` holds all of its state, and the optimiser "train" its network's weights."""

    module: nn.Module
    optimisers: dict[str, Optimiser]
    objective: Objective  # of a task that is validated

    @property
    def network(self) -> nn.Module:
        """What batches run through. With the optimiser "train", the part of `module` that clients train."""
        return self.module

    def step(self, step: Step) -> None:
        """What each replica or client does by itself."""

    def after_sync(self, step: Step) -> None:
        """What is done jointly, whenever all have the same weights: after each step, or each round."""

    def validate(self, batches: Iterable[Batch]) -> Metrics:
        """The objective's statistics over this process's `batches`, and their number of "examples"."""
        raise TypeError(f"{type(self).__name__} is not validated.")

    def assess(self) -> dict[str, float] | None:
        """In place of `validate`, where another network is handed on than is trained: that one's scores.

        They are over all processes, each of which is asked. It must leave `module` as it is.
        """
        return None

    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Take BatchNorm statistics from `batches`, for weights or a client without any of their own."""

    def validated(self, scores: dict[str, float]) -> None:
        """Is told the scores from what `validate` gave, over all processes."""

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
