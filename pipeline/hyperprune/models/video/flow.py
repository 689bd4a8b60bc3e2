"""Optical flow that is computed inside the network, without gradients."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LIMIT, STD = 20, 0.226  # of stored flow: the pixels at its ends, and its spread on [0, 1]


class ComputedFlow(nn.Module):
    """From snippets, N×L×3×H×W in [0, 1], to L−1 fields with x and y interleaved, scaled like stored flow."""

    stays_whole = True  # tells the tracer

    def fields(self, snippets: Tensor) -> Tensor:
        """(N·(L−1))×2×H×W, in pixels."""
        raise NotImplementedError

    def forward(self, snippets: Tensor) -> Tensor:
        with torch.no_grad(), torch.autocast(snippets.device.type, enabled=False):
            fields = self.fields(snippets).clamp(-LIMIT, LIMIT) / (2 * LIMIT * STD)
        return fields.reshape(-1, 2 * (snippets.shape[1] - 1), *snippets.shape[3:])


def _neighbours(snippets: Tensor) -> tuple[Tensor, Tensor]:
    return snippets[:, :-1].flatten(0, 1), snippets[:, 1:].flatten(0, 1)


class TvL1(ComputedFlow):
    """Zach, Pock and Bischof, 2007, unrolled at one scale as in TVNet: Fan and others, CVPR 2018."""

    LAMBDA, THETA, TAU, EPSILON, STEPS = 0.15, 0.3, 0.25, 1e-12, 10
    blur: Tensor

    def __init__(self) -> None:
        super().__init__()
        bell = torch.exp(-((torch.arange(5.0) - 2) ** 2) / (2 * 0.85**2))
        self.register_buffer("blur", (bell[:, None] * bell / bell.sum() ** 2)[None, None], persistent=False)

    def fields(self, snippets: Tensor) -> Tensor:
        grey = 255 * snippets.flatten(0, 1).mean(1, keepdim=True)
        grey = F.conv2d(F.pad(grey, (2, 2, 2, 2), "replicate"), self.blur)
        first, second = _neighbours(grey.reshape(-1, snippets.shape[1], *grey.shape[1:]))
        wide = F.pad(second, (1, 1, 1, 1), "replicate")
        slopes = [wide[..., 1:-1, 2:] - wide[..., 1:-1, :-2], wide[..., 2:, 1:-1] - wide[..., :-2, 1:-1]]
        g = torch.cat(slopes, 1) / 2
        change, steepness = second - first, (g * g).sum(1, keepdim=True) + self.EPSILON
        bound, rate = self.LAMBDA * self.THETA, self.TAU / self.THETA
        u = across = down = torch.zeros_like(g)  # the last two are the dual variable's parts
        for _ in range(self.STEPS):
            residual = change + (g * u).sum(1, keepdim=True)
            divergence = (
                across - F.pad(across[..., :-1], (1, 0)) + down - F.pad(down[..., :-1, :], (0, 0, 1, 0))
            )
            u = u - (residual / steepness).clamp(-bound, bound) * g + self.THETA * divergence
            dx = F.pad(u[..., 1:] - u[..., :-1], (0, 1))
            dy = F.pad(u[..., 1:, :] - u[..., :-1, :], (0, 0, 0, 1))
            scale = 1 + rate * (dx * dx + dy * dy + self.EPSILON).sqrt()
            across, down = (across + rate * dx) / scale, (down + rate * dy) / scale
        return u


class Raft(ComputedFlow):
    """torchvision's small RAFT: Teed and Deng, ECCV 2020."""

    def __init__(self, height: int, width: int) -> None:
        from torchvision.models.optical_flow import raft_small

        super().__init__()
        self.raft = raft_small().requires_grad_(False)
        self.outer, self.inner = (height, width), [max(128, 8 * math.ceil(n / 8)) for n in (height, width)]

    def fields(self, snippets: Tensor) -> Tensor:
        pair = [F.interpolate(2 * x - 1, self.inner, mode="bilinear") for x in _neighbours(snippets)]
        field = F.interpolate(self.raft(*pair)[-1], self.outer, mode="bilinear")
        self.raft.corr_block.corr_pyramid = []  # it would hold on to the batch's correlations
        down, across = (outer / inner for outer, inner in zip(self.outer, self.inner, strict=True))
        return torch.stack([across * field[:, 0], down * field[:, 1]], 1)
