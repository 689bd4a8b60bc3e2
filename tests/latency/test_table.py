"""The latency model and its correction, against made-up clocks. Real timings are in benchmarks/."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import hyperprune
from commands import quick
from hyperprune.config.budget import Budget
from hyperprune.config.schema import LatencyConfig
from hyperprune.models.zoo import build_network
from hyperprune.runtimes import profile
from hyperprune.runtimes.layers import Probe, time_layers
from hyperprune.runtimes.table import Predictor, Table
from hyperprune.search.repair import Ranking
from hyperprune.search.targets import Costs
from toys import Blobs, convnet, seeded

EXAMPLE = torch.rand(2, 3, 8, 8)


def layer_ms(inputs, outputs):
    return 0.001 * inputs * outputs + 0.002 * outputs


class Clock:
    """A bench on which a network takes the sum of its layers and half a millisecond more."""

    config = LatencyConfig()

    def __init__(self, dense, penalty=1.0):
        self.dense, self.penalty = dense, penalty

    def ms(self, net):
        return 0.5 + sum(layer_ms(w.shape[1], w.shape[0]) for w in net.parameters() if w.ndim > 1)

    def beside_dense(self, net, seconds, int8=None):
        return [self.penalty * self.ms(net), self.ms(self.dense)]


@pytest.fixture(scope="module")
def space():
    return hyperprune.trace(seeded(convnet, widths=(256, 320, 384)), EXAMPLE)


@pytest.fixture
def table(space, monkeypatch):
    monkeypatch.setattr(
        profile, "time_layers", lambda probes, *_: [layer_ms(p.inputs, p.outputs) for p in probes]
    )
    return profile.table_for(space, Clock(space.model))


def test_the_table_predicts_networks_that_it_has_not_seen(space, table, tmp_path):
    table.save(tmp_path / "table.json")
    predict = Predictor(space, Table.load(tmp_path / "table.json"))
    for keep in (0.2, 0.6, 0.9):
        structure = space.sample(keep)
        counts = torch.tensor([float(len(units)) for units in structure.kept.values()], requires_grad=True)
        assert predict(counts).item() == pytest.approx(Clock(None).ms(space.extract(structure)), rel=0.01)
        assert (torch.autograd.grad(predict(counts), counts)[0] > 0).all()


@pytest.mark.parametrize("penalty", [0.7, 1.4])
def test_timing_the_real_network_corrects_a_wrong_table(space, table, penalty):
    budget, clock = Budget.parse("latency=60%"), Clock(space.model, penalty)
    structure = Costs(space, budget, None, table, clock).settle(Ranking(space.magnitudes()))
    ms, dense = clock.beside_dense(space.extract(structure), 0)
    assert 0.56 <= ms / dense <= 0.6
    assert {width % table.align for width in space.widths(structure).values()} == {0}


def test_a_table_from_another_machine_is_trusted(space, table, tmp_path):
    replace(table, dense_ms=1000).save(tmp_path / "slow.json")
    batches, latency = [(EXAMPLE, Blobs().labels[:2])], {"table": str(tmp_path / "slow.json")}
    result = hyperprune.prune(space.model, batches, "latency=300ms", "uniform", latency=latency)
    assert 0.27 <= Clock(None).ms(result.model) / Clock(None).ms(space.model) <= 0.303
    with pytest.raises(hyperprune.InputError, match="out of reach"):
        hyperprune.prune(space.model, batches, "latency=1ms", latency=latency)
    with pytest.raises(hyperprune.InputError, match="threads=1"):
        hyperprune.prune(space.model, batches, "latency=50%", latency=latency | {"threads": 2})
    with pytest.raises(hyperprune.InputError, match="no times for"):
        hyperprune.prune(convnet(), batches, "latency=50%", latency=latency)


class Additions(Clock):
    """A ResNet's blocks also pay for their additions, and INT8 halves the time of the layers."""

    def beside_dense(self, net, seconds, int8=None):
        def ms(net, factor):
            blocks = [(name, block) for name, block in net.named_modules() if hasattr(block, "padding")]
            last = [
                (name, conv) for name, conv in blocks if name.endswith("conv2") and hasattr(conv, "weight")
            ]
            added = sum(conv.out_channels * 4 ** (3 - int(name[5])) for name, conv in last)
            return 0.5 + factor * (self.ms(net) - 0.5) + 0.002 * added

        return [ms(net, 0.5 if int8 else 1), ms(self.dense, 1)]


