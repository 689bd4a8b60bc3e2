"""The operations that a search chooses among, and the edge that holds them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.config.spaces import BLOCK, NONE, SKIP
from hyperprune.models.choice import Choice


def conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, dilation: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias=False)


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, affine: bool = True, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        conv(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs, affine=affine)
    )


def relu_conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, affine: bool = True
) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), *conv_norm(inputs, outputs, kernel, stride, affine))


class DropPath(nn.Module):
    """Zeroes a branch for some examples. Retraining sets the rate."""

    rate = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(1 - self.rate).div_(1 - self.rate)


class Reduce(nn.Module):
    """Halves the resolution with two 1×1 convolutions, which read pixels one apart."""

    def __init__(self, inputs: int, outputs: int, affine: bool) -> None:
        super().__init__()
        self.even, self.odd = conv(inputs, outputs // 2, 1), conv(inputs, outputs - outputs // 2, 1)
        self.norm = nn.BatchNorm2d(outputs, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        shifted = F.pad(x, (0, 1, 0, 1))[:, :, 1::2, 1::2]
        return self.norm(torch.cat([self.even(x[:, :, ::2, ::2]), self.odd(shifted)], 1))


def cell_operation(name: str, width: int, stride: int, affine: bool, pool_norm: bool = False) -> nn.Module:
    def separable(stride: int, dilation: int = 1) -> list[nn.Module]:
        depthwise = conv(width, width, int(name[-1]), stride, width, dilation)
        return [nn.ReLU(), depthwise, *conv_norm(width, width, 1, affine=affine)]

    layers: list[nn.Module]
    if name == SKIP:
        if stride == 1:
            return nn.Identity()
        layers = [Reduce(width, width, affine)]
    elif "pool" in name:
        pool = (
            nn.MaxPool2d(3, stride, 1)
            if "max" in name
            else nn.AvgPool2d(3, stride, 1, count_include_pad=False)
        )
        layers = [pool, *([nn.BatchNorm2d(width, affine=False)] if pool_norm else [])]
    elif name.startswith("nor"):
        layers = [*relu_conv_norm(width, width, int(name[-1]), stride, affine)]
    else:
        layers = separable(stride) + separable(1) if name.startswith("sep") else separable(stride, 2)
    return nn.Sequential(*layers, DropPath())


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mobile_operation(name: str, inputs: int, outputs: int, stride: int, affine: bool) -> nn.Module:
    same = inputs == outputs and stride == 1
    if not (block := BLOCK.fullmatch(name)):
        return nn.Identity() if same else conv_norm(inputs, outputs, 1, stride, affine)
    hidden = inputs * int(block[1])
    layers = [*conv_norm(inputs, hidden, 1, 1, affine), nn.ReLU(inplace=True)]
    layers += [*conv_norm(hidden, hidden, int(block[2]), stride, affine, hidden), nn.ReLU(inplace=True)]
    layers += conv_norm(hidden, outputs, 1, 1, affine)
    return Residual(*layers, DropPath()) if same else nn.Sequential(*layers)


class Edge(Choice):
    """Holds every operation in a supernet and one in a stand-alone network, under the same names."""

    def __init__(
        self,
        index: int,
        operations: Sequence[str],
        route: Sequence[int] | None,
        make: Callable[[str], nn.Module],
    ) -> None:
        offered = operations if route is None else [operations[route[index]]]
        nn.ModuleDict.__init__(self, {name: make(name) for name in offered if name != NONE})
        self._edge, self._operations = index, operations

    def _handed(self, x: Tensor) -> Tensor:
        return x


def add(terms: Sequence[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
