"""From a whole picture to the bytes that a model is evaluated on. Validation and prediction share this."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hyperprune.config.data import MAX_SIDE
from hyperprune.errors import InputError

Size = tuple[int, int]  # height and width
_FILTERS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")


class Transform(NamedTuple):
    """How trained weights were evaluated, in timm's terms."""

    size: Size
    crop_pct: float
    mode: str = "center"
    interpolation: str = "bilinear"
    fill: Sequence[int] = (0,)


class Framing(NamedTuple):
    """A picture, stored with a shorter side of `side` at most, is resized and cut to its middle `crop`."""

    resize: Size
    crop: Size
    mode: str = "center"  # it covers `resize`, or is stretched to it ("squash"), or fits in it ("border")
    interpolation: str = "bilinear"
    fill: Sequence[int] = (0,)  # the border's colour
    side: int = 0
    floor: bool = False  # half a pixel of margin is rounded down, as in transformers, and not to even

    @classmethod
    def of(cls, preprocess: dict[str, Any]) -> "Framing":
        """A model of arrays, or of release 0.1, has no "framing"."""
        try:
            given = {"resize": preprocess["stored"][:2], "crop": preprocess["crop"]}
            framing = cls(**given | preprocess.get("framing", {}))
            (height, width), (rows, columns) = framing.resize, framing.crop
            sides = height, width, rows, columns, framing.side or 1
            if (
                all(type(side) is int and 0 < side <= 16 * MAX_SIDE for side in sides)
                and framing.mode in ("center", "squash", "border")
                and framing.interpolation in _FILTERS
            ):
                return framing._replace(resize=(height, width), crop=(rows, columns))
        except (LookupError, TypeError, ValueError):
            pass
        raise InputError("model.json: `preprocess` has a damaged size or `framing`. Copy the file again.")

    def saved(self, channels: int) -> dict[str, Any]:
        """Covering "stored" and taking its middle "crop" comes close, except where `mode` is another."""
        framing = self._asdict() | {"resize": list(self.resize), "fill": list(self.fill)}
        crop = list(framing.pop("crop"))
        if not self.floor:
            del framing["floor"]
        return {"stored": [*map(max, self.resize, crop), channels], "crop": crop, "framing": framing}

    def resized_size(self, own: Sequence[int]) -> Size:
        """Of a picture that had this size in its file, rounded as torchvision and timm round it."""
        (height, width), (rows, columns) = own, self.resize
        if self.mode == "squash":
            return self.resize
        if self.mode == "center" and rows == columns:
            return (rows, rows * width // height) if height < width else (rows * height // width, rows)
        ratio = (max if self.mode == "border" else min)(height / rows, width / columns)
        return max(round(height / ratio), 1), max(round(width / ratio), 1)

    def applied(self, picture: np.ndarray, own: Sequence[int]) -> np.ndarray:
        size = self.resized_size(own)
        kept = min(size[0], self.crop[0]), min(size[1], self.crop[1])
        rounded = int if self.floor else round
        top, left = (rounded((whole - part) / 2) for whole, part in zip(size, kept, strict=True))
        if size[0] * size[1] > 16 * kept[0] * kept[1]:  # a sliver, which enlarged whole could fill the memory
            box = np.divide([left, top, left + kept[1], top + kept[0]], size[::-1] * 2) * (
                picture.shape[1::-1] * 2
            )
            middle = resized(picture, kept, self.interpolation, tuple(box))
        else:
            middle = resized(picture, size, self.interpolation)[top : top + kept[0], left : left + kept[1]]
        if kept == self.crop:
            return middle
        padded = np.full((*self.crop, picture.shape[2]), np.resize(self.fill, picture.shape[2]), np.uint8)
        top, left = (self.crop[0] - kept[0]) // 2, (self.crop[1] - kept[1]) // 2
        padded[top : top + kept[0], left : left + kept[1]] = middle
        return padded


def stored_sizes(own: np.ndarray, side: int) -> np.ndarray:
    """Heights and widths, scaled down to a shorter side of `side`."""
    return (own * np.minimum(side / own.min(-1, keepdims=True), 1)).round().astype(np.int64)


def resized(picture: np.ndarray, size: Size, interpolation: str, box: Any = None) -> np.ndarray:
    """H×W×C bytes. An extra band goes apart from the others, or Pillow would weigh them by it."""
    if picture.shape[:2] == size and box is None:
        return picture
    if picture.shape[2] not in (1, 3):
        return np.dstack(
            [resized(band, size, interpolation, box) for band in np.dsplit(picture, picture.shape[2])]
        )
    from PIL import Image  # jobs on arrays start sooner without it

    image = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
    return np.atleast_3d(np.asarray(image.resize(size[::-1], Image.Resampling[interpolation.upper()], box)))
