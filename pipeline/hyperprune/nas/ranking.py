"""How well a supernet's scores rank paths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from hyperprune.config.spaces import Choice
from hyperprune.engine.replicas import all_gather
from hyperprune.engine.scores import measure, scored
from hyperprune.nas.methods import Problem, propose
from hyperprune.nas.samplers import Sampler
from hyperprune.protocols import Scores


def kendall(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Kendall's τ-b, from −1 for the reverse order to 1 for the same. None if either is all ties."""
    a, b = (np.greater.outer(x, x).astype(int) - np.less.outer(x, x) for x in (first, second))
    scale = np.sqrt(float(np.abs(a).sum()) * float(np.abs(b).sum()))
    return float((a * b).sum() / scale) if scale else None


@dataclass
class Ranking:
    paths: dict[Choice, dict[str, float]] = field(default_factory=dict)  # the metric's values, and the cost
    taus: dict[str, float] = field(default_factory=dict)


def rank_paths(problem: Problem, count: int, alone: Callable[[Choice, int], Scores] | None = None) -> Ranking:
    """Of `count` random paths within the budget. `alone` gives the scores of one that it trains by itself.

    `halves` is between two halves of the validation split, so it falls where chance decides the order.
    """
    assert problem.supernet is not None
    objective, replica = problem.supernet.objective, problem.engine.replica
    sampler, metric, ranking = (
        Sampler(problem.limit.space.slots, problem.engine.seed + 1),
        objective.metric,
        Ranking(),
    )
    merits: dict[str, list[float]] = {}
    while len(ranking.paths) < count and (choice := propose(sampler, problem.limit)):
        sampler.record(choice, 0)
        with problem.supernet.calibrated(choice) as path:
            own = [
                [measure(objective, path, [half] * bool(half.size)) for half in batch.split(2)]
                for batch in problem.validation()
            ]
        pairs = [pair for each in all_gather(own, replica) for pair in each]
        halves = [[pair[side] for pair in pairs] for side in (0, 1)]
        scores: dict[str, Scores] = {"supernet": scored(objective, halves[0] + halves[1])}
        scores |= {"trained": alone(choice, len(ranking.paths))} if alone else {}
        ranking.paths[choice] = {name: metric.value(each) for name, each in scores.items()}
        if all(sum(float(part["examples"]) for part in half) for half in halves):
            scores |= {"first": scored(objective, halves[0]), "second": scored(objective, halves[1])}
        for name, each in scores.items():
            merits.setdefault(name, []).append(metric.lead(metric.value(each), 0))
        merits.setdefault("cost", []).append(problem.limit.of(choice))
    compared = {
        "halves": ("first", "second"),
        "cost": ("supernet", "cost"),
        "trained": ("supernet", "trained"),
        "cost_trained": ("cost", "trained"),
    }
    for name, (one, other) in compared.items():
        if {one, other} <= merits.keys() and (tau := kendall(merits[one], merits[other])) is not None:
            ranking.taus[name] = tau
    return ranking
