"""Spaces of operations, as plain combinatorics: their edges, their slots, and their genotypes.

DARTS: Liu, Simonyan and Yang, ICLR 2019. NAS-Bench-201: Dong and Yang, ICLR 2020. NAS-Bench-Macro: Su et al.,
CVPR 2021.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from hyperprune.config.model import SpaceConfig
from hyperprune.errors import InputError, suggest

Choice = tuple[int, ...]  # an option for each slot: what a sampler draws
Route = tuple[int, ...]  # an operation for each edge: what a network runs
Genotype = dict[str, Any]  # what people read and write
NONE, SKIP = "none", "skip_connect"
BLOCK = re.compile(r"mb([1-9]\d?)_k([13579])")


class Space(ABC):
    """By default each edge is a slot."""

    edges: list[str]
    operations: tuple[str, ...]

    @property
    def slots(self) -> list[int]:
        """The number of options of each."""
        return [len(self.offered(edge)) for edge in range(len(self.edges))]

    def offered(self, edge: int) -> Sequence[int]:
        """The operations that it may have."""
        return range(len(self.operations))

    def route(self, choice: Choice) -> Route:
        return choice

    def valid(self, choice: Choice) -> bool:
        return True

    def derive(self, weights: Sequence[Sequence[float]]) -> Choice:
        """The choice that these softmax weights, edges × operations, stand for."""
        return tuple(max(range(len(row)), key=row.__getitem__) for row in weights)

    def weighed(self, choice: Choice) -> list[tuple[int, int]]:
        """The edges and operations that make up a choice's probability."""
        return list(enumerate(self.route(choice)))

    def neighbours(self, choice: Choice) -> Iterator[Choice]:
        """The valid choices that differ in one slot."""
        for slot, count in enumerate(self.slots):
            others = ((*choice[:slot], option, *choice[slot + 1 :]) for option in range(count))
            yield from (other for other in others if other != choice and self.valid(other))

    def plainest(self) -> Choice:
        """A valid choice with few weights."""
        return (0,) * len(self.slots)

    def skips(self, choice: Choice) -> int:
        return sum(self.operations[operation].startswith("skip") for operation in self.route(choice))

    def _operation(self, name: Any, place: str, known: Sequence[str]) -> int:
        if name not in known:
            raise InputError(f"{place}: {name!r} is not an operation here. {suggest(str(name), known)}")
        return known.index(name)

    @abstractmethod
    def genotype(self, choice: Choice) -> Genotype: ...

    @abstractmethod
    def parse(self, genotype: Any) -> Choice:
        """Raises InputError, with the place and the fix."""


