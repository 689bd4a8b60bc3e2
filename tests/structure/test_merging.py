"""Branches that are merged into one convolution after the cut."""

import pytest
import timm
import torch
from timm.models import byobnet, fastvit, repvit
from torch import nn

from hyperprune.structure import Structure, trace
from structure.checks import randomised


@pytest.mark.parametrize(
    "block",
    [
        lambda: byobnet.MobileOneBlock(12, 12, group_size=1, num_conv_branches=2),
        lambda: byobnet.RepVggBlock(12, 12, group_size=4),
        lambda: fastvit.RepMixer(12),
        lambda: fastvit.RepConditionalPosEnc(12),
        lambda: fastvit.ReparamLargeKernelConv(12, 24, 5, 1, group_size=1, small_kernel=3),
        lambda: repvit.RepVggDw(12, 3),
    ],
)
def test_a_cut_block_merges_to_the_same_function(block):
    x = torch.randn(2, 3, 6, 6)
    width = block()(torch.zeros(2, 12, 6, 6)).shape[1]
    space = trace(randomised(lambda: nn.Sequential(nn.Conv2d(3, 12, 1), block(), nn.Conv2d(width, 2, 1))), x)
    cut = space.extract(space.sample())
    merged = timm.utils.reparameterize_model(cut)
    assert cut[0].out_channels < 12
    assert sum(isinstance(each, nn.Conv2d) for each in merged.modules()) == 3
    torch.testing.assert_close(merged(x), cut(x), atol=1e-4, rtol=1e-4)


def test_stored_widths_follow_their_own_side_of_the_block():
    model = nn.Sequential(
        nn.Conv2d(3, 12, 1), fastvit.MobileOneBlock(12, 12, 3, stride=2), nn.Conv2d(12, 2, 1)
    )
    space = trace(model, torch.randn(2, 3, 6, 6))
    first, second = (group.name for group in space.groups)
    block = space.extract(Structure({first: range(5), second: range(7)}))[1]
    assert (block.in_chs, block.out_chs, block.groups) == (5, 7, 1)