def test_the_table_prices_removed_branches_in_both_precisions(monkeypatch, tmp_path):
    def time_layers(probes, _, int8):
        return [layer_ms(p.inputs, p.outputs) / (1 + int8) for p in probes]

    monkeypatch.setattr(profile, "time_layers", time_layers)
    net = seeded(build_network, "resnet20", 10, {"channels": 3, "norm": "batch"})
    deep, wide = (hyperprune.trace(net, EXAMPLE, depth=depth) for depth in (True, False))
    profile.table_for(deep, clock := Additions(net), int8=True).save(path := tmp_path / "table.json")
    table = Table.load(path)
    for space, blocks in ((deep, 0.2), (deep, 0.6), (wide, 1)):
        structure = space.sample(1.0 if space is deep else 0.5, seed=9, blocks=blocks)
        counts = torch.tensor([len(structure.kept[group.name]) for group in space.groups])
        for part in (table, table.int8):
            ms, _ = clock.beside_dense(space.extract(structure), 0, part is table.int8)
            assert Predictor(space, part)(counts).item() == pytest.approx(
                ms, rel=0.05 if space is deep else 0.2
            )
    assert (json.loads(path.read_text())["format"], table.int8.align) == (2, 16)
    replace(table, int8=None).save(path)
    assert json.loads(path.read_text())["format"] == 1
    clock.config = LatencyConfig(table=str(path))
    with pytest.raises(hyperprune.InputError, match="no times in INT8"):
        profile.table_for(deep, clock, int8=True)


def test_a_space_without_groups_has_a_table(space, table):
    bare = hyperprune.trace(space.model, EXAMPLE, width=False)
    table = profile.table_for(bare, Clock(bare.model), int8=True)
    assert Predictor(bare, table.int8)(torch.zeros(0)).item() == pytest.approx(Clock(None).ms(bare.model))


def test_another_file_is_not_taken_for_a_table(tmp_path):
    (tmp_path / "other.json").write_text('{"format": 1, "rows": []}')
    with pytest.raises(hyperprune.InputError, match="not a latency table"):
        Table.load(tmp_path / "other.json")


def test_profile_writes_over_no_other_file(tmp_path):
    (tmp_path / "latency.json").write_text('{"p99": 12}')
    assert "no latency table" in quick("profile", "resnet20", "--input", "3x8x8", cwd=tmp_path, status=2)
    assert (tmp_path / "latency.json").read_text() == '{"p99": 12}'


@pytest.mark.parametrize(
    ("runtime", "int8"), [("onnxruntime", False), ("onnxruntime", True), ("pytorch", False)]
)
def test_every_kind_of_layer_gets_a_time(runtime, int8):
    net = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2, 1),
        nn.Conv2d(32, 64, 3, groups=32),
        nn.Conv2d(64, 32, 1, groups=4),
        nn.ConvTranspose2d(32, 16, 2, 2),
        nn.Flatten(2),
        nn.Conv1d(16, 16, 3, dilation=2),
        nn.Linear(12, 5),
    )
    layers = hyperprune.trace(net, EXAMPLE).layers
    probes = [Probe(layer, layer.in_channels, layer.out_channels) for layer in layers]
    times = time_layers(probes, LatencyConfig(runtime, batch_size=2), int8)
    assert len(times) == 6 and all(ms > 0 for ms in times)


def test_a_slow_spell_does_not_move_a_budget_in_milliseconds(space, table):
    class Slowing(Clock):
        speeds = iter([1, *[1.6] * 11])

        def beside_dense(self, net, seconds, int8=None):
            factor = next(self.speeds)
            return [factor * ms for ms in super().beside_dense(net, seconds)]

    budget, clock = Budget.parse(f"latency={0.6 * table.dense_ms:.0f}ms"), Slowing(space.model, 1.4)
    structure = Costs(space, budget, None, table, clock).settle(Ranking(space.magnitudes()))
    share = 1.4 * clock.ms(space.extract(structure)) / float(budget.number)
    assert 0.92 <= share <= 1  # widths go in steps of up to 16, by the processor
