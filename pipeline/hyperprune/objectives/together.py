"""Scoring several networks in one pass over the batches, so that none is read twice or kept."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from hyperprune.engine.scores import added
from hyperprune.protocols import Batch, Metrics, Objective


@torch.no_grad()
def measure_together(
    objective: Objective, outputs: Callable[[Any], Iterable[Any]], count: int, batches: Iterable[Batch]
) -> list[Metrics]:
    """What `measure` gives for each of `count` networks. `outputs` gives each one's, for a batch's inputs."""

    def statistics(batch: Batch) -> Metrics:
        each = (
            objective.statistics(lambda given: given, batch._replace(inputs=output))
            for output in outputs(batch.inputs)
        )
        named = {f"{number}/{name}": value for number, own in enumerate(each) for name, value in own.items()}
        return named | {"examples": torch.tensor(batch.size)}

    totals = added(map(statistics, batches))
    examples = totals.pop("examples")
    sums = [{"examples": examples} for _ in range(count)]
    for key, total in totals.items():
        number, _, name = key.partition("/")
        sums[int(number)][name] = total
    return sums
