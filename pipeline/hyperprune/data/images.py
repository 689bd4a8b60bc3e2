"""Decoding image files as people have them. Preparation and prediction share this, so they agree."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from hyperprune.config.listing import IMAGE_SUFFIXES, images_in
from hyperprune.data.info import Shape
from hyperprune.data.transforms import plain
from hyperprune.errors import InputError, gist

__all__ = ["BrokenImageError", "fitted", "images_in", "load_input", "opened", "size_of"]

MAX_PIXELS = 150_000_000
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_TOO_LARGE = f"has over {MAX_PIXELS // 10**6} megapixels, which is the limit"

# MAX_PIXELS takes the place of Pillow's lower threshold. A filter set per call would not be thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BrokenImageError(InputError):
    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}. Replace or remove it.")
        self.summary = f"{path}: {cause}"


def load_input(path: Path, preprocess: dict[str, Any], shape: Shape) -> Tensor:
    """The C×H×W input in [0, 1] that evaluation makes of this file."""
    stored = tuple(preprocess["stored"])
    if stored[2] not in _MODES:
        raise InputError(f"{path}: an image file cannot give the model's {stored[2]} channels. Use Python.")
    with opened(path) as image:
        pixels = fitted(image, stored)
    return plain(torch.tensor(pixels)[None], preprocess, shape)[0]


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    """The file, with only its header read. A failure to decode it in the block names the file."""
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise BrokenImageError(path, _TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BrokenImageError(path, "is empty, or is not an image") from None
    except Exception as error:  # decoders raise errors of every kind
        reason = getattr(error, "strerror", None) or gist(error)
        raise BrokenImageError(path, f"cannot be read ({reason})") from None


def size_of(image: Image.Image) -> Shape:
    """Height, width, and 1 for grey or 3 for colour."""
    grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return image.height, image.width, 1 if grey else 3


def fitted(image: Image.Image, stored: Shape) -> np.ndarray:
    """The image upright, scaled to cover H×W and cut to it, as H×W×C bytes."""
    height, width, channels = stored
    image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes much faster at a smaller scale
    image = _eight_bits(ImageOps.exif_transpose(image))
    if channels in (1, 3) and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(_MODES[channels])
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(stored)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a deeper image white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
    return Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))


@cache
def _formats() -> list[str]:
    """Whatever a file's name, it goes only to these decoders, and not, say, to Ghostscript."""
    known = Image.registered_extensions()
    return list(dict.fromkeys(known[suffix] for suffix in IMAGE_SUFFIXES if suffix in known))
