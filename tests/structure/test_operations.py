"""Each kind of operation is cut exactly and as finely as it can be, or stays whole with a reason."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from hyperprune.structure import trace
from structure.checks import check_space, randomised

WIDTH = 24


def conv(inputs=WIDTH, outputs=WIDTH, kernel=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


class Block(nn.Module):
    """A layer made of a function and the parts that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Around(nn.Module):
    """`first` can always be cut. `feed` makes the channels that the block under test reads."""

    def __init__(self, block):
        super().__init__()
        self.first, self.feed, self.block = conv(3, 10, 3), conv(10, WIDTH), block
        self.last = conv(block(torch.rand(2, WIDTH, 4, 4)).shape[1], 5)

    def forward(self, x):
        return self.last(self.block(self.feed(self.first(x).relu())).tanh())


def vector(*shape):
    return nn.Parameter(torch.rand(*shape) + 0.5)


def last_axis(*layers):
    return Block(lambda m, x: m.body(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), body=nn.Sequential(*layers))


def shuffle(_, x):
    n, c, h, w = x.shape
    return x.view(n, 3, c // 3, h, w).transpose(1, 2).reshape(n, c, h, w)


def hand_layer_norm(m, x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.pow(2).mean(1, keepdim=True) + 1e-5).sqrt() * m.scale[:, None, None]


def response_norm(m, x):
    energy = x.norm(p=2, dim=(2, 3), keepdim=True)
    return x + m.scale * x * energy / (energy.mean(1, keepdim=True) + 1e-6)


def spatial_gate(m, x):
    return x * m.where(torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]], 1)).sigmoid()


def shift_frames(_, x):
    shifted, fold = torch.zeros_like(x), x.shape[1] // 4
    shifted[:, :fold, 1:] = x[:, :fold, :-1]
    shifted[:, fold:] = x[:, fold:]
    return shifted


def standardised(m, x):
    variance, mean = torch.var_mean(m.inner.weight, dim=(1, 2, 3), keepdim=True)
    return F.conv2d(x, (m.inner.weight - mean) / (variance + 1e-5).sqrt(), m.inner.bias, padding=1)


def non_local(m, x):
    n, c, h, w = x.shape
    scores = torch.bmm(m.query(x).view(n, -1, h * w).transpose(1, 2), m.key(x).view(n, -1, h * w))
    return x + torch.bmm(m.value(x).view(n, -1, h * w), scores.softmax(-1)).view(n, c, h, w)


def recurrent(m, x):
    return m.cell(x.flatten(2).transpose(1, 2))[0].transpose(1, 2)[..., None]


def uneven(m, x):
    a, b = x.split(m.sizes, 1)
    return torch.cat([m.inner(a), b], 1)


