"""What an image processor does, in our terms. Its classes differ in details, so it is tried, not trusted."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hyperprune.data.framing import Framing, Size, resized

_LEVELS = 1.0  # of 255, on average: Pillow's and torchvision's filters round differently
_SHAPES = (150, 233), (401, 333), (260, 263)


class Feed(NamedTuple):
    framing: Framing | None  # None where none is like it, as when the size follows each picture's own
    mean: list[float]
    std: list[float]
    bgr: bool


def follow(processor: Any, channels: int) -> Feed:
    """It is a `ValueError` if the processor does more to values than to scale and shift each channel."""

    def processed(picture: np.ndarray) -> np.ndarray:
        image = Image.fromarray(picture[..., 0] if channels == 1 else picture)
        values = processor(images=image, return_tensors="pt")["pixel_values"][0]
        if values.ndim != 3 or len(values) != channels:
            raise ValueError(f"it makes inputs of shape {list(values.shape)}, not {channels}×H×W")
        return values.permute(1, 2, 0).double().numpy()

    def middle(*colour: int) -> np.ndarray:
        values = processed(np.full((64, 64, channels), colour[:channels], np.uint8))
        return values[values.shape[0] // 2, values.shape[1] // 2]

    black, colour = middle(0, 0, 0), np.array([51, 102, 204][:channels])
    span = middle(255, 255, 255) - black
    if not (np.isfinite(span) & (span > 0)).all():
        raise ValueError("it does not make white a larger number than black")
    seen = 255 * (middle(*colour) - black) / span
    bgr = not np.allclose(seen, colour, atol=0.1)
    if bgr and not np.allclose(seen[::-1], colour, atol=0.1):
        raise ValueError("it does more to colours than to rescale and normalise them")
    order = slice(None, None, -1 if bgr else 1)
    pictures = [_texture(shape, channels) for shape in _SHAPES]
    wanted = [(255 * (processed(picture) - black) / span)[..., order] for picture in pictures]

    def error(framing: Framing) -> float:
        made = (framing.applied(picture, picture.shape[:2]) for picture in pictures)
        return max(float(np.abs(ours - theirs).mean()) for ours, theirs in zip(made, wanted, strict=True))

    mean, std = ([float(f"{x:.6g}") + 0.0 for x in values[order]] for values in (-black / span, 1 / span))
    if len({each.shape for each in wanted}) > 1:
        return Feed(None, mean, std, bgr)
    best = min(_candidates(processor, wanted[0].shape[:2], mean), key=error)
    return Feed(best if error(best) <= _LEVELS else None, mean, std, bgr)


def _texture(size: Size, channels: int) -> np.ndarray:
    """Fine enough to show a shift of one pixel, or another filter."""
    coarse = np.random.default_rng(0).integers(0, 256, (size[0] // 3, size[1] // 3, channels), np.uint8)
    return resized(coarse, size, "bicubic").copy()


def _candidates(processor: Any, crop: Size, mean: list[float]) -> Iterator[Framing]:
    if timm := getattr(processor, "data_config", None):
        resize = int(crop[0] / timm["crop_pct"]), int(crop[1] / timm["crop_pct"])
        fill = [round(255 * value) for value in mean] if timm["crop_mode"] == "border" else [0]
        yield Framing(resize, crop, timm["crop_mode"], timm["interpolation"], fill)
        return
    resample = getattr(processor, "resample", None)
    interpolation = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    size = getattr(processor, "size", None) or {}
    side = size.get("shortest_edge") or size.get("height") or crop[0]
    # ConvNeXt and PoolFormer enlarge by `crop_pct`, and LeViT by the usual share.
    sides = side, int(side / (getattr(processor, "crop_pct", None) or 1)), int(side * 256 / 224)
    yield Framing(
        (size.get("height") or side, size.get("width") or side), crop, "squash", interpolation, floor=True
    )
    yield from (Framing((each, each), crop, "center", interpolation, floor=True) for each in sides)
