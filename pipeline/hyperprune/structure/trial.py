"""A trial cut: run the cut model, and check that it does what the dense one did, on the kept channels.

The two graphs must have the same operations, wiring and constants, and just the shapes that the ids
predict. No values are compared, so the verdict does not depend on the weights or the example.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hyperprune.errors import gist
from hyperprune.structure.attributes import SIZE_ARGUMENTS
from hyperprune.structure.calls import Call
from hyperprune.structure.copying import duplicate
from hyperprune.structure.flow import Flow
from hyperprune.structure.graph import Answer, Graph, Node, Site, Value
from hyperprune.structure.layout import Layout, Mask
from hyperprune.structure.macs import CONVOLUTIONS
from hyperprune.structure.parallel import one_replica
from hyperprune.structure.recomputation import no_checkpointing
from hyperprune.structure.recording import fixed_randomness, record
from hyperprune.structure.ties import Ids


@dataclass(frozen=True)
class Pass:
    """A forward pass of the dense model, and how to repeat it."""

    inputs: Call
    training: bool
    graph: Graph
    answers: Mapping[Site, Answer] = field(default_factory=dict)  # forced on its value checks


@dataclass(frozen=True)
class Failure:
    index: int  # of the first operation that went wrong
    problem: str


def run(
    model: nn.Module,
    inputs: Call,
    training: bool,
    answers: Mapping[Site, Answer] | None = None,
    strict: bool = True,
) -> Graph:
    twin = duplicate(model, share_weights=True)
    twin.train(training)
    return record(twin, inputs, answers, strict)


def warmed_up(model: nn.Module, inputs: Call, training: bool) -> nn.Module:
    """A copy that has run once, so that what its code caches for all instances is there in every recording.

    A recording would leave inference tensors in that cache, with which no instance could train.
    """
    with torch.inference_mode(False), torch.no_grad(), no_checkpointing(), one_replica():
        (twin := duplicate(model, share_weights=True)).train(training)
        with suppress(Exception), fixed_randomness(inputs.tensors):  # a recording says why it fails
            inputs.copy().on(twin)
    return twin


def try_cut(model: nn.Module, dense: Pass, flow: Flow, layout: Layout, mask: Mask) -> Failure | None:
    smaller = layout.cut(model, mask).apply(duplicate(model, share_weights=True))
    smaller.train(dense.training)
    graph = record(smaller, dense.inputs, dense.answers)
    comparison = _Comparison(flow, mask[layout.grouping.slots])
    for index, (before, after) in enumerate(zip(dense.graph.nodes, graph.nodes, strict=False)):
        if problem := comparison.difference(before, after):
            return Failure(index, problem)
    reached = min(len(graph.nodes), len(dense.graph.nodes) - 1)
    if graph.error is not None:
        return Failure(reached, gist(graph.error))
    if graph.dependence:
        return Failure(reached, graph.dependence)
    if len(graph.nodes) != len(dense.graph.nodes) or not comparison.same(dense.graph.outputs, graph.outputs):
        return Failure(reached, "the code takes another course")
    return None


class _Comparison:
    def __init__(self, flow: Flow, stays: Mask) -> None:
        self.flow, self.stays = flow, stays

    def count(self, ids: Ids) -> int:
        return int(self.stays[ids].sum())

    def same(self, before: Any, after: Any) -> bool:
        if isinstance(before, list):
            return (
                isinstance(after, list) and len(before) == len(after) and all(map(self.same, before, after))
            )
        if isinstance(before, Value):
            axes = zip(self.flow[before], before.shape, strict=True)
            shape = tuple(length if ids is None else self.count(ids) for ids, length in axes)
            expected = before.number, shape, before.content
            return isinstance(after, Value) and (after.number, after.shape, after.content) == expected
        return bool(before == after) or repr(before) == repr(after)  # NaN is not equal to itself

    def difference(self, before: Node, after: Node) -> str | None:
        if (before.op, before.call, before.args.keys()) != (after.op, after.call, after.args.keys()):
            return "the code takes another course"
        if not self.same(before.outputs, after.outputs) or not self.same(before.inputs, after.inputs):
            return "a size is fixed in the code"
        counts = self.flow.counts.get(before, {})
        for name, argument in before.args.items():
            given = after.args[name]
            if name in counts:
                if name == "start":
                    given = range(after.first.shape[after.args["dim"]])[given:].start
                if given != self.count(counts[name]):
                    return f"its {name} is fixed in the code"
            elif name in SIZE_ARGUMENTS or (name == "groups" and before.op in CONVOLUTIONS):
                continue  # these show in the shapes
            elif not self.same(argument, given):
                return "a constant changes with the width"
        return None
