"""Timing single convolution and linear layers, at any width, in either runtime."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.config.schema import LatencyConfig
from hyperprune.runtimes.clock import Stopwatch, undisturbed
from hyperprune.runtimes.measure import limited_threads
from hyperprune.runtimes.onnx_file import session
from hyperprune.structure import Layer

_WARM_UP, _RUNS = 2, 9


@dataclass(frozen=True)
class Probe:
    """A layer of the dense network at other widths."""

    layer: Layer
    inputs: int
    outputs: int

    @property
    def groups(self) -> int:
        layer = self.layer
        return self.inputs * layer.groups // layer.in_channels if layer.depthwise else layer.groups

    def tensors(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """An input and a weight. Their values do not matter to the kernels."""
        layer, shape = self.layer, list(self.layer.input_shape)
        shape[-1 - len(layer.kernel)] = self.inputs
        if len(shape) == 1 + len(layer.kernel):
            shape.insert(0, 1)
        shape[0] *= batch_size
        first, second = self.outputs, self.inputs
        if layer.kind == "conv_transpose":
            first, second = second, first
        generator = torch.Generator().manual_seed(0)
        weight = torch.rand(first, second // self.groups, *layer.kernel, generator=generator)
        return torch.rand(shape, generator=generator), weight


def time_layers(probes: Sequence[Probe], config: LatencyConfig) -> list[float]:
    """The milliseconds of each. They run in turn, as in a network, so none finds its weights cached."""
    measure = _in_onnxruntime if config.runtime == "onnxruntime" else _in_pytorch
    return [undisturbed(times[_WARM_UP:]) for times in measure(probes, config)]


def _in_pytorch(probes: Sequence[Probe], config: LatencyConfig) -> list[list[float]]:
    def call(probe: Probe) -> Callable[[], Tensor]:
        layer, (x, weight) = probe.layer, probe.tensors(config.batch_size)
        if layer.kind == "linear":
            return lambda: F.linear(x, weight)
        function = getattr(F, f"{layer.kind}{len(layer.kernel)}d")
        geometry = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
        return lambda: function(x, weight, groups=probe.groups, **geometry)

    watches = [Stopwatch(call(probe), config.threads) for probe in probes]
    with limited_threads(config.threads):
        for watch in watches * (_WARM_UP + _RUNS):
            watch.read()
    return [watch.times for watch in watches]


def _in_onnxruntime(probes: Sequence[Probe], config: LatencyConfig) -> list[list[float]]:
    """All in one graph, read from the runtime's profiler.

    Timed from outside, a lone layer would also pay for two changes of layout that a network makes only once.
    """
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights, feed = [], [], {}
    for i, probe in enumerate(probes):
        layer, (x, weight) = probe.layer, probe.tensors(config.batch_size)
        names = ([f"x{i}", f"w{i}"], [f"layer{i}_out"], f"layer{i}_")
        if layer.kind == "linear":
            nodes.append(helper.make_node("MatMul", *names))
            weight = weight.T
        else:
            op = "Conv" if layer.kind == "conv" else "ConvTranspose"
            geometry: dict[str, Any] = {
                "strides": layer.stride,
                "pads": layer.padding * 2,
                "dilations": layer.dilation,
            }
            nodes.append(helper.make_node(op, *names, group=probe.groups, **geometry))
        weights.append(numpy_helper.from_array(weight.numpy(), f"w{i}"))
        feed[f"x{i}"] = x.numpy()
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feed.items()]
    outputs = [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None) for node in nodes]
    graph = helper.make_graph(nodes, "layers", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    with TemporaryDirectory() as scratch:
        runtime = session(model.SerializeToString(), config.threads, profile=Path(scratch, "profile"))
        for _ in range(_WARM_UP + _RUNS):
            runtime.run(None, feed)
        events = json.loads(Path(runtime.end_profiling()).read_bytes())
    times = defaultdict(list)
    for event in events:
        if found := re.fullmatch(r"layer(\d+)_.*kernel_time", event["name"]):
            times[int(found[1])].append(event["dur"] / 1000)
    return [times[i] for i in range(len(probes))]
