"""What all video networks share, and those with one backbone. TSN: Wang and others, ECCV 2016."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from hyperprune.config.video import NetworkConfig
from hyperprune.models.model import logits_of
from hyperprune.models.video.inputs import FLOWS

Factors = tuple[float, float]  # on the rate, and on the weight decay
_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm)


@dataclass(frozen=True)
class Roles:
    """What is known of a backbone. The strings are module paths inside it."""

    stem: str
    first_norm: str | None
    head: str  # where its own was
    features: int
    channels_last: bool


class VideoNetwork(nn.Module):
    """Takes N×frames×C×H×W and returns N×classes."""

    PATHWAYS: tuple[str, ...] = ("backbone",)

    def __init__(
        self,
        inputs: nn.Module,
        parts: dict[str, nn.Module],
        roles: Roles,
        classes: int,
        config: NetworkConfig,
    ) -> None:
        super().__init__()
        self.config, self.roles, self.channels_last = config, roles, roles.channels_last
        self.inputs = inputs
        for name, part in parts.items():
            self.add_module(name, part)
        self.dropout, self.head = nn.Dropout(config.dropout), nn.Linear(roles.features, classes)
        nn.init.normal_(self.head.weight, std=0.001)
        nn.init.zeros_(self.head.bias)
        for norm in self._frozen_norms():
            # The stored statistics are still read, and search and recalibration pass such a layer by.
            norm.requires_grad_(False).track_running_stats = False
        self.train()

    def pathways(self) -> dict[str, nn.Module]:
        return {name: self.get_submodule(name) for name in self.PATHWAYS}

    def _frozen_norms(self) -> list[_BatchNorm]:
        return [
            module
            for backbone in (self.pathways().values() if self.config.partial_bn else ())
            for path, module in backbone.named_modules()
            if isinstance(module, _BatchNorm) and path != self.roles.first_norm
        ]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._frozen_norms():
            norm.eval()
        return self

    def rate_factors(self) -> dict[nn.Parameter, Factors]:
        """Each parameter's factors on the learning rate and on the weight decay, by its role."""
        single = len(self.PATHWAYS) == 1
        roles: dict[nn.Module, Factors] = dict.fromkeys(self.inputs.modules(), (5, 1))
        if self.config.input in FLOWS or not single:
            roles |= {
                backbone.get_submodule(self.roles.stem): (5, 1) for backbone in self.pathways().values()
            }
        if self.config.fc_lr5:
            roles[self.head] = 5, int(single)
        factors: dict[nn.Parameter, Factors] = {}
        for module in self.modules():
            rate, decay = roles.get(module, (1, 1))
            for name, parameter in module.named_parameters(recurse=False):
                if name == "bias" and not isinstance(module, _NORMS):
                    factors[parameter] = 2 * rate, 0
                else:
                    factors[parameter] = rate, decay if parameter.ndim > 1 else 0
        return factors

    def snippets(self, clips: Tensor) -> Tensor:
        """(N·T)×L×C×H×W."""
        frames = self.config.segments * self.config.snippet
        if clips.ndim != 5 or (not torch.jit.is_tracing() and clips.shape[1] != frames):
            raise ValueError(f"expected clips of shape N×{frames}×C×H×W, not {list(clips.shape)}")
        return clips.reshape(-1, self.config.snippet, *clips.shape[2:])

    def laid_out(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return images.contiguous(memory_format=layout)

    def consensus(self, *pathways: Any) -> Tensor:
        """The mean of the logits of each pathway's segments. The head runs once, as reconstruction needs."""
        first, *others = (self.dropout(logits_of(features)) for features in pathways)
        logits = self.head(sum(others, first) / len(pathways) if others else first)
        return logits.reshape(-1, self.config.segments, logits.shape[1]).mean(1)


class SegmentNetwork(VideoNetwork):
    """TSN or, if the backbone shifts, TSM."""

    backbone: nn.Module

    def forward(self, clips: Tensor) -> Tensor:
        return self.consensus(self.backbone(self.laid_out(self.inputs(self.snippets(clips)))))


class VolumeNetwork(VideoNetwork):
    """Around a backbone that takes N×C×T×H×W."""

    backbone: nn.Module

    def forward(self, clips: Tensor) -> Tensor:
        images = self.inputs(self.snippets(clips))
        volumes = images.reshape(-1, self.config.segments, *images.shape[1:]).transpose(1, 2)
        return self.head(self.dropout(logits_of(self.backbone(volumes.contiguous()))))
