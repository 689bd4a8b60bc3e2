"""Each class's own IoU or average precision, in the dense network and in each variant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hyperprune.report.results import Entry, Results, Row, Spread

_LEAST = 5  # points; a smaller loss is never remarked on
_FEWEST = 4  # boxes or pixels; fewer prove nothing
_PREFIX = {"test": "", "val": "val_"}


@dataclass(frozen=True)
class Change:
    """Of one class, from the dense network to a variant."""

    name: str
    count: int  # its pixels or boxes
    before: float | None
    after: float

    @property
    def loss(self) -> float:
        return 0 if self.before is None else self.before - self.after

    def keeps_at_most(self, share: float) -> bool:
        return self.count >= _FEWEST and self.loss >= _LEAST and self.after <= share * (self.before or 0)

    @property
    def halved(self) -> bool:
        return self.keeps_at_most(1 / 2)

    @property
    def figures(self) -> str:
        return f"{self.before:.1f} to {self.after:.1f}"


def changes(results: Results, entry: Entry, split: str, seed: int | None = None) -> list[Change]:
    """The greatest loss comes first. Without a `seed`, they are of the means over all."""
    key, dense = f"{_PREFIX[split]}class_scores", results.dense_of(entry)

    def mean(rows: Sequence[Row], name: str) -> float | None:
        spread = Spread.of(row.get(key, {}).get(name) for row in rows if seed in (None, row["seed"]))
        return spread.mean if spread else None

    found = (
        Change(name, count, mean(dense.rows, name) if dense and dense is not entry else None, after)
        for name, count in entry.rows[0].get(f"{_PREFIX[split]}class_counts", {}).items()
        if (after := mean(entry.rows, name)) is not None
    )
    return sorted(found, key=lambda change: (-change.loss, change.after))


def with_each_seed(results: Results, entry: Entry) -> Iterator[Change]:
    """On validation."""
    return (change for row in entry.rows for change in changes(results, entry, "val", row["seed"]))


def never_found(results: Results, entry: Entry) -> list[str]:
    return [each.name for each in changes(results, entry, "val") if each.after < 1 and each.count >= _FEWEST]


def by_class(results: Results, entries: Sequence[Entry], split: str) -> dict[str, dict[Entry, Change]]:
    """A line for each class, in the order of the losses of the first entry that is not dense."""
    lines: dict[str, dict[Entry, Change]] = {}
    for entry in sorted(entries, key=lambda entry: entry.is_dense):
        for change in changes(results, entry, split):
            lines.setdefault(change.name, {})[entry] = change
    return lines
