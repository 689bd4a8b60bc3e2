"""From a float32 ONNX file to one in INT8, with ONNX Runtime's quantiser."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantizationMode, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer

from hyperprune.errors import HyperpruneError, gist
from hyperprune.runtimes.graphs import WEIGHTED, Graph, attribute, layer_name, serialised, simplified
from hyperprune.runtimes.ranges import Feed, Histogram, histograms

_CLAMPS = ("Relu", "Clip")  # they become the range of the tensor before them
_MOVES = (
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
_ARITHMETIC = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
_PACKED = 1024  # the fewest numbers of a tensor that is worth storing in INT8


@dataclass(frozen=True)
class Quantisation:
    """How to quantise a network. It holds for the same network cut or resized."""

    float_layers: tuple[str, ...] = ()  # the paths of modules that compute in float32
    percentile: float = 99.999  # of a tensor's values that its range holds, at each end
    reduce_range: bool = True  # weights of 7 bits, whose products cannot saturate on a CPU without VNNI
    dynamic: bool = False  # whether matrix products find the range of their input on each call
    packed: bool = False  # whether float layers and embeddings, too, store their weights in INT8


class Quantiser:
    """Calibrates once, and then quantises in any way. Without `feeds`, its files are only for timing."""

    def __init__(self, file: bytes, feeds: Sequence[Feed] | None) -> None:
        with _quietly():
            self._graph, self._feeds = Graph(onnx.shape_inference.infer_shapes(simplified(file))), feeds
        self._layers = [node for node in self._graph.nodes if self._graph.is_layer(node)]
        self.layers = tuple(dict.fromkeys(map(layer_name, self._layers)))

    def __call__(self, how: Quantisation) -> bytes:
        layers = [node for node in self._layers if layer_name(node) not in how.float_layers]
        dynamic = [node for node in layers if how.dynamic and node.op_type == "MatMul"]
        static = [node for node in layers if not (how.dynamic and node.op_type == "MatMul")]
        model = ModelProto()
        model.CopyFrom(self._graph.model)
        with _quietly():
            if static:
                model = self._static(model, static, how)
            if dynamic:
                model = _dynamic(model, dynamic, how)
            _shield_float_layers(Graph(model))
            if how.packed:
                _pack(Graph(model))
            return serialised(model)

    def _static(self, model: ModelProto, layers: list[NodeProto], how: Quantisation) -> ModelProto:
        nodes = _integer_nodes(self._graph, layers)
        ranges = {name: self._range(name, how) for name in _tensors(self._graph, nodes)}
        quantizer = QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=how.reduce_range,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,  # with signed ones, many layers get no integer kernel
            tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=[node.op_type for node in nodes],
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )
        quantizer.quantize_model()
        quantizer.model.topological_sort()
        return quantizer.model.model

    def _range(self, name: str, how: Quantisation) -> tuple[np.ndarray, np.ndarray]:
        if self._feeds is None:
            producer = self._graph.producer.get(name)
            low, high = 0.0 if producer and producer.op_type in _CLAMPS else -4.0, 4.0
        else:
            low, high = self._histograms[name].range(how.percentile)
        return np.array(low, np.float32), np.array(high, np.float32)

    @cached_property
    def _histograms(self) -> dict[str, Histogram]:
        assert self._feeds is not None
        names = _tensors(self._graph, _integer_nodes(self._graph, self._layers))
        return histograms(self._graph.model, names, self._feeds)


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser logs to the root logger, which would then give itself a handler."""
    logging.root.addHandler(silent := logging.NullHandler())
    logging.root.addFilter(nothing := lambda _: False)
    try:
        yield
    except HyperpruneError:
        raise
    except Exception as error:
        raise HyperpruneError(
            f"the model cannot be quantised ({gist(error)}). Leave int8 out of the levers."
        ) from error
    finally:
        logging.root.removeFilter(nothing)
        logging.root.removeHandler(silent)


def _operands(node: NodeProto) -> Sequence[str]:
    return node.input if node.op_type in _ARITHMETIC else node.input[:1]


def _tensors(graph: Graph, nodes: list[NodeProto]) -> list[str]:
    names = (name for node in nodes for name in (*_operands(node), *node.output))
    return list(dict.fromkeys(name for name in names if name not in graph.constants))


def _integer_nodes(graph: Graph, layers: list[NodeProto]) -> list[NodeProto]:
    """`layers`, and the operations on the way from one to another that need no float32 in between."""
    chosen = {node.name for node in layers}
    integers = {node.input[0] for node in layers} | {
        node.output[0] for node in layers if node.op_type == "Conv"
    }
    between = []
    for node in graph.nodes:
        if node.op_type in (*_CLAMPS, *_MOVES, *_ARITHMETIC) and integers >= {*_operands(node)}:
            between.append(node)
            integers.update(node.output)
    for node in reversed(between):
        source = graph.producer.get(node.input[0])
        folds = node.op_type in _CLAMPS and source is not None and source.name in chosen
        if folds or any(reader.name in chosen for name in node.output for reader in graph.readers[name]):
            chosen.add(node.name)
    return [node for node in graph.nodes if node.name in chosen]


def _dynamic(model: ModelProto, layers: list[NodeProto], how: Quantisation) -> ModelProto:
    quantizer = ONNXQuantizer(
        model,
        per_channel=True,
        reduce_range=how.reduce_range,
        mode=QuantizationMode.IntegerOps,
        static=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=None,
        nodes_to_quantize=[node.name for node in layers],
        nodes_to_exclude=[],
        op_types_to_quantize=["MatMul"],
        extra_options={"MatMulConstBOnly": True, "DefaultTensorType": TensorProto.FLOAT},
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model


def _shield_float_layers(graph: Graph) -> None:
    """On loading, the runtime would itself quantise a layer that lies between integers, and crudely."""
    for node in graph.nodes:
        if node.op_type in (*WEIGHTED, "ConvTranspose") and node.input[1] in graph.constants:
            source = graph.producer.get(node.input[0])
            while source is not None and source.op_type in _MOVES:
                source = graph.producer.get(source.input[0])
            if source is not None and source.op_type == "DequantizeLinear":
                node.input[0] = graph.insert(node, "Sum", [node.input[0]], f"{node.name}/float")


def _pack(graph: Graph) -> None:
    """Store the remaining weights in INT8, in a form that the runtime turns back to float32 on loading."""
    for name, tensor in list(graph.constants.items()):
        if tensor.data_type != tensor.FLOAT or len(tensor.dims) < 2 or np.prod(tensor.dims) < _PACKED:
            continue
        reader, weight = next(iter(graph.readers[name]), None), graph.array(name)
        if reader is None or reader.op_type not in (*WEIGHTED, "ConvTranspose", "Gather"):
            continue
        by_rows = reader.op_type in ("Conv", "Gather") or attribute(reader, "transB", 0)
        others = tuple(axis for axis in range(weight.ndim) if axis != (0 if by_rows else 1))
        scale = np.maximum(np.abs(weight).max(others, keepdims=True) / 127, np.finfo(np.float32).tiny)
        stored = graph.constant(name, np.round(weight / scale).astype(np.int8))
        cast = graph.insert(reader, "Cast", [stored], f"{name}/cast", to=TensorProto.FLOAT)
        unpacked = graph.insert(
            reader, "Mul", [cast, graph.constant(f"{name}/scale", scale)], f"{name}/float"
        )
        for node in graph.readers[name]:
            node.input[:] = [unpacked if each == name else each for each in node.input]
