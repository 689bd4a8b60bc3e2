"""The recipe's first step: choose which channels and blocks stay, the resolution and the precision."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torch import nn

from hyperprune.config.budget import Budget, short
from hyperprune.config.search import BaselineConfig
from hyperprune.config.training import USUAL_BATCHES, BatchSizes, TrainConfig
from hyperprune.engine.loop import Engine
from hyperprune.objectives.distillation import IMITATION, Distance, Distillation, distillation
from hyperprune.objectives.feature_distillation import FeatureDistillation, FeatureMaps
from hyperprune.protocols import Batch, Metrics, Objective, Source
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.table import Table
from hyperprune.search import devices
from hyperprune.search.learnt import Loss
from hyperprune.search.levers import Levers, Trial, choose_levers, starting_point
from hyperprune.search.methods import Problem, rank
from hyperprune.search.own import Subject, subject_of
from hyperprune.search.preview import Cutting
from hyperprune.search.repair import Ranking
from hyperprune.search.targets import Costs, Form, described
from hyperprune.search.ties import Ties
from hyperprune.structure import ChannelSpace, Cost, Structure
from hyperprune.structure.calls import Call
from hyperprune.structure.copying import duplicate
from hyperprune.structure.gating import Gated
from hyperprune.structure.parts import Parts

log = logging.getLogger("hyperprune")
_LOGITS, _TEMPERATURE = 0.03, 4.0


@dataclass(frozen=True)
class Limits:
    budget: Budget | None  # if None, one structure has to suit all the devices
    devices: Sequence[Budget] = ()  # for each client, of a structure inside the shared one
    table: Table | None = None  # a budget of latency needs this
    bench: Bench | None = None  # and with this, it is met by measurement
    levers: Levers = field(default_factory=Levers)
    example: Call | None = None  # of the traced parts
    tables: Sequence[Table | None] = ()  # for each of `devices`, its own in place of `table`
    ties: Ties | None = None  # between groups


@dataclass(frozen=True)
class Found:
    structure: Structure
    form: Form
    budget: Budget
    devices: list[tuple[Structure, Budget]]
    ranking: Ranking | None  # the method's; None if the budget was met without one
    cost: Cost[int] | None = None  # at its resolution


@dataclass(frozen=True)
class Training:
    """For a method that trains the weights."""

    objective: Objective
    config: TrainConfig  # resolved
    counts: dict[str, int]  # of each split
    save: Callable[[int, Found], None] = lambda epoch, found: None  # keeps what an epoch would hand on


def imitating(
    objective: Objective, dense: nn.Module, maps: FeatureMaps, distance: Distance = distillation
) -> Objective:
    """In place of the labels: the dense network's last feature map, and a little of its outputs."""
    taught = Distillation(objective, dense, _TEMPERATURE, _LOGITS, 0, distance)
    return FeatureDistillation(taught, maps, IMITATION)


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
    train: Training | None = None,
    trial: Trial | None = None,
    subject: Callable[[Callable[[], list[Batch]]], Subject] | None = None,
    batches: BatchSizes = USUAL_BATCHES,
) -> Found:
    """The structure within `limits` under which `model` best keeps its `objective`.

    `space` is that of its `parts`, and `data` has so many `examples`. A method that trains the weights takes
    their objective and settings from `train`. The limits are known to be within reach. `subject` is what
    the user's own method is shown, if that is not `model` on pairs of inputs and labels.
    """
    levers, first = limits.levers, limits.budget or limits.devices[0]
    measures = limits.table, limits.bench, limits.example
    usual = Costs(space, first, config.align, *measures, engine.replica, limits.ties)
    every = devices.costs_of(usual, limits.devices, limits.tables)
    own, inner = (usual, every) if limits.budget else (devices.tightest(every), [])
    budget, (forms, start) = own.budget, starting_point(own, levers)
    may_skip = train is None and not every and (budget.is_goal or levers.int8) and not start
    if may_skip and own.fits(space.full(), forms[0]):
        log.info("%s is met with nothing cut", budget)
        return _reported(own, Found(space.full(), forms[0], budget, [], None), engine)

    loss, wanted = _gated_loss(model, parts, objective), [each.target() for each in inner]
    target = own.ties.evened(own.target(forms[start])) if own.ties else own.target(forms[start])
    subject = subject or partial(subject_of, model, objective)
    problem = Problem(
        space, target, data, examples, loss, engine, devices=wanted, subject=subject, batches=batches
    )
    if train is not None:  # the weights then suit that one target, so there is nothing to try
        problem = replace(
            problem,
            train=train.config,
            train_loss=_gated_loss(model, parts, train.objective),
            cutting=_cutting(model, parts, own, forms[start], [each.budget for each in inner], train),
        )
        trial = None
    ranking = rank(method, problem, config)
    shared, form = choose_levers(own, ranking, forms, start, trial)
    if every and not inner and not devices.alike(every):
        shared = devices.for_all(every, ranking, shared)
        chosen = [(shared, each.budget) for each in every]
    else:
        chosen = list(zip(devices.for_each(inner, ranking, shared), limits.devices, strict=False))
    return _reported(own, Found(shared, form, budget, chosen, ranking), engine)


def _cutting(
    model: nn.Module, parts: Parts, costs: Costs, form: Form, budgets: Sequence[Budget], train: Training
) -> Cutting:
    def network(structure: Structure) -> nn.Module:
        return costs.space.cut(structure).then(form.resize).under(parts.root).apply(duplicate(model))

    def save(epoch: int, ranking: Ranking, shared: Structure, own: list[Structure]) -> None:
        members = list(zip(own, budgets, strict=True))
        train.save(epoch, Found(shared, form, costs.budget, members, ranking, costs.cost(shared, form)))

    return Cutting(train.objective, train.counts, network, save)


def _reported(costs: Costs, found: Found, engine: Engine) -> Found:
    cost = costs.cost(found.structure, found.form)
    chosen = described(costs.space, found.structure, found.form)
    engine.record({"macs": cost.macs, "params": cost.params}, 0)
    log.info("chose %s MACs and %s parameters: %s", short(cost.macs), short(cost.params), chosen)
    if macs := [costs.space.cost(structure).macs for structure, _ in found.devices]:
        log.info("inside it, the devices get %s to %s MACs", short(min(macs)), short(max(macs)))
    return replace(found, cost=cost)


def _gated_loss(model: nn.Module, parts: Parts, objective: Objective) -> Loss:
    traced, inside = parts.traced(model), f"{parts.root}." if parts.root else ""

    def loss(gated: Gated, batch: Batch) -> Metrics:
        own = objective
        # Gates act on the layers that read a channel. The map's own would go unseen, and close first.
        if (
            isinstance(own, FeatureDistillation)
            and isinstance(own.maps, FeatureMaps)
            and own.maps.reader.startswith(inside)
        ):
            own = replace(own, gates=gated.gating.inputs(own.maps.reader.removeprefix(inside), gated.gates))
        with gated.applied_to(traced, parts.entries):
            return own.loss(model, batch)

    return loss
