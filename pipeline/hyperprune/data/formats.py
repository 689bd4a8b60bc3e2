"""The file formats of the named sets: MNIST's idx, and CIFAR's pickles and binary records."""

import codecs
import gzip
import io
import pickle
import tarfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

_REBUILD_ARRAY = np.empty(0).__reduce__()[0]
_ALLOWED = {
    ("numpy.core.multiarray", "_reconstruct"): _REBUILD_ARRAY,
    ("numpy._core.multiarray", "_reconstruct"): _REBUILD_ARRAY,
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are read")
        return _ALLOWED[module, name]


def read_idx(path: Path) -> np.ndarray:
    raw = path.read_bytes()
    if raw.startswith(b"\x1f\x8b"):
        raw = gzip.decompress(raw)
    if not raw.startswith(b"\0\0\x08"):
        raise ValueError("not an idx file of bytes")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape.tolist())


def read_members(path: Path, names: Collection[str]) -> dict[str, bytes]:
    """The files with these names in a folder or a tar archive, which is not unpacked."""
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in names if (path / name).is_file()}
    found = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                found[name] = file.read()
    return found


def cifar_pickle(raw: bytes, label_key: str) -> tuple[np.ndarray, np.ndarray]:
    """Images and labels. The pickle can build arrays, and call nothing else."""
    content = _ArraysOnly(io.BytesIO(raw), encoding="latin1").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    return _pictures(batch["data"]), np.asarray(batch[label_key])


def cifar_records(raw: bytes, label_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """Images and labels. Of two label bytes, the second is the fine class."""
    records = np.frombuffer(raw, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
    return _pictures(records[:, label_bytes:]), records[:, label_bytes - 1]


def _pictures(planes: np.ndarray) -> np.ndarray:
    return planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
