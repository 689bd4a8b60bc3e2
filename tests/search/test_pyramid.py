"""Distilling a feature pyramid."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperprune.objectives.pyramid import pyramid_maps
from hyperprune.structure import Cut, Structure, trace
from hyperprune.structure.copying import duplicate
from hyperprune.structure.resize import Resize, Shrink


class TwoScales(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, 2, 1)
        self.head = nn.Conv2d(8, 2, 1)
        self.other = self.head if shared else nn.Conv2d(8, 2, 1)

    def levels(self, x):
        fine = self.fine(x).relu()
        return fine, self.coarse(fine).relu()

    def forward(self, x):
        fine, coarse = self.levels(x)
        return self.head(fine), self.other(coarse)


def by_hand(ours, theirs):
    errors = [
        (a - b).square().sum((1, 2, 3)) / b.square().sum((1, 2, 3)) for a, b in zip(ours, theirs, strict=True)
    ]
    return torch.stack(errors).mean().item()


@pytest.mark.parametrize("shared", [True, False])
def test_each_level_is_compared_on_the_channels_that_are_kept(shared):
    torch.manual_seed(0)
    dense, x, kept = TwoScales(shared), torch.rand(2, 3, 8, 12), [1, 2, 5, 7]
    space = trace(dense, x)
    structure = Structure({group.name: kept for group in space.groups})
    small = space.extract(structure)
    maps = pyramid_maps(small, dense, space.cut(structure), lambda net: net(x))
    with maps.recording() as recorded:
        small(x), dense(x)
    expected = by_hand(small.levels(x), [level[:, kept] for level in dense.levels(x)])
    assert expected > 0.01
    assert maps.error(recorded).item() == pytest.approx(expected)


def test_the_teachers_levels_are_resampled_for_a_student_with_smaller_pictures():
    torch.manual_seed(0)
    dense, small, x = TwoScales(True), TwoScales(True), torch.rand(2, 3, 8, 16)
    small.load_state_dict(dense.state_dict())
    maps, half = pyramid_maps(small, dense, Cut({}, {}), lambda net: net(x)), F.avg_pool2d(x, 2)
    with maps.recording() as recorded:
        small(half), dense(x)
    expected = by_hand(small.levels(half), [F.avg_pool2d(level, 2) for level in dense.levels(x)])
    assert maps.error(recorded).item() == pytest.approx(expected)


class Padding(TwoScales):
    def levels(self, x):
        return super().levels(F.pad(x, (0, -x.shape[3] % 16, 0, -x.shape[2] % 16)))


@pytest.mark.parametrize(("kind", "compared"), [(TwoScales, True), (Padding, False)])
def test_smaller_maps_are_compared_only_where_they_cover_the_same_picture(kind, compared):
    dense, x = kind(True), torch.rand(2, 3, 16, 32)
    cut = Cut({}, {}, edits=(Resize(Shrink(3, (16, 32), (12, 24))),))
    maps = pyramid_maps(cut.apply(duplicate(dense)), dense, cut, lambda net: net(x))
    assert (maps is not None) == compared
