"""Enlarging maps of integers by the nearest pixel, as decoders and feature pyramids do, at a copy's cost."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, helper

from hyperprune.runtimes.graphs import Graph, attribute, become
from hyperprune.runtimes.onnx_file import session

_MODES = {"mode": b"nearest", "coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}


def pixel_sources(graph: Graph) -> dict[str, list[np.ndarray]]:
    """For each such `Resize`, by its name: the row that each row is copied from, and likewise the columns.

    The file computes sizes as it runs, so it is run once. That holds only if its input has one size.
    """
    nodes, ports = list(filter(_copies_pixels, graph.nodes)), graph.model.graph.input
    shape = graph.shape(ports[0].name)
    if not nodes or len(ports) > 1 or len(shape) != 4 or not all(shape[1:]):
        return {}
    watched, names = ModelProto(), [name for node in nodes for name in (node.input[0], node.output[0])]
    watched.CopyFrom(graph.model)
    watched.graph.output.extend(map(helper.make_empty_tensor_value_info, {*names} - graph.outputs))
    kind = helper.tensor_dtype_to_np_dtype(ports[0].type.tensor_type.elem_type)
    blank = {ports[0].name: np.zeros((shape[0] or 1, *shape[1:]), kind)}
    shapes = [x.shape for x in session(watched.SerializeToString()).run(names, blank)]
    sources = {}
    for node, old, new in zip(nodes, shapes[::2], shapes[1::2], strict=True):
        if len(old) == 4 and old[:2] == new[:2] and (scales := _scales(graph, node, old, new)) is not None:
            sources[node.name] = [
                (np.arange(n, dtype=np.float32) / scale).astype(np.int32).clip(max=before - 1)
                for before, n, scale in zip(old[2:], new[2:], scales[2:], strict=True)
            ]
    return sources


def _copies_pixels(node: NodeProto) -> bool:
    return node.op_type == "Resize" and all(attribute(node, name, None) == x for name, x in _MODES.items())


def _scales(graph: Graph, node: NodeProto, old: Sequence[int], new: Sequence[int]) -> np.ndarray | None:
    """In float32, so that each pixel is rounded to the same source as the runtime's."""
    if not node.input[2]:
        return np.divide(new, old, dtype=np.float32)
    given = graph.array(node.input[2]) if node.input[2] in graph.constants else ()
    return np.asarray(given) if len(given) == 4 else None


def gather_pixels(graph: Graph, sources: Mapping[str, Sequence[np.ndarray]]) -> None:
    """The runtime would enlarge integers a byte at a time. With the channels last, it copies whole pixels.

    The two transposes cancel those that the runtime puts around each integer convolution.
    """
    for node in graph.nodes:
        if node.name not in sources or not (source := graph.dequantiser(node.input[0])):
            continue
        back = graph.only_reader(node.output[0], "QuantizeLinear")
        if back and back.input[1:] == source.input[1:]:
            x = graph.insert(back, "Transpose", source.input[:1], f"{node.name}/last", perm=(0, 2, 3, 1))
            for axis in (2, 1):
                index = graph.constant(f"{node.name}/index{axis}", sources[node.name][axis - 1])
                x = graph.insert(back, "Gather", [x, index], f"{node.name}/gathered{axis}", axis=axis)
            become(back, "Transpose", [x], perm=(0, 3, 1, 2))
