"""`torchvision:NAME` for its detectors. Nothing is downloaded unless their weights are asked for."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hyperprune.errors import InputError
from hyperprune.models.detection.raw import LIMIT

DETECTORS = (
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "fcos_resnet50_fpn",
    "retinanet_resnet50_fpn",
    "retinanet_resnet50_fpn_v2",
    "ssd300_vgg16",
    "ssdlite320_mobilenet_v3_large",
)
_NO_EPSILON = "retinanet_resnet50_fpn", "fasterrcnn_resnet50_fpn"  # in their published weights' norms
# Keys that torchvision renames as it loads its older files.
_OLD_KEYS = {
    r"((?:inner|layer)_blocks\.\d+)(\.\w+)$": lambda found: f"{found[1]}.0{found[2]}",
    r"(_head\.conv)\.(\d)(\.\w+)$": lambda found: f"{found[1]}.{int(found[2]) // 2}.0{found[3]}",
    r"(rpn\.head\.conv)(\.\w+)$": lambda found: f"{found[1]}.0.0{found[2]}",
}


def is_detector(name: str) -> bool:
    return name.startswith("torchvision:") and name.partition(":")[2] in DETECTORS


def build_detector(name: str, classes: int, options: Mapping[str, Any]) -> nn.Module:
    """Of the `options`, "frozen" is the epsilon of a backbone whose BatchNorm is frozen."""
    from torchvision import models

    if options.get("task") != "detection":
        raise InputError(f"model.name: {name} is a detector. Set task=detection.")
    build = models.get_model_builder(name.partition(":")[2])
    with warnings.catch_warnings(action="ignore"):
        net = build(weights=None, weights_backbone=None, num_classes=classes + 1)
    for module in net.modules():
        if hasattr(module, "detections_per_img"):
            module.detections_per_img = int(options.get("limit", LIMIT))
    if "frozen" in options:
        _freeze(net.backbone, float(options["frozen"]))
    return net


def _freeze(module: nn.Module, eps: float) -> None:
    from torchvision.ops import FrozenBatchNorm2d

    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm2d(child.num_features, eps))
        _freeze(child, eps)


def norm_options(name: str, weights: Mapping[str, Tensor], published: bool) -> dict[str, float]:
    """Weights that were trained with frozen BatchNorm count no batches, and keep working only so."""
    kinds = {key.rpartition(".")[2] for key in weights if "backbone." in key}
    if "running_var" not in kinds or "num_batches_tracked" in kinds:
        return {}
    return {"frozen": 0.0 if published and name.partition(":")[2] in _NO_EPSILON else 1e-5}


def with_present_keys(weights: Mapping[str, Tensor], net: nn.Module) -> dict[str, Tensor]:
    own = tuple(net.state_dict())

    def present(key: str) -> str:
        renamed = (re.sub(old, new, key) for old, new in _OLD_KEYS.items())
        return next((each for each in (key, *renamed) if each.endswith(own)), key)

    return {present(key): value for key, value in weights.items()}


def coco_classes() -> list[str]:
    """The outputs of the published heads: the background, 80 classes, and 10 that are unused."""
    from torchvision.models.detection import FCOS_ResNet50_FPN_Weights

    return list(FCOS_ResNet50_FPN_Weights.DEFAULT.meta["categories"])
