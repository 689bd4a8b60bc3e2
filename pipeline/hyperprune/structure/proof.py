"""Finding a reading of the graphs that survives trial cuts.

A graph cannot show whether a size was computed or written out. So all groups are cut at once, and the first
operation that goes wrong gets another reading or has its channels pinned. Each correction applies to every
repeat of the block, so the number of trials does not grow with depth.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
from torch import nn

from hyperprune.errors import InputError
from hyperprune.structure.analysis import analyse, sizing_tensors
from hyperprune.structure.flow import Flow, Pin, Reading
from hyperprune.structure.graph import Graph, Node
from hyperprune.structure.grouping import Group
from hyperprune.structure.layout import Layout
from hyperprune.structure.trial import Failure, Pass, try_cut

MOST_ALTERNATIVES = 12  # readings tried at one failure
MOST_SOURCES = 4  # tensors tried as the one that a size is taken from
FEW_UNITS = 8  # groups this small keep equally many by chance too often
COARSE = 4  # with fewer units than this, a layer in groups is tried the other way
# Two random cuts, one in each mode; one unit of every group; and one unit off alternate small groups.
TRIALS = ("uneven", "uneven again", "smallest", "every other")


@dataclass
class Candidate:
    reading: Reading
    flow: Flow
    layout: Layout


class Prover:
    def __init__(self, model: nn.Module, calls: Sequence[Sequence[Pass]], excluded: Collection[str]) -> None:
        """For each way of calling the model, its evaluation pass and any training pass."""
        self.model, self.excluded = model, excluded
        self.passes = [each for passes in calls for each in passes]
        self.trials = [
            (kind, passes[-1 if kind in ("uneven again", "smallest") else 0])
            for passes in calls
            for kind in TRIALS
        ]

    def prove(self) -> Candidate:
        """Correct the reading until it passes all trials in a row."""
        candidate = self.first_reading()
        tried: set[tuple[str, str]] = set()
        trial = passed = 0
        while passed < len(self.trials):
            if failure := self.attempt(candidate, trial):
                better = self.reread(candidate, trial, failure, tried)
                candidate = better or self.pin(candidate, trial, failure)
                passed = 0
            else:
                trial, passed = (trial + 1) % len(self.trials), passed + 1
        return candidate

    def all_whole(self) -> Candidate:
        candidate = self.first_reading()
        candidate.flow.pins.insert(0, (np.arange(candidate.flow.count), "width is not pruned"))
        return replace(candidate, layout=Layout(candidate.flow))

    def first_reading(self) -> Candidate:
        """The likeliest choices, except those that the graph itself shows to lead nowhere."""
        candidate = self.read(Reading())
        for option in (1, 2):
            if candidate.flow.regrets:
                choices = {**candidate.reading.choices, **dict.fromkeys(candidate.flow.regrets, option)}
                candidate = self.read(Reading(choices))
        for norms in (True, False):  # groups that meet other ties can leave few units, or one
            grouping = candidate.layout.grouping
            coarse = [
                node.place
                for node, ids in candidate.flow.grouped.items()
                if (node.op == "group_norm") == norms and grouping.units_on(ids) < COARSE
            ]
            if coarse:
                other = self.read(Reading({**candidate.reading.choices, **dict.fromkeys(coarse, 1)}))
                candidate = max(candidate, other, key=lambda each: each.layout.grouping.units)
        return candidate

    def read(self, reading: Reading) -> Candidate:
        flow = analyse(self.model, [each.graph for each in self.passes], self.excluded, reading)
        return Candidate(reading, flow, Layout(flow))

    def pass_of(self, trial: int) -> Pass:
        return self.trials[trial][1]

    def attempt(
        self, candidate: Candidate, trial: int, only: Collection[int] | None = None
    ) -> Failure | None:
        groups = candidate.layout.grouping.groups
        counts = _counts(groups, self.trials[trial][0])
        if only is None and counts == [group.units for group in groups]:
            return None
        kept = [
            range(counts[i] if only is None or i in only else group.units) for i, group in enumerate(groups)
        ]
        return try_cut(
            self.model, self.pass_of(trial), candidate.flow, candidate.layout, candidate.layout.mask(kept)
        )

    def reread(
        self, candidate: Candidate, trial: int, failure: Failure, tried: set[tuple[str, str]]
    ) -> Candidate | None:
        """Another reading of the failing block that gets further, if there is one."""
        graph = self.pass_of(trial).graph
        place = (node := graph.nodes[failure.index]).place
        likely = islice(self.alternatives(candidate, trial, failure), MOST_ALTERNATIVES)
        for key, reading in chain(likely, self.last_resorts(candidate.reading, graph, node)):
            if (key, place) in tried:  # once only, so that two corrections cannot undo each other for ever
                continue
            tried.add((key, place))
            other = self.read(reading)
            later = self.attempt(other, trial)
            if later is None or later.index > failure.index:
                return other
        return None

    def alternatives(
        self, candidate: Candidate, trial: int, failure: Failure
    ) -> Iterator[tuple[str, Reading]]:
        reading, graph = candidate.reading, self.pass_of(trial).graph
        node = graph.nodes[failure.index]
        offers = candidate.flow.offers.get(node.scope.kind, {})
        changes = {
            key: [
                (f"{key}={option}", replace(reading, choices={**reading.choices, key: option}))
                for option in range(count)
                if option != reading.choices.get(key, 0)
            ]
            for key, count in offers.items()
        }
        for key in offers:  # attributes first: another axis may get further only by leaving the block whole
            if key.startswith(f"{node.scope.kind}."):
                yield from changes[key]
        yield from self.bindings(reading, graph, node)[:1]
        for earlier in node.scope.nodes[node.scope.nodes.index(node) :: -1]:
            yield from changes.get(earlier.place, [])

    def last_resorts(self, reading: Reading, graph: Graph, node: Node) -> Iterator[tuple[str, Reading]]:
        """These tie groups together, which is still better than leaving one whole."""
        yield from self.bindings(reading, graph, node)[1:]
        shapes = [value.shape for value in node.inputs if value.live]
        if node.place not in reading.compared and len(set(shapes)) < len(shapes):
            yield "compared", replace(reading, compared=reading.compared | {node.place})

    def bindings(self, reading: Reading, graph: Graph, node: Node) -> list[tuple[str, Reading]]:
        sized = node.place not in reading.bound and {"size", "shape", "sizes"} & node.args.keys()
        return [
            (f"bound={source}", replace(reading, bound={**reading.bound, node.place: source}))
            for source in range(len(sizing_tensors(graph, node)[:MOST_SOURCES]) if sized else 0)
        ]

    def pin(self, candidate: Candidate, trial: int, failure: Failure) -> Candidate:
        """Pin the nearest group that is needed for the failure, found by doubling and then halving."""
        suspects = self.suspects(candidate, trial, failure)
        node = self.pass_of(trial).graph.nodes[failure.index]

        def fails(count: int) -> bool:
            found = self.attempt(candidate, trial, list(suspects)[:count])
            return found is not None and found.index <= failure.index

        low, high = 0, 1
        while high < len(suspects) and not fails(high):
            low, high = high, min(2 * high, len(suspects))
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fails(middle) else (middle, high)
        if not suspects or (high == 1 and fails(0)):
            raise InputError(
                f"The model cannot be traced: {node.title} does not run the same way twice, or depends on "
                f"a later layer's width ({failure.problem}). Make its forward pass repeatable."
            )
        pin, pins = list(suspects.values())[high - 1], candidate.reading.pins
        if self.trials[trial][0] == "smallest" and replace(pin, pairs=True) not in pins:
            pin = replace(pin, pairs=True)
        choices = dict(candidate.reading.choices)
        if node.op == "slice":  # with literal bounds, so the channels beyond need not stay in proportion
            choices |= {other.place: 1 for other in node.scope.nodes if other.op == "slice"}
        return self.read(replace(candidate.reading, choices=choices, pins=(*pins, pin)))

    def suspects(self, candidate: Candidate, trial: int, failure: Failure) -> dict[int, Pin]:
        """The groups, from the failure backwards and then forwards, each with a pin that would hold it."""
        nodes, found = self.pass_of(trial).graph.nodes, dict[int, Pin]()
        place = nodes[failure.index].place
        for index in [*range(failure.index, -1, -1), *range(failure.index + 1, len(nodes))]:
            node = nodes[index]
            for tensor, value in enumerate(node.outputs + node.inputs):
                for axis, ids in enumerate(candidate.flow[value]):
                    pin = Pin(place, failure.index - index, node.op, tensor, axis, failure.problem)
                    for group in candidate.layout.grouping.groups_on(ids):
                        found.setdefault(group, pin)
        return found


def _counts(groups: Sequence[Group], trial: str) -> list[int]:
    """How many units each group keeps in a trial. Neighbours of one size keep different numbers."""
    if trial == "smallest":
        return [1] * len(groups)
    if trial == "every other":
        few = [i for i, group in enumerate(groups) if group.units <= FEW_UNITS]
        chosen = few[::2] if len(few) > 1 else []
        return [group.units - (i in chosen) for i, group in enumerate(groups)]
    generator = np.random.default_rng(TRIALS.index(trial))
    orders = {
        units: generator.permutation(max(units * 2 // 3, 1)) + 1
        for units in sorted({g.units for g in groups})
    }
    seen, counts = Counter[int](), []
    for group in groups:
        order = orders[group.units]
        counts.append(int(order[seen[group.units] % len(order)]))
        seen[group.units] += 1
    return counts
