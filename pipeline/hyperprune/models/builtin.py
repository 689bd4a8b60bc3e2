"""The built-in architectures.

ResNet: He, Zhang, Ren and Sun, CVPR 2016. MobileNetV2: Sandler, Howard, Zhu, Zhmoginov and Chen, CVPR 2018.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from hyperprune.models.operations import conv

Norm = Callable[[int], nn.Module]
NORMS: dict[str, Norm] = {"batch": nn.BatchNorm2d, "group": partial(nn.GroupNorm, 1)}


class CifarBlock(nn.Module):
    """Two 3×3 convolutions. Where the shape changes, the shortcut subsamples and pads with zeros."""

    def __init__(self, inputs: int, width: int, norm: Norm) -> None:
        super().__init__()
        self.padding = (width - inputs) // 2
        self.conv1, self.bn1 = conv(inputs, width, 3, 2 if self.padding else 1), norm(width)
        self.conv2, self.bn2 = conv(width, width, 3), norm(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.padding:
            # Not a slice, whose gradient is not channels-last and so slows every earlier layer.
            x = F.pad(F.avg_pool2d(x, 1, 2), (0, 0, 0, 0, self.padding, self.padding))
        return y.add_(x).relu_()


class CifarResNet(nn.Module):
    """ResNet-(6n+2) for small images, with n `blocks` in each of three stages."""

    def __init__(self, blocks: int, classes: int, channels: int, norm: Norm) -> None:
        super().__init__()

        def stage(inputs: int, width: int) -> nn.Sequential:
            return nn.Sequential(*(CifarBlock(width if i else inputs, width, norm) for i in range(blocks)))

        self.conv1, self.bn1 = conv(channels, 16, 3), norm(16)
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
        self.linear = nn.Linear(64, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


class InvertedResidual(nn.Module):
    """Expand, filter each channel, project. Blocks of stride 1 add a shortcut."""

    def __init__(self, inputs: int, width: int, expansion: int, stride: int, norm: Norm) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.conv1, self.bn1 = conv(inputs, hidden, 1), norm(hidden)
        self.conv2, self.bn2 = conv(hidden, hidden, 3, stride, groups=hidden), norm(hidden)
        self.conv3, self.bn3 = conv(hidden, width, 1), norm(width)
        self.shortcut: nn.Module | None = None
        if stride == 1:
            same = inputs == width
            self.shortcut = nn.Identity() if same else nn.Sequential(conv(inputs, width, 1), norm(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn3(self.conv3(self.bn2(self.conv2(y)).relu_()))
        return y if self.shortcut is None else y + self.shortcut(x)


class CifarMobileNetV2(nn.Module):
    """MobileNetV2 for small images: it halves the resolution only twice."""

    # expansion, width, blocks, first stride
    STAGES = (
        (1, 16, 1, 1),
        (6, 24, 2, 1),
        (6, 32, 3, 1),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )

    def __init__(self, classes: int, channels: int, norm: Norm) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(channels, 32, 3), norm(32)
        self.layers = nn.Sequential()
        inputs = 32
        for expansion, width, blocks, stride in self.STAGES:
            for i in range(blocks):
                self.layers.append(InvertedResidual(inputs, width, expansion, 1 if i else stride, norm))
                inputs = width
        self.conv2, self.bn2 = conv(inputs, 1280, 1), norm(1280)
        self.linear = nn.Linear(1280, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers(self.bn1(self.conv1(x)).relu_())
        return self.linear(self.bn2(self.conv2(x)).relu_().mean((2, 3)))


class ConvNet(nn.Module):
    """Plain convolutions, small enough to train from scratch on a laptop's CPU."""

    # width, stride, and whether max pooling follows
    POOLED = ((24, 1, True), (48, 1, False), (48, 1, True), (96, 1, False), (96, 1, False))
    STRIDED = ((32, 2, False), (64, 2, False), (128, 2, False), (128, 1, False))

    def __init__(
        self, layers: Sequence[tuple[int, int, bool]], classes: int, channels: int, norm: Norm
    ) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for i, (width, stride, pools) in enumerate(layers, 1):
            self.features.add_module(f"conv{i}", conv(channels, width, 3, stride))
            if pools:
                self.features.add_module(f"pool{i}", nn.MaxPool2d(2))
            self.features.add_module(f"bn{i}", norm(width))
            self.features.add_module(f"relu{i}", nn.ReLU(inplace=True))
            channels = width
        self.linear = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.features(x).mean((2, 3)))


def _imagenet_resnet(name: str, classes: int, channels: int, norm: Norm) -> nn.Module:
    from torchvision.models import get_model  # a second of start-up that the other models do not need

    model = get_model(name, num_classes=classes, norm_layer=norm)
    if channels != 3:
        model.conv1 = conv(channels, 64, 7, 2)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model


# Each is called with the number of classes, the number of input channels and a norm.
BUILT_IN: dict[str, Callable[[int, int, Norm], nn.Module]] = {
    **{f"resnet{6 * n + 2}": partial(CifarResNet, n) for n in (3, 5, 9, 18)},
    **{name: partial(_imagenet_resnet, name) for name in ("resnet18", "resnet34", "resnet50")},
    "mobilenetv2": CifarMobileNetV2,
    "convnet": partial(ConvNet, ConvNet.POOLED),
    "tinynet": partial(ConvNet, ConvNet.STRIDED),
}
