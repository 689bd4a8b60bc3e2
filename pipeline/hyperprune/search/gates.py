"""Generators of channel logits, Gumbel gates and the resource loss.

After Gao et al., Device-Wise Federated Network Pruning, CVPR 2024.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

OPEN = 3.0  # added to every logit, so that all channels start open
THRESHOLD = math.log(math.log(2))  # where a hard gate is open half of the time
_CODE, _HIDDEN = 64, 128


class Hypernetwork(nn.Module):
    """A GRU runs along a fixed code for each group; a weight-normalised head for each gives its logits."""

    RATE, DECAY = 1e-3, 1e-2
    code: Tensor

    def __init__(self, units: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("code", nn.init.orthogonal_(torch.empty(len(units), _CODE)))
        self.gru = nn.GRU(_CODE, _HIDDEN, bidirectional=True)
        self.norm = nn.LayerNorm(2 * _HIDDEN)
        # All the heads are rows of one matrix.
        self.units = list(units)
        self.direction = nn.Linear(2 * _HIDDEN, sum(units), bias=False).weight
        self.length = nn.Parameter(self.direction.detach().norm(dim=1))

    def forward(self) -> Tensor:
        features = self.norm(self.gru(self.code)[0]).relu()
        heads = zip(self.direction.split(self.units), features, strict=True)
        raw = torch.cat([head @ feature for head, feature in heads])
        return raw * self.length / self.direction.norm(dim=1) + OPEN


class PlainLogits(nn.Module):
    """One free parameter for each unit."""

    RATE, DECAY = 0.1, 1e-3

    def __init__(self, units: Sequence[int]) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(sum(units)))

    def forward(self) -> Tensor:
        return self.logits + OPEN


GENERATORS: dict[str, type[Hypernetwork] | type[PlainLogits]] = {
    "hypernet": Hypernetwork,
    "logits": PlainLogits,
}


def soft_gates(z: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    uniform = torch.rand(z.shape, generator=generator, device=z.device).clamp(1e-10, 1 - 1e-7)
    return torch.sigmoid((z - (-uniform.log()).log()) / temperature)


def harden(soft: Tensor) -> Tensor:
    """Exactly 0 or 1, with the gradient of `soft`."""
    return (soft >= 0.5).to(soft.dtype) + (soft - soft.detach())


def resource_loss(cost: Tensor, ceiling: float) -> Tensor:
    """|ln(cost / ceiling)|, with no gradient within 1% of the ceiling."""
    ratio = cost / ceiling
    loss = ratio.log().abs()
    return torch.where((ratio - 1).abs() <= 0.01, loss.detach(), loss)
