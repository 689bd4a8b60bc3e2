"""Trials, by which a search compares candidates: the rest of the recipe, in little."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from hyperprune.accelerators import no_tf32
from hyperprune.engine.loop import Engine
from hyperprune.engine.replicas import add_up
from hyperprune.objectives.distillation import Distance, distillation
from hyperprune.protocols import Batch, Replica
from hyperprune.structure.copying import in_mode
from hyperprune.structure.proposals import proposes

BATCH, RECOVERY_BATCHES = 32, 4
_SCORED, _TEMPERATURE = 512, 2.0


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

    @torch.no_grad()
    @no_tf32()
    def __call__(self, model: nn.Module) -> float:
        sums = {"total": 0.0, "examples": 0.0}
        # A two-stage detector's outputs hold on to its feature maps, which are too large to keep.
        targets = self._answers() if any(map(proposes, self.dense.modules())) else self._targets
        with in_mode(model, False):
            for batch, theirs in zip(self._first(), targets, strict=True):
                sums["total"] += batch.size * float(self.distance(model(batch.inputs), theirs, _TEMPERATURE))
                sums["examples"] += batch.size
        added = add_up({name: torch.tensor(each) for name, each in sums.items()}, self.replica)
        return added["total"] / added["examples"]

    @cached_property
    def _targets(self) -> list[Any]:
        return list(self._answers())

    def _answers(self) -> Iterator[Any]:
        for batch in self._first():
            with in_mode(self.dense, False):
                answer = self.dense(batch.inputs)
            yield answer

    def _first(self) -> Iterator[Batch]:
        return (batch for batch in first_of(self.batches()) if batch.size)
