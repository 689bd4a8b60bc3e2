import copy
import math
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from commands import in_two_processes
from hyperprune.config.slimmable import ContrastiveConfig
from hyperprune.config.training import EngineConfig
from hyperprune.engine.loop import StepRange
from hyperprune.engine.optimisers import Lars
from hyperprune.engine.step import Stepper
from hyperprune.errors import Interrupted
from hyperprune.objectives.contrastive import vote
from hyperprune.objectives.similarities import OBJECTIVES
from hyperprune.protocols import Batch, Replica
from slimmable import jobs

A, B = torch.eye(2), torch.tensor([[0.6, 0.8], [-0.8, 0.6]])


def step_of(task, index=0):
    step = Stepper(task, None, Replica(), EngineConfig(), 0)
    step.index = index
    return step


@pytest.mark.parametrize(
    ("method", "expected"), [("mocov2", 1.0909), ("mocov3", 2 * 1.0186), ("simclr", 1.0649)]
)
def test_the_losses_have_their_worked_values(method, expected):
    objective = OBJECTIVES[method](ContrastiveConfig(output=2, queue=2).resolved(method, 2, 8, 8))
    if method == "mocov2":
        objective.queue.copy_(torch.tensor([[0.0, 1], [-1, 0]]))
    batch, step = (
        Batch(torch.stack([A, B], 1)[..., None, None], torch.zeros(2).long(), 2),
        step_of(jobs.contrast("simclr", ())),
    )
    keys = objective.keys(lambda x: x.flatten(1), batch, step)
    assert objective.loss(objective.rows(lambda x: x.flatten(1), keys, batch, step)).item() == pytest.approx(
        expected, abs=2e-4
    )


def plain_rows(method, task, number, views, keys):
    """For each row, its similarities and the place of the positive, by plain loops."""
    first, second = task._query(number, torch.cat(views)).chunk(2)
    if method == "mocov3":
        keys = keys.chunk(2)
        return [
            (others @ q, i)
            for own, others in ((first, keys[1]), (second, keys[0]))
            for i, q in enumerate(own)
        ]
    z, n = torch.cat([first, second]), len(first)
    others = [[j for j in range(2 * n) if j != i] for i in range(2 * n)]
    return [(z[others[i]] @ z[i], others[i].index((i + n) % (2 * n))) for i in range(2 * n)]


