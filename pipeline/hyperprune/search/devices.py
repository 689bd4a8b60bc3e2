"""Meeting the budgets of a federation's devices, each of which may have its own latency table."""

from collections.abc import Sequence
from dataclasses import replace

from hyperprune.config.budget import Budget
from hyperprune.runtimes.table import Table
from hyperprune.search.levers import not_reached
from hyperprune.search.repair import Ranking
from hyperprune.search.targets import PLAIN, Costs
from hyperprune.structure import Structure


def on_device(usual: Costs, budget: Budget, table: Table | None) -> Costs:
    """Another device's time is predicted by its `table` alone, as a clock here says nothing of it."""
    if table is None or not budget.timed:
        return replace(usual, budget=budget)
    return replace(usual, budget=budget, table=table, bench=None)


def costs_of(usual: Costs, budgets: Sequence[Budget], tables: Sequence[Table | None]) -> list[Costs]:
    """For each device. Those with one budget and table share an object, and so its measurements."""
    made: dict[tuple[Budget, int], Costs] = {(usual.budget, id(None)): usual}
    pairs = zip(budgets, tables or [None] * len(budgets), strict=True)
    return [
        made.setdefault((budget, id(table if budget.timed else None)), on_device(usual, budget, table))
        for budget, table in pairs
    ]


def tightest(devices: Sequence[Costs]) -> Costs:
    """The one that leaves the least share of the dense network's cost."""
    return min(devices, key=lambda each: each.target().ceiling / each.target().dense)


def alike(devices: Sequence[Costs]) -> bool:
    """Whether all are priced in one way, so that what meets the tightest budget meets them all."""
    return len({(each.budget.resource, id(each.table)) for each in devices}) == 1


def for_each(devices: Sequence[Costs], ranking: Ranking, shared: Structure) -> list[Structure]:
    """Each device's structure inside the shared one, by its own ranking if it has one."""
    found: dict[tuple[int, int], Structure] = {}
    pairs = list(zip(devices, ranking.devices or [ranking] * len(devices), strict=True))
    for costs, own in pairs:
        if (id(costs), id(own)) not in found:
            found[id(costs), id(own)] = _inside(costs, own, shared)
    return [found[id(costs), id(own)] for costs, own in pairs]


def for_all(devices: Sequence[Costs], ranking: Ranking, structure: Structure) -> Structure:
    """`structure`, cut further until it meets every device's budget."""
    for costs in {id(each): each for each in devices}.values():
        if not costs.fits(structure, PLAIN):
            structure = _inside(costs, ranking, structure)
    return structure


def _inside(costs: Costs, ranking: Ranking, outer: Structure) -> Structure:
    if (found := costs.settle(ranking, within=outer)) is None:
        raise not_reached(costs.budget)
    return found
