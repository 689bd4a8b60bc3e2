"""The `.npy` files that `predict` gives to a model of arrays as they are."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.lib.format import open_memmap
from torch import Tensor

from hyperprune.data.reading import by
from hyperprune.data.values import as_floats
from hyperprune.errors import InputError, gist


def arrays_in(folder: Path) -> list[Path]:
    return sorted(folder.rglob("[!.]*.npy"))


def examples_in(path: Path, shape: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    """The file's one example, or each of its rows with its index."""
    try:
        array = open_memmap(path, "r")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    except (ValueError, EOFError) as error:
        raise InputError(
            f"{path}: is no .npy file of numbers ({gist(error)}). The model takes arrays of {by(shape)}, so "
            "save one with numpy.save."
        ) from None
    if array.dtype.kind not in "biuf" or shape not in (array.shape, array.shape[1:]) or not array.size:
        raise InputError(
            f"{path}: holds {array.dtype} of shape {array.shape}. Give numbers of {by(shape)}, or of "
            f"{by(['N', *shape])}."
        )
    if array.shape == shape:
        yield "", torch.from_numpy(as_floats(array, str(path)))
        return
    for row in np.arange(len(array))[:, None]:
        yield f"[{row[0]}]", torch.from_numpy(as_floats(array[row], str(path), row))[0]
