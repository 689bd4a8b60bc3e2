"""Changes to a graph that keep what it computes, and make its INT8 form quicker."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from hyperprune.runtimes.graphs import MOVES, Graph, attribute
from hyperprune.runtimes.nodes import WEIGHTED

_INPUTS = 4  # the quick kernels take input channels in multiples of this


def pool_in_integers(graph: Graph) -> None:
    """A mean over the picture has no integer kernel, and an average of one pixel a slow one."""
    for node in graph.nodes:
        if node.op_type == "AveragePool" and {*attribute(node, "kernel_shape", [])} == {1}:
            if not any(attribute(node, "pads", [])) and not attribute(node, "ceil_mode", 0):
                strides = attribute(node, "strides", None)
                _become(
                    node,
                    "MaxPool",
                    node.input,
                    kernel_shape=attribute(node, "kernel_shape", []),
                    strides=strides,
                )
        elif node.op_type == "ReduceMean" and (rank := len(graph.shape(node.input[0]))) > 3:
            given = node.input[-1] in graph.constants
            axes = graph.array(node.input[-1]) if given else attribute(node, "axes", [])
            if sorted(axis % rank for axis in axes) != list(range(2, rank)):
                continue
            if attribute(node, "keepdims", 1):
                _become(node, "GlobalAveragePool", node.input[:1])
            else:
                pooled = graph.insert(node, "GlobalAveragePool", node.input[:1], f"{node.name}/pooled")
                _become(node, "Flatten", [pooled])


def normalise_once(graph: Graph) -> None:
    """`(x - mean) / std` on an input in one pass, and after a `Resize`, where there are fewer pixels."""
    for port in graph.model.graph.input:
        shape, sub = graph.shape(port.name), graph.only_reader(port.name, "Sub")
        if len(shape) < 3 or not sub or not (div := graph.only_reader(sub.output[0], "Div")):
            continue
        each = (1, shape[1], *[1] * (len(shape) - 2))
        names = [sub.input[1], div.input[1]]
        if not all(name in graph.constants and graph.array(name).shape == each for name in names):
            continue
        mean, std = (graph.array(name).ravel() for name in names)
        values = {"scale": 1 / std, "bias": 0 * std, "mean": mean, "variance": np.ones_like(std)}
        constants = [graph.constant(f"{sub.name}/{name}", value) for name, value in values.items()]
        source, last = port.name, div
        resize = graph.only_reader(div.output[0], "Resize", besides="Shape")
        if resize and graph.shape(resize.output[0])[1:2] in ((shape[1],), (0,)) and not resize.input[1]:
            for reader in graph.readers[div.output[0]]:
                reader.input[0] = port.name
            attributes = {each.name: attribute(resize, each.name, None) for each in resize.attribute}
            source = graph.insert(resize, "Resize", resize.input, f"{resize.name}/first", **attributes)
            last = resize
        _become(last, "BatchNormalization", [source, *constants], epsilon=0.0)


def pad_in_integers(graph: Graph) -> None:
    """The runtime would pad with zeros in float32, between a conversion from integers and one back."""
    for node in graph.nodes:
        if node.op_type != "Pad" or not (source := graph.dequantiser(node.input[0])):
            continue
        back = graph.only_reader(node.output[0], "QuantizeLinear")
        if back and back.input[1:] == source.input[1:]:  # the quantiser shares them if the padding allows
            node.input[:] = [source.input[0], node.input[1], source.input[2], *node.input[3:]]
            node.output[0] = back.output[0]
            graph.remove(back)


def widen_stems(graph: Graph) -> None:
    """Give a 3×3 convolution of three channels a fourth. With a stride or more taps, it does not pay."""
    for node in graph.nodes:
        if node.op_type != "Conv" or {attribute(node, "group", 1), *attribute(node, "strides", [])} != {1}:
            continue
        x, weights = (graph.dequantiser(name) for name in node.input[:2])
        if not x or not weights or weights.input[0] not in graph.constants:
            continue
        weight = graph.array(weights.input[0])
        if weight.shape[1:] == (3, 3, 3) and len(graph.readers[node.input[1]]) == 1:
            pads = np.zeros((weight.ndim, 2), np.int64)
            pads[1, 1] = _INPUTS - weight.shape[1]
            graph.constant(weights.input[0], np.pad(weight, pads))
            inputs = [x.input[0], graph.constant(f"{node.name}/pads", pads.T.ravel())]
            wider = graph.insert(node, "Pad", inputs, f"{node.name}/wider")
            node.input[0] = graph.insert(node, x.op_type, [wider, *x.input[1:]], f"{node.name}/input")


def shield_float_layers(graph: Graph) -> None:
    """On loading, the runtime would itself quantise a layer that lies between integers, and crudely."""
    for node in graph.nodes:
        if node.op_type in (*WEIGHTED, "ConvTranspose") and node.input[1] in graph.constants:
            source = graph.producer.get(node.input[0])
            while source is not None and source.op_type in MOVES:
                source = graph.producer.get(source.input[0])
            if source is not None and source.op_type == "DequantizeLinear":
                node.input[0] = graph.insert(node, "Sum", [node.input[0]], f"{node.name}/float")


def _become(node: NodeProto, op: str, inputs: Sequence[str], **attributes: Any) -> None:
    node.CopyFrom(helper.make_node(op, list(inputs), list(node.output), node.name, **attributes))
