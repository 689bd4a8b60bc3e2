"""How channel ids pass through each ATen operation. One that has no rule here pins all that it touches."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.ao.nn.intrinsic import _FusedModule

from hyperprune.structure.flow import Flow
from hyperprune.structure.graph import Node
from hyperprune.structure.ops import channelwise, movement, products, reshaping

OPS: dict[str, Callable[[Flow, Node], None]] = {
    **channelwise.OPS,
    **movement.OPS,
    **reshaping.OPS,
    **products.OPS,
}

# After these, a weight's zeros are still zeros in the same channels.
REARRANGING = {
    *reshaping.OPS,
    "t",
    "transpose",
    "permute",
    "numpy_T",
    "mT",
    "slice",
    "narrow",
    "select",
    "expand",
}
REARRANGING |= {"chunk", "split", "split_with_sizes", "unbind", "quantiser"}


@cache
def _is_pointwise(op: str) -> bool:
    packet: Any = getattr(torch.ops.aten, op, None)
    return hasattr(packet, "default") and torch.Tag.pointwise in packet.default.tags


def follow(flow: Flow, node: Node) -> None:
    rule = OPS.get(node.op) or (channelwise.elementwise if _is_pointwise(node.op) else None)
    reason = f"{node.title} is not understood"
    if rule is None or not node.outputs or any(0 in value.shape for value in node.outputs):
        flow.pin_all(node.inputs, reason)
        return
    try:
        rule(flow, node)
    except (LookupError, TypeError, ValueError):  # an overload with other arguments than the rule knows
        flow.pin_all(node.inputs + node.outputs, f"this form of {reason}")
        return
    folds_norm = isinstance(flow.modules.get(node.scope.path), _FusedModule) and not node.output.live
    scaled = node.op in ("mul", "div") and (len(node.inputs) == 1 or folds_norm)
    if (scaled or node.op in REARRANGING) and (origin := flow.origin(node.first)):
        flow.origins.update(dict.fromkeys(node.outputs, origin))