# A block, and the units of each group after `first`.
CUT = {
    "residual": (lambda: Block(lambda m, x: m.inner(x).add_(x), inner=conv()), [24]),
    "concatenation": (
        lambda: Block(lambda m, x: torch.cat([x, m.inner(x), x], 1), inner=conv(24, 6)),
        [24, 6],
    ),
    "sum of a concatenation": (
        lambda: Block(lambda m, x: x + torch.cat([m.a(x), m.b(x)], 1), a=conv(24, 9), b=conv(24, 15)),
        [9, 15],
    ),
    "chunk": (lambda: Block(lambda _, x: torch.mul(*x.chunk(2, 1))), [12]),
    "glu": (lambda: nn.GLU(1), [12]),
    "stored split sizes": (lambda: Block(uneven, sizes=[7, 17], inner=conv(7, 5)), [7, 17, 5]),
    "stored slice": (
        lambda: Block(lambda m, x: torch.cat([x[:, m.at :], x[:, : m.at].relu()], 1), at=5),
        [5, 19],
    ),
    "literal slice": (
        lambda: Block(lambda m, x: torch.cat([m.inner(x[:, :8]), x[:, 8:]], 1), inner=conv(8, 5)),
        [16, 5],
    ),
    "computed slices": (lambda: Block(shift_frames), [6]),
    "strided slices": (lambda: Block(lambda _, x: x[:, ::2] * x[:, 1::2]), [12]),
    "grouped": (lambda: nn.Sequential(conv(24, 36, 3, groups=4), conv(36, 12, groups=2)), [6, 9, 6]),
    "depthwise": (lambda: nn.Sequential(conv(24, 72, 3, groups=24), conv(72, 72, 3, groups=72)), [24]),
    "one output a group": (lambda: conv(24, 8, groups=8), [8]),
    "transposed": (lambda: nn.ConvTranspose2d(24, 14, 2, 2), [24, 14]),
    "transposed in groups": (lambda: nn.ConvTranspose2d(24, 14, 2, 2, groups=2), [12, 7]),
    "transposed depthwise": (lambda: nn.ConvTranspose2d(24, 24, 2, 2, groups=24), [24]),
    "excitation": (
        lambda: Block(
            lambda m, x: x * m.up(m.down(x.mean((2, 3)))).view(*x.shape[:2], 1, 1).expand_as(x),
            down=nn.Linear(24, 6),
            up=nn.Linear(6, 24),
        ),
        [24, 6],
    ),
    "spatial gate": (lambda: Block(spatial_gate, where=conv(2, 1, 3)), [24]),
    "shuffle": (lambda: Block(shuffle), [8]),
    "shuffle layer": (lambda: nn.ChannelShuffle(4), [6]),
    "maxout": (lambda: Block(lambda _, x: x.unflatten(1, (-1, 2)).amax(2)), [12]),
    "repeated channels": (lambda: Block(lambda _, x: x.repeat_interleave(30, 1).repeat(1, 2, 1, 1)), [24]),
    "pixel shuffle": (lambda: nn.PixelShuffle(2), [6]),
    "pixel unshuffle": (lambda: nn.PixelUnshuffle(2), [24]),
    "unfold": (lambda: nn.Sequential(nn.Unfold(2), nn.Unflatten(2, (3, 3))), [24]),
    "flatten": (
        lambda: nn.Sequential(
            nn.Flatten(), nn.BatchNorm1d(384), nn.Linear(384, 32), nn.Unflatten(1, (8, 2, 2))
        ),
        [24, 8],
    ),
    "resampling": (
        lambda: nn.Sequential(nn.Upsample(8, mode="bilinear"), nn.ReflectionPad2d(1), nn.LPPool2d(2, 2)),
        [24],
    ),
    "3-D and 1-D": (
        lambda: Block(
            lambda m, x: m.line(m.cube(x[:, :, None]).flatten(2))[..., None],
            cube=nn.Conv3d(24, 7, 1),
            line=nn.Conv1d(7, 9, 3, padding="same"),
        ),
        [24, 7, 9],
    ),
    "one norm group": (lambda: nn.GroupNorm(1, 24), [24]),
    "several norm groups": (lambda: nn.GroupNorm(4, 24), [4]),
    "two norm groups": (lambda: nn.GroupNorm(2, 24), [12]),
    "literal norm groups": (lambda: Block(lambda _, x: F.group_norm(x, 4)), [6]),
    "norm groups that cross a convolution's": (
        lambda: nn.Sequential(nn.GroupNorm(4, 24), conv(24, 8, groups=4)),
        [6, 2],
    ),
    "groups that follow pixels": (lambda: nn.Sequential(conv(24, 48, groups=12), nn.PixelShuffle(2)), [12]),
    "instance norm and slopes": (
        lambda: nn.Sequential(nn.InstanceNorm2d(24), nn.PReLU(24), nn.PReLU()),
        [24],
    ),
    "layer norm": (lambda: last_axis(nn.LayerNorm(24), nn.Linear(24, 9), nn.RMSNorm(9)), [24, 9]),
    "layer norm of a map": (lambda: nn.LayerNorm([24, 4, 4]), [24]),
    "hand-written layer norm": (lambda: Block(hand_layer_norm, scale=vector(24)), [24]),
    "variance": (lambda: Block(lambda _, x: x / (1 + x.var((1, 2), keepdim=True))), [24]),
    "response norm": (lambda: Block(response_norm, scale=vector(1, 24, 1, 1)), [24]),
    "unit length": (lambda: Block(lambda _, x: F.normalize(x, dim=1)), [24]),
    "softmax": (lambda: nn.Softmax(1), [24]),
    "used twice": (
        lambda: Block(lambda m, x: m.twice(x) + m.twice(m.other(x)), twice=conv(24, 7), other=conv()),
        [24, 7],
    ),
    "bare kernel": (
        lambda: Block(lambda m, x: F.conv2d(x, m.kernel / 24), kernel=vector(7, 24, 1, 1)),
        [24, 7],
    ),
    "bare matrix": (
        lambda: Block(lambda m, x: (x.movedim(1, -1) @ m.table).movedim(-1, 1), table=vector(24, 7)),
        [24, 7],
    ),
    "weight norm": (lambda: nn.Sequential(weight_norm(conv(24, 7)), spectral_norm(conv(7, 9))), [24, 7, 9]),
    "weight standardisation": (lambda: Block(standardised, inner=conv(24, 7, 3)), [24, 7]),
    "non-local": (lambda: Block(non_local, query=conv(24, 6), key=conv(24, 6), value=conv()), [24, 6]),
    "gru": (lambda: Block(recurrent, cell=nn.GRU(24, 6, 2, batch_first=True, bidirectional=True)), [24, 6]),
    "lstm": (lambda: Block(recurrent, cell=nn.LSTM(24, 6, batch_first=True)), [24, 6]),
}

