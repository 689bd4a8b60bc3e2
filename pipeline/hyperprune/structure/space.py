"""The channel space of a model: its groups, and what any choice of their units costs and computes."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hyperprune.accelerators import double, for_float64, no_tf32
from hyperprune.errors import HyperpruneError, InputError, gist, suggest
from hyperprune.structure.branches import Branch, Unremovable
from hyperprune.structure.calls import Call, Example, tensors_in
from hyperprune.structure.copying import duplicate, named_tensors
from hyperprune.structure.cost import Cost, CostModel, Layer
from hyperprune.structure.cut import Cut
from hyperprune.structure.depth import Depth
from hyperprune.structure.flow import Flow
from hyperprune.structure.gating import Gated, Gating
from hyperprune.structure.grouping import Group, Whole
from hyperprune.structure.history import remember
from hyperprune.structure.layout import Layout
from hyperprune.structure.pretrained.saving import guarded, handed_back
from hyperprune.structure.proposals import same_proposals
from hyperprune.structure.quantisers import without_rounding
from hyperprune.structure.recording import fixed_randomness
from hyperprune.structure.selection import Structure

TOLERANCE = 1e-4


@dataclass(frozen=True)
class ModelSource:
    """What the space must remember of the model that it was traced from."""

    folded: tuple[str, ...]  # modules that had parametrisations
    params: int  # before those were folded
    batch: int  # examples in the traced evaluation pass


class WeightAxis(NamedTuple):
    """An axis of a weight, along which some of a group's channels lie."""

    tensor: str
    axis: int
    units: Tensor  # the group's unit at each place, or −1
    makes: bool  # whether it makes or filters the channels, and does not just read them


