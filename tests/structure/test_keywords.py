"""Models that are called with keyword arguments."""

from collections import UserDict

import pytest
import torch
from torch import nn

import hyperprune
from structure.checks import randomised

X, SIDE = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.side, self.norm = nn.Linear(6, 12), nn.Linear(6, 12), nn.LayerNorm(12)
        self.heads = nn.ModuleDict({name: nn.Linear(12, 3) for name in "ab"})

    def forward(self, x, *, side=None, mask=None, head="a"):
        x = self.first(x) if side is None else self.first(x) + self.side(side)
        return self.heads[head](self.norm(x if mask is None or mask.all() else x * mask))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Conditioned()

    def forward(self, x):
        return self.inner(side=x.flip(1), x=x)


def pruned(batches, loss, **arguments):
    return hyperprune.prune(randomised(Conditioned), batches, steps=2, batch_loss=loss, **arguments)


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_dict_is_keyword_arguments(kind):
    call = kind(side=SIDE, x=X, head="b")
    space = hyperprune.trace(randomised(Conditioned), call)
    half = space.sample()
    assert space.cost().macs == 2 * space.cost(half).macs == 2 * 6 * 12 + 12 * 3
    torch.testing.assert_close(space.extract(half)(**call), space.masked(half)(**call))
    assert space.verify(half, call) < 1e-5


def test_a_dict_is_one_argument_where_forward_names_none_of_its_keys():
    class Batched(Conditioned):
        def forward(self, batch):
            return super().forward(batch["x"], side=batch["side"])

    assert hyperprune.trace(Batched(), {"x": X, "side": SIDE}).cost().macs == 2 * 6 * 12 + 12 * 3


def test_prune_follows_every_call_that_the_loss_makes():
    batches = [{"x": X}] * 30 + [{"x": X, "side": SIDE}]
    result = pruned(batches, lambda net, b: net(**b).var() + net.forward(b["x"], head="b").var())
    assert result.dense_cost.macs == 2 * result.cost.macs == 2 * 6 * 12 + 12 * 3
    assert result.model(X, side=SIDE, head="b").shape == (4, 3)


def test_the_default_loss_passes_a_dict_as_keywords():
    batches = [({"x": X, "side": SIDE}, torch.arange(4) % 3)]
    assert hyperprune.prune(Conditioned(), batches, steps=2).model.side.out_features == 6


def test_a_part_that_is_called_with_keywords(tmp_path):
    result = hyperprune.prune(randomised(Outer), [(X, torch.arange(4) % 3)], steps=2, part="inner")
    result.save(tmp_path)
    assert result.model.inner.side.out_features == 6
    assert torch.equal(hyperprune.load(tmp_path, build=Outer)(X), result.model(X))


def test_a_keyword_that_cannot_be_traced_is_left_out_if_it_runs_no_layer():
    class Matching(Conditioned):
        def forward(self, x, wanted=None):
            found = super().forward(x, side=x)
            return found if wanted is None else found[wanted].var()

    call = {"x": X, "wanted": torch.tensor([True, False, True, True])}
    result = hyperprune.prune(Matching(), [call], steps=2, batch_loss=lambda net, b: net(**b))
    assert result.model.side.out_features == 6


def test_a_keyword_that_cannot_be_traced_is_refused_if_it_runs_a_layer():
    class Choosing(Conditioned):
        def forward(self, x, side=None):
            return super().forward(x, side=None if side is None else side[side[:, 0] < 9])

    with pytest.raises(hyperprune.InputError, match="reads a tensor's values"):
        hyperprune.prune(Choosing(), [X], steps=2, batch_loss=lambda net, x: net(x, side=SIDE).var())


def test_an_example_that_lacks_the_losss_keywords_is_refused():
    with pytest.raises(hyperprune.InputError, match="example_input: the loss passes the model other"):
        pruned([X], lambda net, x: net(x, side=SIDE).var(), example_input=X)
