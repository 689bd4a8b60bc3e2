"""Turning an image's values into stored bytes. Preparation and prediction share this, so they agree."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from hyperprune.data.decoding import BrokenImageError, decoded, opened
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
    with opened(path) as image:
        values = _drafted(image, stored)
    if stored[2] in (2, 4) and values.shape[2] in (1, 3) and tones.alpha == "channel":
        raise InputError(f"{path}: lacks the extra band that the model takes. Give an image that has it.")
    if values.dtype != np.uint8 and "range" in preprocess:
        tones = tones._replace(range=_checked_range(path, values, tones))
    return plain(torch.tensor(fitted(values, stored, tones))[None], preprocess, shape)[0]


def fitted(image: Image.Image | np.ndarray, stored: Shape, tones: Tones = UNSET) -> np.ndarray:
    """The image upright, scaled to cover H×W and cut to it, as H×W×C bytes."""
    values = image if isinstance(image, np.ndarray) else _drafted(image, stored)
    height, width, channels = stored
    if channels in (1, 3):
        return _covering(flattened(values, tones), stored)
    # Apart from the others, or Pillow would weigh them by it.
    values = eight_bits(values, tones.range)
    banded = values.shape[2] in (2, 4)
    band = values[..., -1:] if banded else np.full_like(values[..., :1], 255)
    colours = _covering(values[..., :-1] if banded else values, (height, width, channels - 1))
    return np.dstack([colours, _covering(band, (height, width, 1))])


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


def _drafted(image: Image.Image, stored: Shape) -> np.ndarray:
    image.draft(None, (2 * max(stored[:2]),) * 2)  # a large JPEG decodes much faster at a smaller scale
    return decoded(image)


def _covering(pixels: np.ndarray, stored: Shape) -> np.ndarray:
    if pixels.shape == stored:
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image = image.convert("L" if stored[2] == 1 else "RGB")
    if image.size != (size := (stored[1], stored[0])):
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(stored)
