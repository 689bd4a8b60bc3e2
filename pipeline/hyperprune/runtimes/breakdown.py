"""Where an ONNX file spends its time, by ONNX Runtime's profiler."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from hyperprune.config.schema import LatencyConfig
from hyperprune.runtimes.boxes import finds_boxes
from hyperprune.runtimes.clock import undisturbed
from hyperprune.runtimes.nodes import WEIGHTED, has_subgraphs, layer_name, name_calls_alike, read_model
from hyperprune.runtimes.onnx_file import INPUT, session

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

BEFORE_LAYERS, DECODING = "(input)", "(decoding)"
_LAYERS = (*WEIGHTED, "ConvTranspose", "MatMulInteger")
_FUSED = ("QuantizeLinear", "Relu")
_LEAST_RUNS, _MOST_RUNS, _SECONDS = 5, 12, 1.0
_MARK = re.compile(r"<(\d+)>")


def breakdown(
    file: Path, float_file: Path, example: np.ndarray, config: LatencyConfig
) -> dict[str, dict[str, float]]:
    """Shares of the time, by "layers" and by "operators". `file` is `float_file`, or was made from it.

    An INT8 file names only its layers, and the runtime fuses what follows into them. So in any file, a
    layer's share includes all up to the next layer.
    """
    model = read_model(file)
    if file != float_file:
        _name_products(model, read_model(float_file))
    else:
        name_calls_alike(model.graph)
    order = [BEFORE_LAYERS, *(layer_name(node) for node in model.graph.node if _is_layer(node))]
    owners = _mark(model)
    order += [DECODING] * (DECODING in owners)
    kernels = _kernels(model, file.parent, example, config)
    layers, operators = dict.fromkeys(order, 0.0), defaultdict[str, float](float)
    owner, total = BEFORE_LAYERS, sum(kernels.values())
    for (name, operator), taken in kernels.items():
        if mark := _MARK.search(name):  # what the runtime adds has none, and goes with the kernel before it
            owner = owners[int(mark[1])]
        layers[owner] += taken / total
        operators[operator] += taken / total
    return {"layers": layers, "operators": dict(operators)}


def _is_layer(node: "NodeProto") -> bool:
    return node.op_type in _LAYERS and bool(node.name)


def _name_products(model: "ModelProto", original: "ModelProto") -> None:
    """Those that are quantised on each call have lost their names, but not their order."""
    kept = {node.name for node in model.graph.node}
    lost = (node.name for node in original.graph.node if node.op_type == "MatMul" and node.name not in kept)
    for node in model.graph.node:
        if node.op_type == "MatMulInteger":
            node.name = next(lost, "")


def _mark(model: "ModelProto") -> list[str]:
    """Put each node's number into its name and its outputs', from which fused kernels take theirs.

    Returns the layer that each node belongs to.
    """
    graph = model.graph
    latest = {port.name: (-1, BEFORE_LAYERS) for port in graph.input}  # the last layer behind each tensor
    for number, node in enumerate(graph.node):
        if behind := [latest[name] for name in node.input if name and name in latest]:
            latest |= dict.fromkeys(
                node.output, (number, layer_name(node)) if _is_layer(node) else max(behind)
            )
    for node in reversed(graph.node):  # what only prepares a weight belongs to the layer that reads it
        own = latest.setdefault(node.output[0], (-1, BEFORE_LAYERS))
        latest |= {name: own for name in node.input if name not in latest}
    owners = [latest[node.output[0]][1] for node in graph.node]
    for number in _decoding(graph):
        owners[number] = DECODING
    renamed: dict[str, str] = {}
    fixed = has_subgraphs(graph)  # those read tensors by name
    ports = {"", *(port.name for port in graph.output)}
    for number, node in enumerate(graph.node):
        node.name = f"<{number}>"
        inner = [] if fixed else [name for name in node.output if name not in ports]
        renamed |= {name: f"<{number}>{place}" for place, name in enumerate(inner)}
        for side in (node.input, node.output):
            side[:] = [renamed.get(name, name) for name in side]
    for described in graph.value_info:
        described.name = renamed.get(described.name, described.name)
    return owners


def _decoding(graph: "GraphProto") -> Iterator[int]:
    """The numbers of a detector's nodes that no layer follows, and that join no layer's kernel."""
    hidden: set[str] = set()
    if any(node.op_type == "NonMaxSuppression" for node in graph.node):
        for number, node in reversed([*enumerate(graph.node)]):
            if _is_layer(node) or not hidden.isdisjoint(node.output):
                hidden.update(filter(None, node.input))
            elif node.op_type not in _FUSED:
                yield number


def _kernels(
    model: "ModelProto", folder: Path, example: np.ndarray, config: LatencyConfig
) -> dict[tuple[str, str], float]:
    """The microseconds of each, by its name and operator, in the order in which they run."""
    with TemporaryDirectory() as scratch:
        runtime = session(model.SerializeToString(), config.threads, Path(scratch, "profile"), folder)
        batch = example[:1].repeat(1 if finds_boxes(runtime) else config.batch_size, 0)
        end = time.perf_counter() + _SECONDS
        for done in range(1, _MOST_RUNS + 1):
            runtime.run(None, {INPUT: batch})
            if done >= _LEAST_RUNS and time.perf_counter() > end:
                break
        events = json.loads(Path(runtime.end_profiling()).read_bytes())
    times = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            times[event["name"], event["args"]["op_name"]].append(event["dur"])
    return {kernel: undisturbed(readings) for kernel, readings in times.items()}
