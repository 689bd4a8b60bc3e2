"""A card's whole network: the one that it names, a path of it, or a video network around it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hyperprune.config.fields import restore
from hyperprune.config.video import NetworkConfig
from hyperprune.models.choice import arranged


def around(backbone: Callable[[], nn.Module], classes: int, options: dict[str, Any]) -> nn.Module:
    if "video" not in options:
        return arranged(backbone(), options)
    from hyperprune.models.video import build_video  # image jobs start sooner without it

    return build_video(backbone, classes, restore(NetworkConfig, options["video"]), options["shape"])