# A block that `feed` must stay whole for, and a part of the reason.
WHOLE = {
    "literal size": (lambda: Block(lambda _, x: x.reshape(len(x), 24, -1, 1)), "trial cut"),
    "literal size that moves the batch": (
        lambda: Block(lambda _, x: x.mean((2, 3)).reshape(-1, 24, 1, 1)),
        "trial cut",
    ),
    "literal split": (lambda: Block(lambda _, x: torch.cat(x.split([8, 16], 1)[::-1], 1)), "trial cut"),
    "scale from the width": (lambda: Block(lambda _, x: x / math.sqrt(x.shape[1])), "constant changes"),
    "scale in a tensor": (lambda: Block(lambda _, x: x / torch.tensor(x.shape[1])), "trial cut"),
    "branch on the width": (lambda: Block(lambda _, x: x.relu() if x.shape[1] > 20 else x), "another course"),
    "padding": (lambda: Block(lambda _, x: F.pad(x, (0, 0, 0, 0, 2, 2))), "pad"),
    "roll": (lambda: Block(lambda _, x: x.roll(1, 1)), "roll"),
    "index": (lambda: Block(lambda _, x: x[:, [3, 1, 20]]), "position"),
    "position of the largest": (lambda: Block(lambda _, x: x * x.max(1, keepdim=True)[1]), "mixes"),
    "local response norm": (lambda: nn.LocalResponseNorm(3), "pad"),
    "plain tensor": (lambda: Block(lambda m, x: x * m.scale, scale=torch.rand(24, 1, 1)), "fixed size"),
    "unknown operation": (lambda: Block(lambda _, x: torch.fft.fft(x, dim=1).real), "not understood"),
}


def traced(block):
    model = randomised(lambda: Around(block()))
    images = torch.randn(3, 3, 4, 4)
    space = trace(model, images)
    check_space(space, model, images)
    assert (space.groups[0].name, space.groups[0].units) == ("first", 10)
    return space


@pytest.mark.parametrize("kind", CUT)
def test_is_cut(kind):
    block, units = CUT[kind]
    space = traced(block)
    assert [group.units for group in space.groups[1:]] == units, space.whole


@pytest.mark.parametrize("kind", WHOLE)
def test_stays_whole(kind):
    block, reason = WHOLE[kind]
    space = traced(block)
    assert len(space.groups) == 1
    assert all(reason in whole.reason for whole in space.whole if whole.name == "feed")
    assert {whole.name for whole in space.whole} == {"feed", "last"}


def test_equal_branches_that_the_code_halves_stay_equal():
    def halves(m, x):
        both = torch.cat([m.a(x), m.b(x)], 1)
        half = both.shape[1] // 2
        return torch.cat([both[:, :half].relu(), both[:, half:]], 1)

    space = traced(lambda: Block(halves, a=conv(24, 2), b=conv(24, 2)))
    assert [group.units for group in space.groups] == [10, 24, 2]
