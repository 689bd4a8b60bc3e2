"""Non-maximum suppression, which in an ONNX file stops as soon as it has enough boxes."""

from typing import Any

import torch
from torch import Tensor


def nms(boxes: Tensor, scores: Tensor, overlap: float, limit: int) -> Tensor:
    """The rows of at most `limit` boxes that no better one overlaps by a greater IoU. The best is first."""
    suppress: Any = _Traced.apply if torch.onnx.is_in_onnx_export() and torch.jit.is_tracing() else _kept
    return suppress(boxes, scores, overlap, limit)


def _kept(boxes: Tensor, scores: Tensor, overlap: float, limit: int) -> Tensor:
    from torchvision import ops

    return ops.nms(boxes, scores, overlap)[:limit]


class _Traced(torch.autograd.Function):
    """torchvision's own translation sets no limit, and the time is the candidates times the boxes kept."""

    @staticmethod
    def forward(_: Any, boxes: Tensor, scores: Tensor, overlap: float, limit: int) -> Tensor:
        return _kept(boxes, scores, overlap, limit)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, overlap: float, limit: int) -> Any:
        def constant(value: Any) -> Any:
            return graph.op("Constant", value_t=torch.tensor(value))

        boxes = graph.op("Unsqueeze", boxes, constant([0]))
        scores = graph.op("Unsqueeze", scores, constant([0, 1]))
        rows = graph.op("NonMaxSuppression", boxes, scores, constant([limit]), constant([float(overlap)]))
        return graph.op("Gather", rows, constant(2), axis_i=1)  # after the picture and the class
