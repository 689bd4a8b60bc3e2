"""The default rates of a backbone and of the new layers behind it."""

import pytest
from torch import nn

from hyperprune.config.training import TrainConfig
from hyperprune.objectives.tasks import TASKS


def network(backbone, head, layers):
    """Four large layers with weights of one size, and small ones with another."""
    net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), *(nn.Linear(2, 2) for _ in range(layers)))
    for place, layer in enumerate(net):
        nn.init.constant_(layer.weight, backbone if place < 4 else head)
    return net


def test_a_detectors_many_tiny_heads_do_not_set_its_rate():
    assert TASKS["detection"](None, None).size_of(network(0.2, 0.01, 12)) == 0.2


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_new_layers_get_about_one_rate_whatever_the_backbones_size(task):
    kind, rates = TASKS[task](None, None), []
    for net in (network(0.24, 0.01, 2), network(0.02, 0.01, 2)):
        config = TrainConfig(optimizer="adamw").resolved(300, kind.size_of(net), task=task)
        rates.append(config.lr * kind.new_rate(net, TrainConfig()))
    assert rates[0] == pytest.approx(rates[1], rel=0.1)


@pytest.mark.parametrize("given", [TrainConfig(lr=0.001), TrainConfig(optimizer="sgd")])
def test_the_users_rate_or_optimiser_is_never_multiplied(given):
    assert TASKS["segmentation"](None, None).new_rate(network(0.02, 0.01, 2), given) == 1
