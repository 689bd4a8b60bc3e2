"""Calibration: the values that a graph's tensors take on real inputs, in bounded memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from hyperprune.runtimes.boxes import finds_boxes
from hyperprune.runtimes.onnx_file import is_batched, session
from hyperprune.runtimes.quantisation import Feed

_DROPPED = 18  # bits of a float32; the others number its bin, which is so at most 3% wide
_BINS = 1 << (32 - _DROPPED)
_EDGES = (np.arange(1, _BINS // 2 + 1, dtype=np.uint32) << _DROPPED).view(np.float32)  # the outer ones
_FINITE = int(np.isfinite(_EDGES).sum())


class Histogram:
    """Of all the values of a tensor. Its bins are fixed, so one pass over the data is enough."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._low = self._high = 0.0

    def __len__(self) -> int:
        return int(self._counts.sum())

    def add(self, values: np.ndarray) -> None:
        self._counts += np.bincount(values.ravel().view(np.uint32) >> _DROPPED, minlength=_BINS)
        self._low, self._high = min(self._low, values.min(initial=0)), max(self._high, values.max(initial=0))

    def range(self, percentile: float) -> tuple[float, float]:
        """It holds zero, and leaves out at most the rest of `percentile` at each end."""
        outside, ends = len(self) * (1 - percentile / 100), []
        for side in self._counts.reshape(2, -1)[:, :_FINITE]:
            inside = int((side[::-1].cumsum() > outside).sum())
            ends.append(float(_EDGES[inside - 1]) if inside > 1 else 0.0)
        return max(self._low, -ends[1]), min(self._high, ends[0])  # exact where a clamp is the end


def histograms(model: ModelProto, names: Sequence[str], feeds: Sequence[Feed]) -> dict[str, Histogram]:
    watched, found = ModelProto(), {name: Histogram() for name in names}
    watched.CopyFrom(model)
    outputs = {port.name for port in model.graph.output}
    watched.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names if name not in outputs
    )
    runtime = session(watched.SerializeToString())
    for feed in singly(runtime, feeds) if names else ():
        for histogram, values in zip(found.values(), runtime.run(list(names), feed), strict=True):
            histogram.add(values)
    return found


def singly(runtime: Any, feeds: Sequence[Feed]) -> Iterator[Feed]:
    """The inputs that the file reads, one example at a time where its batch is free, or is one picture."""
    free = {port.name: is_batched(port) or finds_boxes(runtime) for port in runtime.get_inputs()}
    for feed in feeds:
        for i in range(next((len(feed[name]) for name in free if free[name]), 1)):
            yield {
                name: np.ascontiguousarray(feed[name][i : i + 1]) if free[name] else feed[name]
                for name in free
            }
