"""Taylor scores, the user's own method, given structures, and callables in `prune`."""

import json
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune
from hyperprune.config.search import ScoredConfig
from hyperprune.engine.loop import Engine
from hyperprune.errors import InputError
from hyperprune.objectives.classification import Classification
from hyperprune.search.given import given
from hyperprune.search.methods import Problem, rank
from hyperprune.structure.calls import Call
from toys import Blobs, seeded


def network():
    layers = [nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 10, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(160, 4)).eval()


def loader():
    return [batch[:2] for batch in islice(Blobs().feed(16, 0), 4)]


def test_taylor_scores_equal_a_plain_loop():
    model = seeded(network)
    space = hyperprune.trace(model, torch.rand(2, 3, 8, 8))
    problem = Problem(space, None, Blobs(), 88, Classification().loss, Engine(0))
    found, squares = rank("taylor", problem, ScoredConfig(score_batches=3)).scores, [0, 0]
    for inputs, labels, _ in islice(Blobs().feed(32, 0, "scores"), 3):
        first = model[:3](inputs)
        second = model[3:5](first)
        gradients = torch.autograd.grad(F.cross_entropy(model[5:](second), labels), [first, second])
        for i, (output, gradient) in enumerate(zip((first, second), gradients, strict=True)):
            squares[i] += (output.detach() * gradient).sum((0, 2, 3)) ** 2 / 3
    torch.testing.assert_close(found, [each.sqrt() for each in squares])


def test_prune_takes_a_method_that_sees_the_weights_gradients_and_layers():
    model, seen = seeded(network), {}

    def last_ones(groups, model, batches, loss):
        loss(model(batches[0][0]), batches[0][1]).backward()
        seen.update(weights=groups[1].weights, grads=groups[1].grads, layers=groups[1].layers, model=model)
        return {group.name: list(range(group.units)) for group in groups}

    kept = hyperprune.prune(model, loader(), "macs=60%", last_ones).structure.kept
    assert all(
        units == tuple(range(units[0], total)) for units, total in zip(kept.values(), (6, 10), strict=True)
    )
    assert len(kept["0"]) < 6 and seen["layers"] == [seen["model"][3]] and model[3].weight.grad is None
    for name, value in (("weights", torch.Tensor.detach), ("grads", lambda weight: weight.grad)):
        makes, reads = (value(seen["model"][i].weight) for i in (3, 6))
        rows = torch.cat([makes.flatten(1), reads.T.reshape(10, -1)], 1)
        torch.testing.assert_close(seen[name], rows)


def test_prune_retrains_with_the_callables_that_it_is_given():
    steps, targets = [], []

    class Counted(torch.optim.Adam):
        def step(self):
            steps.append(self.defaults["lr"])
            super().step()

    class Loss(nn.CrossEntropyLoss):
        def forward(self, outputs, target):
            targets.append(target.ndim)
            return super().forward(outputs, target)

    augment = [lambda images: images.flip(3), "mixup"]
    settings = {"epochs": 2, "lr": 0.004, "optimizer": Counted, "loss": Loss, "augment": augment}
    hyperprune.prune(seeded(network), loader(), "macs=60%", "taylor", **settings)
    assert steps.count(0.004) == 8 and targets.count(2) == 8 + 2  # with the two trials of mixing


@pytest.mark.parametrize(
    "settings, message",
    [
        (
            {"method": lambda groups: [g.weights.sum(1) / 0 for g in groups]},
            "method: .* NaN or infinity for '0'",
        ),
        ({"method": lambda groups: {"0": [1] * 6}}, "returns no scores for '3'"),
        ({"method": lambda thing: 0}, "needs 'thing'"),
        ({"optimizer": torch.optim.Adam}, "optimizer: is for retraining"),
        ({"optimizer": lambda params: None, "epochs": 1}, "optimizer: .* returns None"),
        ({"augment": lambda images: images[0], "epochs": 1}, "augment: .* returns shape"),
    ],
)
def test_prune_names_a_faulty_callable(settings, message):
    with pytest.raises(InputError, match=message):
        hyperprune.prune(seeded(network), loader(), "macs=60%", **settings)


def test_a_given_structure_has_its_levers_and_must_be_of_this_network(tmp_path):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    block = Residual(nn.Conv2d(4, 5, 1), nn.ReLU(), nn.Conv2d(5, 4, 1))
    model = nn.Sequential(nn.Conv2d(3, 4, 1), block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    example, file = torch.rand(2, 3, 32, 32), tmp_path / "structure.json"
    space = hyperprune.trace(model, example, depth=True)

    def read(**content):
        file.write_text(json.dumps(content))
        return given(file, space, Call([example]))

    chosen, cost = read(kept={space.groups[-1].name: []}, input_size=[16, 16], precision="int8")
    assert (cost.macs, chosen.size, chosen.int8) == (16 * 16 * 3 * 4 + 4 * 2, (16, 16), True)
    for content, message in (
        ({"kept": {"0": [0]}}, "leaves out group '1.0'"),
        ({"kept": {"conv1": [0]}}, "'conv1' is no group"),
        ({"kept": {"0": [0], "1.0": [0]}, "groups": [{"name": "0", "width": 2}]}, "had 2 channels"),
        ({"kept": {"0": 3}}, "a list of the units that stay"),
    ):
        with pytest.raises(InputError, match=message):
            read(**content)
