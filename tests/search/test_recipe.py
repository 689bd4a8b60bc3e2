"""What `prune` does after its search: recovery, retraining and export, for models of several kinds."""

import sys
from copy import deepcopy
from functools import cache
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import hyperprune
from hyperprune.errors import HyperpruneError
from hyperprune.pruning import pool
from hyperprune.runtimes.onnx_file import session
from toys import Blobs, convnet, seeded

DATA = Blobs(320)
IMAGES, LABELS, FRESH = DATA.images[:256], DATA.labels[:256], DATA.images[256:]
TRAIN = list(zip(IMAGES.split(16), LABELS.split(16), strict=True))
VAL = [(FRESH, DATA.labels[256:])]
ROWS = torch.randn(320, 6, generator=torch.Generator().manual_seed(0))


@cache
def trained():
    model = seeded(convnet, widths=(12, 16))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for x, y in TRAIN * 3:
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


class Towers(nn.Module):
    """The second tower gets three rows for each example."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 4)) for _ in range(2)
        )
        self.head = nn.Linear(16, 2)

    def forward(self, x, side, scale=1.0):
        rows = torch.stack([side, side.flip(1), -side], 1).flatten(0, 1)
        features = torch.cat([self.towers[0](x), self.towers[1](rows).view(-1, 12)], 1)
        return {"value": scale * self.head(features), "features": features, "best": features.argmax(1)}


PAIRS = [((x, x.roll(1, 1)),) for x in ROWS[:256].split(16)]
HELD = ROWS[256:], ROWS[256:].roll(1, 1)


def distance(a, b):
    return float(((a - b).norm() / b.norm()).detach())


def macs(model, *inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, _: x, lambda x, _: [x]])
def test_recovery_comes_nearer_to_the_dense_model_than_the_cut_alone(form, tmp_path):
    dense = trained()
    result = hyperprune.prune(dense, [form(*batch) for batch in TRAIN], "macs=30%", "magnitude")
    result.save(tmp_path)
    plain = hyperprune.apply(tmp_path, dense, weights=False)
    torch.optim.swa_utils.update_bn(TRAIN, plain)
    assert distance(result.model(FRESH), dense(FRESH)) < distance(plain(FRESH), dense(FRESH)) / 2


def test_a_search_without_labels_finds_the_channels_that_the_outputs_need():
    """The first four have the larger weights, and read inputs that are nearly zero."""
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 4, bias=False))
    model[0].weight.data, model[2].weight.data = torch.eye(8), torch.cat([9 * torch.eye(4), torch.eye(4)], 1)
    x = seeded(torch.rand, 256, 8) * torch.tensor([1e-3, 1]).repeat_interleave(4)
    assert hyperprune.prune(model, x.split(64), "macs=50%", "logits", 150).structure.kept["0"] == (4, 5, 6, 7)


@pytest.mark.parametrize("kind", [list, cycle, iter])
def test_retraining_without_labels_comes_nearer_in_every_output(kind, monkeypatch):
    monkeypatch.setattr(pool, "UNLABELLED", 64)
    dense = seeded(Towers)
    before, after = (
        hyperprune.prune(dense, kind(PAIRS), "macs=30%", "uniform", 1, epochs=epochs, lr=0.01).model(*HELD)
        for epochs in (0, 1 if kind is cycle else 8)
    )
    for name in ("value", "features"):
        assert distance(after[name], dense(*HELD)[name]) < 0.9 * distance(before[name], dense(*HELD)[name])


@pytest.mark.parametrize("scale", [1e-4, 1e6])
@pytest.mark.parametrize("argument", ["loss", "batch_loss"])
def test_retraining_descends_the_users_loss_at_any_scale(argument, scale):
    def loss(outputs, target):
        return scale * F.mse_loss(outputs["value"], target)

    given = {"loss": loss, "batch_loss": lambda net, b: loss(net(*b[:2]), b[2])}[argument]
    batches = [(x, side, x[:, :2]) for ((x, side),) in PAIRS]
    before, after = (
        hyperprune.prune(seeded(Towers), batches, method="uniform", epochs=n, lr=0.01, **{argument: given})
        for n in (0, 2)
    )
    assert loss(after.model(*HELD), HELD[0][:, :2]) < 0.9 * loss(before.model(*HELD), HELD[0][:, :2])


def test_retraining_raises_a_classifiers_accuracy_and_leaves_the_model_alone():
    dense = deepcopy(trained()).requires_grad_(False)
    dense[4].train()
    weights, modes = deepcopy(dense.state_dict()), [module.training for module in dense.modules()]
    before, after = (
        hyperprune.prune(dense, TRAIN, "macs=4%", "nested", epochs=n, lr=0.03, val_loader=iter(VAL)).model
        for n in (0, 4)
    )
    torch.testing.assert_close(dense.state_dict(), weights, atol=0, rtol=0)
    assert [module.training for module in after.modules()] == modes
    assert not any(each.requires_grad or each.grad is not None for each in after.parameters())
    hits = [(model.eval()(FRESH).argmax(1) == VAL[0][1]).sum() for model in (before, after)]
    assert hits[1] > hits[0]


def test_retraining_never_hands_on_a_worse_model(caplog):
    def pruned(epochs):
        wrong = [(x, (y + 1) % 4) for x, y in TRAIN]
        arguments = {"loss": F.cross_entropy, "val_loader": VAL, "lr": 0.5}
        return hyperprune.prune(trained(), wrong, method="magnitude", epochs=epochs, **arguments).model

    torch.testing.assert_close(pruned(2).state_dict(), pruned(0).state_dict(), atol=0, rtol=0)
    assert "training never improved" in caplog.text


def test_an_epoch_goes_through_all_of_a_long_list():
    seen = set()

    def loss(net, batch):
        seen.update(batch[1].tolist() if torch.is_grad_enabled() else ())
        return net(batch[0]).var()

    batches = [(ROWS[i : i + 2], torch.tensor([i + 0.0, i + 1])) for i in range(0, 200, 2)]
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
    hyperprune.prune(model, batches, method="magnitude", steps=1, epochs=1, batch_loss=loss)
    assert len(seen) == 200


def test_several_parts_share_one_budget(tmp_path):
    dense, one = seeded(Towers), (ROWS[:1], ROWS[1:2])
    parts = ["towers.0", "towers.1"]
    result = hyperprune.prune(dense, PAIRS, "macs=50%", "logits", 20, part=parts, epochs=1)
    assert list(result.structure.kept) == ["towers.0.0", "towers.1.0"]
    assert result.dense_cost.macs == 4 * 24 * 10 and 0.47 < result.cost.macs / result.dense_cost.macs <= 0.5
    assert result.dense_model_cost.macs == macs(dense, *one)
    assert result.model_cost.macs == macs(result.model, *one) == result.cost.macs + 32
    assert result.model_cost.params == sum(each.numel() for each in result.model.parameters())
    assert torch.equal(result.model.head.weight, dense.head.weight)
    result.save(tmp_path)
    torch.testing.assert_close(hyperprune.load(tmp_path, build=Towers)(*HELD), result.model(*HELD))


def test_several_parts_are_searched_under_the_same_gates_as_the_whole():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = Towers().towers

        def forward(self, x):
            return torch.cat([self.a(x), self.b(x)], 1)

    def losses(part):
        seen = []

        def loss(net, x):
            seen.extend([value := net(x).var()] * torch.is_grad_enabled())
            return value

        hyperprune.prune(seeded(Two), [ROWS], method="logits", steps=3, part=part, batch_loss=loss)
        return seen

    torch.testing.assert_close(losses(["a", "b"]), losses(""))


def test_each_phase_has_a_progress_bar_in_a_notebook_and_none_in_a_log(capsys, monkeypatch):
    hyperprune.prune(trained(), TRAIN[:2], steps=2, epochs=1)
    assert not capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    hyperprune.prune(trained(), TRAIN[:2], steps=2, epochs=1)
    printed = capsys.readouterr().out
    assert all(f"{phase}:" in printed for phase in ("search", "recover", "retrain"))


def test_export_names_several_inputs_and_outputs_and_frees_the_batch(tmp_path):
    batches = [{"x": x, "side": side, "scale": 2.0} for ((x, side),) in PAIRS]
    result = hyperprune.prune(seeded(Towers), batches, method="magnitude")
    result.export(tmp_path)
    runtime, expected = session((tmp_path / "model.onnx").read_bytes()), result.model(*HELD, 2.0)
    found = runtime.run(list(expected), {"x": HELD[0].numpy(), "side": HELD[1].numpy()})
    torch.testing.assert_close(list(map(torch.from_numpy, found)), list(expected.values()))
    torch.testing.assert_close(hyperprune.load(tmp_path, build=Towers)(*HELD, 2.0), expected)


def test_a_model_whose_first_axis_is_no_batch_is_retrained_and_exported(tmp_path):
    class Timed(nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.arange(5.0).view(5, 1, 1))

    batches = list(ROWS[:60].view(3, 5, 4, 6))
    result = hyperprune.prune(Timed(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2)), batches, steps=2, epochs=1)
    result.export(tmp_path)
    (found,) = session((tmp_path / "model.onnx").read_bytes()).run(None, {"input": batches[1].numpy()})
    torch.testing.assert_close(torch.from_numpy(found), result.model(batches[1]))


def test_an_onnx_file_never_outlives_its_weights(tmp_path):
    result = hyperprune.prune(trained(), TRAIN[:2], method="magnitude")
    for bias in (0, 100):
        nn.init.constant_(result.model[-1].bias, bias)
        result.export(tmp_path)
        (found,) = session((tmp_path / "model.onnx").read_bytes()).run(None, {"input": FRESH.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), result.model(FRESH), atol=1e-4, rtol=0)
    with pytest.raises(hyperprune.InputError, match="only `export` would keep up to date"):
        result.save(tmp_path)
    (tmp_path / "model.onnx").write_bytes(b"the user's")
    with pytest.raises(hyperprune.InputError, match="no longer match"):
        result.export(tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == b"the user's"


@pytest.mark.slow
def test_a_model_that_onnx_would_get_wrong_is_not_exported(tmp_path):
    class Outside(nn.Sequential):
        def forward(self, x):
            return torch.tensor([sorted(row) for row in self[0](x).tolist()])

    def loss(net, x):
        return net[0](x).var()

    result = hyperprune.prune(Outside(trained()), [IMAGES], method="magnitude", part="0", batch_loss=loss)
    assert result.model_cost is None
    with pytest.raises(hyperprune.InputError, match="example_input: export needs"):
        result.export(tmp_path)
    with pytest.raises(HyperpruneError, match="cannot be exported to ONNX"):
        result.export(tmp_path, FRESH)
    assert not list(tmp_path.iterdir())
