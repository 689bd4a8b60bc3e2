"""Objectives that learn from a teacher: its logits (Hinton, Vinyals and Dean, 2015), or any outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.protocols import Batch, Forward, Metric, Metrics, Objective
from hyperprune.structure.calls import Call, tensors_in
from hyperprune.structure.hooks import around_calls

_FAR = 2.0
FIDELITY = Metric("fidelity", "fidelity", percent=True)
IMITATION = 3.0  # the weight of a relative error in a search; much more would outweigh the budget
Distance = Callable[[Any, Any, float], Tensor]  # from a student's outputs to a teacher's, at a temperature


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """τ² · KL(teacher ‖ student), summed over classes and averaged over the batch."""
    student, teacher = (F.log_softmax(logits.float() / temperature, 1) for logits in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2


def relative_error(errors: Tensor, sizes: Tensor) -> Tensor:
    """The mean of `errors / sizes`, each of which grows only by its logarithm from 2."""
    errors = errors / torch.where(sizes > 0, sizes, torch.inf)
    # A teacher with stale BatchNorm statistics can be a thousandfold off, and must not blow a step up.
    return (errors.clamp(max=_FAR) + _FAR * (errors.clamp(min=_FAR) / _FAR).log()).mean()


def squares(ours: Tensor, theirs: Tensor) -> Tensor:
    """The squared error and the squared size of `theirs`, apart from what it masks with minus infinity."""
    pair = torch.stack([ours - theirs, theirs]).float()
    return pair.masked_fill(theirs.isneginf(), 0).square().flatten(1).sum(1)


def fidelity(sums: Iterable[Tensor]) -> float:
    """100 × (1 − the relative squared error), as a mean over the outputs, from the `squares` of each."""
    return 100 * (1 - fmean(error / (size or 1) for error, size in map(Tensor.tolist, sums)))


@dataclass(frozen=True)
class Wrapped:
    """Is scored as `objective` is. A subclass changes the loss."""

    objective: Objective

    @property
    def metric(self) -> Metric:
        return self.objective.metric

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        return self.objective.statistics(forward, batch)

    def scores(self, statistics: Metrics) -> dict[str, float]:
        return self.objective.scores(statistics)


@dataclass(frozen=True)
class Distillation(Wrapped):
    """Where a batch has no labels, the objective gets the teacher's outputs in their place."""

    teacher: Forward
    temperature: float
    soft: float  # the weight of the teacher's outputs
    hard: float  # and of the objective's own loss
    distance: Distance = distillation

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        with torch.no_grad():
            target = self.teacher(batch.inputs)
        outputs, labels = forward(batch.inputs), target if batch.labels is None else batch.labels
        metrics = self.objective.loss(lambda _: outputs, batch._replace(labels=labels))
        soft = self.distance(outputs, target, self.temperature)
        return metrics | {"loss": self.soft * soft + self.hard * metrics["loss"]}


@dataclass(frozen=True)
class Imitation:
    """Needs no labels: each module at `paths` is to return what the teacher's does for the same arguments."""

    teacher: nn.Module
    paths: Sequence[str]
    weight: float = 1.0
    metric: Metric = FIDELITY

    @contextmanager
    def comparing(self, student: Any) -> Iterator[list[Tensor]]:
        """While `student` runs, collects for each output its squared error and the teacher's squared size."""
        sums: list[Tensor] = []

        @contextmanager
        def compared(path: str, call: Call) -> Iterator[list[Any]]:
            with torch.no_grad():
                targets = values_in(call.copy().on(self.teacher.get_submodule(path)))
            outputs: list[Any] = []
            yield outputs
            for ours in values_in(outputs):  # in training mode there may be more, or fewer
                if alike := [i for i, target in enumerate(targets) if target.shape == ours.shape]:
                    sums.append(squares(ours, targets.pop(alike[0])))

        with ExitStack() as stack:
            for path in self.paths:
                stack.enter_context(around_calls(student.get_submodule(path), partial(compared, path)))
            yield sums

    def error(self, sums: list[Tensor]) -> Tensor:
        return self.weight * relative_error(*torch.stack(sums).T) if sums else torch.zeros(())

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        with self.comparing(forward) as sums:
            forward(batch.inputs)
        return {"loss": self.error(sums)}

    def statistics(self, forward: Forward, batch: Batch) -> Metrics:
        with self.comparing(forward) as sums:
            forward(batch.inputs)
        return {f"output{i}": each for i, each in enumerate(sums)}

    def scores(self, statistics: Metrics) -> dict[str, float]:
        return {"fidelity": fidelity(each for name, each in statistics.items() if name.startswith("output"))}


@dataclass(frozen=True)
class OutputDistillation(Wrapped):
    """Adds an imitation's error to any loss, from the same forward pass."""

    imitation: Imitation

    def loss(self, forward: Forward, batch: Batch) -> Metrics:
        with self.imitation.comparing(forward) as sums:
            metrics = self.objective.loss(forward, batch)
        return metrics | {"loss": metrics["loss"] + self.imitation.error(sums)}


def values_in(outputs: Any) -> list[Tensor]:
    """Those that can be imitated: no indices, and no single number such as a loss."""
    return [x for x in tensors_in(outputs) if x.is_floating_point() and x.ndim]
