"""Which part of its frames a clip shows. One crop serves all of them."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from hyperprune.config.video import ClipConfig, ViewsConfig
from hyperprune.data.video.video_source import Size

CROP_DRAWS = 3  # uniform numbers for each clip: flip, size, place
_PLACES = [*product((0, 2, 4), repeat=2), *product((1, 3), repeat=2)]
_SCALES = (1, 0.875, 0.75, 0.66)


@dataclass
class Framing(ClipConfig):
    """All that turns a video into an input. A model keeps it as `preprocess["video"]`."""

    short: int = 256  # frames are first scaled to this shorter side
    size: int = 224
    crop: bool = True
    flip: bool = False  # whether a mirror image keeps its class
    template: str | None = None  # which frames were meant, in folders that hold several series
    tones: dict[str, Any] = field(default_factory=dict)  # how frames that are not plain bytes are read

    @classmethod
    def of(cls, preprocess: dict[str, Any]) -> "Framing":
        return cls(**preprocess["video"])

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.segments * self.snippet, 2 if self.input == "flow" else 3, self.size, self.size


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    mirrored: bool = False


def training_box(frame: Size, framing: Framing, draws: np.ndarray) -> Box:
    """TSN's scale jittering and corner cropping."""
    mirrored = bool(framing.flip and draws[0] < 0.5)
    if not framing.crop:
        return evaluation_boxes(frame, framing, ViewsConfig())[0]._replace(mirrored=mirrored)
    scales = _SCALES if framing.input in ("rgb", "bandpass") else _SCALES[:-1]
    sides = [max(int(min(frame) * scale), 1) for scale in scales]
    sides = [framing.size if abs(side - framing.size) <= 2 else side for side in sides]
    pairs = [(a, b) for (i, a), (j, b) in product(enumerate(sides), repeat=2) if abs(i - j) <= 1]
    height, width = pairs[int(draws[1] * len(pairs))]
    down, right = _PLACES[int(draws[2] * len(_PLACES))]
    return Box(down * ((frame[0] - height) // 4), right * ((frame[1] - width) // 4), height, width, mirrored)


def evaluation_boxes(frame: Size, framing: Framing, views: ViewsConfig) -> list[Box]:
    side = min(frame) if views.full_resolution else framing.size
    bottom, right = frame[0] - side, frame[1] - side
    corners = [(bottom // 2, right // 2)]
    if views.crops == 3:
        corners += [(bottom // 2, 0), (bottom // 2, right)] if right >= bottom else []
        corners += [(0, right // 2), (bottom, right // 2)] if right < bottom else []
    elif views.crops > 3:
        corners += product((0, bottom), (0, right))
    mirrors = (False, True) if views.crops == 10 and framing.flip else (False,)
    return [Box(top, left, side, side, mirrored) for mirrored in mirrors for top, left in corners]


def cut(frames: np.ndarray, box: Box, size: int) -> np.ndarray:
    """From F×H×W×C bytes to F×C×size×size. Two channels are flow, whose x turns round in a mirror."""
    window = frames[:, box.top : box.top + box.height, box.left : box.left + box.width]
    pixels = torch.from_numpy(window).permute(0, 3, 1, 2)
    if pixels.shape[2:] != (size, size):
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        pixels = functional.interpolate(pixels, (size, size), mode="bilinear", antialias=True)
    if box.mirrored:
        pixels = pixels.flip(3)
        if pixels.shape[1] == 2:
            pixels[:, 0] = 255 - pixels[:, 0]
    return pixels.contiguous().numpy()
