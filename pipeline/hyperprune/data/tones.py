"""How a set's values become bytes: one range for its deep images, and one meaning for their alpha."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hyperprune.config.data import DataConfig
from hyperprune.data.looks import opaque
from hyperprune.errors import InputError

BACKGROUNDS = {"white": 255, "grey": 128, "black": 0}
_SLACK = 0.01  # resampling overshoots a range a little

Range = tuple[float, float]


class Tones(NamedTuple):
    range: Range | None = None  # the values that become 0 and 255, in images that are not of 8 bits
    alpha: str | None = None  # one of `data.alpha`'s choices, if the set has such a band
    window: bool = False  # the set's own images reach far above the range, as scans do

    @classmethod
    def of(cls, preprocess: dict[str, Any]) -> "Tones":
        match preprocess.get("range"), preprocess.get("alpha"):
            case None, None | str() as alpha:
                return cls(None, alpha)
            case [int() | float() as low, int() | float() as high], None | str() as alpha if low < high:
                return cls((low, high), alpha, preprocess.get("window") is True)
        raise InputError("model.json: `preprocess` has a damaged `range` or `alpha`. Copy the file again.")

    def saved(self) -> dict[str, Any]:
        saved = {"range": self.range and list(self.range), "alpha": self.alpha}
        return saved | ({"window": True} if self.window else {})


UNSET = Tones()


def eight_bits(values: np.ndarray, span: Range | None) -> np.ndarray:
    """Without a `span`, integers are taken to have 16 bits, and floats to run to 1 or to 255."""
    if values.dtype == np.uint8:
        return values
    low, high = span or (0, 65535 if values.dtype.kind != "f" else 1 if np.nanmax(values) <= 1 else 255)
    floats = np.nan_to_num(values.astype(np.result_type(values, np.float32)), copy=False, nan=low)
    return ((floats.clip(low, high) - low) * (255 / (high - low))).round().astype(np.uint8)


def flattened(values: np.ndarray, tones: Tones) -> np.ndarray:
    """Grey or colour bytes, laid on the set's background."""
    if values.shape[2] in (1, 3):
        return eight_bits(values, tones.range)
    colours = eight_bits(values[..., :-1], tones.range)
    if tones.alpha == "ignore":
        return colours
    alpha, background = (
        eight_bits(values[..., -1:], (0, opaque(values))),
        BACKGROUNDS.get(tones.alpha or "", 255),
    )
    laid = np.empty_like(colours)
    for start in range(0, len(laid), 256):  # spares memory
        rows = slice(start, start + 256)
        cover = alpha[rows].astype(np.uint16)
        laid[rows] = (colours[rows] * cover + background * (255 - cover) + 127) // 255
    return laid


def fitting_range(low: float, high: float) -> Range:
    """0 to 1, to 255, or to the most of some number of bits, where the values fill enough of that."""
    if not high > low:
        low, high = (min(low, 0), max(high, 1)) if math.isfinite(low) else (0, 1)
    bits = max(math.ceil(math.log2(max(high, 0) + 1)), 8)
    for top, least in ((1, 1 / 8), (255, 1 / 8), (2**bits - 1, 1 / 2)):
        if low >= -_SLACK * top and high <= (1 + _SLACK) * top and high - low >= least * top:
            return 0, top
    return low, high


def choose_tones(
    looks: Sequence[np.ndarray], place: str, config: DataConfig, arrays: bool, earlier: Tones = UNSET
) -> Tones:
    """`arrays` keep all their channels. `earlier` is what the model is known to take."""
    seen = np.concatenate(looks)
    alpha = None if arrays else config.alpha or earlier.alpha
    if not arrays and alpha is None and seen["banded"].any():
        _check_alpha(seen, place)
    span, deep = earlier.range, _deep(seen)
    if config.value_range:
        span = config.value_range[0], config.value_range[1]
    elif len(deep):
        span = _measured(deep, place, earlier.range, arrays or alpha == "channel")
        if not earlier.range:
            _check_levels([deep, *map(_deep, looks)], span, place)
    if not arrays and alpha is None and seen["banded"].any():
        low, high = span or (0, 255)
        shades = np.where(seen["deep"], (seen["shade"] - low) / (high - low), seen["shade"] / 255)
        alpha = "white" if not (shades > 0.8).any() else "grey" if (shades < 0.2).any() else "black"
    if span and len(deep):
        return Tones(span, alpha, far_above(float(np.median(deep["inner_high"])), span))
    return Tones(span, alpha, earlier.window)


