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


class _Recurrent(nn.Module):
    """A GRU runs along a code for each group, and a head for each gives its logits."""

    RATE, DECAY = 1e-3, 1e-2

    def _build(self, units: Sequence[int]) -> None:
        self.gru = nn.GRU(_CODE, _HIDDEN, bidirectional=True)
        self.norm = nn.LayerNorm(2 * _HIDDEN)
        # All the heads are rows of one matrix.
        self.units = list(units)
        self.direction = nn.Linear(2 * _HIDDEN, sum(units), bias=False).weight

    def _logits(self, code: Tensor) -> Tensor:
        """From [groups, ..., code] to [..., units]."""
        features = self.norm(self.gru(code)[0]).relu()
        heads = zip(self.direction.split(self.units), features, strict=True)
        return torch.cat([feature @ head.T for head, feature in heads], -1)


class Hypernetwork(_Recurrent):
    """The code is fixed, and the heads are weight-normalised."""

    code: Tensor

    def __init__(self, units: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("code", nn.init.orthogonal_(torch.empty(len(units), _CODE)))
        self._build(units)
        self.length = nn.Parameter(self.direction.detach().norm(dim=1))

    def forward(self) -> Tensor:
        return self._logits(self.code) * self.length / self.direction.norm(dim=1) + OPEN


class DeviceHypernetwork(_Recurrent):
    """Each client has a code of its own: a separate parameter, so that it rests while its owner does."""

    def __init__(self, units: Sequence[int], clients: int) -> None:
        super().__init__()
        self.codes = nn.ParameterList(torch.randn(len(units), _CODE) for _ in range(clients))
        self._build(units)

    def forward(self, clients: Sequence[int]) -> Tensor:
        return self._logits(torch.stack([self.codes[client] for client in clients], 1)) + OPEN


class PlainLogits(nn.Module):
    """One free parameter for each unit."""

    RATE, DECAY = 0.1, 1e-3

    def __init__(self, units: Sequence[int]) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(sum(units)))

    def forward(self) -> Tensor:
        return self.logits + OPEN


class DeviceLogits(nn.Module):
    def __init__(self, units: Sequence[int], clients: int) -> None:
        super().__init__()
        self.rows = nn.ModuleList(PlainLogits(units) for _ in range(clients))

    def forward(self, clients: Sequence[int]) -> Tensor:
        return torch.stack([self.rows[client]() for client in clients])


GENERATORS: dict[str, type[Hypernetwork] | type[PlainLogits]] = {
    "hypernet": Hypernetwork,
    "logits": PlainLogits,
}
DEVICE_GENERATORS = {"hypernet": DeviceHypernetwork, "logits": DeviceLogits}


def gumbel(like: Tensor, generator: torch.Generator) -> Tensor:
    uniform = torch.rand(like.shape, generator=generator, device=like.device).clamp(1e-10, 1 - 1e-7)
    return -(-uniform.log()).log()


def soft_gates(z: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    return torch.sigmoid((z + gumbel(z, generator)) / temperature)


def open_chance(z: Tensor) -> Tensor:
    """That a hard gate is open."""
    return -torch.expm1(-z.clamp(max=20).exp())


def harden(soft: Tensor) -> Tensor:
    """Exactly 0 or 1, with the gradient of `soft`."""
    return (soft >= 0.5).to(soft.dtype) + (soft - soft.detach())


def resource_loss(cost: Tensor, ceiling: float) -> Tensor:
    """|ln(cost / ceiling)|, with no gradient within 1% of the ceiling."""
    ratio = cost / ceiling
    loss = ratio.log().abs()
    return torch.where((ratio - 1).abs() <= 0.01, loss.detach(), loss)
