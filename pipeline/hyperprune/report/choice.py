"""Which network to recommend. The test split has no say, so its figures stay unbiased."""

import math
from dataclasses import dataclass

from hyperprune.config.budget import Budget
from hyperprune.config.levers import INT8
from hyperprune.report.classes import given_up
from hyperprune.report.results import Entry, Results, Row

# A budget's resource → its figure, and its name in a sentence.
_COSTS = {
    "latency": ("latency_ms", "latency"),
    "size": ("size_bytes", "size"),
    "macs": ("macs", "MACs"),
    "params": ("params", "parameters"),
}
_ALIKE = 1.03  # within this ratio, costs differ by how a budget was filled, and times by the clock's noise
_NO_VALIDATION = "There is no validation split to choose by. Set data.validation to get one."
_SEEN = (
    "Choosing takes unseen validation data. Give data.source a validation split that the weights were not "
    "trained on, or set report.unseen_validation=true if they never saw this one."
)


@dataclass(frozen=True)
class Choice:
    entry: Entry
    row: Row  # of its best seed
    qualifies: bool  # whether validation shows it to be within the tolerance, and it is a gain
    resource: str
    metric: str
    tolerance: float
    reason: str


def choose(results: Results, tolerance: float) -> Choice | None:
    """The cheapest network within `tolerance` points of dense, or else the closest, if any is pruned."""
    if not (pruned := [entry for entry in results.entries if _is_pruned(results, entry)]):
        return None
    named = {_resource(Budget.parse(entry.budget)) for entry in pruned if entry.budget}
    resource = next((name for name in _COSTS if name in named), "macs")
    judge = _Judge(results, resource, tolerance)
    entry, qualifies, reason = judge.decide(pruned)
    return Choice(entry, judge.best_seed(entry), qualifies, resource, results.metric.key, tolerance, reason)


def _resource(budget: Budget) -> str:
    return "latency" if budget.timed else budget.resource


def _macs(entry: Entry) -> float:
    return entry.mean("macs") or 0


def _is_pruned(results: Results, entry: Entry) -> bool:
    if entry.member and (dense := results.dense_of(entry)):  # a width of a slimmable network
        return entry.rows[0]["macs"] < dense.rows[0]["macs"]
    return bool(entry.budget or results.space)


