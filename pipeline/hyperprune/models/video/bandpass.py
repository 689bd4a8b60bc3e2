"""The motion band-pass module: Huang and Bors, WACV 2022."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def laplacian_of_gaussian(sigma: float, size: int) -> Tensor:
    """Scaled to sum to 1. The sum is nearly 0 before that, hence float64."""
    squares = (torch.arange(size, dtype=torch.float64) - size // 2) ** 2
    r = (squares[:, None] + squares) / (2 * sigma**2)
    kernel = -(1 - r) * torch.exp(-r) / (math.pi * sigma**4)
    return kernel / kernel.sum()


class BandPass(nn.Module):
    """Two depthwise filters on (N·frames)×C×H×W, where `side` is the smaller of H and W.

    With `stride` 3, each snippet of three frames becomes one image. With 1, the ends are repeated.
    """

    def __init__(self, channels: int, sigma: float, size: int, side: int, frames: int, stride: int) -> None:
        super().__init__()
        self.frames = frames
        self.edges, size = ("reflect", size) if side > size // 2 else ("replicate", 3)
        self.time = nn.Conv2d(channels, channels, (3, 1), (stride, 1), groups=channels, bias=False)
        self.space = nn.Conv2d(channels, channels, size, groups=channels, bias=False)
        with torch.no_grad():
            self.time.weight.copy_(torch.tensor([[-1.0], [2.0], [-1.0]]) / 3)
            self.space.weight.copy_(laplacian_of_gaussian(sigma, size))

    def forward(self, x: Tensor) -> Tensor:
        # The filters commute. With time first, a snippet needs one spatial pass and not three.
        channels, height, width = x.shape[1:]
        with torch.autocast(x.device.type, enabled=False):
            x = (
                x.to(self.time.weight.dtype)
                .reshape(-1, self.frames, channels, height * width)
                .transpose(1, 2)
            )
            x = self.time(F.pad(x, (0, 0, 1, 1), "replicate") if self.time.stride[0] == 1 else x)
            x = x.transpose(1, 2).reshape(-1, channels, height, width)
            return self.space(F.pad(x, [self.space.kernel_size[0] // 2] * 4, self.edges))
