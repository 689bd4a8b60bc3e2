"""Choosing among several budgets. The test split has no say, so its figures stay unbiased."""

import math
from dataclasses import dataclass

from hyperprune.config.budget import Budget
from hyperprune.config.levers import INT8
from hyperprune.report.results import Entry, Results

# A budget's resource → its figure, and its name in a sentence.
_COSTS = {
    "macs": ("macs", "MACs"),
    "params": ("params", "parameters"),
    "latency": ("latency_ms", "latency"),
    "size": ("size_bytes", "size"),
}
_ALIKE = 1.03  # within this ratio, costs differ by how a budget was filled, and times by the clock's noise
_NO_VALIDATION = "No variant is chosen, as there is no validation split. Set data.validation to get one."
_GUESSES = "No variant is chosen, as none validates better than always guessing the commonest class."
_SEEN = (
    "No variant is chosen, as that takes unseen validation data. Give data.source a validation split that "
    "the weights were not trained on, or set report.unseen_validation=true if they never saw this one."
)


@dataclass(frozen=True)
class Choice:
    entry: Entry | None  # None when no variant qualifies
    resource: str
    metric: str
    tolerance: float
    reason: str


def choose(results: Results, tolerance: float) -> Choice | None:
    """The cheapest variant within `tolerance` points of dense. With one budget there is no choice."""
    pruned = [entry for entry in results.entries if entry.budget and entry.member is None]
    budgets = {entry.budget for entry in pruned if entry.budget}
    if len(budgets) < 2 or results.dense is None:
        return None
    named = {"latency" if each.timed else each.resource for each in map(Budget.parse, budgets)}
    resource = next(name for name in ("latency", "size", "macs", "params") if name in named)
    if resource in ("latency", "size"):
        pruned += [entry for entry in results.entries if (entry.method, entry.budget) == (INT8, None)]
    entry, reason = _decide(results, results.dense, pruned, resource, tolerance)
    return Choice(entry, resource, results.metric.key, tolerance, reason)


def _decide(
    results: Results, dense: Entry, pruned: list[Entry], resource: str, tolerance: float
) -> tuple[Entry | None, str]:
    metric, validated = results.metric, f"val_{results.metric.key}"

    def score(entry: Entry) -> float:
        """The greater is the better."""
        value = entry.deployed_mean(validated)
        return -math.inf if value is None else value if metric.higher_is_better else -value

    def against(entry: Entry) -> str:
        return " against ".join(metric.shown(each.deployed_mean(validated)) for each in (entry, dense))

    def speedup(entry: Entry) -> float:
        return results.speedup(entry) or 1

    if not results.has(validated):
        return None, _NO_VALIDATION
    if "val" in results.seen:
        return None, _SEEN
    if not (useful := [entry for entry in pruned if not entry.guesses("val")]):
        return None, _GUESSES
    within = _within(results, tolerance)
    if not (good := [entry for entry in useful if score(dense) - score(entry) <= tolerance + 1e-9]):
        closest = max(useful, key=score)
        return None, f"No variant is {within}. The closest is {closest.label}: {against(closest)}."
    slowest = {"latency": 1, "size": 0}.get(resource, 1 / _ALIKE)
    if not (gains := [entry for entry in good if speedup(entry) > slowest]):
        fastest = max(good, key=speedup)
        return None, (
            f"No variant is chosen, as none of those {within} is faster than dense. "
            f"The fastest is {fastest.label}, at {speedup(fastest):.2f}x."
        )

    figure, name = _COSTS[resource]
    costs = [(entry.deployed_mean(figure) or math.inf, entry) for entry in gains]
    least, chosen = min(costs, key=lambda pair: (pair[0], -score(pair[1])))
    rank = f"the cheapest in the devices' mean {name}" if results.clients else f"the cheapest in {name}"
    fastest = max((entry for cost, entry in costs if cost <= _ALIKE * least), key=speedup)
    if speedup(fastest) > _ALIKE * speedup(chosen):
        chosen, rank = fastest, f"the fastest, at about the least {name},"
    reason = f"{chosen.label} is {rank} of those {within}: {against(chosen)}."
    if len(gains) < len(good):
        reason += " Those that are no faster than dense are passed over."
    return chosen, reason + (" It is no faster than dense." if speedup(chosen) <= 1 else "")


def _within(results: Results, tolerance: float) -> str:
    metric = results.metric
    unit = f" point{'' if tolerance == 1 else 's'}" * metric.percent
    within = f"within {tolerance:g}{unit} of dense on the validation split"
    if metric != results.metrics[0]:
        return f"{within}, in {metric.label}"
    return f"{within}, in mean client {metric.noun}" if results.clients else within
