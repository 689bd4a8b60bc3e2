"""Meeting goals with width, depth, resolution and INT8. Clocks and trials are made up where they decide."""

import logging
import re
from functools import cache

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import hyperprune
from commands import unmanaged
from hyperprune.config.budget import Budget
from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import Diverged
from hyperprune.runtimes import profile
from hyperprune.runtimes.quantisation import Quantisation
from hyperprune.search.levers import Levers, choose_levers, require_reachable, starting_point
from hyperprune.search.repair import SURE, Ranking, choose
from hyperprune.search.targets import Costs
from hyperprune.structure.calls import Call
from toys import Blobs, convnet, seeded

DATA = Blobs(192)
IMAGES = F.interpolate(DATA.images, 16)
TRAIN = list(zip(IMAGES.split(16), DATA.labels.split(16), strict=True))
EXAMPLE = Call([IMAGES[:2]])


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        first = nn.Conv2d(width, inner, 3, padding=1, bias=False), nn.BatchNorm2d(inner), nn.ReLU()
        self.body = nn.Sequential(*first, nn.Conv2d(inner, width, 3, padding=1), nn.BatchNorm2d(width))

    def forward(self, x):
        return x + self.body(x)


def residual(width=16, inner=48):
    ends = convnet(widths=(width,))
    return nn.Sequential(*ends[:3], *(Block(width, inner) for _ in range(4)), *ends[3:])


@cache
def trained():
    model = seeded(residual, 8, 12)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for x, y in TRAIN * 2:
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


def macs(model):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.eval()(IMAGES[:1])
    return counter.get_total_flops() // 2


class Clock:
    """A million MACs take a millisecond, and INT8 divides that by `gain`. A call itself takes 0.1."""

    config = LatencyConfig()

    def __init__(self, dense, gain):
        self.dense_ms, self.gain = self.ms(dense), gain

    def ms(self, net, int8=None):
        return 0.1 + macs(net) / 1e6 / (self.gain if int8 else 1)

    def beside_dense(self, net, seconds, int8=None):
        return [self.ms(net, int8), self.dense_ms]


@pytest.fixture(scope="module")
def space():
    return hyperprune.trace(seeded(residual), IMAGES[:2], depth=True)


@pytest.fixture
def meet(space, monkeypatch):
    """From a goal to the network that is chosen for it, its form, and its speed-up."""

    def layer_times(probes, *_):
        return [
            p.inputs * p.outputs * np.prod(p.layer.kernel + p.layer.output_shape[2:]) / 1e6 for p in probes
        ]

    monkeypatch.setattr(profile, "time_layers", layer_times)

    def meet(goal, gain, error):
        clock, sizes = Clock(space.model, gain), Levers.of(space, EXAMPLE, resolution=True)
        costs = Costs(space, Budget.parse(goal), None, profile.table_for(space, clock, True), clock, EXAMPLE)
        levers = Levers(sizes.sizes, Quantisation(), gain)
        require_reachable(costs, levers, "toy")
        scores = [torch.arange(group.units) + SURE * group.branch for group in space.groups]
        forms, start = starting_point(costs, levers)
        structure, form = choose_levers(costs, Ranking(scores), forms, start, error)
        net = space.cut(structure).then(form.resize).apply(seeded(residual))
        return net, form, clock.dense_ms / clock.ms(net, form.int8)

    return meet


def blocks(net):
    return sum(isinstance(each, Block) for each in net.modules())


def kinds(cut):
    return [edit.kind for edit in cut.edits]


@pytest.mark.parametrize(("gain", "quantised"), [(2.0, True), (1.05, False), (0.7, False)])
def test_int8_is_used_where_it_pays_and_the_goal_is_met_either_way(meet, gain, quantised):
    _, form, speedup = meet("speedup=4x", gain, lambda cut: len(cut.edits))
    assert (form.int8 is not None) == quantised
    assert 4 <= speedup < 4.8


def test_the_trials_decide_which_levers_meet_the_goal(meet, space):
    def params(cut):
        return sum(each.numel() for each in cut.apply(seeded(residual)).parameters())

    thin, thin_form, _ = first = meet("speedup=4x", 2, lambda cut: len(cut.edits))
    shallow, shallow_form, _ = second = meet(
        "speedup=4x", 2, lambda cut: len(cut.tensors) + 99 * ("resize" in kinds(cut))
    )
    small, small_form, _ = third = meet("speedup=4x", 2, lambda cut: 1 / params(cut))
    assert blocks(thin) == 4 and thin_form.size is None
    assert blocks(shallow) < 3 and shallow_form.size is None
    assert small_form.size and sum(each.numel() for each in small.parameters()) == space.cost().params
    assert min(speedup for *_, speedup in (first, second, third)) >= 4


def test_int8_is_dropped_if_it_gains_little_on_what_is_left(meet):
    """Near the floor, the call itself takes most of the time."""
    _, form, speedup = meet("speedup=100x", 1.15, lambda cut: len(cut.edits))
    assert form.int8 is None and speedup >= 100


def test_a_branch_that_comes_back_gets_its_channels_back(space):
    scores = [torch.full((group.units,), -2.0 if group.branch else -1.0) for group in space.groups]
    target = Costs(space, Budget.parse("macs=100%")).target()
    assert choose(space.groups, Ranking(scores, 0), target) == space.full()


def test_a_trial_that_diverges_only_loses(meet):
    def error(cut):
        if not cut.edits:
            raise Diverged("the loss became NaN")
        return len(cut.edits)

    net, _, speedup = meet("speedup=4x", 2, error)
    assert blocks(net) < 4 <= speedup


