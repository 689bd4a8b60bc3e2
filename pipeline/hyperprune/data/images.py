"""Turning an image's values into stored bytes. Preparation and prediction share this, so they agree."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from hyperprune.data.decoding import BrokenImageError, decoded, opened, turned
from hyperprune.data.framing import Framing, Size, resized, stored_sizes
from hyperprune.data.info import Shape
from hyperprune.data.looks import look
from hyperprune.data.tones import UNSET, Range, Tones, eight_bits, far_above, fitting_range, flattened
from hyperprune.data.transforms import plain
from hyperprune.datasets.listing import images_in
from hyperprune.errors import InputError

__all__ = ["BrokenImageError", "fitted", "images_in", "load_input", "opened"]


def load_input(path: Path, preprocess: dict[str, Any], shape: Shape) -> Tensor:
    """The C×H×W input in [0, 1] that evaluation makes of this file."""
    stored, tones = tuple(preprocess["stored"]), Tones.of(preprocess)
    if stored[2] > 4:
        raise InputError(f"{path}: an image file cannot give the model's {stored[2]} channels. Use Python.")
    framing = Framing.of(preprocess)
    with opened(path) as image:
        values, own = drafted(image, framing.side or max(stored[:2]))
    if stored[2] in (2, 4) and values.shape[2] in (1, 3) and tones.alpha == "channel":
        raise InputError(f"{path}: lacks the extra band that the model takes. Give an image that has it.")
    if values.dtype != np.uint8 and "range" in preprocess:
        tones = tones._replace(range=_checked_range(path, values, tones))
    if "framing" in preprocess:
        pixels = framing.applied(scaled_down(values, own, stored[2], tones, framing.side), own)
    else:
        pixels = fitted(values, stored, tones)
    return plain(torch.tensor(pixels)[None], preprocess, shape)[0]


def scaled_down(values: np.ndarray, own: Size, depth: int, tones: Tones, side: int) -> np.ndarray:
    """The whole picture as it is stored. Lanczos keeps the detail that the model's own resize would meet."""
    height, width = stored_sizes(np.array(own), side).tolist()
    return resized(_bytes(values, depth, tones), (height, width), "lanczos")


def drafted(image: Image.Image, side: int) -> tuple[np.ndarray, Size]:
    """The values of a picture that is wanted with this shorter side, and its full size when upright."""
    stated = image.size
    image.draft(None, (2 * side,) * 2)  # a large JPEG decodes much faster at a smaller scale
    smaller, values = image.size != stated, decoded(image)
    if not smaller:
        return values, (values.shape[0], values.shape[1])
    return values, stated if turned(image) else stated[::-1]


def fitted(image: Image.Image | np.ndarray, stored: Shape, tones: Tones = UNSET) -> np.ndarray:
    """The image upright, scaled to cover H×W and cut to it, as H×W×C bytes."""
    values = image if isinstance(image, np.ndarray) else drafted(image, max(stored[:2]))[0]
    pixels = _bytes(values, stored[2], tones)
    if pixels.shape == stored:
        return pixels
    parts = [pixels] if stored[2] == 3 else np.dsplit(pixels, stored[2])  # Pillow would take a band for alpha
    images = (Image.fromarray(part[..., 0] if part.shape[2] == 1 else part) for part in parts)
    return np.dstack(
        [np.asarray(ImageOps.fit(each, stored[1::-1], Image.Resampling.BILINEAR)) for each in images]
    )


def _bytes(values: np.ndarray, depth: int, tones: Tones) -> np.ndarray:
    """Grey or colour, and with a `depth` of 2 or 4 the extra band."""
    if depth in (1, 3):
        return _converted(flattened(values, tones), depth)
    values = eight_bits(values, tones.range)
    banded = values.shape[2] in (2, 4)
    band = values[..., -1:] if banded else np.full_like(values[..., :1], 255)
    return np.dstack([_converted(values[..., :-1] if banded else values, depth - 1), band])


def _converted(pixels: np.ndarray, depth: int) -> np.ndarray:
    if pixels.shape[2] == depth:
        return pixels
    return pixels.repeat(3, 2) if depth == 3 else np.asarray(Image.fromarray(pixels).convert("L"))[..., None]


def _checked_range(path: Path, values: np.ndarray, tones: Tones) -> Range:
    """The model's range, unless the file would come out blank. A model that saw only 8 bits knows none."""
    seen = look(values)
    low, high = tones.range or fitting_range(seen.low, seen.high)
    white = not tones.window and far_above(seen.inner_high, (low, high)) and (values > high).mean() > 0.5
    unit = seen.floating and seen.low >= 0 and seen.high <= 1 < high / 255
    if seen.low < seen.high and (unit or white or seen.inner_low > high or seen.inner_high < low):
        raise InputError(
            f"{path}: has values from {seen.low:g} to {seen.high:g}, and the model takes {low:g} to "
            f"{high:g}. Scale it as the training images were."
        )
    return low, high
