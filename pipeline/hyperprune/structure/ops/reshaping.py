"""Reshapes. When channels spread over several axes, only one of those may shrink."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from hyperprune.structure.flow import Axes, Flow
from hyperprune.structure.graph import Node
from hyperprune.structure.ties import Ids

HEAD_COUNT = re.compile(r"(^|_)n?_?heads?(_kv|_q)?$|^h$|^nh$")
ATTENTION = {"scaled_dot_product_attention", "matmul", "bmm", "baddbmm", "einsum"}


def reshape(flow: Flow, node: Node) -> None:
    x, output = node.first, node.output
    if math.prod(x.shape) != math.prod(output.shape) or "dtype" in node.args:
        flow.pin_all([x], f"{node.title} reinterprets their bytes")
        return
    axes: Axes = [None] * output.ndim
    for sources, targets in _blocks(x.shape, output.shape):
        cuttable = [(dim, ids) for dim in sources if (ids := flow[x][dim]) is not None]
        if not cuttable:
            continue
        source, ids = max(cuttable, key=lambda pair: (id(pair[1]) not in flow.blanks, len(pair[1])))
        flow.without(
            x, [dim for dim in sources if dim != source], f"{node.title} merges them with other channels"
        )
        if len(sources) > 1:
            spread = ids.reshape([-1 if dim == source else 1 for dim in sources])
            ids = np.broadcast_to(spread, [x.shape[dim] for dim in sources]).ravel()
        if len(targets) == 1:
            axes[targets[0]] = ids
        else:
            shape = tuple(output.shape[dim] for dim in targets)
            axis = _shrinking_axis(flow, node, ids.reshape(shape))
            axes[targets[axis]] = flow.tie_across(ids, shape, axis)
            flow.guessed[id(axes[targets[axis]])] = _instance(node)
    flow[output] = axes


def _blocks(before: tuple[int, ...], after: tuple[int, ...]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same entries on both sides. Axes of length 1 are left out."""
    left = [dim for dim, length in enumerate(before) if length > 1]
    right = [dim for dim, length in enumerate(after) if length > 1]
    while left:
        sources, targets = [left.pop(0)], [right.pop(0)]
        while gap := math.prod(before[dim] for dim in sources) - math.prod(after[dim] for dim in targets):
            if gap < 0:
                sources.append(left.pop(0))
            else:
                targets.append(right.pop(0))
        yield sources, targets


def _shrinking_axis(flow: Flow, node: Node, ids: Ids) -> int:
    """Attention loses heads. Elsewhere the longest axis is the likeliest to be computed from the width."""
    varying = [axis for axis in range(ids.ndim) if np.diff(ids, axis=axis).any()] or [0]
    if len(varying) == 1:
        return varying[0]
    module = flow.modules[node.scope.path]
    heads = [n for name, n in vars(module).items() if type(n) is int and n > 1 and HEAD_COUNT.search(name)]

    later = node.scope.nodes[node.scope.nodes.index(node) :]
    attends = any(other.op in ATTENTION for other in later)

    def likelihood(axis: int) -> tuple[bool, bool, int, int]:
        distinct = len(np.unique(np.moveaxis(ids, axis, 0).reshape(ids.shape[axis], -1)[:, 0]))
        return distinct in heads, (attends or distinct in heads) and axis == varying[-2], distinct, axis

    options = sorted(varying, key=likelihood, reverse=True)
    ruled_out = flow.reading.choices.get(_instance(node), 0)
    return flow.choose(node.scope.kind, node.place, options[ruled_out:] or options)


def _instance(node: Node) -> str:
    """Repeats of a block do not share regrets: one with a single head is no guide to the rest."""
    return f"{node.scope.path} {node.place}"


OPS: dict[str, Callable[[Flow, Node], None]] = dict.fromkeys(
    [
        "view",
        "_unsafe_view",
        "reshape",
        "view_as",
        "reshape_as",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
    ],
    reshape,
)
