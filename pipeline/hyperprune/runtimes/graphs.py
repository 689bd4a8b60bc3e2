"""Reading and tidying ONNX graphs, before and after quantisation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from hyperprune.runtimes.nodes import WEIGHTED, has_subgraphs, name_calls_alike
from hyperprune.runtimes.onnx_file import optimise

MOVES = (
    "MaxPool",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Slice",
    "Split",
    "Pad",
    "Resize",
)
_INTEGER = ("QLinear", "QGemm", "MatMulInteger", "DynamicQuantizeMatMul")


class Graph:
    """A model, with its tensors' producers and readers as they were when this was made."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self.model, self.nodes = model, list(graph.node)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.outputs = {port.name for port in graph.output}
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)

    def is_layer(self, node: NodeProto) -> bool:
        """Whether it is a product with a float32 weight, for which the runtime has an integer kernel."""
        if node.op_type not in WEIGHTED or not self.constants.keys() >= {*node.input[1:]}:
            return False
        weight = self.constants[node.input[1]]
        return weight.data_type == weight.FLOAT and (node.op_type == "Conv" or len(weight.dims) == 2)

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def constant(self, name: str, value: np.ndarray) -> str:
        """Set the tensor of this name, which may be new."""
        if name not in self.constants:
            self.constants[name] = self.model.graph.initializer.add()
        self.constants[name].CopyFrom(numpy_helper.from_array(value, name))
        return name

    def dequantiser(self, name: str) -> NodeProto | None:
        """The node that makes this tensor from integers, if one does."""
        node = self.producer.get(name)
        return node if node and node.op_type == "DequantizeLinear" else None

    def shape(self, name: str) -> tuple[int, ...]:
        """With 0 for a length that is not known, and empty if the rank is not."""
        graph = self.model.graph
        known = (each for each in chain(graph.input, graph.output, graph.value_info) if each.name == name)
        return next((tuple(dim.dim_value for dim in each.type.tensor_type.shape.dim) for each in known), ())

    def only_reader(self, name: str, op: str, besides: str = "") -> NodeProto | None:
        """The node of this kind that has the tensor as its first input, if nothing else needs the tensor."""
        others = [node for node in self.readers[name] if node.op_type != besides]
        alone = len(others) == 1 and name not in self.outputs
        return others[0] if alone and (others[0].op_type, others[0].input[0]) == (op, name) else None

    def insert(
        self, before: NodeProto, op: str, inputs: Sequence[str], output: str, **attributes: Any
    ) -> str:
        node = helper.make_node(op, list(inputs), [output], output, **attributes)
        self.model.graph.node.insert(self._place(before), node)
        return output

    def remove(self, node: NodeProto) -> None:
        del self.model.graph.node[self._place(node)]

    def _place(self, node: NodeProto) -> int:
        return next(i for i, each in enumerate(self.model.graph.node) if each is node)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def become(node: NodeProto, op: str, inputs: Sequence[str], **attributes: Any) -> None:
    node.CopyFrom(helper.make_node(op, list(inputs), list(node.output), node.name, **attributes))


def simplified(file: bytes) -> ModelProto:
    """With constants and norms folded.

    The exporter writes equal tensors once, and passes them on through nodes. Unless those are folded too,
    the biases of a new network do not count as constants, and its layers get no integer kernels.
    """
    with TemporaryDirectory() as scratch:
        optimise(file, path := Path(scratch, "model.onnx"), portable=True)
        model = onnx.load(path)
    name_calls_alike(model.graph)
    names: set[str] = set()
    for i, node in enumerate(model.graph.node):  # the quantiser tells them apart by name
        node.name += f"_{i}" * (not node.name or node.name in names)
        names.add(node.name)
    del model.opset_import[:]  # the runtime lists every domain that it knows
    model.opset_import.extend(onnx.load_from_string(file).opset_import)
    return model


def integer_operators(file: bytes) -> dict[str, int]:
    """The integer kernels that this machine runs for the file, by kind."""
    with TemporaryDirectory() as scratch:
        optimise(file, path := Path(scratch, "model.onnx"), portable=False)
        kinds = Counter(node.op_type for node in onnx.load(path).graph.node)
    return {kind: count for kind, count in sorted(kinds.items()) if kind.startswith(_INTEGER)}


def serialised(model: ModelProto) -> bytes:
    """As a file whose size does not depend on its values, and is not swollen by the quantiser's names."""
    graph = model.graph
    del graph.value_info[:], model.metadata_props[:]
    for tensor in graph.initializer:
        if not tensor.raw_data:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    if not has_subgraphs(graph):  # those read tensors by name
        read = {port.name for port in graph.output}
        for i in reversed(range(len(graph.node))):
            if read.isdisjoint(graph.node[i].output):
                del graph.node[i]
            else:
                read.update(filter(None, graph.node[i].input))
        for i in reversed(range(len(graph.initializer))):
            if graph.initializer[i].name not in read:
                del graph.initializer[i]
        names = {name: name for name in ("", *(port.name for port in chain(graph.input, graph.output)))}
        for node in graph.node:
            node.name = node.name if node.op_type in WEIGHTED else ""
            for side in (node.input, node.output):
                side[:] = [names.setdefault(name, f"_{len(names)}") for name in side]
        for tensor in graph.initializer:
            tensor.name = names[tensor.name]
    return model.SerializeToString()
