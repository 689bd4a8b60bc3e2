"""Gradient checkpointing changes neither what is found nor the gradients that find it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import hyperprune
from structure.checks import randomised

X = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))
BATCHES = [(X, torch.arange(8) % 3)]


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach()
        return block(x)

    @staticmethod
    def backward(ctx, slope):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.block(ctx.x.requires_grad_()), ctx.x, slope)


WAYS = {
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "not reentrant": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "sequential": lambda block, x: checkpoint_sequential(block, 2, x, use_reentrant=True),
    "in training": lambda block, x: checkpoint(block, x, use_reentrant=True) if block.training else block(x),
}


class Net(nn.Module):
    def __init__(self, way=lambda block, x: block(x)):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 10))
        self.head, self.way = nn.Linear(10, 3), way

    def forward(self, x):
        return self.head(self.way(self.block, x))


def findings(model):
    space = hyperprune.trace(model.train(), X)
    gates = [torch.linspace(0.2, 1, group.units).requires_grad_() for group in space.groups]
    slopes = torch.autograd.grad(space.gated(gates)(X).square().sum(), gates)
    masked = space.masked(space.sample())
    masked(X).square().sum().backward()
    result = hyperprune.prune(
        model, BATCHES, method="logits", steps=10, batch_loss=lambda net, b: net(b[0]).var()
    )
    return slopes, masked.block[0].weight.grad, result.model.state_dict()


@pytest.mark.parametrize("way", WAYS)
def test_gradients_and_results_are_those_without_checkpointing(way):
    torch.testing.assert_close(findings(randomised(lambda: Net(WAYS[way]))), findings(randomised(Net)))


def test_the_result_still_checkpoints():
    smaller, calls = hyperprune.prune(Net(WAYS["not reentrant"]), BATCHES, steps=2).model, []
    smaller.block.register_forward_pre_hook(lambda *_: calls.append(1))
    smaller(X).sum().backward()
    assert len(calls) == 2


def test_hand_written_checkpointing_is_refused_only_where_gradients_are_needed():
    model = randomised(lambda: Net(Recomputed.apply))
    with pytest.raises(
        hyperprune.InputError, match=r"block\.3 runs inside an autograd Function.*checkpointing off"
    ):
        hyperprune.prune(model, BATCHES, steps=2)
    result = hyperprune.prune(model, BATCHES, method="magnitude")
    assert result.structure == hyperprune.prune(randomised(Net), BATCHES, method="magnitude").structure
