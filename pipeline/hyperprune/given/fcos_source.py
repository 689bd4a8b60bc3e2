"""The built-in `fcos`, whose pyramid suits the pictures that it is first trained on."""

from typing import Any

from hyperprune.config.data import DataConfig
from hyperprune.data import DataInfo
from hyperprune.given.backbone_source import BackboneSource
from hyperprune.given.detector import box_limit
from hyperprune.models.model import Model
from hyperprune.models.weights import Weights


class FcosSource(BackboneSource):
    def fit(self, info: DataInfo, data: DataConfig) -> tuple[Model, Weights]:
        self._side = max(info.shape[1:])
        self._limit = box_limit(info)
        return super().fit(info, data)

    def _options(self, data: DataConfig) -> dict[str, Any]:
        return {"side": self._side} | super()._options(data) | self._limit
