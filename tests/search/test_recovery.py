"""Recovery and retraining where a cut has removed blocks, or resizes."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.objectives.distillation import relative_error
from hyperprune.objectives.teacher import Teacher
from hyperprune.protocols import Batch, Metric
from hyperprune.pruning.recover import FromSource, recover, sketch
from hyperprune.stages.channels.retrain import _reinitialised, maps_of
from hyperprune.store.folder import save_model
from hyperprune.structure import Structure, reconstruction, regression
from hyperprune.structure.copying import duplicate
from hyperprune.structure.reconstruction import refit
from hyperprune.structure.resolution import resizing

OPTIONS = {"channels": 3, "norm": "batch"}


def cut_of(net, example, gone=(), size=None, keep=1.0):
    """`gone` counts the branches from the first, or from the last."""
    space = hyperprune.trace(net, example, depth=True)
    branches = [group.name for group in space.groups if group.branch]
    cut = space.cut(Structure({**space.sample(keep).kept, **{branches[i]: () for i in gone}}))
    return cut.then(resizing(net, example, size)) if size else cut


def classifiers(net, side, name="toy", **how):
    dense = Model(net, Card(name, OPTIONS, list("abc"), [3, side, side], [0.5] * 3, [0.25] * 3, {})).eval()
    cut = cut_of(net, dense.example(), **how)
    small = Model(cut.apply(duplicate(net)), replace(dense.card, cuts=[cut.to_json()]))
    return dense, small.eval(), cut.under("net")


@pytest.mark.parametrize("rows", [40, 400], ids=["dual", "primal"])
def test_a_regression_in_chunks_is_the_best_of_the_plain_ones(rows, monkeypatch):
    monkeypatch.setattr(regression, "_ENTRIES", 1000)
    torch.manual_seed(0)
    x = torch.randn(rows, 5).double() @ torch.randn(5, 50).double() + 0.1 * torch.randn(rows, 50)
    y, edge = x @ torch.randn(50, 3).double() + torch.randn(rows, 3), rows * 7 // 8
    gram = x[:edge].T @ x[:edge]
    ridges = [share * gram.trace() / 50 * torch.eye(50).double() for share in (1e-3, 1e-2, 1e-1, 1)]
    plain = [torch.linalg.solve(gram + ridge, x[:edge].T @ y[:edge]) for ridge in ridges]
    best = min(plain, key=lambda weights: (x[edge:] @ weights - y[edge:]).norm())
    torch.testing.assert_close(regression.ridge_fit(x.__getitem__, y), best)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
        self.norm.weight.data, self.norm.running_var = torch.tensor([1, -1, 2, 1.5]), torch.rand(4) + 1

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gamma = nn.Linear(4, 4, bias=False), nn.Parameter(torch.tensor([1, -1, 2, 1.5]))

    def forward(self, x):
        y = F.dropout(self.linear(x.permute(0, 2, 3, 1)), 0.1, self.training).permute(0, 3, 1, 2)
        return x + y * self.gamma.view(1, -1, 1, 1)


@pytest.mark.parametrize("block", [Normed, Scaled])
@pytest.mark.parametrize("gone", [[0], [1, 2]], ids=["before", "after"])
def test_a_branch_that_stays_supplies_what_removed_ones_added(block, gone):
    """All is linear, so one branch can do the work of three. Nothing else is there to do it."""
    torch.manual_seed(0)
    dense, x, fresh = nn.Sequential(block(), block(), block()).eval(), *torch.randn(2, 32, 4, 4, 4)
    cut = cut_of(dense, x, gone)
    small = cut.apply(duplicate(dense))
    lost = (small(fresh) - dense(fresh)).norm()
    refit(dense, small, cut, lambda: dense(x), lambda: small(x))
    assert lost > 10 and (small(fresh) - dense(fresh)).norm() < lost / 20
    if block is Normed:
        torch.testing.assert_close(small(x), small.train()(x), atol=0.02, rtol=0.01)


def test_the_targets_of_all_layers_are_bounded_together(monkeypatch):
    monkeypatch.setattr(reconstruction, "_TARGETS", 1000)
    torch.manual_seed(0)
    dense, x = nn.Sequential(*(Scaled() for _ in range(3))).eval(), torch.randn(32, 4, 4, 4)
    layers = {path: each for path, each in dense.named_modules() if isinstance(each, nn.Linear)}
    with torch.no_grad():
        targets = reconstruction._targets(dense, layers, cut_of(dense, x), lambda: dense(x), 512)
    assert 750 < sum(each.values.numel() for (each,) in targets.values()) <= 1000
    (first,) = targets["0.linear"]
    torch.testing.assert_close(first.values, dense[0].linear(x.permute(0, 2, 3, 1))[first.places])


class Blotches:
    def feed(self, count, seed, stream=""):
        generator = torch.Generator().manual_seed(seed + len(stream))
        while True:
            coarse = torch.rand(count, 3, 3, 3, generator=generator)
            yield Batch.of(F.interpolate(coarse, 16, mode="bilinear"))


def test_recovery_across_a_resize_follows_the_full_size_network():
    torch.manual_seed(0)
    dense, plain, cut = classifiers(
        build_network("resnet20", 3, OPTIONS), 16, gone=[1, -1], size=(12, 12), keep=0.75
    )
    calibration, held_out = (
        FromSource(Blotches(), 64, dense.example(1), 16, 0, 4),
        next(Blotches().feed(64, 9)),
    )
    calibration.recalibrate(dense)
    given = {name: each.clone() for name, each in dense.state_dict().items()}

    def assess(model):
        return {"error": F.mse_loss(model(held_out.inputs), dense(held_out.inputs)).item()}

    sketched = assess(sketch(dense, plain, cut, calibration))["error"]
    best = recover(dense, plain, cut, calibration, assess, Metric("error", "error", False), shown=False)
    errors = {kind: scores["error"] for kind, scores in best.scores.items()}
    assert best.kind == "head" and errors["head"] < errors["refitted"] < 0.75 * errors["plain"]
    assert sketched < 0.75 * errors["plain"]
    torch.testing.assert_close(dense.state_dict(), given, rtol=0, atol=0)


def feature_error(student, teacher, images):
    maps = maps_of(student, teacher)
    with maps.recording() as found:
        student(images), teacher(images)
    return maps.error(found)


def relative(ours, theirs):
    return relative_error(*(x.flatten(1).norm(dim=1) ** 2 for x in (ours - theirs, theirs)))


def test_the_teachers_map_is_pooled_though_the_last_block_is_gone():
    torch.manual_seed(0)
    dense, small, _ = classifiers(build_network("resnet20", 3, OPTIONS), 16, gone=[-1], size=(8, 8), keep=0.5)
    maps = []
    for model in (small, dense):
        model.net.layer3.register_forward_hook(lambda *call: maps.append(call[-1]))
    error = feature_error(small, dense, dense.example())
    torch.testing.assert_close(error, relative(maps[-2], F.avg_pool2d(maps[-1], 2)))


def test_the_teachers_tokens_are_pooled_on_their_grid():
    torch.manual_seed(0)
    settings = {"img_size": 16, "patch_size": 4, "embed_dim": 8, "num_heads": 2, "depth": 2, "num_classes": 3}
    net = timm.create_model("vit_tiny_patch16_224", **settings)
    dense, small, _ = classifiers(net, 16, gone=[-1], size=(8, 8))
    x = dense.normalise(dense.example())
    ours, theirs = small.net.forward_features(F.avg_pool2d(x, 2)), net.forward_features(x)
    pooled = theirs[:, 1:].view(2, 2, 2, 2, 2, 8).mean((2, 4)).flatten(1, 2)
    expected = relative(ours, torch.cat([theirs[:, :1], pooled], 1))
    torch.testing.assert_close(feature_error(small, dense, dense.example()), expected)


def test_a_resized_network_teaches_its_own_cuts_and_is_drawn_anew_for_scratch(tmp_path):
    torch.manual_seed(0)
    net = build_network("resnet20", 3, OPTIONS)
    _, taught, _ = classifiers(net, 16, "resnet20", gone=[0], size=(12, 12))
    save_model(taught, tmp_path)
    teacher, x = Teacher(tmp_path, list("abc"), torch.device("cpu")), taught.example()
    torch.testing.assert_close(teacher(x), taught(x))

    cut = cut_of(taught.net, x, gone=[-1], size=(8, 8))
    card = replace(taught.card, cuts=[*taught.card.cuts, cut.to_json()])
    student = Model(cut.apply(duplicate(taught.net)), card)
    pooling = maps_of(student, teacher.model).pooling
    assert (pooling.before, pooling.after) == ((3, 3), (2, 2))

    replica = SimpleNamespace(device=torch.device("cpu"))
    context = SimpleNamespace(fresh_network=lambda _: build_network("resnet20", 3, OPTIONS), replica=replica)
    fresh = _reinitialised(student, context).eval()
    assert not torch.allclose(fresh(x), student(x))
    fresh.load_state_dict(student.state_dict())
    torch.testing.assert_close(fresh(x), student(x))
