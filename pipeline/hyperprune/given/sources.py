"""Which `ModelSource` a run's settings call for."""

from dataclasses import asdict
from typing import Any

from hyperprune.config.fields import restore
from hyperprune.config.model import ON_BACKBONE
from hyperprune.config.paths import HF
from hyperprune.config.video import NetworkConfig
from hyperprune.given.detector_source import DetectorSource
from hyperprune.given.fcos_source import FcosSource
from hyperprune.given.hf_segmenter import HfSegmenter
from hyperprune.given.hf_source import HfSource
from hyperprune.given.model_source import ModelSource
from hyperprune.given.segmenter_source import SegmenterSource, UnetSource
from hyperprune.plan.settings import Prepare


def source_for(settings: Prepare, searched: dict[str, Any] | None) -> ModelSource:
    """`searched` is the builder's options, for a space."""
    model = settings.model
    if video := settings.video:
        from hyperprune.given.video_source import VideoModelSource

        return VideoModelSource(model, restore(NetworkConfig, asdict(video)), video.flow_weights)
    if settings.task == "segmentation":
        if model.name.startswith(HF):
            return HfSegmenter(model, settings.data)
        return UnetSource(model) if model.name in ON_BACKBONE else SegmenterSource(model)
    if settings.task == "detection":
        return FcosSource(model) if model.name in ON_BACKBONE else DetectorSource(model)
    if model.name.startswith(HF):
        return HfSource(model, settings.data, settings.task != "imitation")
    return ModelSource(model, searched)
