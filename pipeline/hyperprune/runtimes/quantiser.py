"""From a float32 ONNX file to one in INT8, with ONNX Runtime's quantiser."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantizationMode, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer

from hyperprune.errors import HyperpruneError, gist
from hyperprune.runtimes import rewrites, weights
from hyperprune.runtimes.graphs import MOVES, Graph, attribute, serialised, simplified
from hyperprune.runtimes.nodes import layer_name
from hyperprune.runtimes.pixels import gather_pixels, pixel_sources
from hyperprune.runtimes.quantisation import Feed, Quantisation
from hyperprune.runtimes.ranges import Histogram, histograms

_CLAMPS = ("Relu", "Clip")  # they become the range of the tensor before them
_ARITHMETIC = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
_FLOORS = {"Sigmoid": -7.0, "HardSigmoid": -3.0, "HardSwish": -3.0}  # below these, they are as good as zero


class Quantiser:
    """Calibrates once, and then quantises in any way. Without `feeds`, its files are only for timing."""

    def __init__(self, file: bytes, feeds: Sequence[Feed] | None) -> None:
        with refusing():
            model = onnx.shape_inference.infer_shapes(simplified(file))
            rewrites.pool_in_integers(Graph(model))
            rewrites.normalise_once(Graph(model))
            self._graph, self._feeds = Graph(onnx.shape_inference.infer_shapes(model)), feeds
        self._layers = [node for node in self._graph.nodes if self._graph.is_layer(node)]
        self.layers = tuple(dict.fromkeys(map(layer_name, self._layers)))
        self.kinds: defaultdict[str, list[str]] = defaultdict(list)  # the layers that share a kernel
        for node in self._layers:
            kind = "grouped" if attribute(node, "group", 1) > 1 else node.op_type
            self.kinds[kind].append(layer_name(node))

    def integer_layers(self, how: Quantisation) -> list[NodeProto]:
        return [node for node in self._layers if layer_name(node) not in how.float_layers]

    def work(self) -> Counter[str]:
        """The multiplications of each layer, over all the feeds."""
        work: Counter[str] = Counter()
        for node in self._layers:
            shape = self._graph.constants[node.input[1]].dims
            outputs = shape[0 if node.op_type == "Conv" or attribute(node, "transB", 0) else 1]
            work[layer_name(node)] += len(self._histograms[node.output[0]]) * math.prod(shape) // outputs
        return work

    def __call__(self, how: Quantisation) -> bytes:
        layers = self.integer_layers(how)
        dynamic = [node for node in layers if how.dynamic and node.op_type == "MatMul"]
        static = [node for node in layers if not (how.dynamic and node.op_type == "MatMul")]
        model = ModelProto()
        model.CopyFrom(self._graph.model)
        with refusing():
            if static:
                model = self._static(model, static, how)
                if self._feeds is not None:
                    weights.round_kernels(Graph(model), self._graph, 64 if how.reduce_range else 127)
                rewrites.pad_in_integers(Graph(model))
                rewrites.widen_stems(Graph(model))
                rewrites.widen_heads(Graph(model))
                gather_pixels(Graph(model), self._pixel_sources)
                rewrites.measure_integers(Graph(model))
                rewrites.break_ties(Graph(model))
            if dynamic:
                model = _dynamic(model, dynamic, how)
            rewrites.shield_float_layers(Graph(model))
            if how.packed:
                weights.pack(Graph(model), how.unpacked)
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
        return _run(quantizer)

    def _range(self, name: str, how: Quantisation) -> tuple[np.ndarray, np.ndarray]:
        if self._feeds is None:
            producer = self._graph.producer.get(name)
            low, high = 0.0 if producer and producer.op_type in _CLAMPS else -4.0, 4.0
        else:
            low, high = self._histograms[name].range(how.percentile)
            low = max(low, _floor(self._graph, name))
        return np.array(low, np.float32), np.array(high, np.float32)

    @cached_property
    def _pixel_sources(self) -> dict[str, list[np.ndarray]]:
        return pixel_sources(self._graph)

    @cached_property
    def _histograms(self) -> dict[str, Histogram]:
        assert self._feeds is not None
        names = _tensors(self._graph, _integer_nodes(self._graph, self._layers))
        return histograms(self._graph.model, names, self._feeds)


@contextmanager
def refusing() -> Iterator[None]:
    """Turns the quantiser's failures into ours, and drops the advice that it logs to the root logger."""
    logging.root.addHandler(silent := logging.NullHandler())  # or that would give itself one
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


def _floor(graph: Graph, name: str) -> float:
    """The lowest value worth telling apart, where all that reads a tensor is a gate, or SiLU and its kin."""
    for op, floor in _FLOORS.items():
        gate = graph.only_reader(name, op, besides="Mul")
        if gate and all(gate.output[0] in node.input for node in graph.readers[name] if node is not gate):
            return floor
    return -math.inf


def _holds_zero(graph: Graph, node: NodeProto) -> bool:
    """Every range does, so none could stand for a clamp that does not."""
    bounds = zip(node.input[1:] if node.op_type == "Clip" else (), (-1, 1), strict=False)
    return all(
        not name or (name in graph.constants and sign * graph.array(name) >= 0) for name, sign in bounds
    )


def _operands(node: NodeProto) -> Sequence[str]:
    return node.input if node.op_type in _ARITHMETIC else node.input[:1]


def _tensors(graph: Graph, nodes: list[NodeProto]) -> list[str]:
    names = (name for node in nodes for name in (*_operands(node), *node.output))
    return list(dict.fromkeys(name for name in names if name not in graph.constants))


def _integer_nodes(graph: Graph, layers: list[NodeProto]) -> list[NodeProto]:
    """`layers`, and the operations on the way from one to another that need no float32 in between."""
    chosen = {node.name for node in layers}
    integers = {node.input[0] for node in layers}
    integers |= {node.output[0] for node in layers if node.op_type == "Conv"}  # a product's may stay float
    between = []
    for node in graph.nodes:
        has_kernel = node.op_type in (*_CLAMPS, *MOVES, *_ARITHMETIC) and _holds_zero(graph, node)
        if has_kernel and integers >= {*_operands(node)}:
            between.append(node)
            integers.update(node.output)
    for node in reversed(between):
        source = graph.producer.get(node.input[0])
        folds = node.op_type in _CLAMPS and source is not None and source.name in chosen
        if folds or any(reader.name in chosen for name in node.output for reader in graph.readers[name]):
            chosen.add(node.name)
    return [node for node in graph.nodes if node.name in chosen]


def _dynamic(model: ModelProto, layers: list[NodeProto], how: Quantisation) -> ModelProto:
    _rename(model, "Gemm", "StaticGemm")  # or this quantiser would take those apart, and lose their kernel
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
    _rename(model := _run(quantizer), "StaticGemm", "Gemm")
    return model


def _run(quantizer: QDQQuantizer | ONNXQuantizer) -> ModelProto:
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model


def _rename(model: ModelProto, old: str, new: str) -> None:
    for node in model.graph.node:
        node.op_type = new if node.op_type == old else node.op_type
