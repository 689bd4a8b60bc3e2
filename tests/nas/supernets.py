"""Supernets as users write them."""

from torch import nn

import hyperprune


def block(width, kernel):
    return nn.Sequential(nn.Conv2d(width, width, kernel, padding="same"), nn.BatchNorm2d(width), nn.ReLU())


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2)
        return x + self.heads(tokens, tokens, tokens, need_weights=False)[0].transpose(1, 2).reshape(x.shape)


class Net(nn.Module):
    """Its choices differ in their options. One runs twice, and one option writes to its input."""

    def __init__(self, num_classes, channels=1):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(channels, 8, 3, 2, 1), nn.BatchNorm2d(8))
        writing = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(8, 8, 1))
        self.blocks = nn.Sequential(
            hyperprune.Choice({"writing": writing, "skip": nn.Identity(), "k5": block(8, 5)}),
            hyperprune.Choice({"k3": block(8, 3), "attention": Attention(8)}),
            hyperprune.Choice({"only": nn.Identity()}),
        )
        self.twice = hyperprune.Choice({"k5": block(8, 5), "skip": nn.Identity(), "k3": block(8, 3)})
        self.head = nn.Linear(8 * 16, num_classes)

    def forward(self, x):
        return self.head(self.twice(self.twice(self.blocks(self.stem(x)))).flatten(1))


def _chain(num_classes, *layers):
    return nn.Sequential(nn.Conv2d(1, 4, 1), *layers, nn.Flatten(), nn.Linear(4 * 64, num_classes))


def plain(num_classes):
    return _chain(num_classes)


def _with(num_classes, *names):
    return _chain(
        num_classes, hyperprune.Choice({name: block(4, 3) for name in names} | {"skip": nn.Identity()})
    )


def named_none(num_classes):
    return _with(num_classes, "none")


def grown(num_classes):
    return _with(num_classes, "none", "new")


def half(num_classes):
    return _with(num_classes, "half")


def unequal(num_classes):
    return _chain(num_classes, hyperprune.Choice({"same": block(4, 3), "wide": nn.Conv2d(4, 8, 1)}))


def failing(num_classes):
    return _chain(num_classes, hyperprune.Choice({"same": block(4, 3), "wrong": nn.Conv2d(5, 4, 1)}))


def nested(num_classes):
    inner = hyperprune.Choice({"k3": block(4, 3), "k5": block(4, 5)})
    return _chain(num_classes, hyperprune.Choice({"conv": inner, "skip": nn.Identity()}))


def listed(num_classes):
    return _chain(num_classes, hyperprune.Choice([block(4, 3), nn.Identity()]))


def uncalled(num_classes):
    net = Net(num_classes)
    net.spare = hyperprune.Choice({"k3": block(4, 3), "skip": nn.Identity()})
    return net
