"""The Busy-Quiet network: Huang and Bors, WACV 2022."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.models.operations import conv
from hyperprune.models.video.bandpass import BandPass
from hyperprune.models.video.networks import VideoNetwork


def _resized(x: Tensor, size: Sequence[int]) -> Tensor:
    return x if tuple(x.shape[2:]) == tuple(size) else F.interpolate(x, tuple(size), mode="bilinear")


class Lateral(nn.Module):
    """Adds one pathway's map to the other's. It starts by adding nothing."""

    def __init__(self, channels: int, mixes: bool, bandpass: BandPass | None = None) -> None:
        super().__init__()
        self.bandpass = bandpass or nn.Identity()
        self.conv = conv(channels, channels, 1) if mixes else nn.Identity()
        self.bn = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.bn.weight)

    def forward(self, sender: Tensor, receiver: Tensor) -> Tensor:
        message = self.bn(self.conv(_resized(self.bandpass(sender), receiver.shape[2:])))
        return receiver + message.to(receiver.dtype)


class Exchange(nn.Module):
    """The laterals that follow one pair of blocks."""

    def __init__(self, to_quiet: Lateral | None, to_busy: Lateral | None) -> None:
        super().__init__()
        self.to_quiet, self.to_busy = to_quiet, to_busy

    def forward(self, busy: Tensor, quiet: Tensor) -> tuple[Tensor, Tensor]:
        return (
            self.to_busy(quiet, busy) if self.to_busy else busy,
            self.to_quiet(busy, quiet) if self.to_quiet else quiet,
        )


def laterals_for(maps: Sequence[Sequence[int]], segments: int, both: bool) -> nn.ModuleList:
    """`maps` holds C, H and W of what each block of the quiet pathway returns."""
    laterals = nn.ModuleList()
    for number, (channels, *size) in enumerate(maps, 1):
        to_busy = None
        if both or number % 2 == 0:
            kernel = 3 if size == list(maps[-1][1:]) else 7
            to_busy = Lateral(channels, both, BandPass(channels, 0.9, kernel, min(size), segments, stride=1))
        laterals.append(Exchange(Lateral(channels, both) if both or number % 2 else None, to_busy))
    return laterals


class BusyQuiet(VideoNetwork):
    PATHWAYS = ("busy", "quiet")
    busy: nn.Module
    quiet: nn.Module
    laterals: nn.ModuleList
    blocks: list[str]  # their paths in either pathway
    quiet_size: tuple[int, ...]

    def forward(self, clips: Tensor) -> Tensor:
        # A backbone's own code runs its stem and its pooling, and hands the blocks between them to us. The
        # quiet backbone is run from inside the busy one, so that both are at their blocks at the same time.
        snippets, held = self.snippets(clips), {}

        def busy_blocks(busy: Tensor) -> Tensor:
            def quiet_blocks(quiet: Tensor) -> Tensor:
                held["busy"], quiet = self._side_by_side(busy, quiet)
                return quiet

            first = _resized(snippets[:, 0], self.quiet_size)
            held["features"] = self._around(self.quiet, quiet_blocks, first)
            return held["busy"]

        features = self._around(self.busy, busy_blocks, self.inputs(snippets))
        return self.consensus(features, held["features"])

    def _side_by_side(self, busy: Tensor, quiet: Tensor) -> tuple[Tensor, Tensor]:
        for path, exchange in zip(self.blocks, self.laterals, strict=True):
            busy, quiet = exchange(self.busy.get_submodule(path)(busy), self.quiet.get_submodule(path)(quiet))
        return busy, quiet

    def _around(self, backbone: nn.Module, blocks: Callable[[Tensor], Tensor], images: Tensor) -> Any:
        """Run `backbone` with a function in the place of all its blocks."""
        stand_ins: dict[str, nn.Module] = dict.fromkeys(self.blocks, nn.Identity())
        stand_ins[self.blocks[0]] = _Function(blocks)
        return _with_children(backbone, stand_ins).forward(self.laid_out(images))


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _with_children(module: nn.Module, stand_ins: dict[str, nn.Module]) -> nn.Module:
    """A shallow copy with other modules at these paths. Threads may share the original, so it stays."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for name, child in module.named_children():
        inner = {p.partition(".")[2]: m for p, m in stand_ins.items() if p.partition(".")[0] == name}
        if inner:
            twin._modules[name] = inner[""] if "" in inner else _with_children(child, inner)
    return twin
