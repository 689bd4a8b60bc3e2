"""The recipe's second step: win back what the cut lost, without training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

from torch import nn

from hyperprune.engine.loop import progress_bar
from hyperprune.objectives.feature_distillation import Run
from hyperprune.protocols import Batch, Metric, Scores, Source
from hyperprune.structure import Cut
from hyperprune.structure.compensation import compensate
from hyperprune.structure.copying import duplicate
from hyperprune.structure.recalibration import recalibrate
from hyperprune.structure.reconstruction import examples_for, refit

_COMPENSATION_BATCHES = 20


class Calibration(Protocol):
    """Training examples, and how they reach a network."""

    def batches(self, count: int) -> Iterable[Batch]: ...

    def run(self, model: nn.Module, batch: Batch) -> Any: ...

    def together(self, dense: nn.Module) -> Run:
        """As many examples as reconstruction can hold, as one batch."""

    def recalibrate(self, model: nn.Module) -> None: ...


@dataclass(frozen=True)
class FromSource:
    """The calibration of a model that takes a batch's inputs, and a source that gives batches of any size."""

    data: Source
    examples: int
    example: Any  # the inputs of a single one
    batch_size: int
    seed: int
    recalibration: int  # batches

    def batches(self, count: int) -> Iterable[Batch]:
        return islice(self.data.feed(min(self.batch_size, self.examples), self.seed), count)

    def run(self, model: nn.Module, batch: Batch) -> Any:
        return model(batch.inputs)

    def together(self, dense: nn.Module) -> Run:
        count = min(examples_for(dense, partial(dense, self.example)), self.examples)
        return partial(self.run, batch=next(self.data.feed(count, self.seed, "refit")))

    def recalibrate(self, model: nn.Module) -> None:
        recalibrate(model, self.batches(self.recalibration), partial(self.run, model))


class Recovered(NamedTuple):
    model: Any  # of the class of the one that was given
    kind: str
    scores: dict[str, Scores]  # of every kind


def recover(
    dense: nn.Module,
    plain: nn.Module,
    cut: Cut,
    calibration: Calibration,
    assess: Callable[[Any], Scores],
    metric: Metric,
    least_squares: bool = True,
    shown: bool = True,  # its progress
) -> Recovered:
    """The best of `plain`, which `cut` made of `dense`, and of its compensated and reconstructed copies."""
    models = {"plain": plain}
    scores: dict[str, Scores] = {}
    with progress_bar("recover", 5 if least_squares else 1, shown=shown) as bar:
        if least_squares:
            compensated = models["compensated"] = duplicate(plain)
            batches = calibration.batches(_COMPENSATION_BATCHES)
            compensate(dense, compensated, cut, batches, partial(calibration.run, dense))
            bar.update()
            refitted = models["refitted"] = duplicate(compensated).eval()
            run = calibration.together(dense)
            refit(dense, refitted, cut, partial(run, dense), partial(run, refitted))
            bar.update()
        for kind, model in models.items():
            if kind != "refitted":  # that one has its statistics already
                calibration.recalibrate(model)
            scores[kind] = assess(model)
            bar.update()
    best = max(scores, key=lambda kind: (metric.merit(scores[kind]), -scores[kind].get("loss", 0)))
    return Recovered(models[best], best, scores)
