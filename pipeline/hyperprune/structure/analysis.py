"""Following channel ids through all of a model's graphs, under one reading of what they leave open."""

from collections.abc import Collection, Sequence

import numpy as np
from torch import nn

from hyperprune.structure.flow import Axes, Flow, Reading
from hyperprune.structure.graph import Graph, Node, Value
from hyperprune.structure.macs import CONVOLUTIONS
from hyperprune.structure.ops import follow


def analyse(model: nn.Module, graphs: Sequence[Graph], excluded: Collection[str], reading: Reading) -> Flow:
    flow = Flow(model, graphs, reading)
    for graph in graphs:
        for node in graph.nodes:
            follow(flow, node)
            if node.place in reading.bound:
                _bind(flow, node, sizing_tensors(graph, node)[reading.bound[node.place] :][:1])
            if node.place in reading.compared:
                _match(flow, node)
        flow.pin_all(graph.outputs, "the model returns them")
        flow.pin_all(graph.stored, "code outside the model reads them")
    for path, module in flow.modules.items():
        if isinstance(module, nn.MultiheadAttention):
            _bind_multihead(flow, path, module)
        else:
            _describe_by_weight(flow, path, module)
    _agree_on_reductions(flow)
    _exclude(flow, excluded)
    for graph in graphs:
        _pin_failures(flow, graph)
    return flow


def sizing_tensors(graph: Graph, node: Node) -> list[Value]:
    """What the code may take the node's sizes from: its module's input, or those of the layers before it."""
    earlier = graph.nodes[node.scope.span.start : graph.nodes.index(node)]
    read = [each.first for each in reversed(earlier) if each.op in ("linear", *CONVOLUTIONS)]
    return list(dict.fromkeys(node.scope.inputs[:1] + read))


def _match(flow: Flow, node: Node) -> None:
    """The code takes another course unless the node's inputs keep equal shapes."""
    for shape in dict.fromkeys(value.shape for value in node.inputs):
        flow.broadcast(node, [(flow[x], shape) for x in node.inputs if x.shape == shape], len(shape))


def _bind(flow: Flow, node: Node, sources: Sequence[Value]) -> None:
    """The code sizes the node's output by another tensor, as in `view(n, heads, width // heads)`."""
    outer = [ids for value in sources for ids in flow[value] if ids is not None]
    inner = [ids for ids in flow[node.output] if ids is not None]
    if outer and not inner and len(longest := max(outer, key=len)) in node.output.shape:
        flow.meet(node, longest, None)
    elif outer and inner:
        short, long = sorted([max(inner, key=len), max(outer, key=len)], key=len)
        if len(long) % len(short) == 0:
            flow.meet(node, short, flow.tie_across(long, (len(short), -1), 0))


def _bind_multihead(flow: Flow, path: str, module: nn.MultiheadAttention) -> None:
    """One number is both its outer and its inner width, so a head takes its share of both along."""
    names = ["in_proj_weight"] if module._qkv_same_embed_dim else [f"{x}_proj_weight" for x in "qkv"]
    columns = [flow.held(module, name)[1] for name in names]
    width = flow.join([columns[0], *flow.held(module.out_proj, "weight")], f"{path} has a width of 1")
    heads = flow.tie_across(width, (module.num_heads, -1), 0)
    keys, values = [width, width] if module._qkv_same_embed_dim else columns[1:3]
    flow.describe(path, embed_dim=[width], num_heads=[heads], kdim=[keys], vdim=[values])


def _describe_by_weight(flow: Flow, path: str, module: nn.Module) -> None:
    """A layer's attributes follow its weight, also when other code uses that and never calls the layer."""
    axes = flow.held(module, "weight")
    first, second = [*axes, None, None][:2]
    if isinstance(module, nn.modules.conv._ConvNd):
        if (path, "in_channels") not in flow.attributes:
            ends: list[Axes] = [[None if second is None else np.tile(second, module.groups)], [first]]
            inputs, outputs = ends[::-1] if module.transposed else ends
            flow.describe(path, in_channels=inputs, out_channels=outputs)
    elif isinstance(module, nn.Linear | nn.Embedding):
        flow.describe(path, in_features=[second], out_features=[first], embedding_dim=[second])
    elif axes:
        flow.describe(path, num_features=axes, num_channels=axes, normalized_shape=axes)


def _agree_on_reductions(flow: Flow) -> None:
    """A call takes the same gates in training and evaluation, so it must mean the same in both."""
    for key, uses in list(flow.reductions.items()):
        reason = f"{key[1]} in {key[0] or 'the model'} differs between training and evaluation"
        alike = len({(reduction, len(ids)) for reduction, ids in uses}) == 1
        if alike and len(uses) == sum(key in graph.calls for graph in flow.graphs):
            flow.join([ids for _, ids in uses], reason)
        else:
            flow.pin(np.concatenate([ids for _, ids in uses]), reason)


def _exclude(flow: Flow, excluded: Collection[str]) -> None:
    reason = "excluded"
    for name, ids in flow.producers:
        if name in excluded:
            flow.pin(ids, reason)
    for graph in flow.graphs:
        for scope in graph.scopes:
            if scope.path in excluded:
                flow.pin_all(scope.outputs, reason)


def _pin_failures(flow: Flow, graph: Graph) -> None:
    for pin in flow.reading.pins:
        for index, node in enumerate(graph.nodes):
            if node.place == pin.place and 0 <= index - pin.back < len(graph.nodes):
                earlier = graph.nodes[index - pin.back]
                values = earlier.outputs + earlier.inputs
                if earlier.op == pin.op and pin.tensor < len(values) and pin.axis < values[pin.tensor].ndim:
                    ids = flow[values[pin.tensor]][pin.axis]
                    if not pin.pairs:
                        flow.pin(ids, f"a trial cut fails at {node.title}: {pin.problem}")
                    elif ids is not None:
                        flow.paired.append(ids)
