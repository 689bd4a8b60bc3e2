"""Choosing among several budgets. The test split has no say, so its figures stay unbiased."""

from dataclasses import dataclass

from hyperprune.report.results import Entry, Results

# A budget's resource → its figure, and its name in a sentence.
_COSTS = {"macs": ("macs", "MACs"), "params": ("params", "parameters"), "latency": ("latency_ms", "latency")}


@dataclass(frozen=True)
class Choice:
    entry: Entry | None  # None when no variant qualifies
    resource: str
    tolerance: float
    reason: str


def choose(results: Results, tolerance: float) -> Choice | None:
    """The cheapest variant within `tolerance` points of dense. With one budget there is no choice."""
    pruned = [entry for entry in results.entries if entry.budget and entry.member is None]
    budgets = {entry.budget for entry in pruned if entry.budget}
    if len(budgets) < 2 or results.dense is None:
        return None
    resources = {budget.partition("=")[0] for budget in budgets}
    resource = resources.pop() if len(resources) == 1 else "macs"
    figure, name = _COSTS[resource]

    dense = results.dense.deployed_mean("val_top1")
    scored = [(entry, score) for entry in pruned if (score := entry.deployed_mean("val_top1")) is not None]
    if dense is None or not scored:
        reason = "No variant is chosen, as there is no validation split. Set data.validation to get one."
        return Choice(None, resource, tolerance, reason)
    within = f"within {tolerance:g} point{'' if tolerance == 1 else 's'} of dense on the validation split"
    if results.clients:
        name, within = f"the devices' mean {name}", f"{within}, in mean client accuracy"
    good = [(entry, score) for entry, score in scored if dense - score <= tolerance + 1e-9]
    if not good:
        entry, score = max(scored, key=lambda pair: pair[1])
        reason = f"No variant is {within}. The closest is {entry.label}: {score:.2f}% against {dense:.2f}%."
        return Choice(None, resource, tolerance, reason)
    entry, score = min(good, key=lambda pair: (pair[0].deployed_mean(figure) or float("inf"), -pair[1]))
    reason = f"{entry.label} is the cheapest in {name} of those {within}: {score:.2f}% against {dense:.2f}%."
    return Choice(entry, resource, tolerance, reason)
