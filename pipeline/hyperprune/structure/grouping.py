"""From tied ids to units, and from units to groups.

A unit is a set of tied ids, and the smallest thing that can be removed. Units that occur equally often on
every axis are interchangeable, and make a group.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hyperprune.structure.flow import Flow
from hyperprune.structure.ties import FIXED, Ids


@dataclass(frozen=True)
class Group:
    """Channels that several layers share, and that can be removed a unit at a time; or a residual branch."""

    name: str  # the layer that makes them
    width: int  # channels
    units: int  # fewer than the channels where those are tied, as within a head
    branch: bool = False  # it has one unit, and may keep none
    inside: tuple[str, ...] = ()  # the branches that take it with them

    def stride(self, align: int) -> int:
        """How many units go together, so that the width stays a multiple of `align`."""
        return 1 if self.branch else align // math.gcd(align, self.width // self.units)


class Whole(NamedTuple):
    """Channels that are never removed."""

    name: str
    width: int
    reason: str


class Grouping:
    """The groups, and each id's slot in the vector of all their units. Ids that stay have the last slot."""

    def __init__(self, flow: Flow) -> None:
        root = flow.roots()
        reasons = ["they are paired with a fixed size", *(reason for _, reason in flow.pins)]
        pinned = np.full(flow.count, -1)
        pinned[FIXED] = 0
        for index, (ids, _) in reversed(list(enumerate(flow.pins, 1))):
            pinned[root[ids]] = index
        families = _families(flow, root, pinned >= 0)
        paired = {unit for ids in flow.paired for unit in root[ids].tolist()}

        self.groups: list[Group] = []
        whole = Counter[tuple[str, str]]()
        slots = np.full(flow.count, -1)
        self.units = 0
        taken = Counter[str]()
        for name, roots in families:
            members = roots[np.sort(np.unique(roots, return_index=True)[1])]
            count = len(members)
            if members[0] in paired:  # in twos, or the next smallest bundle that divides them evenly
                count //= next((size for size in range(2, count) if count % size == 0), count)
            if pinned[members[0]] >= 0:
                whole[name, reasons[pinned[members[0]]]] += len(roots)
            elif count == 1:
                whole[name, "splits, groups or reshapes tie them all together"] += len(roots)
            else:
                taken[name] += 1
                suffix = f"#{taken[name]}" if taken[name] > 1 else ""
                self.groups.append(Group(name + suffix, len(roots), count))
                slots[members] = self.units + np.arange(len(members)) * count // len(members)
                self.units += count
        self.whole = [Whole(name, width, reason) for (name, reason), width in whole.items()]
        slots[slots < 0] = self.units
        self.slots: Ids = slots[root]
        sizes = [group.units for group in self.groups]
        self.group_of_slot: Ids = np.repeat(np.arange(len(sizes) + 1), [*sizes, 1])

    def cuttable(self, ids: Ids | None) -> Ids | None:
        """The slots of `ids`, or None if all of them stay."""
        if ids is None:
            return None
        slots = self.slots[ids]
        return slots if (slots < self.units).any() else None

    def units_on(self, ids: Ids) -> int:
        return len(np.unique(self.slots[ids]))

    def groups_on(self, ids: Ids | None) -> list[int]:
        slots = self.cuttable(ids)
        return [] if slots is None else np.unique(self.group_of_slot[slots[slots < self.units]]).tolist()


def _families(flow: Flow, root: Ids, pinned: np.ndarray) -> list[tuple[str, Ids]]:
    """For each set of interchangeable units: a layer that makes them, and its channels' units."""
    axes = {
        id(ids): ids
        for held in (*flow.tensors.values(), *flow.axes.values())
        for ids in held
        if ids is not None
    }
    axes |= {id(ids): ids for counts in flow.counts.values() for ids in counts.values()}
    # Every axis adds a random number to its units, so equal sums mean equal use.
    marks = np.random.default_rng(0).integers(2**63, size=len(axes), dtype=np.uint64)
    use = pinned.astype(np.uint64)
    for ids, mark in zip(axes.values(), marks, strict=True):
        np.add.at(use, root[ids], mark)

    found: dict[int, tuple[str, Ids]] = {}
    alone = set()  # named after a layer that makes nothing else
    for name, ids in flow.producers:
        uses = use[root[ids]]
        kinds = uses[np.sort(np.unique(uses, return_index=True)[1])].tolist()
        for kind in kinds:
            if kind not in found or (len(kinds) == 1 and kind not in alone):
                found[kind] = name, root[ids][uses == kind]
            if len(kinds) == 1:
                alone.add(kind)
    return list(found.values())