def far_above(value: float, span: Range) -> bool:
    return value - span[1] > (span[1] - span[0]) / 2


def _deep(looks: np.ndarray) -> np.ndarray:
    return looks[looks["deep"] & np.isfinite(looks["low"])]


def _check_levels(groups: list[np.ndarray], span: Range, place: str) -> None:
    """Ask if the typical image of the set, which comes first, or of a split would keep a sliver of `span`."""
    width = span[1] - span[0]
    for number, group in enumerate(groups):
        varied = group[group["inner_high"] > group["inner_low"]]
        if not len(varied) or (width <= 255 and not varied["floating"].any()):  # no two values merge
            continue
        low = float(np.quantile(varied["inner_low"], 0.25, method="lower"))
        high = float(np.quantile(varied["inner_high"], 0.75, method="higher"))
        reach = np.quantile(varied["inner_high"] - varied["inner_low"], 0.5, method="lower")
        if high - low < width / 8 or reach < width / 32:
            high = float(np.quantile(varied["inner_high"], 0.5, method="lower"))
            clip = f"{_listed((low, high))} to clip the others, or to " * (high - low < width / 2)
            raise InputError(
                f"data.value_range: the values of {place} need a range of {_listed(span)}, of which "
                f"the typical image{' of one split' * bool(number)} would keep {255 * reach / width + 1:.0f} "
                f"levels. Scale all images alike, or set it to {clip}{_listed(span)}."
            )


def _check_alpha(seen: np.ndarray, place: str) -> None:
    if seen["undeclared"].any():
        doubt = f"{seen['undeclared'].sum():,} TIFFs have a fourth band that is not marked as transparency"
    elif 2 * seen["graded"].sum() > len(seen):
        doubt = "the images' last band would make most of their pixels half transparent, so may be no alpha"
    else:
        return
    raise InputError(
        f"data.alpha: in {place}, {doubt}. Set it to channel if the band is data, such as near infrared, to "
        "ignore to leave it out, or to white, grey or black to lay the images on that."
    )


def _measured(deep: np.ndarray, place: str, earlier: Range | None, all_bands: bool) -> Range:
    low, high = float(deep["low"].min()), float(deep["high"].max())
    usual_low = float(np.quantile(deep["inner_low"], 0.05, method="higher"))
    usual_high = float(np.quantile(deep["inner_high"], 0.95, method="lower"))
    stray = 0 < usual_high - usual_low < (high - low) / 8
    if all_bands and len(banded := deep[deep["banded"]]):
        low, high = min(low, float(banded["band_low"].min())), max(high, float(banded["band_high"].max()))
    start = f"data.value_range: the values of {place} run from {low:g} to {high:g}"
    if earlier:
        slack = (width := earlier[1] - earlier[0]) / 16
        if usual_low < earlier[0] - slack or usual_high > earlier[1] + slack or high - low < width / 16:
            raise InputError(
                f"{start}, and the model takes {earlier[0]:g} to {earlier[1]:g}. "
                f"Set it to {_listed(earlier)} to keep that, or to {_listed((low, high))}."
            )
        return earlier
    if stray:
        raise InputError(
            f"{start}, but nearly all lie from {usual_low:g} to {usual_high:g}, and would keep few levels. "
            f"Set it to {_listed((usual_low, usual_high))} to clip the others, or to {_listed((low, high))}."
        )
    unit = deep["floating"] & (deep["low"] >= -_SLACK) & (deep["high"] <= 1 + _SLACK)
    if high > 64 and (count := (unit & (deep["high"] > deep["low"])).sum()):
        raise InputError(
            f"{start}, but {count:,} of the images stay from 0 to 1, and would turn black. "
            f"Scale them all alike, or set it to {_listed((low, high))} if those are meant to be dark."
        )
    if 2 * deep["uneven"].sum() > len(deep):
        raise InputError(
            f"{start}, but one channel spans so little of that that it would be lost. "
            f"Scale the channels alike, or set it to {_listed((low, high))} to go on without."
        )
    return fitting_range(low, high)


def _listed(span: Range) -> str:
    return f"[{span[0]:g},{span[1]:g}]"
