"""One colour for each class, the same in the report and in what `predict` writes."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image

from hyperprune.config.data import IGNORED

Colour = tuple[int, int, int]
_FIRST = bytes.fromhex("2f7de1 e8312f 2ab34b ffd91a d940e0 22dfe6 ff8a14 6424b8 ffb8cf 8a5520 c4ff6b 00786b")
_TINT, _SHADE = 170, 230  # of 255: how much a class covers the picture, and how much black does if unlabelled
# Ottosson's Oklab, in which distances are about as the eye sees them.
_CONES = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
_OKLAB = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]


def colour_of(index: int) -> Colour:
    return _colours()[index % IGNORED]


def as_hex(index: int) -> str:
    return f"#{bytes(colour_of(index)).hex()}"


@cache
def _colours() -> list[Colour]:
    """After the first few, each is the farthest from all before it, as Glasbey and others do (2007)."""
    first = np.reshape([*_FIRST], (-1, 3))
    grid = np.indices((16, 16, 16)).reshape(3, -1).T * 17
    candidates = np.concatenate([first, grid[grid.max(1) > 140]])
    seen = np.cbrt((candidates / 255) ** 2.2 @ np.transpose(_CONES)) @ np.transpose(_OKLAB)
    seen[:, 0] *= 0.6  # the picture under a mask changes its lightness
    distances, chosen = 2 * np.hypot(seen[:, 1], seen[:, 2]), []  # and a grey would hardly show on it
    for place in range(IGNORED):
        chosen.append(place if place < len(first) else int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(seen - seen[chosen[-1]], axis=1))
    return [(red, green, blue) for red, green, blue in candidates[chosen].tolist()]


def is_background(name: str) -> bool:
    """Such a class is left clear in a mask."""
    return name.strip("_").lower() == "background"


def paletted(mask: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """The mask's own indices, with a palette that shows them."""
    colours = [(0, 0, 0) if is_background(name) else colour_of(k) for k, name in enumerate(classes)]
    image = Image.fromarray(mask)
    image.putpalette(bytes(np.array(colours, np.uint8)).ljust(3 * 256, b"\0"))
    return image


def overlay(mask: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """To be laid on its picture."""
    image, alphas = paletted(mask, classes), bytes(0 if is_background(name) else _TINT for name in classes)
    image.info["transparency"] = alphas.ljust(256, bytes([_SHADE]))
    return image
