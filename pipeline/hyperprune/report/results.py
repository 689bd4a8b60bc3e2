"""Reading a finished run, and pooling each variant over its seeds."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hyperprune.config.budget import Budget
from hyperprune.config.federated import member_name
from hyperprune.config.levers import INT8
from hyperprune.errors import InputError
from hyperprune.files import read_json
from hyperprune.plan.jobs import CONFUSION, EVENTS, PROFILE, Plan, Variant
from hyperprune.report.metric import Metric
from hyperprune.report.searches import Search, read_search
from hyperprune.tracking.events import read_events
from hyperprune.tracking.settings import used_settings
from hyperprune.tracking.sources import file_of, is_client, metrics_of, rows_of

Row = dict[str, Any]
Curve = dict[int, float]  # step → value
Confusion = Counter[tuple[int, int]]  # by true and predicted class
Profile = dict[str, dict[str, float]]  # milliseconds by "layers" and by "operators"
_MET = 0.95  # of a speed-up goal; the rest is the clock's noise


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None  # the sample standard deviation; one value has none

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None and math.isfinite(value)]
        if not known:
            return None
        return cls(statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None)


@dataclass(frozen=True)
class Client:
    member: str
    name: str
    counts: dict[str, int]  # examples, by split
    labels: list[int]  # training examples of each class


@dataclass(eq=False)
class Entry:
    """One method at one budget, with one combination of a sweep. Each list has an item for each seed."""

    method: str
    budget: str | None
    member: str | None
    rows: list[Row] = field(default_factory=list)
    kept: dict[str, list[int]] = field(default_factory=dict)  # by channel group
    confusions: dict[int, Confusion] = field(default_factory=dict)  # by seed, like the next
    profiles: dict[int, Profile] = field(default_factory=dict)
    evaluations: dict[int, Path] = field(default_factory=dict)  # by seed: the folder of its predictions
    curves: dict[tuple[str, str], list[Curve]] = field(default_factory=dict)  # by stage and metric
    devices: dict[str, "Entry"] = field(default_factory=dict)  # the clients' own networks, by member
    searches: list[Search] = field(default_factory=list)  # only an architecture search has them
    aside: str = ""  # the swept values that reach it
    dense: "Entry | None" = field(default=None, repr=False)  # its own, of the several that a sweep may have
    costliest: "Entry | None" = None  # of its space, likewise
    widths: dict[str, int] = field(default_factory=dict)  # its dense network's, by channel group

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.method, self.budget, self.member)))

    @property
    def label(self) -> str:
        return f"{self.name} {self.aside}".rstrip()

    @property
    def series(self) -> str:
        """What its colour in a plot stands for."""
        return f"{self.method} {self.aside}".rstrip()

    @property
    def is_dense(self) -> bool:
        return (self.method, self.budget, self.member) == ("dense", None, None)

    @property
    def goal(self) -> Budget | None:
        return budget if self.budget and (budget := Budget.parse(self.budget)).is_goal else None

    def spread(self, figure: str) -> Spread | None:
        return Spread.of(row.get(figure) for row in self.rows)

    def mean(self, figure: str) -> float | None:
        spread = self.spread(figure)
        return spread.mean if spread else None

    def deployed(self, figure: str) -> Spread | None:
        """The figure of the networks that are put to use: the mean over the devices, if there are any."""
        if not self.devices:
            return self.spread(figure)
        if (name := self.deployed_name(figure)) != figure:
            return self.spread(name)
        seeds = zip(*(device.rows for device in self.devices.values()), strict=True)
        means = (Spread.of(row.get(figure) for row in rows) for rows in seeds)
        return Spread.of(spread.mean for spread in means if spread)

    def deployed_name(self, figure: str) -> str:
        """The key under which the rows hold the devices' mean of the figure, if they do."""
        split = "val_" * figure.startswith("val_")
        names = (f"{split}{kind}_{figure.removeprefix(split)}" for kind in ("mean_client", "client"))
        return next((name for name in names if name in self.rows[0]), figure)

    def deployed_mean(self, figure: str) -> float | None:
        spread = self.deployed(figure)
        return spread.mean if spread else None

    def misses_goal(self, row: Row) -> bool:
        return bool(self.short_of_goal(row))

    def short_of_goal(self, row: Row) -> list[Row]:
        """The row, or with its seed those of its devices, if measured to be. A device's table has met it."""
        rows = [
            each for device in self.devices.values() for each in device.rows if each["seed"] == row["seed"]
        ]
        goals = [(each, each["member_budget"]) for each in rows if not each.get("predicted_ms")]
        return [
            each
            for each, text in (goals if self.devices else [(row, self.budget)])
            if text and (goal := Budget.parse(text)).resource == "speedup"
            if each["speedup"] and each["speedup"] < _MET * float(goal.number)
        ]

    def guesses(self, split: str) -> bool:
        """Whether, with any seed, it is no better than a constant answer."""
        name = "val_beats_guessing" if split == "val" else "beats_guessing"
        return any(row.get(name) is False for row in self.rows)


