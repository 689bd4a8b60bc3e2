"""Convolutions and matrix products: the operations that read one set of channels and make another."""

from collections.abc import Callable

import numpy as np

from hyperprune.structure.flow import Flow
from hyperprune.structure.graph import Node, Value, values_in
from hyperprune.structure.macs import CONVOLUTIONS, RECURRENT, einsum_labels, is_transposed


def convolution(flow: Flow, node: Node) -> None:
    x, weight, bias, groups = (node.args[name] for name in ("input", "weight", "bias", "groups"))
    channel = 1 - weight.ndim
    axes = flow.without(x, range(channel + 1, 0), f"{node.title} slides across them")
    long, short = flow.without(weight, range(2, weight.ndim), f"{node.title} slides across them")[:2]
    transposed = is_transposed(node)
    inputs, outputs = axes[channel], flow.fresh(node.output.shape[channel])
    if bias is not None:
        outputs = flow.meet(node, outputs, flow[bias][0])

    # The weight's first axis spans all channels of one side, and its second one group of the other.
    spanned, other = (inputs, outputs) if transposed else (outputs, inputs)
    spanned = flow.meet(node, spanned, long)
    owner = flow.owner(node, weight)
    depthwise = groups in (x.shape[channel], node.output.shape[channel])
    if groups > 1 and (depthwise or flow.loses_whole_groups(node, outputs, usually=False)):
        flow.whole_groups.add(node)
        kept = flow.meet(node, *(flow.tie_across(ids, (groups, -1), 0) for ids in (inputs, outputs)))
        flow.pin(short, f"{node.title} has groups of a fixed size")
        if x.shape[channel] == node.output.shape[channel]:  # the same channels, filtered
            outputs = inputs
        flow.produce(node, weight, 0, None if outputs is inputs else outputs)
        flow.describe(owner, groups=[kept])
    else:  # every group loses the same positions
        flow.tie_across(spanned, (groups, -1), 1)
        flow.meet(node, other, None if short is None else np.tile(short, groups))
        flow.consume(node, x, channel, weight, 0 if transposed else 1)
        flow.produce(node, weight, 1 if transposed else 0, outputs)
    flow.describe(owner, in_channels=[inputs], out_channels=[outputs])
    axes[channel] = outputs
    flow[node.output] = axes


def linear(flow: Flow, node: Node) -> None:
    x, weight, bias = (node.args[name] for name in ("input", "weight", "bias"))
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        flow.pin_all(node.inputs, f"{node.title} has weights of an unusual shape")
        return
    outputs, inputs = flow[weight]
    flow.meet(node, inputs, flow[x][-1])
    if bias is not None:
        flow.meet(node, outputs, flow[bias][0])
    flow.consume(node, x, -1, weight, 1)
    flow.produce(node, weight, 0, outputs)
    flow[node.output] = [*flow[x][:-1], outputs]


def embedding(flow: Flow, node: Node) -> None:
    weight, indices = node.inputs
    flow.pin_all([indices], f"{node.title} reads them as indices")
    ids = flow.without(weight, [0], f"{node.title} picks them by position")[1]
    flow.produce(node, weight, 1, ids)
    flow[node.output] = [*[None] * indices.ndim, ids]


def _contract(
    flow: Flow, node: Node, operands: list[Value], labels: list[list[str]], result: list[str]
) -> None:
    """A product in Einstein's notation."""
    places: dict[str, list[tuple[Value, int]]] = {}
    for value, letters in zip(operands, labels, strict=True):
        for dim, letter in enumerate(letters):
            if value.shape[dim] > 1:
                places.setdefault(letter, []).append((value, dim))
    tied = {letter: flow.meet(node, *(flow[x][dim] for x, dim in found)) for letter, found in places.items()}
    for letter, found in places.items():
        if letter not in result:
            flow.consume(node, *found[0], *found[-1])
        elif len(found) == 1 and flow.weight_axis(*found[0]) and node.output.live:
            flow.produce(node, *found[0], tied[letter])
    flow[node.output] = [tied.get(letter) for letter in result]


