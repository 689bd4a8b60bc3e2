"""The networks that would be cut now, by which a method that trains the weights compares its epochs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from torch import nn

from hyperprune.engine.federation import over_clients
from hyperprune.engine.loop import Engine
from hyperprune.engine.replicas import all_gather, merged, scored_by_all, share_buffers
from hyperprune.engine.scores import measure
from hyperprune.engine.validation import Validation
from hyperprune.protocols import Metrics, Objective, Source
from hyperprune.search.repair import Ranking, Target, choose
from hyperprune.structure import ChannelSpace, Structure
from hyperprune.structure.recalibration import recalibrate


class Cutting(NamedTuple):
    """What becomes of a structure, once the search is over."""

    objective: Objective  # that scores its network
    counts: dict[str, int]  # of each split
    network: Callable[[Structure], nn.Module]  # a cut copy of the whole model as it is now
    save: Callable[[int, Ranking, Structure, list[Structure]], None]  # an epoch, with each device's structure


@dataclass(frozen=True)
class Preview:
    """Every epoch is cut to the budget first, so none gains by gates that are still over it."""

    cutting: Cutting
    space: ChannelSpace
    target: Target
    devices: Sequence[Target]
    data: Source
    engine: Engine
    validation: Validation

    def structures(self, ranking: Ranking) -> tuple[Structure, list[Structure]]:
        """The shared one, and each device's. Rounding differs by machine, so one process decides each."""
        groups, replica = self.space.groups, self.engine.replica
        shared = all_gather(choose(groups, ranking, self.target), replica)[0]
        hosted = replica.hosted(len(self.devices))
        own = {each: choose(groups, ranking.devices[each], self.devices[each], shared) for each in hosted}
        return shared, list(merged(own, replica).values())

    def save(self, epoch: int, ranking: Ranking) -> None:
        self.cutting.save(epoch, ranking, *self.structures(ranking))

    def scores(self, ranking: Ranking) -> dict[str, float]:
        """With new BatchNorm statistics. A client scores its own network, on its own data."""
        (shared, devices), objective = self.structures(ranking), self.cutting.objective
        replica, seed, validation = self.engine.replica, self.engine.seed, self.validation
        network = lru_cache(1)(self.cutting.network)

        def calibrated(structure: Structure, source: Source, processes: int) -> nn.Module:
            model = network(structure).eval()
            batches = validation.calibration(source, seed, processes)
            recalibrate(model, batches, partial(objective.statistics, model))
            return model

        if self.engine.federation is None:
            share_buffers(model := calibrated(shared, self.data, replica.count), replica)
            return scored_by_all(
                objective, measure(objective, model, validation.batches(self.data, seed)), replica
            )
        sizes, source_of = self.engine.federation.clients
        sums: dict[int, Metrics] = {}
        for client in replica.hosted(len(sizes)):
            model = calibrated(devices[client] if devices else shared, source := source_of(client), 1)
            sums[client] = measure(objective, model, validation.batches(source, seed, len(sizes)))
        return over_clients(objective, merged(sums, replica).values())
