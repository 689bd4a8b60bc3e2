"""Pictures with a mask or boxes drawn on them, and the classes named."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import distance_transform_edt

from hyperprune.report.colours import colour_of, is_background, overlay

_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
_COARSE = 128  # places along the longer side, among which a region's middle is sought
_SPECK = 4  # of those places


def with_mask(picture: Image.Image, mask: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """Each class but a speck is named where it is widest, or above that if the name would hide it."""
    tint = overlay(mask, classes).convert("RGBA")
    (drawn := picture.copy()).paste(tint, mask=tint)
    step, tags = -(-max(mask.shape) // _COARSE), _Tags(drawn)
    coarse = mask[::step, ::step]
    for k in sorted(np.unique(coarse).tolist(), key=lambda k: -np.count_nonzero(coarse == k)):
        if not is_background(classes[k]) and np.count_nonzero(coarse == k) >= _SPECK:
            depths = distance_transform_edt(np.pad(coarse == k, 1))[1:-1, 1:-1]
            row, column = divmod(int(depths.argmax()), coarse.shape[1])
            depth = depths[row, column]
            roomy = 20 * depth > max(coarse.shape)
            tags.put(classes[k], k, column * step, (row if roomy else row - depth) * step, centred=roomy)
    return drawn


def with_boxes(picture: Image.Image, boxes: np.ndarray, classes: Sequence[str]) -> Image.Image:
    """`boxes` are rows of x1, y1, x2, y2, class and score, the best first."""
    drawn = picture.copy()
    pen, tags = ImageDraw.Draw(drawn), _Tags(drawn)
    for *corners, k, _ in boxes[::-1].tolist():
        pen.rectangle(corners, outline=colour_of(int(k)), width=max(1, round(max(drawn.size) / 350)))
    for left, top, _, _, k, score in boxes.tolist():
        tags.put(f"{classes[int(k)]} {score:.2f}", int(k), left, top, centred=False)
    return drawn


class _Tags:
    """Names on their class's colour. One that would cover another, or much of the picture, is left out."""

    def __init__(self, picture: Image.Image) -> None:
        self._pen, self._size = ImageDraw.Draw(picture), picture.size
        self._font = ImageFont.truetype(_FONT, max(9, max(picture.size) // 55))
        self._taken: list[tuple[float, float, float, float]] = []

    def put(self, name: str, k: int, x: float, y: float, centred: bool) -> None:
        """Unless `centred`, the place is its lower left corner."""
        text, margin = " ".join(name.split()), self._font.size / 5
        width, height = self._font.getlength(text) + 2 * margin, self._font.size + 2 * margin
        x, y = (x - width / 2, y - height / 2) if centred else (x, y - height)
        x, y = max(0, min(x, self._size[0] - width)), max(0, min(y, self._size[1] - height))
        covers = any(
            x < x2 and x1 < x + width and y < y2 and y1 < y + height for x1, y1, x2, y2 in self._taken
        )
        if covers or 20 * width * height > self._size[0] * self._size[1]:
            return
        self._taken.append((x, y, x + width, y + height))
        self._pen.rectangle(self._taken[-1], colour_of(k))
        ink = "black" if np.dot(colour_of(k), (0.3, 0.59, 0.11)) > 130 else "white"
        self._pen.text((x + margin, y + height / 2), text, ink, self._font, anchor="lm")
