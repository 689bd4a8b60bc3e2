from dataclasses import replace

import pytest
import torch

import hyperprune
from hyperprune.config.budget import Budget
from hyperprune.models.zoo import build_network
from hyperprune.search.repair import Ranking, choose
from hyperprune.search.targets import target_for
from hyperprune.structure import Structure
from toys import convnet, seeded


@pytest.fixture(scope="module")
def resnet():
    net = build_network("resnet20", 10, {"channels": 3, "norm": "batch"})
    return hyperprune.trace(net, torch.rand(2, 3, 32, 32))


def random_scores(space, seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(g.units, generator=generator) + torch.randn((), generator=generator) for g in space.groups
    ]


@pytest.mark.parametrize("seed", range(8))
def test_repair_equals_its_three_steps_written_out(seed):
    space = hyperprune.trace(seeded(convnet, widths=(9, 14, 6)), torch.rand(2, 3, 8, 8))
    scores, names = random_scores(space, seed), [group.name for group in space.groups]
    target = target_for(space, Budget.parse(f"macs={15 + 10 * seed}%"), "toy", align=1)

    def structure(units):
        return Structure({name: [u for _, g, u in units if g == i] for i, name in enumerate(names)})

    everything = sorted((-z, g, u) for g, group in enumerate(scores) for u, z in enumerate(group.tolist()))
    best = {min(unit for unit in everything if unit[1] == g) for g in range(3)}
    kept = best | {unit for unit in everything if -unit[0] >= 0}
    while space.cost(structure(kept)).macs > target.ceiling:
        kept.remove(max(kept - best))
    for unit in everything:
        if space.cost(structure(kept | {unit})).macs <= target.ceiling:
            kept.add(unit)
    assert choose(space.groups, Ranking(scores, 0), target) == structure(kept)


@pytest.mark.parametrize(
    "budget", ["macs=5%", "macs=25%", "macs=20M", "macs=90%", "params=30%", "params=100K"]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_structure_sits_just_under_its_budget(resnet, budget, seed):
    limit = Budget.parse(budget)
    target = target_for(resnet, limit, "resnet20", None)
    cost = resnet.cost(choose(resnet.groups, Ranking(random_scores(resnet, seed), 0), target))
    assert 0.97 * target.ceiling <= getattr(cost, limit.resource) <= target.ceiling


def test_widths_follow_the_alignment_that_was_asked_for(resnet):
    target = target_for(resnet, Budget.parse("macs=50%"), "resnet20", 8)
    widths = resnet.widths(choose(resnet.groups, Ranking(random_scores(resnet, 0)), target))
    assert {width % 8 for width in widths.values()} == {0}


def test_a_whole_budget_keeps_everything(resnet):
    target = target_for(resnet, Budget.parse("macs=100%"), "resnet20", None)
    assert choose(resnet.groups, Ranking(random_scores(resnet, 0), 0), target) == resnet.full()


def test_an_impossible_budget_names_the_floor(resnet):
    with pytest.raises(hyperprune.InputError, match=r"(?s)1.94M MACs, 4.8% .* macs=5% or more"):
        target_for(resnet, Budget.parse("macs=2%"), "resnet20", None)


def test_by_default_only_narrow_widths_are_unaligned(resnet):
    target = target_for(resnet, Budget.parse("macs=40%"), "resnet20", None)
    wanted = [1, 3, 5, 13, 21, 7, 42, 9, 30]
    scores = [n - 0.5 - torch.arange(g.units) for n, g in zip(wanted, resnet.groups, strict=True)]
    target = replace(target, ceiling=target.of([1, 3, 5, 13, 20, 7, 40, 9, 32]))
    widths = resnet.widths(choose(resnet.groups, Ranking(scores, 0), target))
    assert list(widths.values()) == [1, 3, 5, 13, 20, 7, 40, 9, 32]
