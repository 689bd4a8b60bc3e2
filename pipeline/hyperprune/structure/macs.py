"""The multiply-accumulates of each kind of operation, as sums of products of axis lengths."""

import math
from collections.abc import Callable

from hyperprune.structure.graph import Node, Value

Axis = tuple[Value, int]
Product = list[Axis]


def axes(value: Value, start: int = 0, stop: int | None = None) -> Product:
    return [(value, axis) for axis in range(value.ndim)[start:stop]]


def dense_macs(node: Node) -> int:
    return sum(math.prod(value.shape[axis] for value, axis in product) for product in products(node))


def products(node: Node) -> list[Product]:
    return FORMULAS[node.op](node) if node.op in FORMULAS else []


def is_transposed(node: Node) -> bool:
    return "transpose" in node.op or bool(node.args.get("transposed"))


def einsum_labels(node: Node) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of each operand, and of the result. An ellipsis becomes numbered labels."""
    left, arrow, right = node.args["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        right = "." * ("." in left) + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))

    def spell(term: str, value: Value) -> list[str]:
        before, dot, after = term.partition(".")
        hidden = value.ndim - len(before) - len(after) if dot else 0
        return [*before, *map(str, range(hidden, 0, -1)), *after]

    operands = [spell(term, value) for term, value in zip(left.split(","), node.inputs, strict=True)]
    return operands, spell(right, node.output)


def _convolution(node: Node) -> list[Product]:
    return [axes(node.first if is_transposed(node) else node.output) + axes(node.args["weight"], 1)]


def _matmul(node: Node) -> list[Product]:
    return [axes(node.output) + axes(node.first, -1)]


def _add_matmul(node: Node) -> list[Product]:
    return [axes(node.output) + axes(node.inputs[1], -1)]


def _attention(node: Node) -> list[Product]:
    query, key = node.args["query"], node.args["key"]
    scores = axes(node.output, 0, -1) + axes(key, -2, -1)
    return [scores + axes(query, -1), scores + axes(node.output, -1)]


def _einsum(node: Node) -> list[Product]:
    """Operands are multiplied from left to right. A step that sums over nothing is element-wise."""
    operands, result = einsum_labels(node)
    long = [
        {label: (value, axis) for axis, label in enumerate(labels) if value.shape[axis] > 1}
        for labels, value in zip(operands, node.inputs, strict=True)
    ]
    steps, left = [], long[0]
    for index, right in enumerate(long[1:], 2):
        needed = set(result).union(*long[index:])
        summed = [left[label] for label in left if label in right and label not in needed]
        left = {label: axis for label, axis in (left | right).items() if label in needed}
        if summed:
            steps.append([*left.values(), *summed])
    return steps


def _recurrent(node: Node) -> list[Product]:
    return [axes(node.first, 0, -1) + axes(weight) for weight in node.args["params"] if weight.ndim == 2]


def _bilinear(node: Node) -> list[Product]:
    return [axes(node.output) + axes(node.args["weight"], 1)]


CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
CONVOLUTIONS += ["convolution", "_convolution"]
RECURRENT = ["lstm", "gru", "rnn_tanh", "rnn_relu"]

FORMULAS: dict[str, Callable[[Node], list[Product]]] = {
    **dict.fromkeys([*CONVOLUTIONS, "deform_conv2d"], _convolution),
    **dict.fromkeys(["linear", "matmul", "mm", "bmm"], _matmul),
    **dict.fromkeys(["addmm", "baddbmm"], _add_matmul),
    **dict.fromkeys(RECURRENT, _recurrent),
    "scaled_dot_product_attention": _attention,
    "einsum": _einsum,
    "bilinear": _bilinear,
}
