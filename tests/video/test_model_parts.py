"""The shift, the band-pass filter and computed flow, against worked values and plain rewrites."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune
from hyperprune.models.video import idle_shifts
from hyperprune.models.video.bandpass import BandPass, laplacian_of_gaussian
from hyperprune.models.video.flow import Raft, TvL1
from hyperprune.models.video.inputs import BandPassed, Differences
from hyperprune.models.video.shift import TemporalShift, shift_input
from hyperprune.structure import Structure

RAMP = (10 * torch.arange(1.0, 4)[:, None] + torch.arange(8))[..., None, None]
SHIFTED = [[20, 0, 12, 13, 14, 15, 16, 17], [30, 11, 22, 23, 24, 25, 26, 27], [0, 21, 32, 33, 34, 35, 36, 37]]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_shift_moves_an_eighth_each_way_and_never_mixes_clips(layout):
    x = RAMP.repeat(2, 1, 2, 3).contiguous(memory_format=layout)
    y = TemporalShift(8, 3)(x)
    assert y[:, :, 1, 2].tolist() == SHIFTED * 2 and y.stride() == x.stride()


def test_the_shifts_gradient_is_right():
    assert torch.autograd.gradcheck(TemporalShift(8, 3), torch.rand(6, 8, 1, 2).double().requires_grad_())


def test_channels_keep_their_direction_after_pruning():
    net = nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(3, 8, 1), nn.Conv2d(8, 2, 1))
    shift_input(net[2], 3)
    space = hyperprune.trace(net, torch.rand(1, 3, 3, 2, 2))
    small = space.extract(Structure({"1": [1, 4, 6]}))
    assert small[2].shift(RAMP[:, [1, 4, 6]]).flatten(1).tolist() == [[0, 14, 16], [11, 24, 26], [21, 34, 36]]
    assert idle_shifts(small) == [] and idle_shifts(space.extract(Structure({"1": [4, 6]}))) == ["2.shift"]
    assert space.cost().macs == 3 * 4 * (3 * 8 + 8 * 2)


@pytest.mark.parametrize(("sigma", "size", "centre"), [(1.1, 9, 278.40), (0.9, 7, 226.77), (0.9, 3, 0.6440)])
def test_the_spatial_kernels(sigma, size, centre):
    assert laplacian_of_gaussian(sigma, size)[size // 2, size // 2] == pytest.approx(centre, rel=1e-3)


@torch.no_grad()
def test_the_band_pass_responses():
    module, (flash, moving) = BandPassed(21), torch.zeros(2, 1, 3, 3, 21, 21)
    flash[0, 1, :, 10, 10] = 1
    for frame in range(3):
        moving[0, frame, :, 10, 9 + frame] = 1
    assert module(torch.rand(1, 1, 3, 21, 21).expand(1, 3, 3, 21, 21)).abs().max() < 1e-3
    assert module(flash)[0, 0, 10, 10:12].tolist() == pytest.approx([185.6, 72.04], rel=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        assert module(moving)[0, 2, 10, 10] == pytest.approx(113.55, rel=1e-3)
    for side in (1, 4):
        flat = torch.tensor([0.0, 3, 9, 9]).view(4, 1, 1, 1).expand(4, 2, side, side)
        found = BandPass(2, 0.9, 3, side, frames=4, stride=1)(flat)[:, 1, 0, 0]
        assert found.tolist() == pytest.approx([-1, -1, 2, 0], abs=1e-4)


def test_time_first_equals_space_first_with_any_kernels():
    module, x = BandPassed(12).double(), torch.rand(2, 3, 3, 12, 14).double()
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    spatial = [
        F.conv2d(F.pad(frame, [4] * 4, "reflect"), module.space.weight, groups=3) for frame in x.unbind(1)
    ]
    torch.testing.assert_close(
        module(x), sum(module.time.weight[:, 0, t].view(3, 1, 1) * spatial[t] for t in range(3))
    )


def test_tvl1_finds_half_a_pixel():
    x = torch.arange(32.0)
    frames = [
        0.5 + (torch.sin(math.pi * (x - d) / 4) + torch.sin(math.pi * x / 4)[:, None]) / 4 for d in (0, 0.5)
    ]
    snippet = torch.stack(frames)[None, :, None].expand(1, 2, 3, 32, 32)
    for clip, expected in ((snippet, [0.62, 0]), (snippet.mT, [0, 0.62])):
        pixels = TvL1()(clip)[0, :, 8:24, 8:24].mean((1, 2)) * 40 * 0.226
        assert pixels.tolist() == pytest.approx(expected, abs=0.02)


def test_raft_vectors_are_rescaled_with_the_field_and_clipped():
    module = Raft(32, 64)
    module.raft.forward = lambda a, b: [None, torch.tensor([8.0, 400]).view(1, 2, 1, 1).expand_as(a[:, :2])]
    pixels = module(torch.rand(1, 3, 3, 32, 64)).mean((0, 2, 3)) * 40 * 0.226
    assert pixels.tolist() == pytest.approx([4, 20, 4, 20])


def test_differences_are_of_neighbouring_frames():
    snippet = (torch.arange(6.0) ** 2).view(1, 6, 1, 1, 1).expand(1, 6, 3, 1, 1)
    assert Differences()(snippet).flatten().tolist() == [d for d in (1, 3, 5, 7, 9) for _ in range(3)]