class ChannelSpace:
    """Made by `trace`. It works on `model`, its own copy, which may be trained or moved in place."""

    def __init__(
        self, model: nn.Module, origin: ModelSource, flow: Flow, layout: Layout, depth: Depth
    ) -> None:
        self.model = model
        self.groups: list[Group] = _groups(layout, depth.branches)
        self.whole: list[Whole] = layout.grouping.whole
        self.unremovable: list[Unremovable] = depth.unremovable
        self._origin, self._layout, self._depth = origin, layout, depth
        self._channel_groups = len(layout.grouping.groups)
        self._costs = CostModel(model, origin.batch, flow, layout.grouping, depth.branches)
        self._gating = Gating(model, flow, layout.grouping, depth.branches)
        self._weight_axes, self._rows = sorted(flow.rows | flow.columns), flow.rows
        self.layers: tuple[Layer, ...] = self._costs.layers

    def full(self) -> Structure:
        return Structure({group.name: range(group.units) for group in self.groups})

    def smallest(self) -> Structure:
        return Structure({group.name: [] if group.branch else [0] for group in self.groups})

    def sample(self, keep: float = 0.5, seed: int = 0, blocks: float = 1.0) -> Structure:
        """A random structure with the share `keep` of each group's units, rounded, and at least one.

        It keeps the share `blocks` of the removable residual branches.
        """
        if not (isinstance(blocks, Real) and 0 <= blocks <= 1):
            raise InputError(f"blocks={blocks!r} is not a share of the branches. Use a number from 0 to 1.")
        if not (isinstance(keep, Real) and 0 < keep <= 1):
            raise InputError(f"keep={keep!r} is not a share of the channels. Use a number above 0, up to 1.")
        if not (isinstance(seed, Integral) and seed >= 0):
            raise InputError(f"seed={seed!r} cannot seed a sample. Use a whole number, 0 or more.")
        generator = np.random.default_rng(seed)
        channels, branches = self.groups[: self._channel_groups], self.groups[self._channel_groups :]
        kept = {g.name: generator.permutation(g.units)[: max(1, round(keep * g.units))] for g in channels}
        stays = generator.permutation(len(branches)) < round(blocks * len(branches))
        return Structure({**kept, **{g.name: range(int(n)) for g, n in zip(branches, stays, strict=True)}})

    def widths(self, structure: Structure) -> dict[str, int]:
        """The channels that each group keeps: none inside a removed branch. A branch that stays counts 1."""
        return {
            g.name: len(units) * g.width // g.units if all(map(structure.kept.get, g.inside)) else 0
            for g, units in zip(self.groups, self._kept(structure), strict=True)
        }

    def cost(self, structure: Structure | None = None) -> Cost[int]:
        """Exact MACs for one example, and parameters. Without a structure, those of the dense model."""
        counts = (
            [g.units for g in self.groups] if structure is None else list(map(len, self._kept(structure)))
        )
        cost = self.cost_of(torch.tensor(counts, device="cpu"))
        params = self._origin.params if structure is None else round(cost.params.item())
        return Cost(round(cost.macs.item()), params)

    def cost_of(self, counts: Tensor) -> Cost[Tensor]:
        """The cost [...] of keeping `counts` [..., groups] units. It is float64, and differentiable."""
        return self._costs.cost(self._checked(counts))

    def layer_widths(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The input and output channels [..., layers] of `layers`, for `counts` [..., groups] kept units."""
        return self._costs.layer_widths(self._checked(counts))

    def presence(self, counts: Tensor) -> Tensor:
        """For each of `layers` [..., layers], the product of the counts of the branches that hold it."""
        return self._costs.presence(self._checked(counts))

    def gates(self, structure: Structure) -> list[Tensor]:
        """For each group, 1 for a unit that stays and 0 for one that goes."""
        kept = self._kept(structure)
        branches = np.array([bool(units) for units in kept[self._channel_groups :]], bool)
        mask = torch.from_numpy(np.append(self._layout.mask(kept[: self._channel_groups])[:-1], branches))
        return self._by_group(mask.to(self._device(), torch.float32))

    def gated(self, gates: Sequence[Tensor]) -> Gated:
        """A function that runs `model` under one gate for each unit, differentiable in gates and weights."""
        gates = list(gates)
        if [getattr(gate, "shape", None) for gate in gates] != [(group.units,) for group in self.groups]:
            raise InputError(
                f"Give one vector of gates for each of the {len(self.groups)} groups, as long as its units."
            )
        return Gated(self._gating, self.model, gates)

    def masked(self, structure: Structure) -> nn.Module:
        """A full-size copy of the model with the dropped channels and branches switched off."""
        gates = self.gates(structure)
        return guarded(self._gating.fix(duplicate(self.model), gates))

    def cut(self, structure: Structure) -> Cut:
        """The record of what `extract` does, to store and apply to a fresh dense model."""
        mask = self._layout.mask(self._kept(structure)[: self._channel_groups])
        cut = self._layout.cut(self.model, mask, self._origin.folded)
        gone = [branch for branch in self._depth.branches if not structure.kept[branch.name]]
        lost = set().union(*(branch.tensors for branch in gone))
        tensors = {name: each for name, each in cut.tensors.items() if name not in lost}
        return replace(cut, tensors=tensors, edits=self._depth.removals(gone))

    def extract(self, structure: Structure) -> nn.Module:
        """A smaller copy of the model, of its own class, that computes what `masked` does."""
        cut = self.cut(structure)
        return handed_back(remember(cut.apply(duplicate(self.model)), cut))

    @torch.no_grad()
    def magnitudes(self) -> list[Tensor]:
        """For each unit, the L2 norm of the weights that make it and read it, or that a branch holds."""
        tensors, device = named_tensors(self.model), self._device()
        squares = torch.zeros(self._layout.grouping.units + 1, dtype=torch.float64)
        for name, axis in self._weight_axes:
            if (slots := self._layout.tensors[name].get(axis)) is not None:
                rows = tensors[name].float().movedim(axis, 0).reshape(len(slots), -1)
                squares.index_add_(0, torch.from_numpy(slots), rows.square().sum(1).cpu().double())
        weights = {name for name, _ in self._weight_axes}
        branches = [
            sum(float(tensors[name].float().square().sum()) for name in sorted(branch.tensors & weights))
            for branch in self._depth.branches
        ]
        squares = torch.cat([squares[:-1], squares.new_tensor(branches)])
        return self._by_group(squares.sqrt().float().to(device))

    def weight_axes(self) -> list[list[WeightAxis]]:
        """For each group, where the weights lie that `magnitudes` measures. A branch has none."""
        found: list[list[WeightAxis]] = [[] for _ in self.groups]
        starts, owners = np.cumsum([0, *(g.units for g in self.groups)]), self._layout.grouping.group_of_slot
        for name, axis in self._weight_axes:
            if (slots := self._layout.tensors[name].get(axis)) is not None:
                for group in set(owners[slots].tolist()) - {self._channel_groups}:
                    units = torch.from_numpy(np.where(owners[slots] == group, slots - starts[group], -1))
                    found[group].append(WeightAxis(name, axis, units, (name, axis) in self._rows))
        return found

    def verify(self, structure: Structure, inputs: Example | Call) -> float:
        """The largest gap between masked and extracted outputs, over their scale where that exceeds 1."""
        inputs = Call.of(self.model, inputs)
        masked, extracted = map(without_rounding, (self.masked(structure), self.extract(structure)))
        gap = _gap(masked, extracted, inputs)
        if not gap <= TOLERANCE:  # rounding grows through a deep network, so let float64 decide
            inputs = inputs.map(lambda x: double(x) if x.is_floating_point() else for_float64(x))
            device = for_float64(torch.empty(0, device=self._device())).device
            with contextlib.suppress(HyperpruneError):  # the model's code may insist on float32
                gap = _gap(masked.to(device).double(), extracted.to(device).double(), inputs)
        if math.isnan(gap):
            raise HyperpruneError(
                "The network's outputs are not finite, so the cut cannot be checked. Check its weights."
            )
        if gap > TOLERANCE:
            raise HyperpruneError(
                f"The cut network's outputs differ from the masked one's by {gap:.2g}, over {TOLERANCE}. "
                "Leave the unusual layers whole with search.exclude, or correct their rules."
            )
        return gap

    def _kept(self, structure: Structure) -> list[tuple[int, ...]]:
        """Each group's kept units, once `structure` is known to belong to this space."""
        if not isinstance(structure, Structure):
            raise InputError(
                f"Expected a Structure, such as space.sample() gives, not {type(structure).__name__}."
            )
        kept, names = structure.kept, {group.name for group in self.groups}
        for name in kept:
            if name not in names:
                raise InputError(f"The structure names an unknown group, {name!r}. {suggest(name, names)}")
        for group in self.groups:
            if group.name not in kept:
                raise InputError(f"The structure leaves out group {group.name!r}. Make it for this model.")
            if not (kept[group.name] or group.branch):
                raise InputError(f"Group {group.name!r} must keep at least one unit: it is not a branch.")
            if max(kept[group.name], default=0) >= group.units:
                raise InputError(
                    f"The structure keeps unit {kept[group.name][-1]} of {group.name!r}, "
                    f"which has {group.units}. Make it for this model."
                )
        return [kept[group.name] for group in self.groups]

    def _checked(self, counts: Tensor) -> Tensor:
        if not isinstance(counts, Tensor) or counts.shape[-1:] != (len(self.groups),):
            raise InputError(
                f"Give a tensor whose last axis has a count for each of the {len(self.groups)} groups."
            )
        return for_float64(counts)

    def _device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    def _by_group(self, units: Tensor) -> list[Tensor]:
        return [part.clone() for part in units.split([group.units for group in self.groups])]


def _groups(layout: Layout, branches: Sequence[Branch]) -> list[Group]:
    """Channels are inside a branch if all tensors that have them go with it."""
    grouping = layout.grouping
    tensors: list[set[str]] = [set() for _ in range(len(grouping.groups) + 1)]
    for name, axes in layout.tensors.items() if branches else ():
        for slots in axes.values():
            for group in np.unique(grouping.group_of_slot[slots]):
                tensors[group].add(name)
    return [
        replace(group, inside=tuple(branch.name for branch in branches if names and names <= branch.tensors))
        for group, names in zip(grouping.groups, tensors, strict=False)
    ] + [
        Group(b.name, 1, 1, True, tuple(outer.name for outer in branches if outer.holds(b))) for b in branches
    ]


@torch.no_grad()
@no_tf32()
def _gap(masked: nn.Module, extracted: nn.Module, inputs: Call) -> float:
    outputs = []
    with same_proposals(masked, extracted):  # or rounding could change their order
        for name, model in (("masked", masked), ("cut", extracted)):
            model.eval()
            try:
                with fixed_randomness(inputs.tensors):
                    outputs.append(list(tensors_in(inputs.copy().on(model))))
            except Exception as error:
                raise HyperpruneError(f"The {name} network fails on these inputs ({gist(error)}).") from error
    if [x.shape for x in outputs[0]] != [x.shape for x in outputs[1]]:
        return math.inf
    gaps = [0.0]
    for expected, found in zip(*outputs, strict=True):
        if expected.numel():
            expected, found = double(expected), double(found)
            apart = torch.where(expected == found, 0, expected - found).abs().max()
            gaps.append((apart / expected.nan_to_num(0, 0, 0).abs().max().clamp_min(1)).item())
    return float(np.max(gaps))
