"""What turns each snippet, N×L×C×H×W, into the one image that the backbone reads."""

from torch import Tensor, nn

from hyperprune.models.video.bandpass import BandPass
from hyperprune.models.video.flow import STD, Raft, TvL1

CHANNELS = {"rgb": 3, "bandpass": 3, "difference": 15, "flow": 10, "tvl1": 10, "raft": 10}
FLOWS = ("flow", "tvl1", "raft")


class Differences(nn.Module):
    def forward(self, snippets: Tensor) -> Tensor:
        return (snippets[:, 1:] - snippets[:, :-1]).flatten(1, 2)


class BandPassed(BandPass):
    def __init__(self, side: int) -> None:
        super().__init__(3, sigma=1.1, size=9, side=side, frames=3, stride=3)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, 1))


def input_for(kind: str, height: int, width: int) -> nn.Module:
    if kind == "bandpass":
        return BandPassed(min(height, width))
    if kind == "raft":
        return Raft(height, width)
    return Differences() if kind == "difference" else TvL1() if kind == "tvl1" else nn.Flatten(1, 2)


def normalisation(kind: str) -> tuple[list[float], list[float]] | None:
    """The mean and std that this kind of input needs, or None for those of the weights or the data."""
    if kind == "flow":
        return [0.5] * 2, [STD] * 2
    return None if kind in ("rgb", "bandpass") else ([0.0] * 3, [1.0] * 3)


def inflated(weight: Tensor, channels: int) -> Tensor:
    """A first convolution's weights for another number of inputs: their mean, repeated."""
    if weight.shape[1] == channels:
        return weight
    return weight.mean(1, keepdim=True).repeat_interleave(channels, 1)