class DartsCells(Space):
    """A node has three slots: its pair of inputs, and an operation on each."""

    CELLS, NODES = ("normal", "reduce"), (2, 3, 4, 5)
    operations = (
        *(NONE, "max_pool_3x3", "avg_pool_3x3", SKIP),
        *("sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"),
    )

    def __init__(self, config: SpaceConfig) -> None:
        self.edges = []
        self._nodes = []  # each one's first edge, and its possible pairs of inputs
        for cell in self.CELLS:
            for node in self.NODES:
                self._nodes.append((len(self.edges), list(combinations(range(node), 2))))
                self.edges += [f"{cell} {source}→{node}" for source in range(node)]

    @property
    def slots(self) -> list[int]:
        return [count for _, pairs in self._nodes for count in (len(pairs), *[len(self.operations) - 1] * 2)]

    def weighed(self, choice: Choice) -> list[tuple[int, int]]:
        return [
            (first + source, 1 + choice[3 * i + 1 + side])
            for i, (first, pairs) in enumerate(self._nodes)
            for side, source in enumerate(pairs[choice[3 * i]])
        ]

    def route(self, choice: Choice) -> Route:
        kept = dict(self.weighed(choice))
        return tuple(kept.get(edge, 0) for edge in range(len(self.edges)))

    def derive(self, weights: Sequence[Sequence[float]]) -> Choice:
        """Each node keeps the two edges whose best operation, `none` aside, weighs most."""
        rest = [row[1:] for row in weights]
        best, choice = super().derive(rest), []
        for first, pairs in self._nodes:
            pair = max(pairs, key=lambda pair: sum(max(rest[first + source]) for source in pair))
            choice += [pairs.index(pair), *(best[first + source] for source in pair)]
        return tuple(choice)

    def genotype(self, choice: Choice) -> Genotype:
        kept = [(self.operations[operation], edge) for edge, operation in self.weighed(choice)]
        nodes = [
            [[name, edge - first] for name, edge in kept[2 * i : 2 * i + 2]]
            for i, (first, _) in enumerate(self._nodes)
        ]
        return {"normal": nodes[:4], "reduce": nodes[4:]}

    def parse(self, genotype: Any) -> Choice:
        genotype = PUBLISHED.get(genotype, genotype) if isinstance(genotype, str) else genotype
        if not isinstance(genotype, dict) or not set(self.CELLS) <= genotype.keys():
            raise InputError(
                f"needs a `normal` and a `reduce` cell. Give both, or one of: {', '.join(PUBLISHED)}."
            )
        choice: list[int] = []
        for cell in self.CELLS:
            if [*map(str, _listed(genotype.get(f"{cell}_concat", self.NODES)))] != [*map(str, self.NODES)]:
                raise InputError(f"{cell}_concat: every cell concatenates nodes 2 to 5. Remove the key.")
            nodes = _listed(genotype[cell])
            if len(nodes) == 8:  # as the paper's code lists them
                nodes = [nodes[i : i + 2] for i in range(0, 8, 2)]
            if len(nodes) != len(self.NODES):
                raise InputError(
                    f"{cell}: has {len(nodes)} nodes. Give 4, each as two [operation, input] pairs."
                )
            for node, inputs in zip(self.NODES, nodes, strict=True):
                choice += self._node(f"{cell}, node {node}", node, inputs)
        return tuple(choice)

    def _node(self, place: str, node: int, inputs: Any) -> list[int]:
        pairs = [_listed(pair) for pair in _listed(inputs)]
        if [len(pair) for pair in pairs] != [2, 2]:
            raise InputError(
                f'{place}: is malformed. Write it like [["sep_conv_3x3", 0], ["skip_connect", 1]].'
            )
        kept = {str(source): self._operation(name, place, self.operations[1:]) for name, source in pairs}
        if len(kept) < 2 or not kept.keys() <= set(map(str, range(node))):
            given = " and ".join(str(source) for _, source in pairs)
            raise InputError(f"{place}: has inputs {given}. Give two different ones, from 0 to {node - 1}.")
        low, high = sorted(map(int, kept))
        return [list(combinations(range(node), 2)).index((low, high)), kept[str(low)], kept[str(high)]]


class Bench201Cell(Space):
    LINKS = ((0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3))
    operations = (NONE, SKIP, "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")

    def __init__(self, config: SpaceConfig) -> None:
        self.edges = [f"{source}→{node}" for source, node in self.LINKS]

    def valid(self, choice: Choice) -> bool:
        reached = {0}
        for (source, node), operation in zip(self.LINKS, choice, strict=True):
            if operation and source in reached:
                reached.add(node)
        return 3 in reached

    def plainest(self) -> Choice:
        return (1,) * len(self.LINKS)

    def genotype(self, choice: Choice) -> Genotype:
        named = [
            f"{self.operations[op]}~{source}" for (source, _), op in zip(self.LINKS, choice, strict=True)
        ]
        return {"cell": "|{}|+|{}|{}|+|{}|{}|{}|".format(*named)}

    def parse(self, genotype: Any) -> Choice:
        text = genotype.get("cell") if isinstance(genotype, dict) else genotype
        form = "|OP~0|+|OP~0|OP~1|+|OP~0|OP~1|OP~2|"
        if not (found := re.fullmatch(re.escape(form).replace("OP", r"(\w+)"), "".join(str(text).split()))):
            raise InputError(f"is not a cell. Write it like {form}.")
        names = zip(found.groups(), self.edges, strict=True)
        choice = tuple(self._operation(name, f"edge {edge}", self.operations) for name, edge in names)
        if not self.valid(choice):
            raise InputError("has no path from the cell's input to its output. Replace a `none`.")
        return choice


