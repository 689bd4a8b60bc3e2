"""Reading and tidying ONNX graphs, before and after quantisation."""

from collections import Counter, defaultdict
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from hyperprune.runtimes.onnx_file import optimise

WEIGHTED = ("Conv", "Gemm", "MatMul")
_WRAPPERS = ("net", "model")  # what the exporters hold a network under
_INTEGER = ("QLinear", "QGemm", "MatMulInteger", "DynamicQuantizeMatMul")


class Graph:
    """A model, with its tensors' producers and readers as they were when this was made."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self.model, self.nodes = model, list(graph.node)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.ports = {port.name for port in chain(graph.input, graph.output)}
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

    def insert(self, before: NodeProto, op: str, inputs: list[str], output: str, **attributes: object) -> str:
        nodes = self.model.graph.node
        place = next(i for i, node in enumerate(nodes) if node.output == before.output)
        nodes.insert(place, helper.make_node(op, inputs, [output], output, **attributes))  # type: ignore[arg-type]
        return output


def attribute(node: NodeProto, name: str, default: int) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def layer_name(node: NodeProto) -> str:
    """The path of the module that made it, which neither a cut nor a wrapper around the network changes."""
    scopes = node.name.split("/")[1:-1]  # as in /net/layer1/layer1.0/conv1/Conv
    own = [scope for scope, inner in pairwise([*scopes, ""]) if not inner.startswith(f"{scope}.")]
    path = ".".join(own).split(".")
    while len(path) > 1 and path[0] in _WRAPPERS:
        del path[0]
    return ".".join(path) or node.op_type


def simplified(file: bytes) -> ModelProto:
    """With constants and norms folded.

    The exporter writes equal tensors once, and passes them on through nodes. Unless those are folded too,
    the biases of a new network do not count as constants, and its layers get no integer kernels.
    """
    with TemporaryDirectory() as scratch:
        optimise(file, path := Path(scratch, "model.onnx"), portable=True)
        model = onnx.load(path)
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
        read = {name for node in graph.node for name in node.input} | {port.name for port in graph.output}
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


def has_subgraphs(graph: GraphProto) -> bool:
    return any(each.HasField("g") for node in graph.node for each in node.attribute)
