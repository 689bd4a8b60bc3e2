"""Timing single convolution and linear layers, at any width, in either runtime."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hyperprune.config.schema import LatencyConfig
from hyperprune.runtimes.clock import Stopwatch, undisturbed
from hyperprune.runtimes.measure import limited_threads
from hyperprune.runtimes.onnx_file import session
from hyperprune.structure import Layer

_WARM_UP, _RUNS = 2, 9
_RUNTIME = "com.microsoft"  # the domain of ONNX Runtime's own operators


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


def time_layers(probes: Sequence[Probe], config: LatencyConfig, int8: bool = False) -> list[float]:
    """The milliseconds of each. They run in turn, as in a network, so none finds its weights cached."""
    runs = (
        _in_onnxruntime(probes, config, int8)
        if config.runtime == "onnxruntime"
        else _in_pytorch(probes, config)
    )
    return [undisturbed(times[_WARM_UP:]) for times in runs]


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


def _in_onnxruntime(probes: Sequence[Probe], config: LatencyConfig, int8: bool) -> list[list[float]]:
    """All in one graph, read from the runtime's profiler.

    Timed from outside, a lone layer would also pay for two changes of layout that a network makes only once.
    """
    from onnx import helper, numpy_helper

    nodes, feed = [], {}
    constants: dict[str, Any] = {"scale": np.float32(0.01), "unsigned": np.uint8(128), "signed": np.int8(0)}
    for i, probe in enumerate(probes):
        x, weight = (tensor.numpy() for tensor in probe.tensors(config.batch_size))
        node, feed[f"x{i}"], constants[f"w{i}"] = _node(probe, [f"x{i}", f"w{i}"], x, weight, int8)
        node.name = f"layer{i}_"
        node.output.append(f"layer{i}_out")
        nodes.append(node)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "layers", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_RUNTIME, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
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


def _node(
    probe: Probe, names: list[str], x: np.ndarray, weight: np.ndarray, int8: bool
) -> tuple[Any, np.ndarray, np.ndarray]:
    """The kernel that a network runs for the layer, with the input and the weight as it takes them."""
    from onnx import helper

    layer = probe.layer
    if int8 := int8 and layer.kind != "conv_transpose":  # which has no integer kernel
        x, weight = (255 * x).astype(np.uint8), (128 * weight - 64).astype(np.int8)
    if layer.kind == "linear":
        if not int8:
            return helper.make_node("MatMul", names, []), x, weight.T
        inputs = [*names, "scale", "scale", "unsigned", "signed"]
        return helper.make_node("MatMulIntegerToFloat", inputs, [], domain=_RUNTIME), x, weight.T
    geometry: dict[str, Any] = {
        "group": probe.groups,
        "strides": layer.stride,
        "pads": layer.padding * 2,
        "dilations": layer.dilation,
    }
    if not int8:
        return (
            helper.make_node("Conv" if layer.kind == "conv" else "ConvTranspose", names, [], **geometry),
            x,
            weight,
        )
    inputs = [names[0], "scale", "unsigned", names[1], "scale", "signed", "scale", "unsigned"]
    node = helper.make_node("QLinearConv", inputs, [], domain=_RUNTIME, channels_last=1, **geometry)
    return node, np.ascontiguousarray(np.moveaxis(x, 1, -1)), weight
