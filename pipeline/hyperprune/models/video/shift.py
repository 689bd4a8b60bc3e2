"""The temporal shift: Lin, Gan and Han, ICCV 2019."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.structure.rules import register_rule

FOLD = 8  # one channel in this many moves each way


class TemporalShift(nn.Module):
    """On (N·T)×C×H×W. Each channel's direction is an entry of a buffer, so a cut takes it along."""

    ahead: Tensor  # reads the next segment
    behind: Tensor
    still: Tensor

    def __init__(self, channels: int, segments: int) -> None:
        super().__init__()
        self.segments = segments
        part = (torch.arange(channels) // (channels // FOLD)).clamp(max=2)
        for number, name in enumerate(("ahead", "behind", "still")):
            self.register_buffer(name, (part == number).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_tracing():
            return self._gathered(x)
        ahead, behind, still = (m.to(x.dtype).view(-1, 1, 1) for m in (self.ahead, self.behind, self.still))
        if not torch.compiler.is_compiling():
            return _Shift.apply(x, self.segments, ahead, behind, still)
        clips = x.reshape(-1, self.segments, *x.shape[1:])
        padded = F.pad(clips, (0, 0, 0, 0, 0, 0, 1, 1))
        return (ahead * padded[:, 2:] + behind * padded[:, :-2] + still * clips).flatten(0, 1)

    def _gathered(self, x: Tensor) -> Tensor:
        """For ONNX: one lookup among a clip's planes, the last of which is zeros."""
        moves, planes = (self.ahead - self.behind).long().tolist(), self.segments * len(self.still)
        wanted = (plane + move * len(moves) for plane, move in enumerate(moves * self.segments))
        index = torch.tensor([plane if 0 <= plane < planes else planes for plane in wanted], device=x.device)
        padded = F.pad(x.reshape(-1, planes, *x.shape[2:]), (0, 0, 0, 0, 0, 1))
        return padded.index_select(1, index).reshape(-1, len(moves), *x.shape[2:])


register_rule(TemporalShift, channelwise=True)


class _Shift(torch.autograd.Function):
    """The same sum in one new tensor, keeping no activations. Its gradient is the opposite shift."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, segments: int, ahead: Tensor, behind: Tensor, still: Tensor) -> Tensor:
        ctx.opposite = segments, behind, ahead, still
        # Masks that are laid out like a frame let each loop run over a whole one, not over one pixel.
        ahead, behind, still = (torch.empty_like(x[:1]).copy_(mask) for mask in (ahead, behind, still))
        y = x * still
        source, target = x.unflatten(0, (-1, segments)), y.unflatten(0, (-1, segments))
        target[:, :-1].addcmul_(source[:, 1:], ahead)
        target[:, 1:].addcmul_(source[:, :-1], behind)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _Shift.apply(gradients[0], *ctx.opposite), None, None, None, None


def shift_input(layer: nn.Conv2d, segments: int) -> None:
    """By a hook, so that the layer keeps its class and its keys, and later hooks see the shifted input."""
    layer.shift = TemporalShift(layer.in_channels, segments).to(layer.weight.device)
    layer.register_forward_pre_hook(_shifted)


def _shifted(layer: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    return layer.shift(*inputs)


def idle_shifts(net: nn.Module) -> list[str]:
    """The shifts that pruning has left without a moving channel."""
    return [path for path, m in net.named_modules() if isinstance(m, TemporalShift) and m.still.all()]