@pytest.mark.parametrize("method", ["simclr", "mocov3"])
@pytest.mark.parametrize(
    ("measures", "index"), [({}, 3), ({}, 2), ({"slow_start": 0, "distill": 0, "reweight": False}, 0)]
)
def test_the_total_has_the_gradient_of_the_papers_formula(method, measures, index):
    task, batch = jobs.contrast(method, **measures), next(jobs.Pairs().feed(6, 0))
    task.method.__init__(ContrastiveConfig(temperature=0.3).resolved(method, 20, 8, 88))
    step, weight = step_of(task, index), task.widths.model.net[3].weight
    keys = task.method.keys(task._key, batch, step)

    rows = [plain_rows(method, task, number, batch.inputs.unbind(1), keys) for number in range(3)]
    # MoCo v3 adds up two directions, and distils s/τ at T = 1.
    scale, factor, softness = (2 * 2 * 0.3, 2, 0.3) if method == "mocov3" else (1, 25, 5)
    losses = [scale * sum(-(s / 0.3).log_softmax(0)[target] for s, target in own) / 12 for own in rows]
    expected = sum(losses) if measures else losses[0]
    if not measures and index >= 3:
        expected = 1.75 * losses[0]
        for loss, own in zip(losses[1:], rows[1:], strict=True):
            pairs = [
                ((t.detach() / softness).softmax(0), (s / softness).log_softmax(0))
                for (t, _), (s, _) in zip(rows[0], own, strict=True)
            ]
            expected = expected + 0.5 * loss - 0.5 * factor * sum(p @ q for p, q in pairs) / 12
    gradients = (
        torch.autograd.grad(loss, weight) for loss in (task.loss(batch, keys, step)["loss"], expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_key_encoder_follows_and_the_queue_wraps_round():
    task, seen = jobs.contrast("mocov2"), []
    keys = task.method.keys
    task.method.keys = lambda *given: seen.append(keys(*given)) or seen[-1]
    jobs.engine().fit(task, jobs.Pairs(), StepRange(6, 3, stop=1))
    key, query = (copy.deepcopy(each.model.net[0].weight) for each in (task.key_backbone, task.widths))
    jobs.engine().fit(task, jobs.Pairs(), StepRange(6, 3, first=1, stop=2))
    torch.testing.assert_close(
        task.key_backbone.model.net[0].weight - key, 0.001 * (query - key), atol=3e-8, rtol=0.01
    )
    assert torch.equal(task.method.queue, torch.cat([seen[1][9:], seen[0][2:], seen[1][:9]]))
    assert jobs.contrast("mocov3").method.momentum(0.25) == pytest.approx(
        1 - 0.01 * (1 + math.cos(math.pi / 4)) / 2
    )


def test_moco_v2_normalises_a_query_and_its_key_among_different_images():
    task, groups = jobs.contrast("mocov2", ()), []
    batch = Batch(torch.arange(64.0).view(64, 1, 1, 1, 1).expand(64, 2, 8, 1, 1), torch.zeros(64).long(), 64)

    def encode(images):
        groups.append(frozenset(images[:, 0, 0, 0].tolist()))
        return images.flatten(1)

    keys = task.method.keys(encode, batch, step_of(task))
    task.method.rows(encode, keys, batch, step_of(task))
    assert keys[:, 0].tolist() == list(range(64)) and list(map(len, set(groups))) == [16] * 8


def test_two_processes_learn_as_one(tmp_path):
    in_two_processes(jobs.__file__, tmp_path / "two")
    one, two = jobs.everything(Replica()), torch.load(tmp_path / "two")
    torch.testing.assert_close(two, one, atol=2e-3, rtol=1e-3)
    assert (one["simclr"]["0.model.net.3.weight"] - jobs.classifier().net[3].weight).abs().max() > 0.05


@pytest.mark.parametrize("method", OBJECTIVES)
def test_pretraining_resumes_to_the_same_bits(tmp_path, caplog, method):
    with pytest.raises(Interrupted):
        jobs.pretrain(
            method, jobs.engine(resume=tmp_path, record=lambda *_: signal.raise_signal(signal.SIGTERM))
        )
    with caplog.at_level("INFO", "hyperprune"):
        found = jobs.pretrain(method, jobs.engine(resume=tmp_path))
    assert "resumed at step 4" in caplog.text
    torch.testing.assert_close(found, jobs.pretrain(method, jobs.engine()), atol=0, rtol=0)


def test_lars_takes_the_worked_steps_and_spares_biases():
    matrix, bias = nn.Parameter(torch.tensor([[3.0, 4]])), nn.Parameter(torch.ones(1))
    lars = Lars([{"params": [matrix, bias], "weight_decay": 0.1}], lr=1, momentum=0.9)
    for expected, moved in (([2.995221, 3.998530], 0.5), ([2.986145, 3.995737], 0.5 + 0.95)):
        matrix.grad, bias.grad = torch.tensor([[1.0, 0]]), torch.tensor([0.5])
        lars.step()
        assert (*matrix[0].tolist(), bias.item()) == pytest.approx((*expected, 1 - moved), abs=2e-6)


def test_the_nearest_two_hundred_vote_by_their_cosine():
    generator = torch.Generator().manual_seed(0)
    bank, labels, feature = torch.randn(300, 5, generator=generator), torch.arange(300) % 3, torch.ones(1, 5)
    cosines = sorted(zip(F.cosine_similarity(feature, bank).tolist(), labels.tolist(), strict=True))[-200:]
    expected = [
        sum(math.exp(cosine / 0.1) for cosine, label in cosines if label == each) for each in range(3)
    ]
    assert vote(feature, bank, labels, 3)[0].tolist() == pytest.approx(expected, rel=1e-4)
