"""A user's own small residual network, with a padded average pooling as in Inception."""

from torch import nn


def unit(inputs, width, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU())


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = unit(width, width), unit(width, width)[:2]

    def forward(self, x):
        return (x + self.second(self.first(x))).relu()


def build(num_classes, channels=1):
    head = [nn.AvgPool2d(3, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, num_classes)]
    return nn.Sequential(unit(channels, 32, stride=2), Block(32), Block(32), *head)


def in_colour(num_classes):
    return build(num_classes, channels=3)