class _Judge:
    """An architecture search has no dense network, so there the best on validation takes its place.

    Of a sweep's dense networks, the best on validation sets the bar: staying close to a poor one is no merit.
    """

    def __init__(self, results: Results, resource: str, tolerance: float) -> None:
        self.results, self.resource, self.tolerance = results, resource, tolerance
        self.validated = f"val_{results.metric.key}"
        self.denses = [entry for entry in results.entries if entry.is_dense]
        best = max(self.denses, key=lambda entry: (self.score(entry), -_macs(entry)), default=None)
        self.reference = best or max(results.entries, key=self.score)
        quantised = (e for e in results.entries if (e.method, e.budget) == (INT8, None))
        self.int8 = next((e for e in quantised if results.dense_of(e) is best), None)
        self.dense = f"the best dense network ({self.reference.aside})" if self.denses[1:] else "dense"

    def decide(self, pruned: list[Entry]) -> tuple[Entry, bool, str]:
        if not self.results.has(self.validated) or "val" in self.results.seen:
            mildest = max(pruned, key=self.cost)
            lack = _SEEN if self.results.has(self.validated) else _NO_VALIDATION
            return (
                mildest,
                False,
                lack + f" {mildest.label} is taken, as it is cut least." * (len(pruned) > 1),
            )
        useful = [entry for entry in pruned if not entry.guesses("val")]
        closest = max(useful or pruned, key=lambda entry: (self.score(entry), -self.cost(entry)))
        instead = f"The closest is {closest.label}: {self.against(closest)}."
        if not useful:
            return closest, False, f"No variant validates better than {self.results.metric.guess}. {instead}"
        if self.int8 and not self.int8.guesses("val") and any(self.meets(self.int8, each) for each in pruned):
            useful.append(self.int8)
        useful += [
            e for e in self.denses if _ALIKE * _macs(e) < _macs(self.reference) and not e.guesses("val")
        ]
        if not (good := list(filter(self.is_within, useful))):
            return closest, False, f"No pruned network is {self.within}. {instead}{self.ways_out(useful)}"
        if not (sound := [entry for entry in good if not given_up(self.results, entry)]):
            return closest, False, f"Each network that is {self.within} gives up a class. {instead}"
        good = sound
        slowest = {"latency": 1, "size": 0}.get(self.resource, 1 / _ALIKE)
        if not (gains := [entry for entry in good if self.speedup(entry) > slowest]):
            fastest = max(good, key=self.speedup)
            reason = f"None of those {self.within} is faster than dense. The fastest is {fastest.label}"
            return fastest, False, f"{reason}, at {self.speedup(fastest):.2f}x."
        chosen, rank = self.cheapest([e for e in gains if not any(self.outdoes(other, e) for other in gains)])
        if any(self.outdoes(chosen, other) for other in gains):
            rank = f"{rank.rstrip(',')}, and at that cost the best,"
        reason = (
            f"{chosen.label} is {f'{rank} of those ' * (len(good) > 1)}{self.within}: {self.against(chosen)}."
        )
        if len(gains) < len(good):
            reason += " Those that are no faster than dense are passed over."
        slow = self.results.dense and self.speedup(chosen) <= 1
        return chosen, True, reason + (" It is no faster than dense." if slow else "")

    def meets(self, entry: Entry, other: Entry) -> bool:
        """Whether it meets the budget of the `other`, where that is of the time or size that counts here."""
        budget = Budget.parse(other.budget) if other.budget else None
        if budget is None or _resource(budget) != self.resource or self.resource not in ("latency", "size"):
            return False
        return self.cost(entry) <= budget.ceiling(self.cost(self.reference))

    def outdoes(self, entry: Entry, other: Entry) -> bool:
        """Between the combinations of one method and budget, the score decides, and not the clock's noise."""
        same = all(entry.rows[0][name] == other.rows[0][name] for name in ("macs", "params", "precision"))
        alike = same or self.cost(entry) <= _ALIKE * self.cost(other)
        return entry.name == other.name and alike and self.score(entry) > self.score(other)

    def cheapest(self, entries: list[Entry]) -> tuple[Entry, str]:
        chosen, name = min(entries, key=lambda e: (self.cost(e), -self.score(e))), _COSTS[self.resource][1]
        fastest = max((e for e in entries if self.cost(e) <= _ALIKE * self.cost(chosen)), key=self.speedup)
        if self.speedup(fastest) > _ALIKE * self.speedup(chosen):
            return fastest, f"the fastest, at about the least {name},"
        whose = "the devices' mean " * bool(self.results.clients)
        return chosen, f"the cheapest in {whose}{name}"

    def ways_out(self, entries: list[Entry]) -> str:
        """What else to know, when no pruned network is within the tolerance."""
        metric, examples = self.results.metric, self.reference.rows[0].get("val_examples")
        text = ""
        if examples and metric.percent and not metric.is_spatial and 100 / examples > self.tolerance / 2:
            text += f" One of the {examples:,} validation examples is worth {100 / examples:.1f} points."
        if self.int8 and self.is_within(self.int8):
            text += f" INT8 alone is within the tolerance, at {self.speedup(self.int8):.2f}x."
        near = [e for e in entries if e.budget and e.dense and self.is_within(e, e.dense)]
        if near:
            text += f" {max(near, key=self.score).label} is within the tolerance of its own dense network."
        return text

    def best_seed(self, entry: Entry) -> Row:
        """One that met its goal comes first."""

        def merit(row: Row) -> tuple[bool, float]:
            return not entry.misses_goal(row), self.oriented(row.get(entry.deployed_name(self.validated)))

        return max(entry.rows, key=merit)

    def oriented(self, value: float | None) -> float:
        """The greater is the better."""
        return -math.inf if value is None else value if self.results.metric.higher_is_better else -value

    def score(self, entry: Entry) -> float:
        return self.oriented(entry.deployed_mean(self.validated))

    def is_within(self, entry: Entry, reference: Entry | None = None) -> bool:
        return self.score(reference or self.reference) - self.score(entry) <= self.tolerance + 1e-9

    def cost(self, entry: Entry) -> float:
        return entry.deployed_mean(_COSTS[self.resource][0]) or math.inf

    def speedup(self, entry: Entry) -> float:
        if not self.denses:
            return math.inf
        whole, own = self.reference.mean("latency_ms"), entry.deployed_mean("latency_ms")
        return whole / own if whole and own else 1

    def against(self, entry: Entry) -> str:
        entries = [entry] if entry is self.reference else [entry, self.reference]
        return " against ".join(self.results.metric.shown(e.deployed_mean(self.validated)) for e in entries)

    @property
    def within(self) -> str:
        results, metric = self.results, self.results.metric
        unit = f" point{'' if self.tolerance == 1 else 's'}" * metric.percent
        within = f"within {self.tolerance:g}{unit} of {self.dense if self.denses else 'the best'}"
        within += " on the validation split"
        if metric != results.metrics[0]:
            return f"{within}, in {metric.label}"
        return f"{within}, in mean client {metric.noun}" if results.clients else within
