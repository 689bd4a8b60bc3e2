"""Residual networks, written in the ways that people write them."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.convnext import CNBlock
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.models.vision_transformer import EncoderBlock

WIDTH = 8


def conv():
    return nn.Conv2d(WIDTH, WIDTH, 3, padding=1)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 12), nn.GELU(), nn.Linear(12, WIDTH))


class Net(nn.Module):
    """`body` gets rectified maps, or with `tokens` a sequence."""

    def __init__(self, *body, tokens=False):
        super().__init__()
        self.stem, self.body, self.head = nn.Conv2d(3, WIDTH, 2, 2), nn.Sequential(*body), nn.Linear(WIDTH, 5)
        self.tokens = tokens

    def forward(self, x):
        x = self.stem(x).relu()
        if self.tokens:
            return self.head(self.body(x.flatten(2).transpose(1, 2)).mean(1))
        return self.head(self.body(x).mean((2, 3)))


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.f = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.f(x)


class Inline(nn.Module):
    """No module for a block: one loop, functional activations and additions in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.ModuleList(conv() for _ in range(3)) for _ in range(2))
        self.last = conv()

    def forward(self, x):
        for first, second in zip(self.first, self.second, strict=True):
            y = second(F.leaky_relu(first(x)))
            y += x
            x = F.relu(y, inplace=True)
        return self.last(x)


class Discarding(nn.Module):
    """It ignores what the addition returns, so nothing can stand in for the branch alone."""

    def __init__(self, then):
        super().__init__()
        self.conv, self.then = conv(), then

    def forward(self, x):
        y = self.conv(x)
        y.add_(x)
        return self.then(y)


def drop_path(x, training):
    if not training:
        return x
    return (
        x
        / 0.9
        * (0.9 + torch.rand((x.shape[0],) + (1,) * (x.ndim - 1), dtype=x.dtype, device=x.device)).floor()
    )


class HandWritten(nn.Module):
    """Attention in the block's own `forward`, with bare weights."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.bias, self.gamma = nn.Parameter(torch.randn(16, 16)), nn.Parameter(torch.ones(WIDTH))
        self.mlp = mlp()

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        _, tokens, width = q.shape
        assert tokens == 16
        weights = (q @ k.transpose(1, 2) / width**0.5 + self.bias).softmax(-1)
        x = x + drop_path(self.gamma.view(1, 1, -1) * self.out(weights @ v), self.training)
        return torch.add(x, self.mlp(x), alpha=0.5)


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense, self.dropout, self.norm = nn.Linear(inputs, WIDTH), nn.Dropout(0.1), nn.LayerNorm(WIDTH)

    def forward(self, hidden, residual):
        return self.norm(self.dropout(self.dense(hidden)) + residual)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, mask):
        heads = (
            layer(x).unflatten(2, (-1, 4)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        return (F.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2),)


class BertLayer(nn.Module):
    """As Hugging Face writes them: tuples, a mask, and additions in other modules."""

    def __init__(self):
        super().__init__()
        self.attention, self.attended = SelfAttention(), Output(WIDTH)
        self.intermediate, self.output = nn.Linear(WIDTH, 12), Output(12)

    def forward(self, x, mask):
        outputs = self.attention(x, mask)
        x = self.attended(outputs[0], x)
        return (self.output(F.gelu(self.intermediate(x)), x),) + outputs[1:]  # noqa: RUF005


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([BertLayer(), BertLayer()])
        self.register_buffer("mask", torch.randn(16, 16))

    def forward(self, x):
        for layer in self.layers:
            (x,) = layer(x, self.mask)
        return x


class Tapped(Residual):
    def forward(self, x):
        y = self.f(x)
        return (x + y) * y.mean((2, 3), keepdim=True).sigmoid()


class Noisy(Residual):
    def forward(self, x):
        x = x + torch.randn_like(x) if self.training else x
        return x + self.f(x)


def encoder(norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, batch_first=True, norm_first=norm_first)
    return Net(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), tokens=True)


def twice():
    block = BasicBlock(WIDTH, WIDTH)
    return Net(block, BasicBlock(WIDTH, WIDTH), block)


def shared():
    layer = conv()
    return Net(layer, Residual(layer, conv()))


# Each with the number of its removable branches.
NETWORKS = {
    "resnet": (lambda: Net(BasicBlock(WIDTH, WIDTH), Bottleneck(WIDTH, 2)), 2),
    "relu that stays": (lambda: Net(conv(), BasicBlock(WIDTH, WIDTH), BasicBlock(WIDTH, WIDTH)), 2),
    "inverted": (
        lambda: Net(*(MBConv(MBConvConfig(2, 3, 1, 8, 8, 1), 0.1, nn.BatchNorm2d) for _ in "ab")),
        2,
    ),
    "convnext": (lambda: Net(CNBlock(WIDTH, 1.0, 0.1), CNBlock(WIDTH, 1.0, 0.1)), 2),
    "vit": (lambda: Net(*(EncoderBlock(2, WIDTH, 12, 0.1, 0.1) for _ in "ab"), tokens=True), 4),
    "pre-norm": (lambda: encoder(True), 4),
    "post-norm": (lambda: encoder(False), 4),
    "bert": (lambda: Net(Bert(), tokens=True), 4),
    "hand-written": (lambda: Net(HandWritten(), tokens=True), 2),
    "inline": (lambda: Net(Inline()), 3),
    "discarding": (lambda: Net(Discarding(nn.ReLU())), 1),
    "written to": (lambda: Net(Residual(conv()), nn.SiLU(inplace=True)), 1),
    "nested": (lambda: Net(Residual(conv(), Residual(conv()), Residual(conv(), conv()), conv())), 3),
    "twice": (twice, 2),
}
