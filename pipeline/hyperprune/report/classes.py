"""The classes on which a network does worst."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hyperprune.report.class_scores import with_each_seed
from hyperprune.report.results import Confusion, Entry, Results

_LISTED = 8
_SHARE, _FEWEST = 1 / 3, 4  # of dense's hits, the most that a lost class keeps, and the fewest that it loses


@dataclass(frozen=True)
class Loss:
    name: str
    examples: int
    before: int  # those that dense gets right; without a dense network, all
    after: int
    taken_for: str  # the wrong answer that has grown most

    @property
    def points(self) -> float:
        return 100 * (self.before - self.after) / self.examples


def given_up(results: Results, entry: Entry) -> list[str]:
    """Where classes count the same, those that it has all but lost on validation, which a mean can hide."""
    dense = results.dense_of(entry)
    if lost := [each.name for each in with_each_seed(results, entry) if each.keeps_at_most(_SHARE)]:
        return list(dict.fromkeys(lost))
    if dense is None or results.metric.name != "mean_class":
        return []
    before = {row["seed"]: row.get("val_class_hits", {}) for row in dense.rows}
    found = (
        name
        for row in entry.rows
        for name, hits in row.get("val_class_hits", {}).items()
        if hits <= min(_SHARE * (whole := before[row["seed"]].get(name, 0)), whole - _FEWEST)
    )
    return list(dict.fromkeys(found))


def losses(classes: Sequence[str], after: Confusion, before: Confusion | None) -> list[Loss]:
    """The classes that lost most accuracy, worst first."""
    examples: Counter[int] = Counter()
    for (true, _), count in after.items():
        examples[true] += count
    before = before or Counter({(true, true): count for true, count in examples.items()})
    grown = sorted((count, cell) for cell, count in (after - before).items() if cell[0] != cell[1])
    mistakes = {true: classes[guess] for _, (true, guess) in grown}
    found = [
        Loss(classes[k], count, before[k, k], after[k, k], mistakes[k])
        for k, count in sorted(examples.items())
        if after[k, k] < before[k, k] and k in mistakes
    ]
    return sorted(found, key=lambda loss: (-loss.points, -loss.examples))[:_LISTED]
