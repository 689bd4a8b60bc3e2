"""What one look at each image tells: which image it is, the values that it spans, and its transparency."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_FILLERS = (9999, 32767, 65535)  # often written where nothing was measured, as are -999 and below
_SAMPLED = 128  # rows and columns that are enough to judge transparency by


class Look(NamedTuple):
    digest: int  # equal for equal pixels, whatever their file's name, format or metadata
    deep: bool = False  # not of unsigned bytes; only these have the next fields
    floating: bool = False
    holes: bool = False  # has NaN or infinite values
    low: float = 0
    high: float = 0
    inner_low: float = 0  # without an extreme value that may be a filler, or a few hot or dead pixels
    inner_high: float = 0
    uneven: bool = False  # one channel varies, but far less than another
    banded: bool = False  # has a second or fourth band that is not opaque throughout; likewise
    band_low: float = 0
    band_high: float = 0
    undeclared: bool = False  # its file does not call that band alpha
    graded: bool = False  # the other bands show something, which this one as alpha would mostly fade
    shade: float = np.nan  # if it is cut out, the mean value of what shows


FIELDS = np.dtype(
    [(name, {int: "u8", bool: "?", float: "f8"}[kind]) for name, kind in Look.__annotations__.items()]
)


def gathered(looks: Iterable[Look]) -> np.ndarray:
    """An array with the fields of `Look`."""
    return np.fromiter(looks, FIELDS)


def opaque(values: np.ndarray) -> float:
    """Alpha's highest value. Types other than those of image files take 1 or 255."""
    return 65535 if values.dtype == np.uint16 else 255 if values.dtype == np.uint8 or values.max() > 2 else 1


def look(values: np.ndarray, undeclared: bool = False) -> Look:
    """`values` are H×W×C."""
    colours, band = (values[..., :-1], values[..., -1]) if values.shape[2] in (2, 4) else (values, None)
    if band is not None and band.min() == opaque(values):
        values, band = colours, None
    seen = Look(_digest(values))
    if band is not None:
        step = max(max(band.shape) // _SAMPLED, 1)
        alpha = np.nan_to_num(band[::step, ::step] / opaque(values)).clip(0, 1)
        shades = np.nan_to_num(colours[::step, ::step]).mean(2)
        seen = seen._replace(
            banded=True,
            band_low=float(band.min()),
            band_high=float(band.max()),
            undeclared=undeclared,
            graded=bool(((alpha > 0) & (alpha < 1)).mean() > 0.5 and np.ptp(shades) > 0),
            shade=float(np.average(shades, weights=alpha)) if 0 < alpha.mean() < 0.9 else np.nan,
        )
    if values.dtype == np.uint8:
        return seen
    seen = seen._replace(deep=True, floating=values.dtype.kind == "f", holes=not np.isfinite(values).all())
    if not (finite := colours[np.isfinite(colours)] if seen.holes else colours).size:
        return seen._replace(low=np.nan, high=np.nan)
    low, high = finite.min(), finite.max()
    inner = finite
    for extreme, filler in (
        (low, float(low) <= -999),
        (high, float(high) in _FILLERS or float(high) >= 2**31 - 1),
    ):
        others = inner != extreme
        inner = inner[others] if filler or others.mean() > 0.98 else inner
        if not inner.size:
            break
    inner_low, inner_high = (inner.min(), inner.max()) if inner.size else (low, high)
    spans = (
        [] if seen.holes else [float(plane.max()) - float(plane.min()) for plane in np.moveaxis(values, 2, 0)]
    )
    return seen._replace(
        low=float(low),
        high=float(high),
        inner_low=float(inner_low),
        inner_high=float(inner_high),
        uneven=any(0 < span < max(spans) / 64 for span in spans),
    )


def _digest(values: np.ndarray) -> int:
    if values.shape[2] == 3 and all(np.array_equal(values[..., 0], values[..., other]) for other in (1, 2)):
        values = values[..., :1]  # grey, saved as colour
    content = hashlib.sha256(repr(values.shape).encode())
    for start in range(0, len(values), 256):
        rows = values[start : start + 256]
        content.update(np.ascontiguousarray(rows, np.uint8 if rows.dtype == np.uint8 else "<f8").data)
    return int.from_bytes(content.digest()[:8], "big")