def test_a_goal_out_of_reach_names_one_that_can_be_met(meet):
    with pytest.raises(hyperprune.InputError, match="speedup=1000x is out of reach") as refusal:
        meet("speedup=1000x", 2, lambda cut: 0)
    best = float(re.search(r"Use speedup=([\d.]+)x", str(refusal.value))[1])
    assert meet(f"speedup={best}x", 2, lambda cut: 0)[2] >= best > 50


@pytest.mark.parametrize("method", ["hypernet", "magnitude"])
def test_depth_alone_removes_the_blocks_that_do_nothing(method):
    model = seeded(residual, 8, 12)
    model.load_state_dict(trained().state_dict())
    for idle in model[3], model[5]:
        idle.body[-1].weight.data.zero_(), idle.body[-1].bias.data.zero_()
    torch.optim.swa_utils.update_bn(TRAIN, model)
    result = hyperprune.prune(model.eval(), TRAIN, "macs=60%", method, 30, levers=["depth"])
    assert [isinstance(each, Block) for each in result.model[3:7]] == [False, True, False, True]
    assert result.cost.macs == macs(result.model) and result.levers == ("depth",)


def test_resolution_alone_keeps_every_weight_and_the_callers_inputs(tmp_path):
    result = hyperprune.prune(trained(), TRAIN, "macs=60%", levers=["resolution"], epochs=1)
    assert result.cost.params == result.dense_cost.params and result.levers == ("resolution",)
    assert 0.3 < result.cost.macs / macs(trained()) <= 0.6 and result.cost.macs == macs(result.model)
    result.save(tmp_path)
    loaded = hyperprune.load(tmp_path, build=lambda: residual(8, 12))
    torch.testing.assert_close(loaded(IMAGES), result.model(IMAGES))
    assert (loaded(IMAGES).argmax(1) == DATA.labels).float().mean() > 0.9


@pytest.mark.parametrize(("levers", "file"), [(None, "model.int8.onnx"), (["width"], "model.onnx")])
@pytest.mark.slow
def test_a_size_goal_bounds_the_file_that_ships(tmp_path, levers, file):
    model = seeded(residual).eval()
    result = hyperprune.prune(model, TRAIN[:4], "size=40kB", "magnitude", levers=levers, epochs=1)
    result.export(tmp_path)
    assert 30_000 < (tmp_path / file).stat().st_size <= 40_000
    assert (tmp_path / "model.int8.onnx").exists() == (levers is None)
    (logits,) = onnxruntime.InferenceSession(tmp_path / file).run(None, {"input": IMAGES.numpy()})
    expected = result.model(IMAGES).detach().numpy()
    assert np.abs(logits - expected).mean() < 0.1 * np.abs(expected).mean()


class Keypoint(nn.Module):
    """Where the picture is brightest, in pixels."""

    def __init__(self):
        super().__init__()
        self.heat = nn.Conv2d(3, 1, 1)
        nn.init.constant_(self.heat.weight, 5)

    def forward(self, x):
        columns = self.heat(x).mean((1, 2)).softmax(1)
        return columns @ torch.arange(x.shape[-1], dtype=x.dtype)[:, None]


def test_outputs_in_pixels_rule_out_a_lower_resolution():
    with pytest.raises(hyperprune.InputError, match="none of the levers"):
        hyperprune.prune(Keypoint().eval(), IMAGES.split(16), "macs=60%", levers=["resolution"])


def test_weights_that_cannot_bear_rounding_stay_whole_under_a_size_goal(tmp_path):
    torch.manual_seed(0)
    scales = torch.logspace(-1, 4, 16)
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 4))
    model[0].weight.data /= scales
    rows = torch.randn(256, 16) * scales
    model[4].bias.data -= model(rows).mean(0).detach()
    hyperprune.prune(model, rows.split(32), "size=60kB", "magnitude").export(tmp_path)
    file = tmp_path / "model.int8.onnx"
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"input": rows.numpy()})
    assert file.stat().st_size <= 60_000 and (logits.argmax(1) == model(rows).argmax(1).numpy()).mean() > 0.93


def test_batches_of_several_sizes_calibrate_int8():
    batches = [(F.interpolate(x, side), y) for (x, y), side in zip(TRAIN, (16, 20, 12, 16), strict=False)]
    assert hyperprune.prune(seeded(residual).eval(), batches, "size=120kB", "magnitude").levers == ("int8",)


def test_bad_levers_are_named():
    for levers, message in [("depth", "a list"), (["dpeth"], "depth"), (["int8"], "cannot meet")]:
        with pytest.raises(hyperprune.InputError, match=f"levers: .*{message}"):
            hyperprune.prune(trained(), TRAIN, "macs=50%", levers=levers)
    with pytest.raises(hyperprune.InputError, match="ONNX"):
        hyperprune.prune(trained(), TRAIN, "size=1MB", latency={"runtime": "pytorch"})


@pytest.mark.parametrize(("method", "steps"), [("hypernet", 25), ("logits", 50)])
def test_a_short_search_reaches_its_budget(caplog, method, steps):
    with caplog.at_level(logging.DEBUG, "hyperprune"):
        hyperprune.prune(seeded(convnet, widths=(48, 64)), TRAIN, "macs=30%", method, steps)
    assert 85 < float(re.search(r"costs ([\d.]+)% of its budget", caplog.text)[1]) < 110


def test_a_search_that_is_too_short_says_how_many_steps_to_give(tmp_path):
    settings = (
        "model.name=convnet",
        "data.limit=64",
        "pretrain.epochs=1",
        "search.steps=2",
        "search.lr=1e-9",
    )
    printed = unmanaged(*settings, "search.budgets=macs=10%", cwd=tmp_path, until="search")
    assert "too short for so deep a cut. Give it 400 `steps`." in printed
