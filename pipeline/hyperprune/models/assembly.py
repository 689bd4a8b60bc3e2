"""A card's whole network: the one that it names, or a video network around that."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hyperprune.config.fields import restore
from hyperprune.config.video import NetworkConfig


def around(backbone: Callable[[], nn.Module], classes: int, options: dict[str, Any]) -> nn.Module:
    if "video" not in options:
        return backbone()
    from hyperprune.models.video import build_video  # image jobs start sooner without it

    return build_video(backbone, classes, restore(NetworkConfig, options["video"]), options["shape"])
