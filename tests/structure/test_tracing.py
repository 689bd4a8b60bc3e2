"""What `trace` accepts and refuses, and what users can tell it."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn

from hyperprune.errors import InputError
from hyperprune.structure import count_cost, proof, register_rule, rules, trace
from structure.checks import check_space, counted, randomised

ROWS = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def around(layer):
    hidden = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.ReLU(), nn.Dropout())
    return nn.Sequential(hidden, nn.Linear(10, 12), layer, nn.Linear(12, 3))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def branch_on_a_copy(x):
    blank = torch.zeros(len(x), 13)
    blank[:, :12] = x
    return x if blank.sum() > 0 else -x


def names(space):
    return [group.name for group in space.groups]


@pytest.fixture(autouse=True)
def no_rules_left_behind():
    own = dict(rules.RULES)
    yield
    rules.RULES.clear()
    rules.RULES.update(own)


@pytest.mark.parametrize("batch", [1, 4])
def test_the_model_is_left_as_it_was(batch):
    model = randomised(lambda: around(nn.BatchNorm1d(12))).train()
    model[2].eval().requires_grad_(False)
    weights, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    generators = torch.get_rng_state(), random.getstate()

    space = trace(model, ROWS[:batch])

    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    smaller = space.extract(space.sample())
    for same in (model, space.model):
        torch.testing.assert_close(same.state_dict(), weights, atol=0, rtol=0)
    for same in (model, space.model, smaller):
        assert [module.training for module in same.modules()] == modes
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in same.modules())
    assert [p.requires_grad for p in smaller.parameters()] == [p.requires_grad for p in model.parameters()]
    storage = [t.data_ptr() for each in (model, space.model, smaller) for t in each.state_dict().values()]
    assert len(set(storage)) == len(storage)
    assert space.cost().macs == 6 * 10 + 10 * 12 + 12 * 3


class Towers(nn.Module):
    """Two inputs, a dict of outputs, and a head that only training uses."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.features, self.head = (
            nn.Linear(*n) for n in [(6, 8), (2, 8), (8, 7), (7, 3)]
        )
        self.auxiliary = nn.Sequential(nn.Linear(8, 5), nn.ReLU(), nn.Linear(5, 3))

    def forward(self, a, b):
        joint = self.left(a) + self.right(b)
        outputs = {"features": self.features(joint)}
        outputs["logits"] = self.head(outputs["features"])
        return {**outputs, "auxiliary": self.auxiliary(joint)} if self.training else outputs


def test_several_inputs_and_outputs_and_a_training_branch():
    model, inputs = randomised(Towers), (ROWS, ROWS[:, :2])
    space = trace(model, inputs)
    assert names(space) == ["left", "auxiliary.0"]
    assert ("features", 7, "the model returns them") in space.whole
    check_space(space, model, *inputs)


def test_a_model_that_needs_its_whole_batch_is_still_counted_per_example():
    model = randomised(lambda: around(Apply(lambda x: x.view(4, -1))))
    check_space(trace(model, ROWS), model, ROWS)


def test_squeezing_a_last_channel_away_is_foreseen():
    model = randomised(lambda: around(Apply(lambda x: x[..., None].squeeze())))
    space = trace(model, ROWS)
    assert (space.groups[1].width, space.groups[1].units) == (12, 6)
    check_space(space, model, ROWS)


@pytest.mark.parametrize(
    ("exclude", "left"), [(["1"], ["0.0"]), ("0", ["1"]), (["0.[01]"], ["1"]), (["2"], ["0.0"]), (["*"], [])]
)
def test_exclude(exclude, left):
    model = randomised(lambda: around(nn.ReLU()))
    space = trace(model, ROWS, exclude)
    assert names(space) == left
    assert any(whole.reason == "excluded" for whole in space.whole)
    check_space(space, model, ROWS)


def test_a_tensor_that_the_code_caches_for_all_instances_is_a_constant():
    order = functools.cache(lambda count: torch.arange(count).flip(0))
    model = randomised(lambda: around(Apply(lambda x: x[order(len(x))])))
    check_space(trace(model, ROWS), model, ROWS[:2])


