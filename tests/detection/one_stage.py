"""Tiny detectors of torchvision's classes, as a user's file would build them."""

from collections import OrderedDict

from torch import nn
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.ssd import SSD
from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork, FrozenBatchNorm2d

SIZES = {"min_size": 48, "max_size": 64}


class Body(nn.Module):
    """Maps of the strides 4 and 8."""

    out_channels = 32

    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        layers = [(3, 16, 2), (16, 24, 2), (24, 24, 1), (24, 40, 2)]
        blocks = [Conv2dNormActivation(a, b, stride=stride, norm_layer=norm) for a, b, stride in layers]
        self.fine, self.coarse = nn.Sequential(*blocks[:3]), blocks[3]
        self.fpn = FeaturePyramidNetwork([24, 40], 32)

    def forward(self, x):
        fine = self.fine(x)
        return self.fpn(OrderedDict(fine=fine, coarse=self.coarse(fine)))


def fcos(num_classes, **more):
    anchors = AnchorGenerator(((4,), (8,)), ((1.0,),) * 2)
    head = FCOSHead(32, 1, num_classes, num_convs=1)
    return FCOS(Body(), num_classes, anchor_generator=anchors, head=head, **SIZES | more)


def retinanet(num_classes, box_loss="l1"):
    anchors = AnchorGenerator(((12, 16), (24, 32)), ((0.5, 1.0),) * 2)
    net = RetinaNet(Body(FrozenBatchNorm2d), num_classes, anchor_generator=anchors, **SIZES)
    net.head.regression_head._loss_type = box_loss
    return net


def ssd(num_classes):
    body = Body()
    body.out_channels = [32, 32]
    boxes = DefaultBoxGenerator([[2], [2, 3]], scales=[0.25, 0.4, 0.6])
    return SSD(body, boxes, (64, 48), num_classes, image_mean=[0.5] * 3, image_std=[0.25] * 3)


def classifier(num_classes):
    return nn.Sequential(nn.Conv2d(3, num_classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
