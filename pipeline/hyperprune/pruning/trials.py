"""Trials, by which a search compares candidates: the rest of the recipe, in little."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from hyperprune.accelerators import no_tf32
from hyperprune.engine.loop import Engine
from hyperprune.engine.replicas import add_up
from hyperprune.objectives.distillation import Distance, distillation
from hyperprune.protocols import Batch, Replica
from hyperprune.structure.calls import tensors_in
from hyperprune.structure.copying import in_mode
from hyperprune.structure.proposals import proposes

BATCH, RECOVERY_BATCHES = 32, 4
_SCORED, _TEMPERATURE = 512, 2.0
_KEPT = 2**27  # values of the dense network's outputs


def trial_examples(examples: int) -> int:
    """How many a trial trains on, where an epoch has so many."""
    return min(4096, max(examples // 8, min(384, examples)))


def trial_engine(engine: Engine) -> Engine:
    """It leaves no resume state and no curves, and is no part of its job's progress."""
    quiet = replace(engine.phase("trial"), title="trial", resume=None, record=lambda values, step: None)
    return replace(quiet, progress=lambda share, seconds: None) if engine.progress else quiet


def first_of(batches: Iterable[Batch]) -> Iterator[Batch]:
    """As many as a trial is scored on."""
    seen = 0
    for batch in batches:
        if seen >= _SCORED:
            return
        seen += batch.total
        yield batch


@dataclass
class Divergence:
    """Of a network's outputs from the dense network's. It tells more than a score does of a few examples."""

    dense: nn.Module
    batches: Callable[[], Iterable[Batch]]
    replica: Replica
    distance: Distance = distillation
    _kept: dict[int, Any] = field(default_factory=dict, init=False)

    @torch.no_grad()
    @no_tf32()
    def __call__(self, model: nn.Module) -> float:
        sums = {"total": 0.0, "examples": 0.0}
        with in_mode(model, False):
            for number, batch in enumerate(self._first()):
                theirs = self._answer(number, batch)
                sums["total"] += batch.size * float(self.distance(model(batch.inputs), theirs, _TEMPERATURE))
                sums["examples"] += batch.size
        added = add_up({name: torch.tensor(each) for name, each in sums.items()}, self.replica)
        return added["total"] / added["examples"]

    def _answer(self, number: int, batch: Batch) -> Any:
        """The first are kept, but not a two-stage detector's, which hold on to its feature maps."""
        if number in self._kept:
            return self._kept[number]
        with in_mode(self.dense, False):
            answer = self.dense(batch.inputs)
        values = (number + 1) * sum(x.numel() for x in tensors_in(answer))
        if values <= _KEPT and not any(map(proposes, self.dense.modules())):
            self._kept[number] = answer
        return answer

    def _first(self) -> Iterator[Batch]:
        return (batch for batch in first_of(self.batches()) if batch.size)
