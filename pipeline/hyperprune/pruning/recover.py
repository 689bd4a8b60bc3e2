"""The recipe's second step: win back what the cut lost, without training."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import nn

from hyperprune.accelerators import no_tf32
from hyperprune.config.data import SPATIAL
from hyperprune.engine.hardware import release_memory
from hyperprune.engine.loop import progress_bar
from hyperprune.models.model import Model
from hyperprune.objectives.feature_distillation import Run
from hyperprune.protocols import Batch, Metric, Scores, Source
from hyperprune.structure import Cut
from hyperprune.structure.compensation import compensate
from hyperprune.structure.copying import duplicate
from hyperprune.structure.recalibration import recalibrate
from hyperprune.structure.reconstruction import examples_for, refit, refit_head
from hyperprune.structure.resize import resizes_in

_BATCHES = 20  # for compensation, and for the head
_SKETCH_BATCHES, _SKETCH_ROWS = 2, 2**12
_PIXELS, _PICTURES = 2**18, 4  # at most and at least in a batch, where every place is an example
M = TypeVar("M", bound=nn.Module)


class Calibration(Protocol):
    """Training examples, and how they reach a network."""

    def batches(self, count: int) -> Iterable[Batch]: ...

    def run(self, model: nn.Module, batch: Batch) -> Any: ...

    def together(self, dense: nn.Module, few: bool = ...) -> Run:
        """As many examples as reconstruction can hold, or a `few` of those, as one batch."""

    def recalibrate(self, model: nn.Module, most: int = ...) -> None:
        """On at most so many batches."""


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

    def together(self, dense: nn.Module, few: bool = False) -> Run:
        count = min(examples_for(dense, partial(dense, self.example), few=few), self.examples)
        return partial(self.run, batch=next(self.data.feed(count, self.seed, "refit")))

    def recalibrate(self, model: nn.Module, most: int = sys.maxsize) -> None:
        recalibrate(model, self.batches(min(self.recalibration, most)), partial(self.run, model))


class Recovered(NamedTuple):
    model: Any  # of the class of the one that was given
    kind: str
    scores: dict[str, Scores]  # of every kind


@no_tf32()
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
    """The best of `plain`, which `cut` made of `dense`, and of its compensated and reconstructed copies.

    After a resize, those are fitted to `dense` at their own size. The best of them then gives one more, whose
    head is fitted to `dense` at the full size.
    """
    calibration = _suited(calibration, dense)
    models, resizes = {"plain": plain}, resizes_in(cut.edits)
    scores: dict[str, Scores] = {}

    def best() -> str:
        return max(scores, key=lambda kind: (metric.merit(scores[kind]), -scores[kind].get("loss", 0)))

    with progress_bar("recover", 5 + bool(resizes) if least_squares else 1, shown=shown) as bar:
        if least_squares:
            reference, compensated = _compensated(dense, plain, cut, calibration, _BATCHES)
            bar.update()
            refitted = duplicate(compensated).eval()
            run = calibration.together(reference)
            refit(reference, refitted, cut, partial(run, reference), partial(run, refitted))
            if cut.tensors or not cut.edits:
                models["compensated"] = compensated
            models["refitted"] = refitted
            bar.update(2 if len(models) < 3 else 1)
        for kind, model in models.items():
            if kind != "refitted":  # that one has its statistics already
                calibration.recalibrate(model)
            scores[kind] = assess(model)
            bar.update()
        if least_squares and resizes:
            headed = duplicate(models[best()]).eval()
            if refit_head(dense, headed, calibration.batches(_BATCHES), calibration.run):
                models["head"], scores["head"] = headed, assess(headed)
            bar.update()
    return Recovered(models[best()], best(), scores)


@no_tf32()
def sketch(dense: nn.Module, plain: M, cut: Cut, calibration: Calibration) -> M:
    """A reconstructed copy of `plain`, from few examples and with nothing chosen: for comparing cuts."""
    calibration = _suited(calibration, dense)
    reference, model = _compensated(dense, plain, cut, calibration, _SKETCH_BATCHES)
    run = calibration.together(reference, few=True)
    refit(reference, model.eval(), cut, partial(run, reference), partial(run, model), _SKETCH_ROWS)
    if resizes_in(cut.edits):
        refit_head(dense, model, calibration.batches(_SKETCH_BATCHES), calibration.run)
    return model


def _suited(calibration: Calibration, dense: nn.Module) -> Calibration:
    """A few pictures tell a segmenter's or a detector's layers as much as many tell a classifier's."""
    if not (isinstance(calibration, FromSource) and isinstance(dense, Model) and dense.card.task in SPATIAL):
        return calibration
    pictures = max(_PICTURES, _PIXELS // math.prod(dense.card.input_shape[1:]))
    return replace(calibration, batch_size=min(calibration.batch_size, pictures))


def _compensated(
    dense: nn.Module, plain: M, cut: Cut, calibration: Calibration, batches: int
) -> tuple[nn.Module, M]:
    """`dense` at the size of `plain`, and a copy of that with its statistics, compensated."""
    model = duplicate(plain)
    if resizes := resizes_in(cut.edits):
        dense = Cut({}, {}, edits=resizes).apply(duplicate(dense, share_weights=True))
        calibration.recalibrate(dense, batches // 2)
        statistics = dict(dense.named_buffers())
        for name, buffer in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.copy_(
                    cut.tensors[name].apply(statistics[name]) if name in cut.tensors else statistics[name]
                )
    release_memory()
    compensate(dense, model, cut, calibration.batches(batches), partial(calibration.run, dense))
    release_memory()
    return dense, model
