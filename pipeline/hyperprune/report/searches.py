"""What an architecture search left: the network that it found, and how it got there."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hyperprune.files import read_json

Node = list[tuple[str, int]]  # its edges, each an operation and the node that it reads


@dataclass(frozen=True)
class Search:
    """One seed of one variant. A random or given network has no history."""

    seed: int
    space: str
    genotype: dict[str, Any]
    cost: dict[str, float]  # "macs", "params", and under such a budget "latency"
    edges: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    weights: list[list[list[float]]] = field(default_factory=list)  # by step, edge and option
    candidates: list[dict[str, Any]] = field(default_factory=list)  # in the order scored
    ceiling: dict[str, Any] | None = None
    ranking: dict[str, Any] | None = None  # Kendall's "tau", by what is compared, on some "paths"

    @property
    def text(self) -> str:
        return json.dumps(self.genotype)

    @property
    def cells(self) -> dict[str, list[Node]]:
        """The nodes that compute something, by the cell's name. A path has no cells."""
        if self.space == "darts":
            names = {"normal": "Normal cell", "reduce": "Reduction cell"}
            return {
                name: [[(operation, source) for operation, source in node] for node in self.genotype[key]]
                for key, name in names.items()
            }
        if self.space == "nb201":
            groups = [group.strip("|").split("|") for group in self.genotype["cell"].split("+")]
            nodes = [[edge.split("~") for edge in group] for group in groups]
            return {"Cell": [[(operation, int(source)) for operation, source in node] for node in nodes]}
        return {}

    @property
    def layers(self) -> dict[str, str]:
        """A path's operations, by their places."""
        numbered = {f"layer {i}": name for i, name in enumerate(self.genotype.get("layers", ()))}
        return self.genotype.get("choices", numbered)

    @property
    def operations(self) -> set[str]:
        """Those that the network uses, and those that the search weighed."""
        used = (operation for nodes in self.cells.values() for node in nodes for operation, _ in node)
        return {*used, *self.layers.values(), *self.options}


def read_search(folder: Path, structure: dict[str, Any], seed: int) -> Search:
    """`structure` is the content of the folder's `structure.json`."""
    history = read_json(path, 1) if (path := folder / "history.json").exists() else {}
    parts = ("edges", "options", "steps", "weights", "candidates", "ceiling", "ranking")
    cost: dict[str, float] = {
        figure: structure[figure] for figure in ("macs", "params", "latency") if figure in structure
    }
    known = {name: history[name] for name in parts if history.get(name)}
    return Search(seed, structure["space"], structure["genotype"], cost, **known)


def by_network(searches: Iterable[Search]) -> list[list[Search]]:
    """Seeds that ended at the same network, together."""
    groups: dict[str, list[Search]] = {}
    for search in searches:
        groups.setdefault(json.dumps(search.genotype, sort_keys=True), []).append(search)
    return list(groups.values())


def seeds_of(searches: list[Search]) -> str:
    return f"seed{'s' * (len(searches) > 1)} {', '.join(str(search.seed) for search in searches)}"
