"""From batches to an objective's statistics, and from those to its scores."""

from collections.abc import Iterable

import torch

from hyperprune.accelerators import double, no_tf32
from hyperprune.protocols import Batch, Forward, Metrics, Objective


def added(parts: Iterable[Metrics]) -> Metrics:
    """In double precision, on the CPU. A part without examples may lack any name."""
    totals = {"examples": torch.zeros((), dtype=torch.float64)}
    for part in parts:
        totals |= {name: totals.get(name, 0) + double(value.detach()) for name, value in part.items()}
    return {name: total.cpu() for name, total in totals.items()}


@torch.no_grad()
@no_tf32()
def measure(objective: Objective, forward: Forward, batches: Iterable[Batch]) -> Metrics:
    return added(objective.statistics(forward, b) | {"examples": torch.tensor(b.size)} for b in batches)


def scored(objective: Objective, parts: Iterable[Metrics]) -> dict[str, float]:
    """The scores over the examples of all `parts`, and their number."""
    statistics = added(parts)
    return objective.scores(statistics) | {"examples": float(statistics["examples"])}


def means(statistics: Metrics) -> dict[str, float]:
    """The mean over the examples of each statistic that is one number."""
    examples = float(statistics["examples"])
    return {name: float(total) / examples for name, total in statistics.items() if not total.ndim}
