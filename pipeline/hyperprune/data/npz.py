"""Reading a `.npz`. Every size is checked from the arrays' headers, before anything is unpacked."""

import io
import math
import re
import shutil
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from hyperprune.config.data import DataConfig
from hyperprune.data.arrays import array_examples, check_array, check_count
from hyperprune.data.examples import Collection
from hyperprune.data.labels import Check, checked_labels
from hyperprune.data.rows import RowFile
from hyperprune.data.values import may_be_values
from hyperprune.datasets.splits import SPLIT_NAMES
from hyperprune.errors import InputError, gist

MAX_LABEL_BYTES = 256_000_000
_HEADER_BYTES = 2**14
_ROLES = {"x": "x", "images": "x", "y": "y", "labels": "y"}
_LAYOUT = "It needs x_train, y_train, x_test and y_test, and may have x_val and y_val."


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    start: int  # of the values

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def array_role(key: str) -> tuple[str, str] | None:
    """The split, and x or y, of a name such as x_train, X_valid or test_labels."""
    words = re.split(r"[\W_]+", key.lower())
    for role, split in (words, words[::-1]) if len(words) == 2 else ():
        if role in _ROLES and split in SPLIT_NAMES:
            return SPLIT_NAMES[split], _ROLES[role]
    return None


def read_npz(path: Path, scratch: Path, config: DataConfig, checked: Check = checked_labels) -> Collection:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            headers = {key: _header(archive, key) for key in names}
            keys = _keys(headers, path, labelled=config.labelled is not False)
            inputs = [headers[x] for x, _ in keys.values()]
            if not all(may_be_values(each.shape[1:], each.dtype, config) for each in inputs):
                config = replace(config, arrays="pictures")
            _check_sizes(headers, keys, path, scratch, config)
            arrays = {
                split: (_images(archive, x, headers[x], scratch / split), _labels(archive, y, headers[x]))
                for split, (x, y) in keys.items()
            }
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}). Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path}: is cut short, damaged or not a .npz ({gist(error)}). "
            "Copy it again, or save it with numpy.savez."
        ) from None
    splits = {
        split: array_examples(*arrays[split], str(path), keys[split], config, checked) for split in keys
    }
    for split, (x, _) in keys.items():
        splits[split].name = x
    unread = [key for key in headers if not array_role(key)]
    reading = [f"Arrays that are not used: {', '.join(unread[:10])}."] if unread else []
    return Collection(splits, arrays=True, reading=reading)


def _header(archive: zipfile.ZipFile, key: str) -> _Header:
    with archive.open(f"{key}.npy") as member:
        start = io.BytesIO(member.read(_HEADER_BYTES))
    read = npy.read_array_header_1_0 if npy.read_magic(start)[0] == 1 else npy.read_array_header_2_0
    header = _Header(*read(start), start.tell())
    if not header.dtype.hasobject and header.start + header.size != archive.getinfo(f"{key}.npy").file_size:
        raise ValueError(f"{key} is not as long as its shape says")
    return header


def _keys(headers: dict[str, _Header], path: Path, labelled: bool) -> dict[str, tuple[str, str]]:
    """The names of each split's images and labels. The latter is empty where labels are not wanted."""
    found: dict[tuple[str, str], str] = {}
    for key in headers:
        if (role := array_role(key)) and found.setdefault(role, key) != key:
            raise InputError(f"{path}: has both {found[role]} and {key}. Keep one of them.")
    splits = sorted({"train", *(split for split, _ in found)})
    needed, axes = splits if len(splits) > 1 or not labelled else ["train", "test"], "xy" if labelled else "x"
    if missing := [f"{axis}_{split}" for split in needed for axis in axes if (split, axis) not in found]:
        bare = labelled and {axis for _, axis in found} == {"x"}
        layout = _LAYOUT if labelled else "It needs x_train, and may have x_val and x_test."
        raise InputError(
            f"{path}: has no {' or '.join(missing)}; it holds {', '.join(list(headers)[:10]) or 'nothing'}. "
            f"{layout}{' To prune a trained model without labels, set data.labelled=false.' * bare}"
        )
    size = headers[found["train", "x"]].shape[1:]
    for key, header in headers.items():
        if not array_role(key) and header.shape[1:] == size and len(size) > 1:
            raise InputError(
                f"{path}: {key} holds images, but its name is no split's. Rename or remove it. {_LAYOUT}"
            )
    splits.sort(key="train".__ne__)
    return {split: (found[split, "x"], found[split, "y"] if labelled else "") for split in splits}


def _check_sizes(
    headers: dict[str, _Header],
    keys: dict[str, tuple[str, str]],
    path: Path,
    scratch: Path,
    config: DataConfig,
) -> None:
    sizes = {}
    for split, (x, y) in keys.items():
        for key in filter(None, (x, y)):
            if headers[key].dtype.hasobject:
                raise InputError(
                    f"{path}: {key} holds Python objects, which are not read because they can run code. "
                    "Save plain arrays, with images of one size."
                )
        images = headers[x]
        sizes[split] = "×".join(map(str, check_array(images.shape, images.dtype, config, f"{path}: {x}")))
        if sizes[split] != sizes["train"]:
            raise InputError(
                f"{path}: {x}: has images of {sizes[split]}, and the training split of {sizes['train']}. "
                "Give all splits one size."
            )
        if not (labels := headers.get(y)):
            continue
        check_count(labels.shape[0] if labels.shape else 1, images.shape[0], f"{path}: {y}")
        if labels.size > MAX_LABEL_BYTES:
            raise InputError(
                f"{path}: {y} unpacks to {labels.size / 1e6:,.0f} MB, and the limit for labels is "
                f"{MAX_LABEL_BYTES // 10**6} MB. Give one class number or short name for each image."
            )
    needed, free = sum(headers[x].size for x, _ in keys.values()), shutil.disk_usage(scratch).free
    if needed > free:
        raise InputError(
            f"{path}: its images unpack to {needed / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free. "
            "Put `output` on a larger disk."
        )


def _images(archive: zipfile.ZipFile, key: str, header: _Header, path: Path) -> np.ndarray | RowFile:
    """They are unpacked to `path`, since they may not fit in memory."""
    with archive.open(f"{key}.npy") as member, path.open("wb") as file:
        member.read(header.start)
        shutil.copyfileobj(member, file, 2**20)
    if header.fortran:
        return np.memmap(path, header.dtype, "r", shape=header.shape, order="F")
    return RowFile(path, header.shape, dtype=header.dtype)


def _labels(archive: zipfile.ZipFile, key: str, images: _Header) -> np.ndarray:
    if not key:
        return np.zeros(images.shape[0], np.int64)
    with archive.open(f"{key}.npy") as member:
        return npy.read_array(member)
