"""Value checks, such as `if mask.all()`, and the courses that a forward pass takes after them.

A recording shows one answer to each check. The others are forced in further recordings, so that a cut is
proved for every course. Where widths could decide the answer, all courses that run must give the same result.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from torch import nn

from hyperprune.structure.graph import Answer, Check, Graph, Site
from hyperprune.structure.recording import DependsOnData
from hyperprune.structure.trial import Pass, run
from hyperprune.structure.wiring import Wiring

MOST_RUNS = 64
_FAR = 1e6  # beyond the thresholds that inputs are compared with


@dataclass
class Courses:
    others: list[Pass] = field(default_factory=list)  # those that a cut has to be proved for as well
    decisive: dict[Site, Check] = field(default_factory=dict)  # checks whose answer changes the result


def explore(model: nn.Module, first: Pass) -> Courses:
    """Raises `DependsOnData` if there is a course that no cut can be proved for."""
    courses, names = Courses(), dict[Hashable, int]()

    def result(graph: Graph) -> list[int]:
        return Wiring(graph).expressions(names, {})[: len(graph.outputs)]

    waiting, runs, settled = [first] if first.graph.checks else [], 0, set[Site]()
    known = [result(each.graph) for each in waiting]
    for parent in waiting:
        expected = result(parent.graph)
        for site, check, answer in _turns(parent, settled):
            if (runs := runs + 1) > MOST_RUNS:
                raise DependsOnData(f"{check.title}, one of too many such checks to follow every course")
            answers = {**parent.answers, site: answer}
            other = Pass(
                first.inputs, first.training, run(model, first.inputs, first.training, answers), answers
            )
            if not check.yes_or_no:
                settled.add(site)
            if not _stands(other.graph, check):
                settled.add(site)
                continue
            if (found := result(other.graph)) != expected:
                if check.learnt:
                    raise DependsOnData(f"{check.title}, so its course depends on the data")
                if other.graph.dependence:
                    raise DependsOnData(other.graph.dependence)
                courses.decisive[site] = check
            if not other.graph.dependence and (check.yes_or_no or _steps(other) != _steps(parent)):
                waiting.append(other)
                if found not in known:
                    known.append(found)
                    courses.others.append(other)
    return courses


def _turns(parent: Pass, settled: set[Site]) -> Iterator[tuple[Site, Check, Answer]]:
    """Other answers to the checks after the last that was forced, so that each combination comes once."""
    sites = list(parent.graph.checks)
    start = max((i + 1 for i, site in enumerate(sites) if site in parent.answers), default=0)
    for site in sites[start:]:
        check = parent.graph.checks[site]
        for answer in () if site in settled else _other_answers(check.answer):
            yield site, check, answer


def _other_answers(answer: Answer | None) -> list[Answer]:
    """A number may be compared with anything, so the likeliest thresholds are crossed."""
    if isinstance(answer, bool):
        return [not answer]
    if isinstance(answer, int):
        return sorted({0, answer - 1, answer + 1, 2 * answer} - {answer})
    return [] if answer is None else sorted({-_FAR, 0.0, _FAR} - {answer})


def _stands(graph: Graph, check: Check) -> bool:
    """Whether real data can get through. Code that raises an error was only an assertion."""
    if not check.yes_or_no:  # the number may be a size, and need not suit the data
        return graph.error is None and all(all(x.shape) for node in graph.nodes for x in node.outputs)
    if graph.operation_failed and graph.dependence:
        raise DependsOnData(graph.dependence)
    return graph.error is None


def _steps(each: Pass) -> list[tuple[str, list[str | None]]]:
    """Its operations and their weights, whatever the sizes. A slice of everything leaves no node."""
    return [(x.op, [value.name for value in x.inputs]) for x in each.graph.nodes if x.op != "slice"]


def require_all_layers(model: nn.Module, graphs: list[Graph]) -> None:
    """Not every answer to a number can be tried, so a layer that never ran might run on another."""
    numbers = [check for graph in graphs for check in graph.checks.values() if not check.yes_or_no]
    used = {value.name for graph in graphs for node in graph.nodes for value in node.inputs}
    if numbers and (unused := [name for name, _ in model.named_parameters() if name not in used]):
        raise DependsOnData(f"{numbers[0].title}, and other values might make it use {unused[0]}")
