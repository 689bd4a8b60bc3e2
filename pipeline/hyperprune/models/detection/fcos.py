"""The built-in `fcos`: a feature pyramid network (Lin et al., CVPR 2017) and FCOS heads on a timm backbone.

Each level has a small head of its own with BatchNorm, where the paper shares one with GroupNorm. So the norms
fold into the convolutions, INT8 has kernels for all of it, and pruning can thin a level that has few objects.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyperprune.models.backbones import Backbone
from hyperprune.models.detection.one_stage import OneStage, Pyramid
from hyperprune.models.detection.points import EveryObject
from hyperprune.models.detection.raw import LIMIT, Selection, Sizes

_SMALL, _LARGE = 192, 768  # longer sides: a level of stride 4 below one, and two more levels from the other
_CONVOLUTIONS = 2  # in each tower of a head
_FIRST_GUESS = 1.4  # three strides from a point to each side; at 0, half of the ReLUs would start dead


class Fcos(nn.Module):
    """Of the `options`, "side" is the pictures' longer one, and "limit" the most boxes to report."""

    answers_in_input_pixels = True

    def __init__(self, classes: int, options: Mapping[str, Any]) -> None:
        from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelP6P7

        super().__init__()
        side, limit = int(options["side"]), int(options.get("limit", LIMIT))
        self.backbone = Backbone(options, (4, 8, 16, 32) if side < _SMALL else (8, 16, 32))
        strides, channels = list(self.backbone.strides), self.backbone.channels
        width = min(256, 32 * -(-channels[-2] // 64))  # half of the last stage but one's
        extra = LastLevelP6P7(width, width) if side >= _LARGE else None
        strides += [2 * strides[-1], 4 * strides[-1]] if extra else []
        self.neck = FeaturePyramidNetwork(channels, width, extra, nn.BatchNorm2d)
        self.heads = nn.ModuleList(_Head(width, classes) for _ in strides)
        selection = Selection(threshold=0.2, overlap=0.6, limit=limit, candidates=10 * limit)
        self.coding = EveryObject(selection, tuple(strides), 4 if side < _SMALL else 8)

    def forward(self, pictures: Tensor) -> OneStage:
        maps = list(self.neck({str(i): x for i, x in enumerate(self.backbone(pictures))}).values())
        levels = [head(x) for head, x in zip(self.heads, maps, strict=True)]
        logits, offsets, centredness = (torch.cat(each, 1) for each in zip(*levels, strict=True))
        pyramid = Pyramid.of(Sizes.of(self, pictures), maps, [1] * len(maps))
        return OneStage(logits, offsets, centredness, pyramid, self.coding)


class _Head(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        from torchvision.models.detection.fcos import FCOSClassificationHead, FCOSRegressionHead

        super().__init__()
        self.classes = FCOSClassificationHead(width, 1, classes, _CONVOLUTIONS, norm_layer=nn.BatchNorm2d)
        self.boxes = FCOSRegressionHead(width, 1, _CONVOLUTIONS, nn.BatchNorm2d)
        nn.init.constant_(self.boxes.bbox_reg.bias, _FIRST_GUESS)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.classes([features]), *self.boxes([features])
