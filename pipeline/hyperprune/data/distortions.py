"""The operations of contrastive views, on N×C×H×W floats in [0, 1], with an amount for each image.

Each gives what torchvision's function of the same purpose gives for one image.
"""

import torch
from torch import Tensor

BLUR_RADIUS = 6  # three times the largest σ
_LUMA = (0.2989, 0.587, 0.114)


def resized_crop(images: Tensor, boxes: Tensor, mirrored: Tensor, size: tuple[int, int]) -> Tensor:
    """Each image's box (top, left, height, width), scaled bilinearly with antialiasing, perhaps mirrored."""
    top, left, height, width = boxes.unbind(1)
    rows = _resampling(top, height, torch.zeros_like(mirrored), images.shape[2], size[0])
    return _filtered(images, rows, _resampling(left, width, mirrored, images.shape[3], size[1]))


def brightness(images: Tensor, factors: Tensor) -> Tensor:
    return (images * _each(factors)).clamp_(0, 1)


def contrast(images: Tensor, factors: Tensor) -> Tensor:
    return _blended(images, grey(images).mean((1, 2, 3), keepdim=True), factors)


def saturation(images: Tensor, factors: Tensor) -> Tensor:
    return _blended(images, grey(images), factors)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn the colour wheel. This avoids the branches of a conversion to HSV, which are slow on a CPU."""
    red, green, blue = images.split(1, 1)
    low = red.minimum(green).minimum(blue)
    chroma = red.maximum(green).maximum(blue).sub_(low)
    sixths = (green + blue).sub_(red).sub_(low).div_(chroma.clamp(min=1e-12)).add_(1).copysign_(green - blue)
    primaries = torch.arange(3, device=images.device).view(3, 1, 1) / 3
    away = torch.add(_each(turns) - primaries, sixths, alpha=1 / 6)
    # A channel is full within a sixth of a turn of its primary, and empty beyond two sixths.
    shares = away.sub_(away.round()).abs_().mul_(-6).add_(2).clamp_(0, 1)
    return shares.mul_(chroma).add_(low)


def grey(images: Tensor) -> Tensor:
    """One channel: the luma of colour images, and the channels' mean of any others."""
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, 1)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """A Gaussian filter, with the image reflected at its edges."""
    return _filtered(images, _gaussian(sigmas, images.shape[2]), _gaussian(sigmas, images.shape[3]))


def solarise(images: Tensor) -> Tensor:
    return images.minimum(1 - images)


def _each(amounts: Tensor) -> Tensor:
    return amounts.view(-1, 1, 1, 1)


def _blended(images: Tensor, other: Tensor, factors: Tensor) -> Tensor:
    return (images * _each(factors)).add_(other * _each(1 - factors)).clamp_(0, 1)


def _filtered(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A separable filter as two matrix products. Each image has its own weights, as outputs × inputs."""
    count, channels, height, _ = images.shape
    across = (images.flatten(1, 2) @ columns.mT).view(count, channels, height, -1)
    return (rows[:, None] @ across).clamp_(0, 1)


def _resampling(start: Tensor, length: Tensor, mirrored: Tensor, inputs: int, outputs: int) -> Tensor:
    """The weights of a triangle filter that takes `length` pixels from `start` to `outputs` pixels."""
    start, length = start[:, None], length[:, None]
    pixels = torch.arange(inputs, device=start.device) + 0.5 - start
    steps = torch.arange(outputs, device=start.device) + 0.5
    centres = torch.where(mirrored[:, None], outputs - steps, steps) * (length / outputs)
    reach = (length / outputs).clamp(min=1)
    pixels = pixels.masked_fill((pixels < 0) | (pixels > length), torch.inf)
    weights = ((pixels / reach)[:, None, :] - (centres / reach)[:, :, None]).abs_().neg_().add_(1).relu_()
    return weights.div_(weights.sum(2, keepdim=True))


def _gaussian(sigmas: Tensor, side: int) -> Tensor:
    radius = min(BLUR_RADIUS, side - 1)
    offsets = torch.arange(-radius, radius + 1, device=sigmas.device)
    # The floor keeps the tails from becoming denormal numbers, with which a CPU is very slow.
    kernels = (-0.5 * (offsets / sigmas[:, None]) ** 2).clamp_(min=-25).softmax(1)
    pixels = torch.arange(side, device=sigmas.device)
    reflected = side - 1 - (side - 1 - (offsets[:, None] + pixels).abs()).abs()
    taps = (reflected[:, :, None] == pixels).to(kernels.dtype)
    return (kernels @ taps.flatten(1)).view(-1, side, side)
