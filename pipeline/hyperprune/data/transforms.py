"""Turning a batch of stored bytes, N×H×W×C, into network inputs, with a few tensor operations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hyperprune.data.info import Augmentation, Shape

DRAWS = 5  # uniform numbers for each image: flip, top, left, area, aspect
_ASPECT = 4 / 3


def plain(images: Tensor, preprocess: dict[str, Any], shape: Shape) -> Tensor:
    """What evaluation sees."""
    if "values" in preprocess:  # arrays as they are
        return images.view(getattr(torch, preprocess["values"]["dtype"])).float().view(len(images), *shape)
    height, width = preprocess["crop"]
    top, left = (images.shape[1] - height) // 2, (images.shape[2] - width) // 2
    return _resized(_floats(images[:, top : top + height, left : left + width]), shape)


def augmented(
    images: Tensor, draws: Tensor, how: Augmentation, preprocess: dict[str, Any], shape: Shape, sizes: Tensor
) -> Tensor:
    """What training sees. An image's result depends only on its own rows of `draws` and `sizes`.

    `sizes` are heights and widths: for resized crops each picture's own, and for shifts what it fills.
    """
    mirrored = draws[:, 0] < (0.5 if how.flip else 0)
    if how.min_area is not None:
        stretch = sizes[:, 1] / sizes[:, 0] * shape[1] / shape[2]
        return _resized(_zoomed(images, draws, mirrored, how.min_area, shape, stretch), shape)
    if how.padding and "values" not in preprocess:
        images = _shifted(images, draws, how.padding, preprocess["crop"], sizes)
    inputs = plain(images, preprocess, shape)
    if how.padding and "values" in preprocess:
        inputs = _shifted(inputs.permute(0, 2, 3, 1), draws, how.padding, [*shape[1:]], sizes).permute(
            0, 3, 1, 2
        )
    return _flipped(inputs, mirrored) if how.flip else inputs


def _floats(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.channels_last).div_(255)


def _resized(inputs: Tensor, shape: Shape) -> Tensor:
    if inputs.shape[2:] != shape[1:]:
        inputs = functional.interpolate(inputs, shape[1:], mode="bilinear", antialias=True).clamp_(0, 1)
    return inputs.expand(-1, *shape).contiguous(memory_format=torch.channels_last)


def _flipped(inputs: Tensor, mirrored: Tensor) -> Tensor:
    images = inputs.permute(0, 2, 3, 1)
    return torch.where(mirrored.view(-1, 1, 1, 1), images.flip(2), images).permute(0, 3, 1, 2)


def _shifted(images: Tensor, draws: Tensor, padding: int, window: list[int], sizes: Tensor) -> Tensor:
    """Pad with black, and take each image's own window from a view of all of them."""
    (count, _, _, channels), (height, width) = images.shape, window
    padded = functional.pad(images, (0, 0, padding, padding, padding, padding)).flatten(2)
    windows = padded.unfold(1, height, 1).unfold(2, width * channels, channels)
    room = torch.stack([sizes[:, 0] - height, sizes[:, 1] - width], 1) + 2 * padding
    top, left = (draws[:, 1:3] * (room + 1)).long().minimum(room).unbind(1)
    return windows[torch.arange(count, device=images.device), top, left].reshape(count, *window, channels)


def _zoomed(
    images: Tensor, draws: Tensor, mirrored: Tensor, min_area: float, shape: Shape, stretch: Tensor
) -> Tensor:
    """A random resized crop and the flip, as one resampling in coordinates from −1 to 1.

    `stretch` is each picture's own aspect over the input's.
    """
    _, top, left, area, aspect = draws.unbind(1)
    area = min_area + (1 - min_area) * area
    aspect = _ASPECT ** (2 * aspect - 1) / stretch
    height, width = (area / aspect).sqrt().clamp(max=1), (area * aspect).sqrt().clamp(max=1)
    height, width = height.minimum(width * stretch * _ASPECT), width.minimum(height / stretch * _ASPECT)
    rows = _samples((1 - height) * (2 * top - 1), height, shape[1])
    columns = _samples((1 - width) * (2 * left - 1), torch.where(mirrored, -width, width), shape[2])
    zoomed = torch.empty(len(images), *shape[1:], images.shape[3], device=images.device).permute(0, 3, 1, 2)
    step = 4 if images.is_cpu else len(images)  # a few at a time stay in a CPU's cache
    for some, down, across, out in zip(
        *(each.split(step) for each in (images, rows, columns, zoomed)), strict=True
    ):
        grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), dim=3)
        out.copy_(functional.grid_sample(_floats(some), grid, padding_mode="border", align_corners=False))
    return zoomed.clamp_(0, 1)


def _samples(middle: Tensor, reach: Tensor, count: int) -> Tensor:
    """The centres of `count` pixels that span `middle` ± `reach`."""
    steps = (2 * torch.arange(count, device=middle.device) + 1) / count - 1
    return middle[:, None] + reach[:, None] * steps