@dataclass
class Results:
    folder: Path  # the run's
    rows: list[tuple[str, Row]] = field(default_factory=list)  # each with its variant's folder
    entries: list[Entry] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)  # the objective's own comes first
    widths: dict[str, int] = field(default_factory=dict)  # the dense network's, by channel group
    clients: list[Client] = field(default_factory=list)  # only a federated run has them
    classes: list[str] = field(default_factory=list)  # of the clients' labels, or of confusion matrices
    space: str | None = None  # only an architecture search has one
    costliest: Entry | None = None  # that space's costliest network, of which only the costs are known
    seen: list[str] = field(default_factory=list)  # the splits that given weights may have been trained on
    unquantised: bool = False  # whether the quantiser refused the dense network
    settings: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # each variant's, with its label
    swept: list[str] = field(default_factory=list)  # the keys of a sweep

    @property
    def dense(self) -> Entry | None:
        """The first, where a sweep has several."""
        return next((entry for entry in self.entries if entry.is_dense), None)

    def dense_of(self, entry: Entry) -> Entry | None:
        return entry.dense or self.dense

    def by_model(self) -> list["Results"]:
        """The entries that keep a part of the same channel groups, with those groups."""
        kinds: dict[str, Results] = {}
        for entry in (entry for entry in self.entries if entry.kept):
            widths = entry.widths or self.widths
            kinds.setdefault(repr(widths), replace(self, entries=[], widths=widths)).entries.append(entry)
        return [each for each in kinds.values() if each.widths]

    @property
    def metric(self) -> Metric:
        """What variants are judged by, which may be one of those `beside` the objective's own."""
        return next(each for each in self.metrics if each.name == self.rows[0][1]["metric"])

    @property
    def beside(self) -> list[Metric]:
        return [each for each in self.metrics[1:] if self.has(each.key)]

    @property
    def has_levers(self) -> bool:
        """Whether there is a goal, or a network that uses more than width."""
        used = {lever for _, row in self.rows for lever in row["levers"]}
        return bool(used - {"width"}) or any(entry.goal for entry in self.entries)

    def lacking(self, split: str) -> list[str]:
        """The classes of which the split has no example."""
        return self.rows[0][1].get("unvalidated_classes" if split == "val" else "untested_classes", [])

    def has(self, figure: str) -> bool:
        return any(entry.deployed(figure) for entry in self.entries)

    def speedup(self, entry: Entry) -> float | None:
        """The ratio of the mean latencies, which are what the tables and plots show."""
        dense, own = self.dense_of(entry), entry.deployed_mean("latency_ms")
        whole = dense.mean("latency_ms") if dense else None
        return whole / own if whole and own else None