def einsum(flow: Flow, node: Node) -> None:
    _contract(flow, node, node.inputs, *einsum_labels(node))


def matmul(flow: Flow, node: Node) -> None:
    *added, left, right = node.inputs  # addmm and baddbmm add their first argument
    batch = [str(dim) for dim in range(max(left.ndim, right.ndim), 2, -1)]
    labels = [
        [*batch, "i", "k"][-left.ndim :],
        [*batch, "k", "j"][-right.ndim :] if right.ndim > 1 else ["k"],
    ]
    _contract(flow, node, [left, right], labels, batch + ["i"] * (left.ndim > 1) + ["j"] * (right.ndim > 1))
    terms = [(flow[x], x.shape) for x in (node.output, *added)]
    flow[node.output] = flow.broadcast(node, terms, node.output.ndim)


def attention(flow: Flow, node: Node) -> None:
    query, key, value, mask = (node.args[name] for name in ("query", "key", "value", "attn_mask"))
    reason = f"{node.title} scales by the size of a head"
    for x in (query, key):
        flow.regret(flow[x][-1])
    operands = [(flow.without(x, [-2, -1], reason), x.shape) for x in (query, key, mask) if x and x.ndim > 1]
    operands.append(([*flow.without(value, [-2], reason)[:-1], None], value.shape))
    if node.args["enable_gqa"] and query.shape[-3] != key.shape[-3]:  # query heads share key heads
        for axes, _ in operands:
            if len(axes) > 2 and (heads := axes[-3]) is not None:
                axes[-3] = np.repeat(heads, query.shape[-3] // len(heads))
    flow[node.output] = [*flow.broadcast(node, operands, node.output.ndim)[:-1], flow[value][-1]]


def recurrent(flow: Flow, node: Node) -> None:
    """All layers and directions share one `hidden_size`, so they lose the same units."""
    x, weights, reason = node.first, node.args["params"], f"{node.title} runs across them"
    directions = 1 + node.args["bidirectional"]
    each = len(weights) // (node.args["num_layers"] * directions)
    if each % 2:  # an LSTM with projections
        flow.pin_all(node.inputs, f"{node.title} is not understood with projections")
        return
    states = [flow.without(state, [0, 1], reason)[2] for state in values_in(node.args["hx"])]
    hidden = flow.meet(node, flow[weights[1]][1], *states)
    inputs = flow.without(x, range(x.ndim - 1), reason)[-1]
    outputs = None if hidden is None else np.tile(hidden, directions)
    for cell, start in enumerate(range(0, len(weights), each)):
        from_input, from_state, *biases = weights[start : start + each]
        flow.meet(node, flow[from_input][1], inputs if cell < directions else outputs)
        flow.meet(node, flow[from_state][1], hidden)
        rows = flow.meet(node, *(flow[weight][0] for weight in (from_input, from_state, *biases)))
        flow.meet(node, hidden, flow.tie_across(rows, (-1, from_state.shape[1]), 1))
        for weight in (from_input, from_state):
            flow.consume(node, weight, 1, weight, 1)
            flow.produce(node, weight, 0, hidden)
    flow[node.output] = [*[None] * (x.ndim - 1), outputs]
    for state in node.outputs[1:]:
        flow[state] = [None, None, hidden]
    flow.describe(node.scope.path, input_size=[inputs], hidden_size=[hidden])


OPS: dict[str, Callable[[Flow, Node], None]] = {
    **dict.fromkeys(CONVOLUTIONS, convolution),
    **dict.fromkeys(["matmul", "mm", "bmm", "addmm", "baddbmm"], matmul),
    **dict.fromkeys(RECURRENT, recurrent),
    "linear": linear,
    "embedding": embedding,
    "einsum": einsum,
    "scaled_dot_product_attention": attention,
}
