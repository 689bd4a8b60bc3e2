"""`unet` and `fcos`, whose given weights may be the whole network's or only its backbone's."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from hyperprune.config.data import DataConfig
from hyperprune.config.model import BACKBONE, ModelConfig
from hyperprune.data import DataInfo
from hyperprune.errors import InputError
from hyperprune.given.model_source import ModelSource
from hyperprune.models.backbones import backbone_in, backbone_options, in_timm, stem_channels
from hyperprune.models.checkpoints import sets_in
from hyperprune.models.model import Model
from hyperprune.models.weights import Weights, check_values
from hyperprune.models.zoo import PretrainedConfig

log = logging.getLogger("hyperprune")


def gives_more_than(path: str, net: nn.Module, weights: Weights) -> bool:
    """Whether `weights` are meant for more of `net` than its part at `path`. A few names match by chance."""
    rest = [key for key in net.state_dict() if not key.startswith(f"{path}.")]
    return any(10 * len(each.weights) > len(rest) for each in sets_in(weights, rest))


class BackboneSource(ModelSource):
    def __init__(self, config: ModelConfig) -> None:
        self._backbone = config.backbone or BACKBONE
        in_timm(self._backbone)
        super().__init__(config)
        self._from_folder = self.earlier is not None
        if self.earlier is None:
            self.pretrained = replace(self.pretrained, transform=None, classes=None)
            if config.weights is None:
                self.pretrained = PretrainedConfig((0, 0))
            return
        # The setting has a default, so only another value than that can be told to be the user's.
        earlier, theirs = self.earlier, self.earlier.options.get("backbone", self.earlier.name)
        if theirs.startswith("timm:") and self._backbone == BACKBONE != theirs:
            log.info("the backbone is that of the given folder, %s", theirs)
            self._backbone = theirs
        if earlier.name != config.name:
            if earlier.cuts:
                raise InputError(
                    f"{self.place}: is a pruned {earlier.name}, which cannot be a backbone. "
                    "Give the folder of the dense network."
                )
            self.earlier = None
            if earlier.bgr and config.bgr is None:
                self.config = replace(config, bgr=True)
        elif theirs.partition(".")[0] != self._backbone.partition(".")[0]:
            raise InputError(f"model.backbone: {config.weights} is built on {theirs}. Remove the setting.")

    @cached_property
    def _stem(self) -> int | None:
        return stem_channels(self._backbone, self.weights)

    @property
    def publisher(self) -> str:
        return self._backbone

    @property
    def from_file(self) -> bool:
        return super().from_file and not self._from_folder

    def _normalisation(
        self, info: DataInfo, data: DataConfig, channels: int
    ) -> tuple[list[float], list[float]]:
        values = super()._normalisation(info, data, channels)
        self.fed_as_known |= self._stem not in (None, channels)  # no training has fixed that of other bands
        return values

    def fit(self, info: DataInfo, data: DataConfig) -> tuple[Model, Weights]:
        if self.earlier is None:
            channels = 3 if (info.shape[0], self._stem) == (1, 3) else info.shape[0]  # grey is repeated
            self.options = backbone_options(self._backbone, channels, info.shape[1:])
            if len(self.pretrained.mean or ()) != channels:
                self.pretrained = PretrainedConfig((0, 0))
        return super().fit(info, data)

    def _matched(self, net: nn.Module, wider: Callable[[], nn.Module]) -> Weights:
        path, backbone = backbone_in(net)
        if gives_more_than(path, net, self.weights):
            return super()._matched(net, wider)
        found = backbone.weights_among(self.weights, str(self.config.weights), self.config.weights_key)
        weights: dict[str, Any] = {f"{path}.{key}": value for key, value in found.items()}
        check_values(weights, net, self.place)
        log.info("the weights are those of the backbone, %s, so the layers after it are new", self._backbone)
        return weights
