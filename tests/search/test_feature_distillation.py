import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import hyperprune
from hyperprune.config.training import DistillConfig
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.objectives.classification import Classification
from hyperprune.protocols import Batch
from hyperprune.pruning.finetune import distilled
from hyperprune.pruning.search import _gated_loss, imitating
from hyperprune.stages.channels.retrain import maps_of
from hyperprune.structure import Structure
from hyperprune.structure.copying import duplicate
from hyperprune.structure.parts import Parts

OPTIONS = {"channels": 3, "norm": "batch"}


def classifier(net, size=8):
    return Model(net, Card("toy", {}, list("abc"), [3, size, size], [0.5] * 3, [0.25] * 3, {})).eval()


def flat():
    """Its last map is flattened, so the reading layer does not count in channels."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 3)]
    return classifier(nn.Sequential(*layers))


def cut(model, choose):
    space = hyperprune.trace(model.net, model.normalise(model.example()))
    structure = Structure({group.name: choose(group) for group in space.groups})
    card = replace(model.card, cuts=[*model.card.cuts, space.cut(structure).to_json()])
    return Model(space.extract(structure), card).eval()


def error(student, teacher, images):
    hint = maps_of(student, teacher)
    with hint.recording() as maps:
        student(images), teacher(images)
    return hint.error(maps).item()


def odd(group):
    return range(1, group.units, 2)


def test_channels_are_followed_through_two_cuts():
    dense = flat()
    small = dense
    for _ in range(2):
        small = cut(small, lambda group: odd(group) if group.name == "2" else range(group.units))
    assert maps_of(small, dense).kept.tolist() == [3, 7]
    assert error(small, dense, dense.example()) == pytest.approx(0, abs=1e-10)


def test_retraining_adds_the_weighted_error_of_each_example():
    dense = flat()
    small, batch = cut(dense, odd), Batch(dense.example(5), torch.arange(5) % 3, 5)
    ours, theirs = (model.net[:4](model.normalise(batch.inputs)) for model in (small, dense))
    pairs = zip(ours, theirs[:, 1::2], strict=True)
    expected = sum((a - b).norm() ** 2 / b.norm() ** 2 for a, b in pairs) / 5
    without, hinted = (
        distilled(Classification(), dense, DistillConfig(), maps, 7).loss(small, batch)["loss"]
        for maps in (None, maps_of(small, dense))
    )
    assert expected > 0.1
    torch.testing.assert_close(hinted, without + 7 * expected)


def test_a_far_teacher_counts_by_the_logarithm():
    dense = flat()
    found, ours, theirs = maps_of(dense, dense), torch.tensor([2.0, 101.0]), torch.ones(2)
    maps = [dict.fromkeys(found.ours, each.view(2, 1, 1, 1)) for each in (ours, theirs)]
    assert found.error(maps).item() == pytest.approx((1 + 2 + 2 * math.log(5000)) / 2)


@pytest.mark.parametrize(
    ("name", "size", "path", "kept"),
    [
        ("resnet20", 32, "layer3", None),
        ("torchvision:resnet18", 64, "layer4", 256),
        ("torchvision:mobilenet_v3_small", 64, "features", 288),
        ("torchvision:squeezenet1_1", 64, "features", 256),
    ],
)
def test_the_last_map_is_found(name, size, path, kept):
    dense = classifier(build_network(name, 3, OPTIONS if name == "resnet20" else {}), size)
    hint = maps_of(cut(dense, odd), dense)
    assert hint.theirs == {f"net.{path}": dense.net.get_submodule(path)}
    assert hint.final == ("mobilenet" not in name)
    assert hint.kept is None if kept is None else hint.kept.tolist() == list(range(1, 2 * kept, 2))


def test_only_a_cut_of_the_teacher_with_a_map_gets_a_hint():
    dense = flat()
    small, other = cut(dense, odd), Model(dense.net, replace(dense.card, name="other"))
    perceptron = classifier(nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 3)))
    assert maps_of(dense, small) is None
    assert maps_of(small, other) is None
    assert maps_of(cut(perceptron, odd), perceptron) is None


def pooled():
    torch.manual_seed(0)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)]
    return classifier(nn.Sequential(*flat().net[:4], *head))


@pytest.mark.parametrize("build", [flat, pooled])
def test_a_search_pays_for_closing_a_gate_and_not_for_an_idle_one(build):
    dense = build()
    with torch.no_grad():
        dense.net[2].weight[:, 0] = 0
    space = hyperprune.trace(duplicate(dense.net), dense.normalise(dense.example()))
    model, images = Model(space.model, dense.card), dense.example(4)
    loss = _gated_loss(model, Parts("net"), imitating(Classification(), dense, maps_of(model, dense)))

    def closing(group, unit):
        gates = [torch.ones(each.units) for each in space.groups]
        gates[group][unit] = 0
        return loss(space.gated(gates), Batch(images, torch.zeros(4).long(), 4))

    assert closing(0, 0)["loss"].item() == pytest.approx(0, abs=1e-6)
    assert closing(0, 1)["loss"] > 1e-2
    energy = dense.net[:4](dense.normalise(images)).square().sum((2, 3))
    torch.testing.assert_close(closing(1, 5)["feature_error"], (energy[:, 5] / energy.sum(1)).mean())
