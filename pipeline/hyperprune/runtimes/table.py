"""The latency table: layer times on a grid of widths, and how they add up to a network's."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import InputError, gist, some
from hyperprune.files import read_json, write_json
from hyperprune.structure import ChannelSpace, Layer

FORMAT = 2  # a table without INT8 is written as 1
TABLE = "latency.json"
TERMS = ("layers", "activations", "other_macs", "constant", "additions")


def signature(layer: Layer) -> str:
    """Layers with the same one take the same time."""
    parts = {
        "in": layer.input_shape,
        "kernel": layer.kernel,
        "stride": layer.stride,
        "dilation": layer.dilation,
    }
    shapes = " ".join(f"{name}={'x'.join(map(str, sizes))}" for name, sizes in parts.items() if sizes)
    return f"{layer.kind} {shapes} out={'x'.join(map(str, layer.output_shape))} groups={layer.groups}"


@dataclass(frozen=True)
class Table:
    machine: str
    runtime: str
    batch_size: int
    threads: int
    align: int  # the block of channels that this machine's kernels work on
    dense_ms: float
    weights: dict[str, float]  # milliseconds for one of each of TERMS
    layers: dict[str, dict[str, Any]]  # by signature: three "inputs", three "outputs", and 3×3 "ms"
    int8: "Table | None" = None  # the same for the network in INT8

    def save(self, path: Path) -> None:
        write_json(path, self._content(), FORMAT if self.int8 else 1)

    def _content(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "int8"}
        return own | ({"int8": self.int8._content()} if self.int8 else {})

    @classmethod
    def load(cls, path: Path) -> "Table":
        content = read_json(path, FORMAT)
        try:
            return cls._of({name: value for name, value in content.items() if name != "format"})
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{path}: is not a latency table ({gist(error)}). Make one with `hyperprune profile`."
            ) from None

    @classmethod
    def _of(cls, content: dict[str, Any]) -> "Table":
        if "int8" in content:
            content["int8"] = cls._of(content["int8"])
        table = cls(**content)
        table.weights.setdefault("additions", 0.0)  # release 0.1 removed no branches
        numbers = [table.dense_ms, table.align, *(table.weights[term] for term in TERMS)]
        for grid in table.layers.values():
            numbers += torch.tensor([grid["inputs"], grid["outputs"], *grid["ms"]]).view(15).tolist()
        if not all(0 <= number < math.inf for number in numbers) or not table.dense_ms * table.align:
            raise ValueError("a number is negative or not finite")
        return table

    def require_match(self, space: ChannelSpace, config: LatencyConfig) -> None:
        for name in ("runtime", "batch_size", "threads"):
            if (measured := getattr(self, name)) != getattr(config, name):
                raise InputError(f"latency.table: was measured with latency.{name}={measured}. Set that too.")
        if missing := [layer for layer in space.layers if signature(layer) not in self.layers]:
            raise InputError(
                f"latency.table: has no times for:\n{some(f'{m.path}: {signature(m)}' for m in missing)}\n"
                "Make it for this model, input size and number of classes."
            )


class Terms:
    """From kept units [..., groups] to the amounts [..., TERMS], differentiably.

    The additions are those that go with removed branches, counted down from none. So the weights of the other
    terms mean the same in a space that has no branches.
    """

    def __init__(self, space: ChannelSpace, layers: dict[str, dict[str, Any]]) -> None:
        self._space = space
        grids = [layers[signature(layer)] for layer in space.layers]
        inputs, outputs, ms = (
            torch.tensor([grid[name] for grid in grids], dtype=torch.float64)
            for name in ("inputs", "outputs", "ms")
        )
        ms = ms.cummax(1).values.cummax(2).values  # despite noise, a wider layer is never cheaper
        rises = ms.diff(dim=1, prepend=0 * ms[:, :1]).diff(dim=2, prepend=0 * ms[:, :, :1])
        facts = [
            (math.prod(x.output_shape), x.macs, x.in_channels, x.out_channels, x.depthwise, ends)
            for x, ends in zip(space.layers, _branch_ends(space), strict=True)
        ]
        self._tensors = (inputs, outputs, rises, torch.tensor(facts, dtype=torch.float64))

    def __call__(self, counts: Tensor) -> Tensor:
        inputs, outputs, rises, facts = (tensor.to(counts.device) for tensor in self._tensors)
        size, macs, dense_in, dense_out, depthwise, ends = facts.unbind(1)
        kept_in, kept_out = self._space.layer_widths(counts)
        present = self._space.presence(counts)
        ms = torch.einsum("...li,lij,...lj->...l", _ramps(kept_in, inputs), rises, _ramps(kept_out, outputs))
        share_in, share_out = torch.where(depthwise > 0, 1, kept_in / dense_in), kept_out / dense_out
        other = self._space.cost_of(counts).macs - (macs * share_in * share_out * present).sum(-1)
        other = torch.where(other > 1, other, 0)  # attention's products; less than one is rounding
        layers, activations = (ms * present).sum(-1), (size * share_out * present).sum(-1)
        additions = (ends * size * share_out * (present - 1)).sum(-1)
        return torch.stack([layers, activations, other, torch.ones_like(layers), additions], -1)


def _branch_ends(space: ChannelSpace) -> list[int]:
    """For each layer, how many branches have it as their last, and so add outputs of its size."""
    ends, units = [0] * len(space.layers), torch.tensor([group.units for group in space.groups])
    for i in (i for i, group in enumerate(space.groups) if group.branch):
        held = space.presence(units.index_fill(0, torch.tensor(i), 0)) == 0
        for last in held.nonzero()[-1:]:
            ends[last] += 1
    return ends


def _ramps(width: Tensor, grid: Tensor) -> Tensor:
    """1, and how far `width` is through each of the grid's two intervals: linear interpolation's weights."""
    through = ((width[..., None] - grid[:, :-1]) / grid.diff().clamp_min(1)).clamp(0, 1)
    return torch.cat([torch.ones_like(through[..., :1]), through], -1)


class Predictor:
    """From kept units [..., groups] to milliseconds. It is exact for the dense network."""

    def __init__(self, space: ChannelSpace, table: Table) -> None:
        self._terms = Terms(space, table.layers)
        weights = torch.tensor([table.weights[term] for term in TERMS], dtype=torch.float64)
        dense = self._terms(torch.tensor([group.units for group in space.groups], dtype=torch.float64))
        self._weights = weights * table.dense_ms / (dense @ weights)

    def __call__(self, counts: Tensor) -> Tensor:
        return self._terms(counts) @ self._weights.to(counts.device)
