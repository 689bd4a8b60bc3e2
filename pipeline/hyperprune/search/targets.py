"""A budget as something to search against, and the final structure that meets it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import nn

from hyperprune.config.budget import Budget, amount
from hyperprune.engine.replicas import all_gather
from hyperprune.protocols import Replica
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.quantisation import Quantisation
from hyperprune.runtimes.table import Predictor, Table
from hyperprune.search.repair import Price, Ranking, Target, choose, counts_of, present
from hyperprune.search.ties import Ties
from hyperprune.structure import ChannelSpace, Cost, Cut, Structure, count_cost
from hyperprune.structure.calls import Call
from hyperprune.structure.copying import duplicate

log = logging.getLogger("hyperprune")
T = TypeVar("T")
# Shares of a budget: near enough, aimed at, and the most. A clock's noise needs room.
_TIMED, _COUNTED = (0.95, 0.975, 0.995), (0.97, 0.995, 1.0)
TRIES = 6


@dataclass(frozen=True)
class Form:
    """What is done to a network besides cutting it."""

    size: tuple[int, int] | None = None  # that its pictures shrink to
    resize: Cut = field(default=Cut({}, {}), compare=False)
    int8: Quantisation | None = None


PLAIN = Form()


@dataclass
class Costs:
    """What the cuts of `space` cost in the resource of `budget`: by a model of it, and by measurement.

    The first process measures, and needs the `bench`. All must ask the same questions in the same order.
    """

    space: ChannelSpace
    budget: Budget
    align: int | None = None
    table: Table | None = None  # a budget of time needs this
    bench: Bench | None = None
    example: Call | None = None  # on which to count a resized network's MACs
    replica: Replica = field(default_factory=Replica)
    ties: Ties | None = None

    def __post_init__(self) -> None:
        self._measured: dict[tuple[Structure, Form], float] = {}
        self._targets: dict[Form, Target] = {}
        self._quickest = math.inf  # of the dense network's times

    def decided(self, work: Callable[[], T]) -> T:
        """Clocks and rounding differ by process, so the first decides."""
        return all_gather(work() if self.replica.rank == 0 else None, self.replica)[0]  # type: ignore[return-value]

    def target(self, form: Form = PLAIN) -> Target:
        if form not in self._targets:
            price, units = self._price(form), torch.tensor(counts_of(self.space.groups, self.space.full()))
            dense, whole = self.decided(lambda: self._wholes(form))
            scale = whole / float(price(units.double())) if whole else 1.0
            table = self.table and (self.table.int8 if form.int8 else self.table)
            align = self.align or (table.align if table and self.budget.timed else None)
            ceiling = self.budget.ceiling(dense)
            self._targets[form] = Target(
                lambda counts: scale * price(counts), ceiling, dense, align, self.ties
            )
        return self._targets[form]

    def cost(self, structure: Structure, form: Form) -> Cost[int]:
        if form.size is None or self.example is None:
            return self.space.cost(structure)
        return count_cost(self._network(structure, form), self.example)

    def _network(self, structure: Structure, form: Form) -> nn.Module:
        return self.space.cut(structure).then(form.resize).apply(duplicate(self.space.model))

    def least(self, form: Form) -> float:
        """The cost of the smallest network, in the units of the target."""
        target = self.target(form)
        floor = target.floor(self.space.groups)
        if form == PLAIN and not self.budget.is_goal:
            return target.of(floor)
        kept = Structure({group.name: range(n) for group, n in zip(self.space.groups, floor, strict=True)})
        return self.of(kept, form)

    def of(self, structure: Structure, form: Form) -> float:
        """As measured, or else as predicted."""
        measured = self.decided(lambda: self._cost(structure, form))
        return measured or self.target(form).of(counts_of(self.space.groups, structure))

    def fits(self, structure: Structure, form: Form) -> bool:
        if (structure, form) == (self.space.full(), PLAIN):
            return self.target().dense <= self.target().ceiling
        if not self.decided(lambda: self.measures(form)):
            target = self.target(form)
            return target.of(counts_of(self.space.groups, structure)) <= target.ceiling
        plain, highest = self.target(), (_TIMED if self.budget.timed else _COUNTED)[-1]
        return self.decided(lambda: self._cost(structure, form) <= highest * self._allowed(plain))

    def settle(
        self,
        ranking: Ranking,
        form: Form = PLAIN,
        within: Structure | None = None,
        tries: int = TRIES,
    ) -> Structure | None:
        """The structure for `ranking`, if any fits. It is measured, and the target moved to suit."""
        target = self.target(form)
        return self.decided(lambda: self._settle(ranking, form, target, within, tries))

    def _settle(
        self, ranking: Ranking, form: Form, target: Target, within: Structure | None, tries: int
    ) -> Structure | None:
        groups, full = self.space.groups, self.space.full()
        floor, whole = target.of(target.floor(groups)), target.of(counts_of(groups, full))
        if not self.measures(form) or (form == PLAIN and target.ceiling >= target.dense):
            return choose(groups, ranking, target, within) if floor <= target.ceiling else None
        close, aim, highest = _TIMED if self.budget.timed else _COUNTED
        trials: dict[Structure, tuple[float, float]] = {}  # its share of the budget, and its predicted cost
        ceiling = whole if whole <= highest * target.ceiling else aim * target.ceiling
        for attempt in range(1, 3 * TRIES):
            structure = choose(groups, ranking, replace(target, ceiling=max(floor, ceiling)), within)
            predicted, cost = target.of(counts_of(groups, structure)), self._cost(structure, form)
            share, again = cost / self._allowed(target), structure in trials
            trials[structure] = share, predicted
            fitting = {each: trial for each, trial in trials.items() if trial[0] <= highest}
            if fitting and (close <= share <= highest or attempt >= tries or again or full in fitting):
                return max(fitting, key=lambda each: fitting[each][1])
            if not fitting and ceiling <= floor:
                break
            if fitting and len(fitting) < len(trials):
                low, high = max(fitting.values()), min(each for each in trials.values() if each[0] > highest)
                ceiling = low[1] + (high[1] - low[1]) * (aim - low[0]) / (high[0] - low[0])
            else:  # ever longer steps, since a fixed overhead hides a part of each
                ceiling = predicted * (aim / share) ** (0.5 + attempt / 2)
        return None

    def _allowed(self, target: Target) -> float:
        """A slow spell of the machine leaves shares as they are, so the quickest dense time serves."""
        if not self.budget.timed:
            return target.ceiling
        return self.budget.ceiling(self._quickest) * target.dense / self._quickest

    def _price(self, form: Form) -> Price:
        if not self.budget.timed:
            resource = "macs" if self.budget.resource == "macs" else "params"
            return lambda counts: getattr(self.space.cost_of(counts), resource)
        assert self.table is not None
        floats, layers = Predictor(self.space, self.table), self.space.layers
        if form.int8 is None or self.table.int8 is None:
            return floats
        integers = Predictor(self.space, self.table.int8)
        kept = [each for each in layers if each.path in form.int8.float_layers]
        share = sum(each.macs for each in kept) / sum(each.macs for each in layers)
        return (lambda n: share * floats(n) + (1 - share) * integers(n)) if kept else integers

    def _wholes(self, form: Form) -> tuple[float, float]:
        """The dense network's cost, and the uncut one's in this form, or 0 where its price says that."""
        full, resource = self.space.full(), self.budget.resource
        if resource == "size":
            return self._cost(full, PLAIN), self._cost(full, form)
        dense = (
            self.table.dense_ms if self.table and self.budget.timed else getattr(self.space.cost(), resource)
        )
        return dense, 0 if form == PLAIN else self._cost(full, form)

    def measures(self, form: Form) -> bool:
        if self.budget.timed:  # a table that the user gave is of another machine, so a clock here is no help
            return self.bench is not None and not self.bench.config.table
        return self.budget.resource == "size" or form.size is not None

    def _cost(self, structure: Structure, form: Form) -> float:
        """As measured, or 0 where it is not. A time is expressed on the table's dense one."""
        if self.measures(form) and (structure, form) not in self._measured:
            self._measured[structure, form] = self._measure(structure, form)
        return self._measured.get((structure, form), 0)

    def _measure(self, structure: Structure, form: Form) -> float:
        if not self.budget.timed and self.budget.resource != "size":
            return getattr(self.cost(structure, form), self.budget.resource)
        assert self.bench is not None
        net = self._network(structure, form)
        if not self.budget.timed:
            return self.bench.size(net, form.int8)
        assert self.table is not None
        seconds = min(2, max(0.5, self.table.dense_ms))  # a quick network gets hundreds of turns in less
        ms, beside = self.bench.beside_dense(net, seconds, form.int8)
        self._quickest = min(self._quickest, beside)
        log.debug(
            "measured %s, %.1f%% of dense, for %s",
            *(amount(ms / beside * self._quickest, "latency"), 100 * ms / beside),
            described(self.space, structure, form),
        )
        return self.table.dense_ms * ms / beside


def target_for(
    space: ChannelSpace, budget: Budget, network: str, align: int | None, table: Table | None = None
) -> Target:
    """For a budget that cuts alone must meet. Raises InputError if it is out of reach."""
    target = Costs(space, budget, align, table).target()
    budget.require_reachable(target.of(target.floor(space.groups)), target.dense, network)
    return target


def described(space: ChannelSpace, structure: Structure, form: Form) -> str:
    """What each lever did."""
    branches = [group for group in space.groups if group.branch]
    left = [group for group in present(space.groups, structure) if not group.branch]
    kept = sum(len(structure.kept[group.name]) * group.width // group.units for group in left)
    parts = [f"{kept / sum(group.width for group in left):.0%} of the channels"] if left else []
    if branches:
        parts.append(f"{sum(bool(structure.kept[each.name]) for each in branches)} of {len(branches)} blocks")
    parts += [f"{form.size[0]}×{form.size[1]} pixels"] if form.size else []
    return ", ".join([*parts, "INT8" if form.int8 else "float32"])
