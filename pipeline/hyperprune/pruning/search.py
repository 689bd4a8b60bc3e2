"""The recipe's first step: choose which channels stay."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor, nn

from hyperprune.config.budget import Budget, short
from hyperprune.config.search import BaselineConfig
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import Engine
from hyperprune.objectives.distillation import Distillation
from hyperprune.objectives.feature_distillation import FeatureDistillation, FeatureMaps
from hyperprune.protocols import Batch, Metrics, Objective, Source
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.table import Table
from hyperprune.search.learnt import Loss
from hyperprune.search.methods import Problem, rank
from hyperprune.search.targets import settle, target_for
from hyperprune.structure import ChannelSpace, Structure
from hyperprune.structure.gating import Gated
from hyperprune.structure.parts import Parts

log = logging.getLogger("hyperprune")
IMITATION, _LOGITS, _TEMPERATURE = 3.0, 0.03, 4.0  # much more would outweigh the budget


@dataclass(frozen=True)
class Limits:
    budget: Budget | None  # if None, one structure has to suit all the devices
    network: str  # its name, for errors
    devices: Sequence[Budget] = ()  # for each client, of a structure inside the shared one
    table: Table | None = None  # a budget of latency needs this
    bench: Bench | None = None  # and with this, it is met by measurement


@dataclass(frozen=True)
class Found:
    structure: Structure
    budget: Budget
    devices: list[tuple[Structure, Budget]]
    generator: Mapping[str, Tensor] | None  # of the devices' gates


def imitating(objective: Objective, dense: nn.Module, maps: FeatureMaps) -> Objective:
    """In place of a classifier's labels: the dense network's last feature map, and a little of its logits."""
    return FeatureDistillation(Distillation(objective, dense, _TEMPERATURE, _LOGITS, 0), maps, IMITATION)


def search(
    model: nn.Module,
    parts: Parts,
    space: ChannelSpace,
    objective: Objective,
    data: Source,
    engine: Engine,
    limits: Limits,
    method: str,
    config: BaselineConfig,
    examples: int = 1,
    train: tuple[Objective, TrainConfig] | None = None,
) -> Found:
    """The structure within `limits` under which `model` best keeps its `objective`.

    `space` is that of its `parts`, and `data` has so many `examples`. A method that trains the weights takes
    their objective and settings from `train`.
    """
    budget, devices = limits.budget, limits.devices
    targets = {
        each: target_for(space, each, limits.network, config.align, limits.table)
        for each in {budget, *devices}
        if each
    }
    if budget is None:
        budget, devices = min(devices, key=lambda each: targets[each].ceiling), []
    loss, wanted = _gated_loss(model, parts, objective), [targets[each] for each in devices]
    problem = Problem(space, targets[budget], data, examples, loss, engine, devices=wanted)
    if train is not None:
        problem = replace(problem, train=train[1], train_loss=_gated_loss(model, parts, train[0]))
    ranking = rank(method, problem, config)
    shared = settle(space, ranking, targets[budget], budget, limits.bench)

    @cache
    def for_device(view: int | None, each: Budget) -> tuple[Structure, Budget]:
        own = ranking if view is None else ranking.devices[view]
        return settle(space, own, targets[each], each, limits.bench, within=shared), each

    chosen = [for_device(client if ranking.devices else None, each) for client, each in enumerate(devices)]
    cost = space.cost(shared)
    engine.record({"macs": cost.macs, "params": cost.params}, 0)
    log.info("chose %s MACs and %s parameters", short(cost.macs), short(cost.params))
    if macs := [space.cost(structure).macs for structure, _ in chosen]:
        log.info("inside it, the devices get %s to %s MACs", short(min(macs)), short(max(macs)))
    return Found(shared, budget, chosen, ranking.generator)


def _gated_loss(model: nn.Module, parts: Parts, objective: Objective) -> Loss:
    traced, inside = parts.traced(model), f"{parts.root}." if parts.root else ""

    def loss(gated: Gated, batch: Batch) -> Metrics:
        own = objective
        # Gates act on the layers that read a channel. The map's own would go unseen, and close first.
        if isinstance(own, FeatureDistillation) and own.maps.reader.startswith(inside):
            own = replace(own, gates=gated.gating.inputs(own.maps.reader.removeprefix(inside), gated.gates))
        with gated.applied_to(traced, parts.entries):
            return own.loss(model, batch)

    return loss
