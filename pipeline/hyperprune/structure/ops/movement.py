"""Operations that reorder axes, or join, split, repeat and index along one."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from hyperprune.structure.flow import Flow
from hyperprune.structure.graph import Node
from hyperprune.structure.ties import FIXED, Ids

MOST_SHARES = 16  # a boundary at a simpler fraction than this is probably computed from the width


def permute(flow: Flow, node: Node) -> None:
    axes = flow[node.first]
    flow[node.output] = [axes[dim] for dim in node.args.get("dims", range(len(axes))[::-1])]


def transpose(flow: Flow, node: Node) -> None:
    axes, a, b = flow[node.first], node.args.get("dim0", -2), node.args.get("dim1", -1)
    if axes:
        axes[a], axes[b] = axes[b], axes[a]
    flow[node.output] = axes


def expand(flow: Flow, node: Node) -> None:
    x, shape = node.first, node.output.shape
    new = len(shape) - x.ndim
    pairs = zip([None] * new + flow[x], (1,) * new + x.shape, shape, strict=True)
    flow[node.output] = [ids if before == after else flow.blank(after) for ids, before, after in pairs]


def repeat(flow: Flow, node: Node) -> None:
    expand(flow, node)
    axes = flow[node.output]
    for dim in range(-node.first.ndim, 0):
        ids, length, times = flow[node.first][dim], node.first.shape[dim], node.args["repeats"][dim]
        if length > 1 and times > 1:
            axes[dim] = None if ids is None else np.tile(ids, times)
    flow[node.output] = axes


def concatenate(flow: Flow, node: Node) -> None:
    parts = [part for part in node.inputs if part.ndim == node.output.ndim]
    dim = node.args["dim"] % node.output.ndim
    axes = [
        None if d == dim else flow.meet(node, *(flow[p][d] for p in parts)) for d in range(node.output.ndim)
    ]
    pieces = [(flow[part][dim], part.shape[dim]) for part in parts]
    if any(ids is not None for ids, _ in pieces):
        axes[dim] = np.concatenate([np.full(n, FIXED) if ids is None else ids for ids, n in pieces])
    flow[node.output] = axes


def stack(flow: Flow, node: Node) -> None:
    axes = flow.broadcast(node, [(flow[x], x.shape) for x in node.inputs], node.first.ndim)
    axes.insert(node.args["dim"] % node.output.ndim, None)
    flow[node.output] = axes


def _keep_proportions(flow: Flow, node: Node, ids: Ids, boundaries: Sequence[int]) -> None:
    """A boundary such as `width // 4` moves with the width, which is right if all quarters keep as many."""
    shares = len(ids) // math.gcd(len(ids), *boundaries)
    if 1 < shares <= MOST_SHARES:
        held = [
            value
            for value in vars(flow.modules[node.scope.path]).values()
            if isinstance(value, int | list | tuple)
        ]
        numbers = [
            n for value in held for n in ([value] if isinstance(value, int) else value) if type(n) is int
        ]
        stored = any(0 < boundary < len(ids) and boundary in numbers for boundary in boundaries)
        if flow.choose(node.scope.kind, node.place, [not stored, stored]):
            flow.tie_across(ids, (shares, -1), 1)


def take_range(flow: Flow, node: Node) -> None:
    axes, dim = flow[node.first], node.args["dim"]
    ids, start = axes[dim], node.args["start"] or 0
    if ids is not None and node.args.get("step", 1) == 1:
        start = range(len(ids))[start:].start
        stop = start + node.output.shape[dim]
        _keep_proportions(flow, node, ids, [start, stop])
        flow.counts[node] = {"start": ids[:start]}
        axes[dim] = ids[start:stop]
    elif (
        ids is not None
        and (step := node.args.get("step", 1)) > start >= 0
        and len(ids) == step * node.output.shape[dim]
    ):
        # Every step-th channel, so runs of `step` go together.
        axes[dim] = flow.tie_across(ids, (-1, step), 0)
    else:
        axes = flow.without(node.first, [dim], f"{node.title} picks channels by position")
    flow[node.output] = axes


def split(flow: Flow, node: Node) -> None:
    axes, dim = flow[node.first], node.args["dim"]
    lengths = [output.shape[dim] for output in node.outputs]
    boundaries = [0, *accumulate(lengths)]
    if (ids := axes[dim]) is not None:
        if node.op != "split_with_sizes" and len(set(lengths)) == 1:
            flow.tie_across(ids, (len(lengths), -1), 1)
        else:
            _keep_proportions(flow, node, ids, boundaries)
    for output, (start, stop) in zip(node.outputs, pairwise(boundaries), strict=True):
        axes[dim] = None if ids is None else ids[start:stop]
        flow[output] = list(axes)


def select(flow: Flow, node: Node) -> None:
    flow.regret(flow[node.first][node.args["dim"]])
    axes = flow.without(node.first, [node.args["dim"]], f"{node.title} picks channels by position")
    del axes[node.args["dim"]]
    for output in node.outputs:
        flow[output] = axes


def index(flow: Flow, node: Node) -> None:
    x, reason = node.first, f"{node.title} picks channels by position"
    indices = node.args.get("indices") or [None] * (node.args["dim"] % x.ndim) + [node.args["index"]]
    dims = [dim for dim, value in enumerate(indices) if value is not None]
    flow.pin_all(node.inputs[1:], reason)
    rest = [ids for dim, ids in enumerate(flow.without(x, dims, reason)) if dim not in dims]
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    axes = rest[:at] + [None] * (node.output.ndim - len(rest)) + rest[at:]
    lengths = [None if ids is None else len(ids) for ids in axes]
    if len(axes) == node.output.ndim and all(
        n in (None, m) for n, m in zip(lengths, node.output.shape, strict=True)
    ):
        flow[node.output] = axes
    else:  # a mask that spans several axes
        flow.pin_all([x], reason)


def pad(flow: Flow, node: Node) -> None:
    amounts = node.args["pad"]
    dims = [-1 - i // 2 for i, amount in enumerate(amounts) if amount]
    flow[node.output] = flow.without(node.first, dims, f"{node.title} adds a fixed number of channels")


def windows(flow: Flow, node: Node) -> None:
    flow[node.output] = [
        *flow.without(node.first, [node.args["dimension"]], f"{node.title} runs across them"),
        None,
    ]


def im2col(flow: Flow, node: Node) -> None:
    *batch, ids, _, _ = flow.without(node.first, [-2, -1], f"{node.title} runs across them")
    flow[node.output] = [
        *batch,
        None if ids is None else np.repeat(ids, math.prod(node.args["kernel_size"])),
        None,
    ]


def col2im(flow: Flow, node: Node) -> None:
    *batch, ids, _ = flow.without(node.first, [-1], f"{node.title} runs across them")
    flow[node.output] = [*batch, flow.tie_across(ids, (node.output.shape[-3], -1), 0), None, None]


def pixel_shuffle(flow: Flow, node: Node) -> None:
    *batch, ids, _, _ = flow.without(node.first, [-2, -1], f"{node.title} runs across them")
    before, after = node.first.shape[-3], node.output.shape[-3]
    if ids is not None:
        ids = np.repeat(ids, after // before) if after > before else flow.tie_across(ids, (after, -1), 0)
    flow[node.output] = [*batch, ids, None, None]


def channel_shuffle(flow: Flow, node: Node) -> None:
    axes, groups = flow[node.first], node.args["groups"]
    if (ids := flow.tie_across(axes[1], (groups, -1), 1)) is not None:
        axes[1] = np.repeat(ids, groups)
    flow[node.output] = axes


OPS: dict[str, Callable[[Flow, Node], None]] = {
    **dict.fromkeys(["permute", "t", "numpy_T"], permute),
    **dict.fromkeys(["transpose", "mT"], transpose),
    **dict.fromkeys(["slice", "narrow"], take_range),
    **dict.fromkeys(["chunk", "split", "split_with_sizes", "unsafe_chunk", "unsafe_split"], split),
    **dict.fromkeys(["select", "unbind"], select),
    **dict.fromkeys(["index", "index_select"], index),
    **dict.fromkeys(["pad", "constant_pad_nd"], pad),
    **dict.fromkeys(["pixel_shuffle", "pixel_unshuffle"], pixel_shuffle),
    "expand": expand,
    "repeat": repeat,
    "cat": concatenate,
    "stack": stack,
    "unfold": windows,
    "im2col": im2col,
    "col2im": col2im,
    "channel_shuffle": channel_shuffle,
}
