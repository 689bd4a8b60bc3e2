"""From a score for each unit to a structure that sits just under its budget."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import torch
from torch import Tensor

from hyperprune.structure import Group, Structure

Price = Callable[[Tensor], Tensor]  # kept units [..., groups] → cost [...]; differentiable, never falling
SURE = 1e6  # beyond any method's scores
FILL = 0.97  # below this share of the budget, default alignment gives way
_NARROW = 16  # up to this width, ONNX Runtime gains little from alignment


class Constraint(Protocol):
    """A narrower choice of structures than any count for each group."""

    def floor(self, align: int | None) -> list[int]: ...

    def choose(self, ranking: "Ranking", target: "Target") -> Structure: ...


@dataclass(frozen=True)
class Target:
    price: Price
    ceiling: float
    dense: float
    align: int | None = None  # widths stay multiples of this; None chooses for each group
    constraint: Constraint | None = None

    def floor(self, groups: Sequence[Group]) -> list[int]:
        return self.constraint.floor(self.align) if self.constraint else floor_of(groups, self.align)

    def of(self, counts: Sequence[int]) -> float:
        return float(self.price(torch.tensor(counts, dtype=torch.float64)))


@dataclass(frozen=True)
class Ranking:
    """What a method thinks of each group's units. Those that score `threshold` or more are wanted."""

    scores: list[Tensor]
    threshold: float = -math.inf
    devices: Sequence["Ranking"] = ()  # where each client has a view of its own
    generator: Mapping[str, Tensor] | None = None  # the state of what gave these scores

    def wanted(self, groups: Sequence[Group]) -> list[int]:
        pairs = zip(groups, self.scores, strict=True)
        return [max(int(not group.branch), int((scores >= self.threshold).sum())) for group, scores in pairs]


def counts_of(groups: Sequence[Group], structure: Structure) -> list[int]:
    return [len(structure.kept[group.name]) for group in groups]


def present(groups: Sequence[Group], structure: Structure) -> list[Group]:
    """Those that did not go with a branch around them."""
    return [group for group in groups if all(structure.kept[name] for name in group.inside)]


def widths_for(group: Group, align: int | None) -> list[int]:
    """The numbers of units that a group may keep, rising.

    Convolution kernels work on blocks of 8 or 16 channels, and ONNX Runtime leaves its fast path for widths
    that 4 does not divide. By default, wider groups can afford the larger blocks, and narrow widths are free.
    """
    if group.branch:
        return [0, 1]
    block = align or next(step for least, step in ((128, 16), (64, 8), (0, 4)) if group.width >= least)
    stride = group.stride(block)
    free = 0 if align else _NARROW * group.units // group.width
    return [n for n in range(1, group.units + 1) if n <= free or n % stride == 0 or n == group.units]


def floor_of(groups: Sequence[Group], align: int | None) -> list[int]:
    """The fewest units that each group can keep."""
    return [widths_for(group, align or 1)[0] for group in groups]


def choose(
    groups: Sequence[Group], ranking: Ranking, target: Target, within: Structure | None = None
) -> Structure:
    """Keep the wanted units, drop the worst while over budget, then restore the best that fit.

    A group of channels keeps its best. Ties go to the lower index. The target must be within reach.
    """
    if target.constraint:
        return target.constraint.choose(ranking, target)
    if within is not None:
        offered = {group.name: within.kept[group.name] for group in groups}
        scores = [each[list(units)] for each, units in zip(ranking.scores, offered.values(), strict=True)]
        chosen = choose(groups, Ranking(scores, ranking.threshold), target).kept
        return Structure({name: [units[i] for i in chosen[name]] for name, units in offered.items()})
    ranked = [scores.detach().cpu().double().sort(descending=True, stable=True) for scores in ranking.scores]
    values = [each.values for each in ranked]

    def ladders(align: int | None) -> list[list[int]]:
        """Inside another structure, a group has only the units that are scored."""
        pairs = zip(groups, map(len, values), strict=True)
        return [sorted({min(width, most) for width in widths_for(group, align)}) for group, most in pairs]

    allowed = ladders(target.align)
    if target.of([widths[0] for widths in allowed]) > target.ceiling:
        allowed = ladders(1)
    blocks = _blocks(values, allowed)

    def top(number: int) -> list[int]:
        counts = [widths[0] for widths in allowed]
        for _, group, _, end in blocks[:number]:
            counts[group] = end
        return counts

    wanted = sum(-negated >= ranking.threshold for negated, *_ in blocks)
    fitting = bisect_left(range(1, wanted + 1), True, key=lambda n: target.of(top(n)) > target.ceiling)
    counts = _restore(groups, top(fitting), blocks, target, target.ceiling)
    if target.align is None:
        singles = _blocks(values, ladders(1))
        counts = _restore(groups, counts, singles, target, FILL * target.ceiling)
    kept = zip(groups, ranked, counts, strict=True)
    return Structure({group.name: each.indices[:count].tolist() for group, each, count in kept})


_Block = tuple[float, int, int, int]  # minus the mean score, the group, and the range of ranks


def _blocks(values: list[Tensor], allowed: list[list[int]]) -> list[_Block]:
    """The steps from each allowed width to the next, best first."""
    blocks = []
    for group, (scores, widths) in enumerate(zip(values, allowed, strict=True)):
        listed, ceiling = scores.tolist(), math.inf
        for start, end in pairwise(widths):
            # Rounding must not put a block before a better one.
            ceiling = min(ceiling, sum(listed[start:end]) / (end - start))
            blocks.append((-ceiling, group, start, end))
    return sorted(blocks)


def _restore(
    groups: Sequence[Group], counts: list[int], blocks: list[_Block], target: Target, enough: float
) -> list[int]:
    """Add each block that follows on from its group's kept ones and fits, until the cost is `enough`."""
    cost, place = target.of(counts), {group.name: i for i, group in enumerate(groups)}
    for _, group, start, end in blocks:
        # Inside a removed branch, all would come back for nothing, and make the branch too dear to follow.
        if cost < enough and counts[group] == start and all(counts[place[b]] for b in groups[group].inside):
            grown = [*counts[:group], end, *counts[group + 1 :]]
            if (price := target.of(grown)) <= target.ceiling:
                if groups[group].branch:  # what was passed over inside it now has its turn
                    return _restore(groups, grown, blocks, target, enough)
                counts, cost = grown, price
    return counts
