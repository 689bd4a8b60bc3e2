"""A budget as something to search against, and the final structure that meets it."""

import logging
import math
from dataclasses import replace

from hyperprune.config.budget import Budget
from hyperprune.errors import HyperpruneError
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.table import Predictor, Table
from hyperprune.search.repair import Ranking, Target, choose, floor_of
from hyperprune.structure import ChannelSpace, Structure

log = logging.getLogger("hyperprune")
_CLOSE, _AIM, _HIGHEST = 0.95, 0.975, 0.995  # shares of a latency budget; the last leaves room for noise
_TRIES = 6


def target_for(
    space: ChannelSpace, budget: Budget, network: str, align: int | None, table: Table | None = None
) -> Target:
    """Raises InputError if the budget is out of reach. One on latency needs `table`."""
    if budget.resource == "latency":
        assert table is not None
        target = Target(
            Predictor(space, table), budget.ceiling(table.dense_ms), table.dense_ms, align or table.align
        )
    else:
        dense = getattr(space.cost(), budget.resource)
        target = Target(
            lambda n: getattr(space.cost_of(n), budget.resource), budget.ceiling(dense), dense, align
        )
    budget.require_reachable(target.of(floor_of(space.groups, target.align)), target.dense, network)
    return target


def settle(
    space: ChannelSpace,
    ranking: Ranking,
    target: Target,
    budget: Budget,
    bench: Bench | None,
    within: Structure | None = None,
) -> Structure:
    """The structure for `ranking`. With a `bench`, the real network is timed and the target moved to suit."""
    # A table that the user gave is of another machine, so timing here would correct nothing.
    if bench is None or budget.resource != "latency" or bench.config.table or target.ceiling >= target.dense:
        return choose(space.groups, ranking, target, within)
    floor = target.of(floor_of(space.groups, target.align))
    trials: list[tuple[float, Structure]] = []  # each with its share of the dense network's time
    ceiling, dense_ms = _AIM * target.ceiling, math.inf
    for attempt in range(2 * _TRIES):
        structure = choose(space.groups, ranking, replace(target, ceiling=max(floor, ceiling)), within)
        predicted = target.of([len(structure.kept[group.name]) for group in space.groups])
        ms, beside = bench.beside_dense(space.extract(structure), seconds=2)
        trials.append((share := ms / beside, structure))
        # A slow spell of the machine leaves shares as they are, so one dense time serves all the trials.
        dense_ms = min(dense_ms, beside)
        allowed = budget.ceiling(dense_ms) / dense_ms
        log.info(
            "measured %.3g ms, %.1f%% of dense (predicted %.3g ms)", share * dense_ms, 100 * share, predicted
        )
        fitting = [trial for trial in trials if trial[0] <= _HIGHEST * allowed]
        if _CLOSE <= share / allowed <= _HIGHEST or (fitting and attempt + 1 >= _TRIES):
            return max(fitting, key=lambda trial: trial[0])[1]
        ceiling = predicted * _AIM * allowed / share
    raise HyperpruneError(
        f"{budget} was not reached: the fastest network that was timed took "
        f"{min(share for share, _ in trials) / allowed:.0%} of it. "
        "Allow more time, or choose a smaller model."
    )
