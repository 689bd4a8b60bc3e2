"""The channel space of a model: its groups, and what any choice of their units costs and computes."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor, nn

from hyperprune.errors import HyperpruneError, InputError, gist, suggest
from hyperprune.structure.calls import Call, Example, tensors_in
from hyperprune.structure.copying import duplicate, named_tensors
from hyperprune.structure.cost import Cost, CostModel, Layer
from hyperprune.structure.cut import Cut
from hyperprune.structure.flow import Flow
from hyperprune.structure.gating import Gated, Gating
from hyperprune.structure.grouping import Group, Whole
from hyperprune.structure.layout import Layout
from hyperprune.structure.recording import fixed_randomness
from hyperprune.structure.selection import Structure

TOLERANCE = 1e-4


@dataclass(frozen=True)
class ModelSource:
    """What the space must remember of the model that it was traced from."""

    folded: tuple[str, ...]  # modules that had parametrisations
    params: int  # before those were folded
    batch: int  # examples in the traced evaluation pass


class ChannelSpace:
    """Made by `trace`. It works on `model`, its own copy, which may be trained or moved in place."""

    def __init__(self, model: nn.Module, origin: ModelSource, flow: Flow, layout: Layout) -> None:
        self.model = model
        self.groups: list[Group] = layout.grouping.groups
        self.whole: list[Whole] = layout.grouping.whole
        self._origin, self._layout = origin, layout
        self._costs = CostModel(model, flow.graphs[0], origin.batch, flow, layout.grouping)
        self._gating = Gating(model, flow, layout.grouping)
        self._weight_axes = sorted(flow.rows | flow.columns)
        self.layers: tuple[Layer, ...] = self._costs.layers

    def full(self) -> Structure:
        return Structure({group.name: range(group.units) for group in self.groups})

    def smallest(self) -> Structure:
        return Structure({group.name: [0] for group in self.groups})

    def sample(self, keep: float = 0.5, seed: int = 0) -> Structure:
        """A random structure with the share `keep` of each group's units, rounded, and at least one."""
        if not (isinstance(keep, Real) and 0 < keep <= 1):
            raise InputError(f"keep={keep!r} is not a share of the channels. Use a number above 0, up to 1.")
        if not (isinstance(seed, Integral) and seed >= 0):
            raise InputError(f"seed={seed!r} cannot seed a sample. Use a whole number, 0 or more.")
        generator = np.random.default_rng(seed)
        return Structure(
            {g.name: generator.permutation(g.units)[: max(1, round(keep * g.units))] for g in self.groups}
        )

    def widths(self, structure: Structure) -> dict[str, int]:
        """The channels that each group keeps."""
        pairs = zip(self.groups, self._kept(structure), strict=True)
        return {group.name: len(units) * group.width // group.units for group, units in pairs}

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

    def gates(self, structure: Structure) -> list[Tensor]:
        """For each group, 1 for a unit that stays and 0 for one that goes."""
        mask = torch.from_numpy(self._layout.mask(self._kept(structure))[:-1])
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
        """A full-size copy of the model with the dropped channels switched off."""
        gates = self.gates(structure)
        return self._gating.fix(duplicate(self.model), gates)

    def cut(self, structure: Structure) -> Cut:
        """The record of what `extract` does, to store and apply to a fresh dense model."""
        return self._layout.cut(self.model, self._layout.mask(self._kept(structure)), self._origin.folded)

    def extract(self, structure: Structure) -> nn.Module:
        """A smaller copy of the model, of its own class, that computes what `masked` does."""
        return self.cut(structure).apply(duplicate(self.model))

    @torch.no_grad()
    def magnitudes(self) -> list[Tensor]:
        """For each unit, the L2 norm of the weights that make it and that read it."""
        tensors, device = named_tensors(self.model), self._device()
        squares = torch.zeros(self._layout.grouping.units + 1, dtype=torch.float64)
        for name, axis in self._weight_axes:
            if (slots := self._layout.tensors[name].get(axis)) is not None:
                rows = tensors[name].float().movedim(axis, 0).reshape(len(slots), -1)
                squares.index_add_(0, torch.from_numpy(slots), rows.square().sum(1).double().cpu())
        return self._by_group(squares[:-1].sqrt().to(device, torch.float32))

    def verify(self, structure: Structure, inputs: Example | Call) -> float:
        """The largest gap between masked and extracted outputs, over their scale where that exceeds 1."""
        inputs = Call.of(self.model, inputs)
        masked, extracted = self.masked(structure), self.extract(structure)
        gap = _gap(masked, extracted, inputs)
        if not gap <= TOLERANCE:  # rounding grows through a deep network, so let float64 decide
            inputs = inputs.map(lambda x: x.double() if x.is_floating_point() else x)
            with contextlib.suppress(HyperpruneError):  # the model's code may insist on float32
                gap = _gap(masked.double(), extracted.double(), inputs)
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
            if kept[group.name][-1] >= group.units:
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
        return counts

    def _device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    def _by_group(self, units: Tensor) -> list[Tensor]:
        return [part.clone() for part in units.split([group.units for group in self.groups])]


@torch.no_grad()
def _gap(masked: nn.Module, extracted: nn.Module, inputs: Call) -> float:
    outputs = []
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
            apart = torch.where(expected == found, 0, expected.double() - found.double()).abs().max()
            gaps.append((apart / expected.double().nan_to_num(0, 0, 0).abs().max().clamp_min(1)).item())
    return float(np.max(gaps))
