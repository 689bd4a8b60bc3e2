"""MACs, parameters and layer widths as exact functions of how many units each group keeps."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.structure.branches import Branch
from hyperprune.structure.flow import Flow
from hyperprune.structure.graph import Node
from hyperprune.structure.grouping import Grouping
from hyperprune.structure.macs import CONVOLUTIONS, dense_macs, is_transposed, products
from hyperprune.structure.ties import Ids

Number = TypeVar("Number", int, Tensor)
Length = tuple[Ids | None, int]  # an axis's ids, and its dense length


@dataclass(frozen=True)
class Cost(Generic[Number]):
    macs: Number  # for one example
    params: Number


@dataclass(frozen=True)
class Layer:
    """One call of a convolution or linear layer in the dense network. A linear one has empty tuples."""

    path: str
    kind: Literal["conv", "conv_transpose", "linear"]
    input_shape: tuple[int, ...]  # as the layer sees it when the model runs on one example
    output_shape: tuple[int, ...]
    in_channels: int
    out_channels: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    depthwise: bool  # whole groups go, so `groups` shrinks with the channels; otherwise it stays
    macs: int


class Polynomial:
    """Products of axis lengths, each length being linear in the groups' counts."""

    def __init__(self, grouping: Grouping, terms: Iterable[Sequence[Length]]) -> None:
        units = np.array([*(group.units for group in grouping.groups), 1])
        rows = {(0,) * (len(units) - 1) + (1,): 0}  # each length's slopes and constant; the first is just 1
        coefficients, factors = [], []
        for term in terms:
            lengths = [(grouping.cuttable(ids), length) for ids, length in term]
            coefficients.append(math.prod(length for slots, length in lengths if slots is None))
            groups = [grouping.group_of_slot[slots] for slots, _ in lengths if slots is not None]
            slopes = [tuple((np.bincount(found, minlength=len(units)) // units).tolist()) for found in groups]
            factors.append([rows.setdefault(row, len(rows)) for row in slopes])
        degree = max([1, *map(len, factors)])
        padded = [factor + [0] * (degree - len(factor)) for factor in factors]
        tables = (
            torch.tensor(list(rows), dtype=torch.float64, device="cpu").T,
            torch.tensor(padded, dtype=torch.int64, device="cpu").view(-1, degree).T,
            torch.tensor(coefficients, dtype=torch.float64, device="cpu"),
        )
        self._tables = {torch.device("cpu"): tables}

    def terms(self, counts: Tensor) -> Tensor:
        """From counts [..., groups] to the products [..., terms], in float64."""
        if counts.device not in self._tables:
            with torch.inference_mode(False):  # a later backward pass has to keep them
                rows, factors, result = (
                    table.to(counts.device) for table in self._tables[torch.device("cpu")]
                )
            self._tables[counts.device] = rows, factors, result
        rows, factors, result = self._tables[counts.device]
        lengths = counts.double() @ rows[:-1] + rows[-1]
        for factor in factors:
            result = result * lengths.index_select(-1, factor)
        return result


class Presence:
    """For each of some things, the product of the gates of the branches that hold it."""

    def __init__(self, holders: Sequence[Sequence[int]], branches: int) -> None:
        depth = max(map(len, holders), default=0)
        padded = [[*found, *[branches] * (depth - len(found))] for found in holders]
        self._holders = torch.tensor(padded, dtype=torch.int64, device="cpu").view(len(holders), depth).T

    def of(self, gates: Tensor) -> Tensor:
        """From gates [..., branches] to [..., things], in float64."""
        if self._holders.device != gates.device:
            with torch.inference_mode(False):  # a later backward pass has to keep it
                self._holders = self._holders.to(gates.device)
        gates = F.pad(gates.double(), (0, 1), value=1.0) if len(self._holders) else gates.double()
        result = gates.new_ones(*gates.shape[:-1], self._holders.shape[1])
        for holder in self._holders:
            result = result * gates.index_select(-1, holder)
        return result


class CostModel:
    def __init__(
        self, model: nn.Module, batch: int, flow: Flow, grouping: Grouping, branches: Sequence[Branch]
    ) -> None:
        graph, self._batch, self._channel_groups = flow.graphs[0], batch, len(grouping.groups)

        def holders(node: Node) -> list[int]:
            return [i for i, branch in enumerate(branches) if node in branch.nodes]

        work = [
            [(flow[x][dim], x.shape[dim]) for x, dim in term]
            for node in graph.nodes
            for term in products(node)
        ]
        sizes = [list(zip(flow.tensors[name], p.shape, strict=True)) for name, p in model.named_parameters()]
        self._split = len(work)
        self._cost = Polynomial(grouping, work + sizes)
        held = [holders(node) for node in graph.nodes for _ in products(node)]
        for name, _ in model.named_parameters():
            held.append([i for i, branch in enumerate(branches) if name in branch.tensors])
        self._terms_present = Presence(held, len(branches))

        nodes = [
            node
            for node in graph.nodes
            if node.op in ("linear", *CONVOLUTIONS) and node.args["weight"].ndim > 1
        ]
        self.layers = tuple(_layer(flow, node, batch) for node in nodes)
        ends = [(x, 1 - node.args["weight"].ndim) for node in nodes for x in (node.first, node.output)]
        self._widths = Polynomial(grouping, [[(flow[x][dim], x.shape[dim])] for x, dim in ends])
        self._layers_present = Presence(list(map(holders, nodes)), len(branches))

    def cost(self, counts: Tensor) -> Cost[Tensor]:
        terms = self._cost.terms(counts[..., : self._channel_groups])
        terms = terms * self._terms_present.of(counts[..., self._channel_groups :])
        return Cost(terms[..., : self._split].sum(-1) / self._batch, terms[..., self._split :].sum(-1))

    def layer_widths(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        widths = self._widths.terms(counts[..., : self._channel_groups])
        return widths[..., 0::2], widths[..., 1::2]

    def presence(self, counts: Tensor) -> Tensor:
        return self._layers_present.of(counts[..., self._channel_groups :])


def _layer(flow: Flow, node: Node, batch: int) -> Layer:
    weight, groups = node.args["weight"], node.args.get("groups", 1)
    kernel = weight.shape[2:]
    inputs, outputs = (x.shape[1 - weight.ndim] for x in (node.first, node.output))

    def per_axis(name: str) -> tuple[int, ...]:
        given = node.args.get(name, [])
        if isinstance(given, str):
            reach = [d * (k - 1) for d, k in zip(per_axis("dilation"), kernel, strict=True)]
            return tuple(n // 2 if given == "same" else 0 for n in reach)
        return tuple(given) * (len(kernel) if len(given) == 1 else 1)

    return Layer(
        path=flow.owner(node, weight),
        kind="linear" if node.op == "linear" else "conv_transpose" if is_transposed(node) else "conv",
        input_shape=node.first.shape,
        output_shape=node.output.shape,
        in_channels=inputs,
        out_channels=outputs,
        kernel=kernel,
        stride=per_axis("stride"),
        padding=per_axis("padding"),
        dilation=per_axis("dilation"),
        groups=groups,
        depthwise=node in flow.whole_groups,
        macs=dense_macs(node) // batch,
    )
