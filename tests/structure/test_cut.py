"""A stored cut rebuilds the extracted network from a fresh dense one."""

import json

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import weight_norm

from hyperprune.errors import InputError
from hyperprune.structure import Cut, trace
from structure.checks import check_space, randomised

ROWS = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


class Awkward(nn.Module):
    """Computed weights, a weight in two layers, a tuple attribute, and a buffer that is not saved."""

    def __init__(self, width=8):
        super().__init__()
        self.first, self.norm = weight_norm(nn.Linear(6, width)), nn.LayerNorm(width)
        self.left, self.right = nn.Linear(width, 10), nn.Linear(width, 10)
        self.right.weight = self.left.weight
        self.head = prune.l1_unstructured(nn.Linear(10, 3), "weight", 0.2)
        self.register_buffer("ramp", torch.linspace(1, 2, 10), persistent=False)

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.head(self.left(x) * self.ramp + self.right(x.relu()))


@pytest.fixture
def space():
    return trace(randomised(Awkward), ROWS)


@pytest.fixture
def stored(space):
    return json.loads(json.dumps(space.cut(space.sample()).to_json()))


def test_a_fresh_model_takes_the_cut_and_the_weights(space, stored):
    smaller, fresh = space.extract(space.sample()), Awkward()
    assert Cut.from_json(stored) == space.cut(space.sample())
    Cut.from_json(stored).apply(fresh)
    fresh.load_state_dict(smaller.state_dict())
    assert torch.equal(fresh(ROWS), smaller(ROWS))
    assert fresh.left.weight is fresh.right.weight and fresh.left.weight.shape == (5, 4)
    assert fresh.norm.normalized_shape == (4,)
    assert "ramp" not in fresh.state_dict()


def test_folding_leaves_the_original_working():
    model = randomised(Awkward)
    expected = model(ROWS)
    check_space(trace(model, ROWS), model, ROWS)
    assert torch.equal(model(ROWS), expected)
    assert "first.parametrizations.weight.original0" in model.state_dict()


def test_a_model_that_does_not_fit_is_refused(stored):
    cut = Cut.from_json(stored)
    for model, message in [
        (Awkward(width=9), r"first.weight: has shape \[9, 6\], not \[8, 6\]"),
        (cut.apply(Awkward()), "fresh, uncut"),
        (nn.Linear(6, 3), "first: no such module"),
    ]:
        with pytest.raises(InputError, match=message):
            cut.apply(model)


@pytest.mark.parametrize("name", ["forward", "__class__", "training", "_modules"])
def test_only_sizes_can_be_rewritten(stored, name):
    stored["attributes"]["norm"][name] = 1
    with pytest.raises(InputError, match="no such size"):
        Cut.from_json(stored).apply(Awkward())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda cut: cut.pop("tensors"), "damaged"),
        (lambda cut: cut["indices"][0].append(99), "out of range"),
        (lambda cut: cut["indices"][0].reverse(), "out of order"),
        (lambda cut: cut["indices"][0].pop(), "do not give its shape"),
        (lambda cut: cut["attributes"]["norm"].update(eps="small"), "neither a number"),
        (lambda cut: cut.update(format=99), "Upgrade"),
    ],
)
def test_a_damaged_cut_is_refused(stored, damage, message):
    damage(stored)
    with pytest.raises(InputError, match=message):
        Cut.from_json(stored)