def read_results(run: Path, plan: Plan) -> Results:
    results = Results(run, swept=list(plan.config.get("sweep", ())))
    entries: dict[tuple[str, str | None, str | None, str], Entry] = {}
    dense: dict[str, tuple[Entry, Row]] = {}  # by the folder of its evaluation
    widths: dict[str, dict[str, int]] = defaultdict(dict)  # by model
    for variant in plan.variants:
        if not (run / plan.jobs[variant.jobs[-1]].stamp).exists():
            raise InputError(f"{run / variant.jobs[-1]}: is not finished. Run the workflow to its end first.")
        identity = {name: getattr(variant, name) for name in ("network", "method", "budget", "seed")}
        identity |= {"settings": variant.settings} if results.swept else {}
        own: list[Entry] = []
        evaluation = plan.jobs[variant.jobs[-1]]
        groups = widths[evaluation.origin.get("model", "")]
        rows = rows_of(run, variant)
        if (variant.method, variant.budget) == (INT8, None) and rows[0]["precision"] != INT8:
            results.unquantised = True
            continue
        structure = _structure(run, plan, variant)
        results.metrics = [Metric(**each, task=plan.config.get("task", "")) for each in metrics_of(rows)]
        for measured in rows:
            row = (
                identity | {name: _finite(value) for name, value in measured.items()} | file_of(run, measured)
            )
            row |= _levers(structure, row)
            if "metric" not in row:  # of release 0.1
                name = results.metrics[0].name
                row |= {"metric": name, "score": row.get(name), "val_score": row.get(f"val_{name}")}
            results.rows.append((variant.folder, row))
            if row["member"] is None and len(rows) > 1 and not is_client(rows[1]):
                continue  # it is the full width, which has a line of its own
            key = (variant.method, variant.budget, row["member"])
            new = Entry(*key, aside=variant.aside, widths=groups)
            if is_client(row):
                own.append(own[0].devices.setdefault(row["member"], new))
            else:
                own.append(entries.setdefault((*key, repr(variant.settings)), new))
            own[-1].rows.append(row)
            if own[-1].is_dense:
                dense[evaluation.folder] = own[-1], row
            for name, kept in (row.get("widths") or {}).items():
                own[-1].kept.setdefault(name, []).append(kept)
            if not is_client(row):
                _read_details(run / variant.jobs[-1] / (row["member"] or ""), variant.seed, own[-1], results)
        # A plan of release 0.1 does not say what a network was timed beside.
        last = next(reversed(dense), "")
        reference, whole = dense.get(evaluation.inputs.get("baseline", last), (None, {}))
        for entry in own:
            entry.dense = reference
        for _, row in results.rows[-len(rows) :]:  # as evaluate records it
            ms, own_ms = whole.get("latency_ms"), row.get("latency_ms")
            row["speedup"] = ms / own_ms if ms and own_ms else None
        results.settings.append((variant.label, used_settings(run, plan, variant)))
        for folder in variant.jobs[:-1]:
            stage = plan.jobs[folder].stage
            for metric, curve in _curves(run / folder / EVENTS).items():
                own[0].curves.setdefault((stage, metric), []).append(curve)
            if stage == "search":
                if structure.get("space"):
                    results.space = structure["space"]
                    results.costliest = Entry("costliest", None, None, [structure["costliest"]])
                    own[0].costliest = results.costliest
                    own[0].searches.append(read_search(run / folder, structure, variant.seed))
                for group in structure["groups"]:
                    groups[group["name"]] = group["width"]
                    if not own[0].rows[-1].get("widths"):  # those are final, so they win
                        own[0].kept.setdefault(group["name"], []).append(group["kept"])
    results.entries = list(entries.values())
    results.widths = next(filter(None, widths.values()), {})
    seen = {split for _, row in results.rows for split in row.get("seen_splits", ())}
    results.seen = sorted(seen - {"val"} if plan.config["report"].get("unseen_validation") else seen)
    if plan.config.get("federated"):
        data = read_json(run / evaluation.prepared / "data" / "data.json", 4)
        results.classes = data["classes"]
        results.clients = [
            Client(member_name(index), client["name"], client["counts"], client["labels"])
            for index, client in enumerate(data["clients"])
        ]
    return results


def _read_details(folder: Path, seed: int, entry: Entry, results: Results) -> None:
    """What an evaluation keeps of one network beside its row. Those of earlier releases kept less."""
    entry.evaluations[seed] = folder
    if (folder / CONFUSION).exists():
        content = read_json(folder / CONFUSION, 1)
        cells = (map(int, cell.split()) for cell in content["cells"])
        entry.confusions[seed] = Counter({(true, predicted): count for true, predicted, count in cells})
        results.classes = content["classes"]
    if (folder / PROFILE).exists():
        entry.profiles[seed] = read_json(folder / PROFILE, 1)


def _structure(run: Path, plan: Plan, variant: Variant) -> dict[str, Any]:
    """What the variant's search wrote, if it has one."""
    searches = [folder for folder in variant.jobs if plan.jobs[folder].stage == "search"]
    return read_json(run / searches[0] / "structure.json", 2) if searches else {}


def _levers(structure: dict[str, Any], row: Row) -> Row:
    """Those that the row's network uses. A member, or a search that names none, has only width."""
    kept, groups = row.get("widths") or {}, structure.get("groups", ())
    narrowed = ["width"] * any(kept.get(group["name"], group["kept"]) < group["width"] for group in groups)
    used = [name for name in (narrowed if kept else structure.get("levers", narrowed)) if name != INT8]
    blocks = structure.get("blocks") or {"total": 0, "removed": []}
    return {
        "levers": used + [INT8] * (row["precision"] == INT8),
        "blocks": blocks["total"] or None,
        "blocks_kept": blocks["total"] - len(blocks["removed"]) if blocks["total"] else None,
        "input_size": structure.get("input_size"),
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _curves(path: Path) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(dict)
    for event in read_events(path) if path.exists() else []:
        if event["event"] == "metrics":
            for name, value in event["values"].items():
                curves[name][event["step"]] = value
    return curves
