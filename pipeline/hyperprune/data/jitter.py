"""Augmenting a batch of pictures together with their masks or boxes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hyperprune.data.framing import Size
from hyperprune.data.info import Augmentation
from hyperprune.data.layers import Layer, Move
from hyperprune.data.stores import to_device

_MARGIN = 1 / 16  # of a side: the shift that a picture gets beyond the room that its scale makes


def jittered(
    inputs: Tensor, labels: Tensor, draws: np.ndarray, how: Augmentation, layer: Layer, fill: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Scale jitter (Ghiasi et al., CVPR 2021) and flips. A picture's depend only on its row of `draws`."""
    size, device = (inputs.shape[2], inputs.shape[3]), inputs.device
    if how.scales:
        move = Move(*(to_device(each, device) for each in _drawn(draws, how.scales, size)))
        inputs, labels = _moved(inputs, move, size, fill), layer.moved(labels, move, size)
    if how.flip:
        inputs, labels = flipped(inputs, labels, to_device(draws[:, 0] < 0.5, device), 1, layer)
    return inputs.contiguous(memory_format=torch.channels_last), labels


def flipped(inputs: Tensor, labels: Tensor, chosen: Tensor, axis: int, layer: Layer) -> tuple[Tensor, Tensor]:
    """The `chosen` pictures, upside down for the `axis` 0 and mirrored for 1."""
    turned = layer.flipped(labels, axis, (inputs.shape[2], inputs.shape[3]))
    return (
        torch.where(chosen.view(-1, 1, 1, 1), inputs.flip(2 + axis), inputs),
        torch.where(chosen.view(-1, 1, 1), turned, labels),
    )


def _drawn(draws: np.ndarray, scales: Sequence[float], size: Size) -> tuple[np.ndarray, np.ndarray]:
    """A `Move`'s scales, which are spread evenly in their logarithm, and its shifts."""
    low, high = scales
    scale = low * (high / low) ** draws[:, [3, 3]].astype(np.float64)
    reach = np.abs(scale - 1) / 2 + _MARGIN
    shift = ((1 - scale) / 2 + reach * (2 * draws[:, 1:3] - 1)) * size
    return scale.astype(np.float32), shift.astype(np.float32)


def _moved(inputs: Tensor, move: Move, size: Size, fill: Sequence[float]) -> Tensor:
    down, across = (2 * places / side - 1 for places, side in zip(move.sources(size), size, strict=True))
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), dim=3)
    moved = functional.grid_sample(inputs, grid, padding_mode="border", align_corners=False).clamp_(0, 1)
    outside = move.outside(size)
    for channel, value in zip(moved.unbind(1), fill, strict=True):
        channel.masked_fill_(outside, value)
    return moved
