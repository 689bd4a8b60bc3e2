"""ONNX files of any size. Protobuf holds 2 GB at most, so larger weights lie in a second file."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from hyperprune.files import replacing

if TYPE_CHECKING:
    from onnx import ModelProto

ONNX, INT8_ONNX = "model.onnx", "model.int8.onnx"
ONNX_DATA = f"{ONNX}.data"
LIMIT = 2_000_000_000  # bytes of weights in one file, which leaves room for the graph
_SMALL = 1024  # bytes; shapes must stay in the graph


class Spilled:
    """Both files of a large model, on disk for as long as this object lives."""

    def __init__(self, model: "ModelProto") -> None:
        import onnx

        self._scratch = TemporaryDirectory(ignore_cleanup_errors=True)  # a runtime may still have them open
        self.path = Path(self._scratch.name, ONNX)
        # `save_as_external_data` would refuse if the working directory holds a file of that name.
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) >= _SMALL:
                onnx.external_data_helper.set_external_data(tensor, ONNX_DATA)
        onnx.save(model, self.path)


Onnx = bytes | Spilled | Path  # just exported, or read from a model folder


def packed(model: "ModelProto") -> bytes | Spilled:
    weights = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    return model.SerializeToString() if weights <= LIMIT else Spilled(model)


def is_whole(onnx: Onnx) -> bool:
    return isinstance(onnx, bytes) or len(parts_of(onnx)) == 1


def parts_of(onnx: Spilled | Path) -> list[Path]:
    """The file, and the one with its weights if it has that."""
    path = onnx.path if isinstance(onnx, Spilled) else onnx
    data = path.with_name(f"{path.name}.data")
    return [path, data] if data.exists() else [path]


def size_of(onnx: Onnx) -> int:
    return len(onnx) if isinstance(onnx, bytes) else sum(path.stat().st_size for path in parts_of(onnx))


def contents(onnx: Onnx, name: str = ONNX) -> dict[str, bytes | Path]:
    """What a model folder gets, by name. The graph comes last, so that it is never without its weights."""
    return {name: onnx} if isinstance(onnx, bytes) else {path.name: path for path in parts_of(onnx)[::-1]}


def write_onnx(onnx: Onnx, folder: Path, name: str = ONNX) -> None:
    for own, content in contents(onnx, name).items():
        with replacing(folder / own) as scratch:
            if isinstance(content, bytes):
                scratch.write_bytes(content)
            else:
                shutil.copyfile(content, scratch)
