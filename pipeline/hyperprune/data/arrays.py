"""Images that come as arrays, in memory or in a `.npz`."""

import shutil
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hyperprune.config.data import MAX_SIDE
from hyperprune.data.examples import Collection, Examples
from hyperprune.data.info import SPLITS, Shape
from hyperprune.data.labels import checked_labels
from hyperprune.data.rows import RowFile
from hyperprune.errors import InputError, gist

MAX_CHANNELS = 16
KEYS = tuple(f"{axis}_{split}" for split in SPLITS for axis in "xy")
_LUMA = np.array([19595, 38470, 7471], np.uint32)  # Pillow's weights, so that arrays and files agree
_LAYOUT = "It needs x_train, y_train, x_test and y_test, and may have x_val and y_val."


def array_examples(images: np.ndarray | RowFile, labels: Any, place: str, labels_place: str) -> Examples:
    """Check N×H×W or N×H×W×C bytes against their labels."""
    shape = images.shape
    if images.dtype != np.uint8:
        scale = "(x * 255).round()" if images.dtype.kind == "f" else "x"
        raise InputError(
            f"{place}: holds {images.dtype}, not uint8. Save pixels from 0 to 255, not normalised, "
            f"such as {scale}.astype('uint8')."
        )
    if len(shape) not in (3, 4) or 0 in shape:
        raise InputError(f"{place}: has shape {shape}. Give at least one image, as N×H×W or N×H×W×C.")
    size = (*shape[1:], 1)[:3]
    if len(shape) == 4 and size[0] in (1, 3) and size[2] not in (1, 3):
        raise InputError(
            f"{place}: has shape {shape}, which looks like N×C×H×W. "
            "Put the channels last, with x.transpose(0, 2, 3, 1)."
        )
    if max(size) > MAX_SIDE or size[2] > MAX_CHANNELS:
        raise InputError(
            f"{place}: has shape {shape}, and the limit is {MAX_SIDE} pixels a side and {MAX_CHANNELS} "
            "channels. Give smaller images, as N×H×W×C."
        )
    labels = checked_labels(labels, labels_place)
    if len(labels) != len(images):
        raise InputError(
            f"{labels_place}: has {len(labels)} labels for {len(images)} images. Give one for each."
        )

    def read(indices: np.ndarray, stored: Shape) -> np.ndarray:
        rows = images[indices].reshape(-1, *size)
        return rows if stored[2] == size[2] else ((rows @ _LUMA + 2**15) >> 16).astype(np.uint8)[..., None]

    return Examples(place, labels, np.broadcast_to(size, (len(labels), 3)), read)


def array_collection(arrays: Mapping[str, Any], place: str) -> Collection:
    """Splits from the keys of a `.npz`."""
    splits = {}
    for split in SPLITS:
        x, y = f"x_{split}", f"y_{split}"
        if x in arrays or y in arrays or split == "train":
            if missing := [key for key in (x, y) if key not in arrays]:
                raise InputError(f"{place}: has no {' or '.join(missing)}. {_LAYOUT}")
            splits[split] = array_examples(arrays[x], arrays[y], f"{place}: {x}", f"{place}: {y}")
    return same_sized(splits)


def same_sized(splits: dict[str, Examples]) -> Collection:
    train = splits["train"].sizes[0].tolist()
    for split in splits.values():
        if (size := split.sizes[0].tolist()) != train:
            raise InputError(
                f"{split.place}: has images of {'×'.join(map(str, size))}, and the training split of "
                f"{'×'.join(map(str, train))}. Give all splits one size."
            )
    return Collection(splits, arrays=True)


def read_npz(path: Path, scratch: Path) -> Collection:
    try:
        with zipfile.ZipFile(path) as archive:
            found = [name.removesuffix(".npy") for name in archive.namelist()]
            if missing := [key for key in ("x_train", "y_train", "x_test", "y_test") if key not in found]:
                raise InputError(
                    f"{path}: has no {' or '.join(missing)}; it holds {', '.join(found[:10]) or 'nothing'}. "
                    f"{_LAYOUT}"
                )
            arrays = {key: _member(archive, key, scratch) for key in KEYS if key in found}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}). Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(
            f"{path}: is cut short, damaged or not a .npz ({gist(error)}). "
            "Copy it again, or save it with numpy.savez."
        ) from None
    return array_collection(arrays, str(path))


def _member(archive: zipfile.ZipFile, key: str, scratch: Path) -> np.ndarray | RowFile:
    """One array. Images are unpacked to `scratch`, since they may not fit in memory."""
    npy = np.lib.format
    entry = archive.getinfo(f"{key}.npy")
    with archive.open(entry) as member:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(member)[0] == 1 else npy.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(member)
        if dtype.hasobject:
            raise InputError(
                f"{archive.filename}: {key} holds Python objects, which are not read because they can run "
                "code. Save plain arrays, with images of one size."
            )
        if np.prod(shape, dtype=float) * dtype.itemsize != entry.file_size - member.tell():
            raise ValueError(f"{key} is not as long as its shape says")
        if key.startswith("x") and dtype != np.uint8:
            return np.empty(0, dtype)  # refused by its type, so not worth reading
        if key.startswith("y") or fortran:
            member.seek(0)
            return npy.read_array(member)
        if entry.file_size > (free := shutil.disk_usage(scratch).free):
            raise InputError(
                f"{archive.filename}: {key} unpacks to {entry.file_size / 1e9:.1f} GB, and the disk has "
                f"{free / 1e9:.1f} GB free. Put `output` on a larger disk."
            )
        with (scratch / key).open("wb") as file:
            shutil.copyfileobj(member, file, 2**20)
    return RowFile(scratch / key, shape)
