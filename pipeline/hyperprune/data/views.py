"""Two random views of each image, for contrastive pretraining.

Choices are made on the host, so that picking the images for an operation never waits for the device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperprune.data import distortions
from hyperprune.data.info import Shape
from hyperprune.data.stores import to_device

JITTER_PROBABILITY, GREY_PROBABILITY = 0.8, 0.2
SIGMAS = (0.1, 2.0)
_ASPECT, _TRIES = 4 / 3, 10
_JITTERS = (distortions.brightness, distortions.contrast, distortions.saturation, distortions.hue)

# The uniform numbers behind one view of one image.
_DRAWN = np.dtype(
    [
        *((name, np.float32, _TRIES) for name in ("area", "aspect")),
        *((name, np.float32, len(_JITTERS)) for name in ("amounts", "order")),
        *((name, np.float32) for name in ("top", "left", "flip", "jitter", "grey", "blur", "sigma", "solar")),
    ]
)
VIEW_DRAWS = _DRAWN.itemsize // 4


@dataclass(frozen=True)
class Views:
    min_area: float  # least share of the image that a crop keeps
    jitter: tuple[float, float, float, float]  # brightness, contrast, saturation, hue
    blur: tuple[float, float]  # probabilities for view 1 and view 2
    solarise: tuple[float, float]  # as `blur`
    flip: bool


def two_views(images: Tensor, draws: np.ndarray, views: Views, shape: Shape, stretch: Any = 1.0) -> Tensor:
    """N×2×C×H×W inputs from N×H×W×C bytes and N×2×VIEW_DRAWS draws. Each view alone is channels-last.

    `stretch` is how much wider than it looks each image is, in a view's terms.
    """
    channels, height, width = shape
    inputs = torch.empty(2, len(images), height, width, channels, device=images.device).permute(1, 0, 4, 2, 3)
    if len(images):
        # Colour operations are several times faster on planes than on interleaved channels.
        planes = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format).div_(255)
        for view in range(2):
            drawn = np.ascontiguousarray(draws[:, view]).view(_DRAWN)[:, 0]
            inputs[:, view] = _view(planes, drawn, views, view, (height, width), stretch)
    return inputs


def _view(
    images: Tensor, drawn: np.ndarray, views: Views, view: int, size: tuple[int, int], stretch: Any
) -> Tensor:
    boxes = to_device(_boxes(drawn, views.min_area, images.shape[2], images.shape[3], stretch), images.device)
    # Mirroring commutes with all that follows, so it is part of the crop.
    mirrored = to_device(drawn["flip"] < (0.5 if views.flip else 0), images.device)
    images = distortions.resized_crop(images, boxes, mirrored, size)
    _jitter(images, drawn, views.jitter)
    if images.shape[1] == 3:
        _apply(images, drawn["grey"] < GREY_PROBABILITY, lambda some: distortions.grey(some).expand_as(some))
    sigmas = SIGMAS[0] + (SIGMAS[1] - SIGMAS[0]) * drawn["sigma"]
    _apply(images, drawn["blur"] < views.blur[view], distortions.blur, sigmas)
    _apply(images, drawn["solar"] < views.solarise[view], distortions.solarise)
    return images.clamp_(0, 1)


def _boxes(drawn: np.ndarray, min_area: float, height: int, width: int, stretch: Any = 1.0) -> np.ndarray:
    """Top, left, height and width of the first try that fits, or else of the largest box of a fit aspect."""
    areas = height * width * (min_area + (1 - min_area) * drawn["area"])
    stretch = np.reshape(stretch, (-1, 1))
    aspects = _ASPECT ** (2 * drawn["aspect"] - 1) / stretch.astype(np.float32)
    tries = np.sqrt(np.stack([areas / aspects, areas * aspects], 2)).round()
    fits = ((tries >= 1) & (tries <= (height, width))).all(2)
    largest = (
        np.hstack([width * _ASPECT * stretch, height * _ASPECT / stretch]).round().clip(1, (height, width))
    )
    sizes = np.where(fits.any(1)[:, None], tries[np.arange(len(tries)), fits.argmax(1)], largest)
    room = (height, width) - sizes
    corners = np.floor(np.stack([drawn["top"], drawn["left"]], 1) * (room + 1)).clip(max=room)
    return np.concatenate([corners, sizes], 1).astype(np.float32)


def _jitter(images: Tensor, drawn: np.ndarray, strengths: tuple[float, ...]) -> None:
    """The four changes of colour, in each image's own order. Only colour images have saturation and hue."""
    jittered, order = drawn["jitter"] < JITTER_PROBABILITY, drawn["order"].argsort(1)
    for kinds in order.T:
        for kind, change in enumerate(_JITTERS if images.shape[1] == 3 else _JITTERS[:2]):
            if strength := strengths[kind]:
                middle = 0 if change is distortions.hue else 1
                low = max(middle - strength, 0) if middle else -strength
                amounts = low + (middle + strength - low) * drawn["amounts"][:, kind]
                _apply(images, jittered & (kinds == kind), change, amounts)


def _apply(images: Tensor, chosen: np.ndarray, change: Callable[..., Tensor], *amounts: np.ndarray) -> None:
    """Change the chosen images in place, each by its own amounts."""
    if chosen.any():
        rows = to_device(np.flatnonzero(chosen), images.device)
        own = (to_device(values[chosen], images.device) for values in amounts)
        images.index_copy_(0, rows, change(images.index_select(0, rows), *own))
