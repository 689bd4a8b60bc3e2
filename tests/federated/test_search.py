import copy

import pytest
import torch
import torch.nn.functional as F

import hyperprune
from federated import jobs
from hyperprune.config.search import BaselineConfig, FrozenConfig
from hyperprune.engine.loop import StepRange
from hyperprune.files import seed_of
from hyperprune.models.zoo import build_network
from hyperprune.search.gates import harden, resource_loss, soft_gates
from hyperprune.search.learnt import Gates, LearnGates
from hyperprune.search.methods import Problem, rank
from hyperprune.search.repair import Ranking, choose
from hyperprune.structure import Structure
from hyperprune.structure.recalibration import frozen
from toys import convnet, seeded


def test_a_generator_step_descends_the_weighted_sum_of_the_clients_losses():
    space, engine = hyperprune.trace(seeded(convnet).eval(), jobs.IMAGES), jobs.engine()
    shared, *own = jobs.targets(space, 80, 50, 30, 60)
    gates = seeded(Gates, space, "hypernet", FrozenConfig(), shared, own)
    gates.shared.length.data *= 8  # so that some gates start closed
    plain = copy.deepcopy(gates.shared), copy.deepcopy(gates.devices)
    task, found = LearnGates(gates, jobs.loss, 12, drop_at=1), []
    task.optimisers["search"].core.register_step_pre_hook(
        lambda *_: found.extend(p.grad for p in gates.parameters())
    )
    with frozen(space.model, batch_statistics=False):
        engine.fit(task, None, StepRange(1, 1))

    def penalty(hard, target):
        return 4 * resource_loss(
            target.price(torch.stack([g.sum() for g in hard.split([12, 20])])), target.ceiling
        )

    total, closed = 0, 0
    for client, size in enumerate(jobs.SIZES):
        noise = torch.Generator().manual_seed(seed_of(0, "gates 0 0", client))
        a, a_other, d, d_other = (
            soft_gates(z, 0.4, noise) for z in [plain[0]()] * 2 + [plain[1]([client])[0]] * 2
        )
        batch = next(engine.federation.clients.source(client).feed(4, 0))
        logits = space.gated((a * torch.where(a < 0.5, 1, d)).split([12, 20]))(batch.inputs)
        loss = F.cross_entropy(logits, batch.labels) + gates.pressure * penalty(harden(a_other), shared)
        total += size / sum(jobs.SIZES) * (loss + penalty((a_other >= 0.5) * harden(d_other), own[client]))
        closed += (a < 0.5).sum()
    assert closed > 0
    expected = torch.autograd.grad(total, [p for generator in plain for p in generator.parameters()])
    torch.testing.assert_close(found, list(expected), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("method", ["hypernet", "logits"])
def test_the_search_brings_each_device_near_its_own_budget(method):
    space = hyperprune.trace(seeded(convnet, widths=(24, 40)), jobs.IMAGES)
    shared, *own = jobs.targets(space, 80, 60, 25, 40)
    problem = Problem(space, shared, None, sum(jobs.SIZES), jobs.loss, jobs.engine(), devices=own)
    ranking = rank(method, problem, FrozenConfig(steps=150, batch_size=12))
    outer = choose(space.groups, ranking, shared)
    for device, target in zip(ranking.devices, own, strict=True):
        pairs = zip(device.scores, outer.kept.values(), strict=True)
        wanted = Ranking([scores[list(units)] for scores, units in pairs], device.threshold).wanted(
            space.groups
        )
        assert target.of(wanted) == pytest.approx(target.ceiling, abs=0.15 * target.dense)


def test_nested_widths_keep_the_first_channels():
    space = hyperprune.trace(seeded(convnet), jobs.IMAGES)
    (target,) = jobs.targets(space, 40)
    ranking = rank("nested", Problem(space, target, None, 1, jobs.loss, jobs.engine()), BaselineConfig())
    first, second = choose(space.groups, ranking, target).kept.values()
    assert (first, second) == (tuple(range(len(first))), tuple(range(len(second))))
    assert len(first) / 12 == pytest.approx(len(second) / 20, abs=0.1) and len(first) < 12


@pytest.mark.parametrize("seed", range(3))
def test_a_device_lies_inside_the_shared_network_and_can_be_cut_from_it(seed):
    net = seeded(build_network, "mobilenetv2" if seed else "convnet", 4, {"channels": 3, "norm": "group"})
    space, generator = hyperprune.trace(net, jobs.IMAGES), torch.Generator().manual_seed(seed)
    shared, (target,) = space.sample(0.8, seed), jobs.targets(space, 30)
    ranking = Ranking([torch.randn(group.units, generator=generator) for group in space.groups])
    device = choose(space.groups, ranking, target, within=shared)
    assert all(set(device.kept[name]) <= set(units) for name, units in shared.kept.items())
    assert 0.97 * target.ceiling <= space.cost(device).macs <= target.ceiling

    relative = space.cut(device).within(space.cut(shared))
    twice = relative.apply(space.extract(shared))
    torch.testing.assert_close(twice.state_dict(), space.extract(device).state_dict(), atol=0, rtol=0)
    # Adaptive retraining relies on the cut network's units keeping their names and order.
    inner = hyperprune.trace(space.extract(shared), jobs.IMAGES)
    renumbered = Structure({name: map(shared.kept[name].index, units) for name, units in device.kept.items()})
    torch.testing.assert_close(inner.extract(renumbered)(jobs.IMAGES), twice(jobs.IMAGES))
