"""Trials, by which a search compares candidates: the rest of the recipe, in little."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from hyperprune.accelerators import no_tf32
from hyperprune.engine.loop import Engine
from hyperprune.engine.replicas import add_up
from hyperprune.objectives.distillation import distillation
from hyperprune.protocols import Batch, Replica
from hyperprune.structure.copying import in_mode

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


class Divergence:
    """Of a classifier's outputs from the dense network's. It tells more than top-1 does of a few examples."""

    def __init__(self, dense: nn.Module, batches: Callable[[], Iterable[Batch]], replica: Replica) -> None:
        self._dense, self._batches, self._replica = dense, batches, replica

    def __call__(self, model: nn.Module) -> float:
        pairs = list(zip(self._logits(model), self._targets, strict=True))
        total = sum(len(ours) * float(distillation(ours, theirs, _TEMPERATURE)) for ours, theirs in pairs)
        sums = {"total": total, "examples": sum(len(ours) for ours, _ in pairs)}
        added = add_up({name: torch.tensor(each) for name, each in sums.items()}, self._replica)
        return added["total"] / added["examples"]

    @cached_property
    def _targets(self) -> list[Tensor]:
        return self._logits(self._dense)

    @torch.no_grad()
    @no_tf32()
    def _logits(self, model: nn.Module) -> list[Tensor]:
        with in_mode(model, False):
            return [model(batch.inputs) for batch in first_of(self._batches()) if batch.size]
