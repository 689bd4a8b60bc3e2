"""Reading the values in a mask's file, and taking stock of them."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from hyperprune.data.decoding import BrokenImageError, decoded, opened, upright
from hyperprune.data.framing import Size
from hyperprune.datasets.legend import COLOURED

MOST_VALUES = 4096  # in one mask
_STEP = 8  # neighbours that differ by no more lie in a flat area, whatever JPEG has done to it


class Stock(NamedTuple):
    """What one mask holds."""

    size: Size
    values: np.ndarray  # rising
    counts: np.ndarray
    flat: np.ndarray  # those of `counts` that lie on no edge
    colours: np.ndarray | None  # what its palette makes of `values`, if it has one
    lossy: bool


def mask_values(path: str) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """H×W whole numbers, the value of each colour in the file's palette, and whether it is a JPEG."""
    with opened(path) as image:
        frames, lossy = getattr(image, "n_frames", 1), image.format in ("JPEG", "MPO")
        if image.mode in ("P", "PA"):
            palette = np.frombuffer(bytes(image.getpalette() or []).ljust(768, b"\0"), np.uint8)
            values, colours = _indices(image), _joined(palette.reshape(256, 3))
        else:
            image.info.pop("transparency", None)  # only how a value is shown
            values, colours = decoded(image), None
    if frames > 1 and not lossy:
        raise BrokenImageError(path, f"has {frames} pages, and a mask has one")
    if values.dtype.kind == "f" and not (np.abs(values) < 2**31).all() & (values == values.round()).all():
        raise BrokenImageError(path, "holds fractions or NaN, and a mask has a whole number for each class")
    values = values if values.dtype.kind in "iu" else values.astype(np.int64)
    if values.shape[2] in (2, 4):
        values = _without_alpha(values)
    if values.shape[2] == 1:
        return values[..., 0], colours, lossy
    if lossy and np.ptp(values, axis=2).max() <= 2 * _STEP:
        return values[..., 1], None, lossy
    if values.dtype != np.uint8 and np.ptp(values, axis=2).any():
        raise BrokenImageError(path, "has colours of more than 8 bits")
    return _joined(values), None, lossy


def _indices(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(upright(image)))[..., :1]


def _without_alpha(values: np.ndarray) -> np.ndarray:
    """What is transparent is 0. Where only black shows, the mask lies in alpha."""
    colours, alpha = values[..., :-1], values[..., -1:]
    shows = alpha > alpha.max() // 2
    if shows.all() or (not shows.any() and (colours != colours[0, 0]).any()):
        return colours
    return np.asarray(colours * shows if (colours * shows).any() else alpha)


def _joined(colours: np.ndarray) -> np.ndarray:
    """As `legend.value_of`."""
    red, green, blue = np.moveaxis(colours, -1, 0)
    if (grey := (red == green) & (green == blue)).all():
        return np.asarray(red)
    return np.where(grey, red, COLOURED + colours.astype(np.int64) @ [2**16, 2**8, 1])


def stock_of(path: str) -> Stock:
    mask, palette, lossy = mask_values(path)
    if mask.dtype == np.uint8:
        values, places = np.arange(256), mask
    else:
        values, places = np.unique(mask, return_inverse=True)
        if len(values) > MOST_VALUES:
            raise BrokenImageError(path, f"has {len(values):,} different values, so is no mask of classes")
    signed, places = mask.astype(np.int16 if mask.dtype == np.uint8 else np.int64), places.reshape(mask.shape)
    edge = np.zeros(mask.shape, bool)
    for view, own in ((edge, signed), (edge.T, signed.T)):
        steps = np.abs(np.diff(own, axis=0)) > _STEP
        view[1:] |= steps
        view[:-1] |= steps
    counts, edges = (np.bincount(each.ravel(), minlength=len(values)) for each in (places, places[edge]))
    used = np.flatnonzero(counts)
    colours = None if palette is None else palette[used].astype(np.int64)
    size = mask.shape[0], mask.shape[1]
    return Stock(size, values[used].astype(np.int64), counts[used], (counts - edges)[used], colours, lossy)