def test_a_pattern_that_matches_nothing_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'features'"):
        trace(Towers(), (ROWS, ROWS[:, :2]), ["featurs"])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.max().item(),
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: x + x[x > 0].sum(),
        lambda x: x + torch.where(x > 0)[0].sum(),
        branch_on_a_copy,
    ],
)
def test_a_pass_that_depends_on_the_data_is_refused_but_counted(function):
    model = around(Apply(function))
    with pytest.raises(InputError, match=r"cannot be traced: 2 reads a tensor's values"):
        trace(model, ROWS)
    assert count_cost(model, ROWS).macs == 6 * 10 + 10 * 12 + 12 * 3


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (nn.Linear(5, 2), ROWS, "fails on the example input of shape 4×6"),
        (nn.Linear(6, 2), None, "holds no data"),
        (nn.Linear(6, 2), ROWS[:0], "holds no data"),
        (nn.Linear, ROWS, "Expected an nn.Module"),
        (nn.LazyLinear(2), ROWS, "lazy"),
        (Apply(lambda _: None), ROWS, "returns no tensor"),
    ],
)
def test_bad_arguments_are_refused(model, example, message):
    with pytest.raises(InputError, match=message):
        trace(model, example)


def test_a_profiler_label_and_a_tensor_subclass_change_nothing():
    class Rows(torch.Tensor):
        pass

    def labelled(x):
        with torch.profiler.record_function("block"):
            return x.relu()

    assert names(trace(around(Apply(labelled)), ROWS.as_subclass(Rows))) == ["0.0", "1"]


def test_groups_that_a_block_stores_follow_its_depthwise_convolution():
    block = nn.Sequential(nn.Conv1d(8, 8, 1, groups=8))
    block.groups = 8
    space = trace(nn.Sequential(nn.Conv1d(6, 8, 1), block, nn.Conv1d(8, 3, 1)), ROWS[..., None])
    assert space.extract(space.sample())[1].groups == 4


def test_random_branches_in_training_do_not_upset_the_trials():
    def jitter(x):
        return x * (1 + float(torch.rand(())) + random.random() + np.random.rand())

    assert names(trace(around(Apply(jitter)), ROWS)) == ["0.0", "1"]


def test_work_on_weights_alone_counts_once_whatever_the_batch():
    table = torch.rand(12, 12)
    model = around(Apply(lambda x: x @ (table @ table))).eval()
    assert count_cost(model, ROWS) == trace(model, ROWS).cost() == counted(model, ROWS[:1])


def test_trials_do_not_multiply_with_depth(monkeypatch):
    def trials(depth):
        calls, real = [], proof.try_cut
        blocks = [(nn.Linear(6, 8), Apply(lambda x: x.view(-1, 8)), nn.Linear(8, 6)) for _ in range(depth)]
        with monkeypatch.context() as patch:
            patch.setattr(proof, "try_cut", lambda *args: calls.append(args) or real(*args))
            assert (
                len(trace(nn.Sequential(*(nn.Sequential(*block) for block in blocks)), ROWS).groups)
                == depth - 1
            )
        return len(calls)

    assert trials(4) == trials(24)


class Doubled(nn.Module):
    """Stores a number that is no axis's length, so nothing can guess how it changes."""

    def __init__(self):
        super().__init__()
        self.scale, self.twice = nn.Parameter(torch.rand(12)), 24

    def forward(self, x):
        return x.view(-1, self.twice // 2) * self.scale


def test_a_rule_rewrites_attributes():
    model = randomised(lambda: around(Doubled()))
    assert names(trace(model, ROWS)) == ["0.0"]
    register_rule(Doubled, lambda layer: setattr(layer, "twice", 2 * len(layer.scale)))
    space = trace(model, ROWS)
    assert names(space) == ["0.0", "1"]
    assert space.cut(space.sample()).to_json()["attributes"]["2"] == {"twice": 12}
    check_space(space, model, ROWS)


def test_a_wrong_rule_leaves_the_channels_whole():
    register_rule(Doubled, lambda layer: setattr(layer, "twice", 2))
    model = randomised(lambda: around(Doubled()))
    space = trace(model, ROWS)
    assert names(space) == ["0.0"]
    check_space(space, model, ROWS)


def test_a_rule_that_raises_is_named():
    register_rule(Doubled, lambda layer: layer.missing)
    with pytest.raises(InputError, match="rule for Doubled failed on 2"):
        trace(around(Doubled()), ROWS)


class Spectral(Doubled):
    def forward(self, x):
        return torch.fft.fft(x[..., None], n=2).real.sum(-1) * self.scale


def test_a_layer_declared_channelwise_is_not_entered():
    model = randomised(lambda: around(Spectral()))
    assert names(trace(model, ROWS)) == ["0.0"]
    register_rule(Spectral, channelwise=True)
    space = trace(model, ROWS)
    assert names(space) == ["0.0", "1"]
    check_space(space, model, ROWS)


@pytest.mark.parametrize("arguments", [(Doubled(), print), (Doubled,), (Doubled, "twice")])
def test_bad_rules_are_refused(arguments):
    with pytest.raises(InputError):
        register_rule(*arguments)
