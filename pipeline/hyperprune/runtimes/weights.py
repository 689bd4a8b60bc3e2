"""Rounding weights to integers."""

from collections.abc import Collection

import numpy as np
from onnx import TensorProto

from hyperprune.runtimes.graphs import Graph, attribute
from hyperprune.runtimes.nodes import WEIGHTED, layer_name

_CORRELATION = 0.8  # assumed between neighbouring pixels of a feature map
_PACKED = 1024  # the fewest numbers of a tensor that is worth storing in INT8


def rounded(steps: np.ndarray, most: int) -> np.ndarray:
    """A weight [outputs, inputs, *kernel], in steps of its scale, as integers of up to `most`.

    Neighbouring pixels are alike, so the later taps of a kernel can make up for the rounding of the earlier
    ones. This is GPTQ (Frantar et al., 2022), with an assumed covariance in place of a measured one.
    """
    places = np.argwhere(np.ones(steps.shape[2:] or 1))
    covariance = _CORRELATION ** np.linalg.norm(places[:, None] - places, axis=-1)
    factor = np.linalg.cholesky(np.linalg.inv(covariance)).astype(np.float32)
    taps = steps.reshape(-1, len(places)).T.copy()
    for i, tap in enumerate(taps):
        nearest = tap.round().clip(-most, most)
        taps[i + 1 :] -= np.outer(factor[i + 1 :, i] / factor[i, i], tap - nearest)
        taps[i] = nearest
    return taps.T.reshape(steps.shape).astype(np.int8)


def round_kernels(graph: Graph, original: Graph, most: int) -> None:
    """Replace the quantiser's rounding of each convolution, which is to the nearest."""
    weights = {node.name: node.input[1] for node in original.nodes if node.op_type == "Conv"}
    for node in graph.nodes:
        source = graph.dequantiser(node.input[1]) if node.name in weights else None
        if source and weights[node.name] in original.constants:
            weight, scale = original.array(weights[node.name]), graph.array(source.input[1])
            graph.constant(source.input[0], rounded((weight.T / scale).T, most))


def pack(graph: Graph, but: Collection[str]) -> None:
    """Store the remaining weights in INT8, in a form that the runtime turns back to float32 on loading."""
    for name, tensor in list(graph.constants.items()):
        if tensor.data_type != tensor.FLOAT or len(tensor.dims) < 2 or np.prod(tensor.dims) < _PACKED:
            continue
        reader, weight = next(iter(graph.readers[name]), None), graph.array(name)
        if reader is None or reader.op_type not in (*WEIGHTED, "ConvTranspose", "Gather", "LSTM", "GRU"):
            continue
        if layer_name(reader) in but:
            continue
        by_rows = reader.op_type in ("Conv", "Gather") or attribute(reader, "transB", 0)
        others = tuple(axis for axis in range(weight.ndim) if axis != (0 if by_rows else 1))
        scale = np.maximum(np.abs(weight).max(others, keepdims=True) / 127, np.finfo(np.float32).tiny)
        steps = weight / scale
        stored = graph.constant(
            name, rounded(steps, 127) if reader.op_type == "Conv" else steps.round().astype(np.int8)
        )
        cast = graph.insert(reader, "Cast", [stored], f"{name}/cast", to=TensorProto.FLOAT)
        unpacked = graph.insert(
            reader, "Mul", [cast, graph.constant(f"{name}/scale", scale)], f"{name}/float"
        )
        for node in graph.readers[name]:
            node.input[:] = [unpacked if each == name else each for each in node.input]
