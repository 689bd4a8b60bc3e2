"""An ONNX file's nodes, without the `onnx` package, which takes most of a second to import."""

from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from runpy import run_path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

WEIGHTED = ("Conv", "Gemm", "MatMul")
_WRAPPERS = ("net", "model")  # what the exporters hold a network under


def read_model(file: Path) -> "ModelProto":
    model: ModelProto = _messages()["ModelProto"].FromString(file.read_bytes())
    return model


@cache
def _messages() -> dict[str, Any]:
    """The package's protobuf classes, which need nothing else of it."""
    package = find_spec("onnx")
    assert package and package.origin
    return run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py")))


def layer_name(node: "NodeProto") -> str:
    """The path of the module that made it, which neither a cut nor a wrapper around the network changes."""
    scopes = node.name.split("/")[1:-1]  # as in /net/layer1/layer1.0/conv1/Conv
    own = [scope for scope, inner in pairwise([*scopes, ""]) if not inner.startswith(f"{scope}.")]
    path = ".".join(own).split(".")
    while len(path) > 1 and path[0] in _WRAPPERS:
        del path[0]
    return ".".join(path) or node.op_type


def name_calls_alike(graph: "GraphProto") -> None:
    """The exporter numbers a module's later calls, as of a head on each level. Its weight gives them away."""
    constants, first = {tensor.name for tensor in graph.initializer}, dict[str, str]()
    for i, node in sorted(enumerate(graph.node), key=lambda each: len(each[1].name)):
        if node.op_type == "Conv" and node.input[1] in constants:
            name = first.setdefault(node.input[1], node.name)
            node.name = name if name == node.name else f"{name}_{i}"


def has_subgraphs(graph: "GraphProto") -> bool:
    return any(each.HasField("g") for node in graph.node for each in node.attribute)
