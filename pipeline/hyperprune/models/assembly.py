"""A card's whole network: the one that it names, a path of it, or a video network around it."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hyperprune.config.fields import restore
from hyperprune.config.video import NetworkConfig
from hyperprune.models.choice import arranged
from hyperprune.models.detection.adapters import raw_detector
from hyperprune.models.segmentation.logits import per_pixel

# By `options["task"]`: each takes a network as it is built, its number of classes and the options, and gives
# one that returns what the task's objective takes.
ADAPTERS: dict[str, Callable[[nn.Module, int, Mapping[str, Any]], nn.Module]] = {
    "segmentation": per_pixel,
    "detection": raw_detector,
}


def adapted(net: nn.Module, classes: int, options: dict[str, Any]) -> nn.Module:
    net, adapter = arranged(net, options), ADAPTERS.get(options.get("task", ""))
    return adapter(net, classes, options) if adapter else net


def around(backbone: Callable[[], nn.Module], classes: int, options: dict[str, Any]) -> nn.Module:
    if "video" not in options:
        return adapted(backbone(), classes, options)
    from hyperprune.models.video import build_video  # image jobs start sooner without it

    return build_video(backbone, classes, restore(NetworkConfig, options["video"]), options["shape"])
