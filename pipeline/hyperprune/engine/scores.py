"""From batches to an objective's statistics, and from those to its scores."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hyperprune.accelerators import double, no_tf32
from hyperprune.protocols import ROWS, Batch, Forward, Metrics, Objective


def added(parts: Iterable[Metrics]) -> Metrics:
    """On the CPU: the sums in double precision, and the `ROWS` joined. A part may lack any name."""
    totals = {"examples": torch.zeros((), dtype=torch.float64)}
    rows: dict[str, list[Tensor]] = {}
    for part in parts:
        for name, value in part.items():
            if name.endswith(ROWS):
                rows.setdefault(name, []).append(value.detach())
            else:
                totals[name] = totals.get(name, 0) + double(value.detach())
    totals |= {name: torch.cat(each) for name, each in rows.items()}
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
