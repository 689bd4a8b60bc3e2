"""Models that look at the values of a tensor, or compare shapes, and go on according to the answer."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hyperprune import InputError, trace
from structure.checks import check_space, randomised

ROWS = torch.randn(3, 5, 6, generator=torch.Generator().manual_seed(0))
FULL, PADDED = torch.ones(3, 5), torch.ones(3, 5).triu()


class Checking(nn.Module):
    """`step` gets two sets of channels that only it could tie, and the mask."""

    def __init__(self, step):
        super().__init__()
        self.step = step
        self.a, self.b, self.head_a, self.head_b = (nn.Linear(*n) for n in [(6, 8), (6, 8), (8, 2), (8, 2)])

    def forward(self, x, mask):
        a, b = self.a(x).tanh(), self.b(x).tanh()
        return self.head_a(self.step(a, b, mask)) + self.head_b(b)


def traced(step, mask=FULL, **options):
    model = randomised(lambda: Checking(step))
    return trace(model, (ROWS, mask), **options), model


def asserting(a, b, mask):
    assert mask.max().item() <= 1
    if a.abs().max() > 1:
        raise ValueError(f"out of range: {a.max().item()}")
    return a


def complaining(a, b, mask):
    if a.mean() > 100:
        print("large", a.mean().item())
    if a.isnan().any():
        sys.exit("diverged")
    return a


@pytest.mark.parametrize("example", [FULL, PADDED], ids=["full", "padded"])
@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, mask: a if mask.all() else a * mask[..., None],
        lambda a, b, mask: a * mask[..., None] if 0 in mask else a,
        lambda a, b, mask: a if torch.equal(mask, torch.ones_like(mask)) else a * mask[..., None],
        lambda a, b, mask: a if int(mask.sum()) == mask.numel() else a * mask[..., None],
        lambda a, b, mask: a * max(mask.sum(1).tolist()),
        lambda a, b, mask: a.nan_to_num() if a.isinf().any() or a.isnan().any() else a,
        asserting,
        complaining,
    ],
)
def test_a_check_that_no_width_affects_keeps_nothing_whole(step, example, capsys):
    space, model = traced(step, example)
    assert [group.name for group in space.groups] == ["a", "b"]
    assert not capsys.readouterr().out
    for mask in (FULL, PADDED):
        check_space(space, model, ROWS, mask)


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, mask: a if mask.all() else a + b,
        lambda a, b, mask: a if mask.min().item() > 0 else a + b,
        lambda a, b, mask: a + b if [bool(mask[:, 0].all()), bool(mask[:, 1].all())] == [False] * 2 else a,
    ],
)
def test_the_course_that_the_example_does_not_take_ties_channels_too(step):
    space, model = traced(step)
    assert len(space.groups) == 1
    check_space(space, model, ROWS, PADDED)


def test_a_size_that_is_fixed_on_the_other_course_stays_whole():
    space, model = traced(lambda a, b, mask: a if mask.all() else a * torch.arange(8))
    assert [group.name for group in space.groups] == ["b"]
    check_space(space, model, ROWS, PADDED)


def test_a_layer_that_only_the_other_course_runs_is_cut_too():
    class Optional(Checking):
        def __init__(self):
            super().__init__(lambda a, b, mask: a if mask.all() else self.extra(a))
            self.extra = nn.Linear(8, 8)

    space = trace(randomised(Optional), (ROWS, FULL))
    assert space.extract(space.sample()).extra.weight.shape == (4, 4)
    assert space.verify(space.sample(), (ROWS, PADDED)) < 1e-5


def test_a_layer_that_some_number_might_choose_is_refused():
    class Rare(Checking):
        def __init__(self):
            super().__init__(lambda a, b, mask: self.extra(a) if mask.sum().item() == 77 else a)
            self.extra = nn.Linear(8, 8)

    with pytest.raises(InputError, match=r"other values might make it use extra\.weight"):
        trace(Rare(), (ROWS, FULL))


def settling(a, b, mask):
    while a.abs().max() > 2:
        a = a / 2
    return a


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, mask: a if a.norm() < 1000 else a / 2,
        lambda a, b, mask: a if mask.all() else a * a.max().item(),
        lambda a, b, mask: a if mask.all() or b.sum() > 0 else -a,
        lambda a, b, mask: a if mask.all() else a + a[mask > 0].mean(),
        settling,
    ],
)
def test_a_check_that_a_width_affects_is_refused_on_any_course(step):
    with pytest.raises(InputError, match="its course depends on the data"):
        traced(step)


def test_a_branch_is_removed_on_both_courses():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(6, 6)

        def forward(self, x, mask):
            return x + self.mix(x if mask.all() else x * mask[..., None])

    space = trace(randomised(Block), (ROWS, FULL), depth=True)
    assert torch.equal(space.extract(space.sample(1.0, blocks=0))(ROWS, PADDED), ROWS)


class Skipping(nn.Module):
    def __init__(self, fit):
        super().__init__()
        self.fit = fit
        self.stem, self.down = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 12, 2, 2)
        self.up, self.head = nn.ConvTranspose2d(12, 8, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        x = self.up(self.down(skip := self.stem(x)))
        if x.shape != skip.shape:
            x = self.fit(x, skip.shape[2:])
        return self.head(torch.cat([skip, x], 1))


@pytest.mark.parametrize(
    ("fit", "groups"),
    [
        (lambda x, size: F.pad(x, [0, size[1] - x.shape[3], 0, size[0] - x.shape[2]]), 3),
        (lambda x, size: F.interpolate(x, size), 3),
        (lambda x, size: F.interpolate(x, size, mode="bilinear", antialias=True), 3),
        (lambda x, size: F.adaptive_avg_pool2d(x, size) + 1, 2),  # it must not run, so the widths stay equal
    ],
)
def test_shapes_may_be_compared(fit, groups):
    model, odd = randomised(lambda: Skipping(fit)), torch.randn(2, 3, 7, 9)
    space = trace(model, even := torch.randn(2, 3, 6, 6))
    assert len(space.groups) == groups and sum(group.width for group in space.groups) >= 20
    check_space(space, model, even)
    assert space.verify(space.sample(), odd) < 1e-5
