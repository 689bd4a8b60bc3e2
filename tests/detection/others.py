"""A tiny Faster R-CNN, and a detector of no library's class, as a user's file would build them."""

from collections import OrderedDict

import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor, TwoMLPHead
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork, MultiScaleRoIAlign


class Body(nn.Module):
    """Maps of the strides 4 and 8."""

    out_channels = 24

    def __init__(self):
        super().__init__()
        stem = Conv2dNormActivation(3, 12, stride=2), Conv2dNormActivation(12, 16, stride=2)
        self.fine, self.coarse = (
            nn.Sequential(*stem, BasicBlock(16, 16)),
            Conv2dNormActivation(16, 32, stride=2),
        )
        self.fpn = FeaturePyramidNetwork([16, 32], 24)

    def forward(self, x):
        fine = self.fine(x)
        return self.fpn(OrderedDict(fine=fine, coarse=self.coarse(fine)))


def rcnn(num_classes, convolutions=False, **more):
    head = FastRCNNConvFCHead((24, 3, 3), [20], [48], nn.BatchNorm2d) if convolutions else TwoMLPHead(216, 48)
    settings = {
        "rpn_anchor_generator": AnchorGenerator(((12,), (20,)), ((0.7, 1.4),) * 2),
        "rpn_pre_nms_top_n_train": 100,
        "rpn_pre_nms_top_n_test": 60,
        "rpn_post_nms_top_n_test": 24,
        "box_roi_pool": MultiScaleRoIAlign(["fine", "coarse"], 3, 2, canonical_scale=36),
        "box_batch_size_per_image": 32,
        "box_head": head,
        "box_predictor": FastRCNNPredictor(48, num_classes),
    }
    return FasterRCNN(Body(), min_size=48, max_size=64, **settings | more)


class Own(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.tower = Body(), Conv2dNormActivation(24, 24, norm_layer=None)
        self.classes, self.sides = nn.Conv2d(24, num_classes, 1), nn.Conv2d(24, 4, 1)

    def forward(self, pictures):
        logits, boxes = [], []
        for x, stride in zip(self.body(pictures).values(), (4, 8), strict=True):
            x = self.tower(x)
            down, across = torch.meshgrid(*(torch.arange(n) + 0.5 for n in x.shape[2:]), indexing="ij")
            points, sides = torch.stack([across, down]), nn.functional.softplus(self.sides(x))
            boxes.append(stride * torch.cat([points - sides[:, :2], points + sides[:, 2:]], 1).flatten(2))
            logits.append(self.classes(x).flatten(2))
        return {"logits": torch.cat(logits, 2).transpose(1, 2), "boxes": torch.cat(boxes, 2).transpose(1, 2)}


class Fractions(Own):
    def forward(self, pictures):
        outputs = super().forward(pictures)
        return outputs | {"boxes": outputs["boxes"] / 64}


class Centres(Own):
    def forward(self, pictures):
        outputs = super().forward(pictures)
        first, second = outputs["boxes"].chunk(2, 2)
        return outputs | {"boxes": torch.cat([(first + second) / 2, second - first], 2)}


class Background(Own):
    def __init__(self, num_classes):
        super().__init__(num_classes + 1)


class Listing(Own):
    def forward(self, pictures):
        return list(super().forward(pictures).values())


class OwnLoss(Own):
    def forward(self, pictures):
        outputs = super().forward(pictures)
        return outputs["logits"].mean() if self.training else outputs
