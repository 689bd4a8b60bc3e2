"""The segmenter that a run starts from. Its head may have one logit for two classes, or be missing."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from hyperprune.config.data import DataConfig
from hyperprune.data import DataInfo
from hyperprune.data.naming import are_indices, places_by_name
from hyperprune.errors import InputError
from hyperprune.given.backbone_source import BackboneSource, gives_more_than
from hyperprune.given.model_source import ModelSource
from hyperprune.models.fitting import Fitter
from hyperprune.models.heads import Axes, head_size
from hyperprune.models.model import Model
from hyperprune.models.weights import Weights, take_weights
from hyperprune.models.zoo import LOGITS, build_network

log = logging.getLogger("hyperprune")
_BACKBONES = "backbone", "encoder"  # as torchvision and segmentation-models-pytorch name them


class SegmenterSource(ModelSource):
    _published: list[str] | None = None  # the classes of a library's own head, in the data's spelling

    @property
    def named(self) -> list[str] | None:
        return super().named or (self._published if self.config.head != "keep" else None)

    def fit(self, info: DataInfo, data: DataConfig) -> tuple[Model, Weights]:
        channels = self.options.get("channels", 3 if self.config.name.startswith("torchvision:") else None)
        if channels and info.shape[0] not in (1, channels):
            raise InputError(
                f"{self.place}: takes {channels} channels, and the pictures have {info.shape[0]}. "
                "Set model.name=unet, which takes any number, with a backbone's weights or none."
            )
        if (known := self.pretrained.classes) and not are_indices(info.classes, len(known)):
            spelt = dict(zip(places_by_name(known, info.classes) or (), info.classes, strict=False))
            self._published = [spelt.get(place, name) for place, name in enumerate(known)]
        single = len(info.classes) == 2 and self.config.head != "new" and self._has_one_logit()
        if single and self.config.classes:
            raise InputError(
                f"model.classes: the head has one logit, which stands for {info.classes[1]!r}. Remove it."
            )
        self.options = {key: value for key, value in self.options.items() if key != LOGITS}
        self.options |= {LOGITS: 1} if single else {}
        return super().fit(info, data)

    def _has_one_logit(self) -> bool:
        if self.earlier or self.config.weights in (None, "pretrained"):
            return self.options.get(LOGITS) == 1
        options = {key: value for key, value in self.options.items() if key != LOGITS}
        build = partial(build_network, self.config.name, options=options)
        return head_size(self.weights, build, self.place, self.config.weights_key) == 1

    def _head_axes(self, dense: Callable[[int], nn.Module], count: int) -> Axes:
        axes = {} if LOGITS in self.options else super()._head_axes(dense, count)
        return super()._head_axes(dense, 1) if count == 2 and not axes else axes

    def _rows(self, classes: list[str]) -> list[int] | None:
        return None if LOGITS in self.options else super()._rows(classes)

    def _matched(self, net: nn.Module, wider: Callable[[], nn.Module]) -> Weights:
        children: dict[str, Any] = dict(net.named_children())
        path = next(filter(children.__contains__, _BACKBONES), None)
        if path is None or gives_more_than(path, net, self.weights):
            return super()._matched(net, wider)
        # The rest of a classifier's checkpoint is its head.
        fitter = Fitter(children[path], lambda: children[path], removed_head="fc")
        weights, _ = take_weights(self.weights, fitter, str(self.config.weights), self.config.weights_key)
        log.info("the weights are those of the %s, so the layers after it are new", path)
        return {f"{path}.{key}": value for key, value in weights.items()}


class UnetSource(BackboneSource, SegmenterSource):
    pass