class MobilePath(Space):
    def __init__(self, config: SpaceConfig) -> None:
        self.edges = [f"layer {layer}" for layer in range(sum(config.stage_depths))]
        self.operations = tuple(config.blocks)

    def genotype(self, choice: Choice) -> Genotype:
        return {"layers": [self.operations[operation] for operation in choice]}

    def parse(self, genotype: Any) -> Choice:
        layers = genotype.get("layers") if isinstance(genotype, dict) else genotype
        if isinstance(layers, str):  # NAS-Bench-Macro numbers its blocks
            numbered = {str(i): name for i, name in enumerate(self.operations)}
            layers = [numbered.get(digit, digit) for digit in layers.strip()]
        if len(layers := _listed(layers)) != len(self.edges):
            raise InputError(f"has {len(layers)} `layers`. Give a block for each of the {len(self.edges)}.")
        return tuple(
            self._operation(name, edge, self.operations)
            for name, edge in zip(layers, self.edges, strict=True)
        )


class OwnSpace(Space):
    """The `choices` of the user's supernet: the names of each one's options, by its path."""

    def __init__(self, choices: Mapping[str, Sequence[str]]) -> None:
        self.choices, self.edges = choices, list(choices)
        self.operations = tuple(dict.fromkeys(name for names in choices.values() for name in names))
        self._offered = [[*map(self.operations.index, names)] for names in choices.values()]

    def offered(self, edge: int) -> Sequence[int]:
        return self._offered[edge]

    def route(self, choice: Choice) -> Route:
        return tuple(own[option] for own, option in zip(self._offered, choice, strict=True))

    def derive(self, weights: Sequence[Sequence[float]]) -> Choice:
        return super().derive(
            [[row[i] for i in own] for row, own in zip(weights, self._offered, strict=True)]
        )

    def names(self, choice: Choice) -> dict[str, str]:
        return {path: self.choices[path][option] for path, option in zip(self.edges, choice, strict=True)}

    def genotype(self, choice: Choice) -> Genotype:
        return {"choices": self.names(choice)}

    def parse(self, genotype: Any) -> Choice:
        if isinstance(genotype, dict) and isinstance(genotype.get("choices"), dict):
            genotype = genotype["choices"]
        if not isinstance(genotype, dict):
            raise InputError(f"is no mapping. Write it like {json.dumps(self.names(self.plainest()))}.")
        names = {str(path): str(name) for path, name in genotype.items()}
        if unknown := [path for path in names if path not in self.choices]:
            raise InputError(f"{unknown[0]!r} is not the path of a Choice. {suggest(unknown[0], self.edges)}")
        if missing := [path for path in self.edges if path not in names]:
            raise InputError(f"lacks {missing[0]}. Give it one of: {', '.join(self.choices[missing[0]])}.")
        return tuple(self._operation(names[path], path, self.choices[path]) for path in self.edges)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


SPACES: dict[str, type[DartsCells | Bench201Cell | MobilePath]] = {
    "darts": DartsCells,
    "nb201": Bench201Cell,
    "mobile": MobilePath,
}
_SEP, _POOL = "sep_conv_3x3", "max_pool_3x3"
PUBLISHED = {
    "darts_v2": {
        "normal": [
            [[_SEP, 0], [_SEP, 1]],
            [[_SEP, 0], [_SEP, 1]],
            [[_SEP, 1], [SKIP, 0]],
            [[SKIP, 0], ["dil_conv_3x3", 2]],
        ],
        "reduce": [
            [[_POOL, 0], [_POOL, 1]],
            [[SKIP, 2], [_POOL, 1]],
            [[_POOL, 0], [SKIP, 2]],
            [[SKIP, 2], [_POOL, 1]],
        ],
    }
}
