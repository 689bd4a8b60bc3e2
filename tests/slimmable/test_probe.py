import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from hyperprune.config.slimmable import ProbeConfig
from hyperprune.config.training import TrainConfig
from hyperprune.engine.loop import StepRange
from hyperprune.errors import HyperpruneError
from hyperprune.models.widths import Widths
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.features import Backbones, Cached, Encoded, closed_form, solve_heads
from hyperprune.objectives.probe import Probe
from hyperprune.protocols import Batch, Replica
from slimmable import jobs
from toys import Blobs

DATA = Blobs()


def test_the_closed_form_weighs_classes():
    torch.manual_seed(0)
    x, labels, weights = torch.randn(30, 4), (torch.arange(30) < 3).long(), torch.tensor([0.5, 5.0]).double()
    (found,) = closed_form([Batch.of(x, labels)], [4], 2, Replica(), weights)
    ridge = Ridge(0.01, fit_intercept=False)
    ridge.fit(torch.cat([torch.ones(30, 1), x], 1).double(), torch.eye(2)[labels], weights[labels].numpy())
    torch.testing.assert_close(found, torch.tensor(ridge.coef_).T)


def test_the_closed_form_has_its_worked_value_and_is_ridge_regression():
    batches = [Batch(torch.tensor([[x]]), torch.tensor([y]), 1) for x, y in ((0, 0), (1, 0), (2, 1), (3, 1))]
    (found,) = closed_form(batches, [1], 2, Replica())
    assert found.flatten().tolist() == pytest.approx([1.0912, -0.0981, -0.3959, 0.3989], abs=1e-4)

    backbones = Backbones([jobs.classifier()])
    solve_heads(backbones, DATA, 4, Replica(), 13)
    x = torch.cat([torch.ones(88, 1), backbones(DATA.images)], 1).double().numpy()
    scores = Ridge(0.01, fit_intercept=False).fit(x, torch.eye(4)[DATA.labels].numpy()).predict(x)
    logits = backbones.models[0](DATA.images).detach().double()
    torch.testing.assert_close(
        logits / logits.norm(), torch.tensor(scores) / torch.tensor(scores).norm(), atol=1e-5, rtol=0
    )


def probe(optimizer="sgd", **settings):
    widths = Widths(jobs.classifier(), [0.5])
    backbones, course = Backbones([widths.extract(0), widths.extract(1)]), StepRange(160, 32, validate=30)
    train = TrainConfig(5, 11, optimizer, lr=5 if optimizer == "lars" else 0.05).resolved(88)
    columns, config = [widths.columns(0), widths.columns(1)], ProbeConfig(**settings)
    return Probe(
        backbones, [1, 0.5], columns, backbones(DATA.images), train, config, course, Classification()
    ), course


@pytest.mark.parametrize(
    ("optimizer", "head"), [("sgd", "switchable"), ("lars", "switchable"), ("sgd", "slimmable")]
)
def test_the_installed_heads_score_as_their_best_epochs_did(optimizer, head):
    (task, course), curves, passes = probe(optimizer, head=head), [], []
    task.backbones.models[0].register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    cached = Cached(Encoded(DATA, task.backbones), jobs.COUNTS, Replica(), 30)
    jobs.engine(record=lambda values, _: curves.append(values)).fit(task, cached, course)
    assert sum(passes) == 2 * 88 and len(task.heads.layers) == (2 if head == "switchable" else 1)

    epochs = task.install()
    for name, model in zip(("width1", "width0.5"), task.backbones.models, strict=True):
        curve = [point[f"val/{name}/top1"] for point in curves]
        top1 = 100 * (model(DATA.images).argmax(1) == DATA.labels).double().mean().item()
        assert 80 < top1 == pytest.approx(curve[int(epochs[f"best_epoch/{name}"]) - 1])
        assert head == "slimmable" or top1 == pytest.approx(max(curve))


def test_the_published_protocol_equals_a_plain_loop():
    widths = Widths(jobs.classifier(), [0.5])
    backbones, course = Backbones(widths.extract_all()), StepRange(40, 8)
    train = TrainConfig(
        5, 11, "sgd", 2.0, weight_decay=0.01, decay_biases=True, nesterov=False, warmup_epochs=0
    )
    train = replace(train, schedule="step", milestones=[0.6, 0.8]).resolved(88)
    columns, config = [widths.columns(0), widths.columns(1)], ProbeConfig(standardise=False)
    task = Probe(
        backbones, [1, 0.5], columns, backbones(DATA.images), train, config, course, Classification()
    )
    heads = copy.deepcopy(task.heads.layers)
    jobs.engine().fit(task, Encoded(DATA, backbones), course)
    task.install()

    sgd = torch.optim.SGD(heads.parameters(), 2.0, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(sgd, [24, 32])
    for _, (images, labels, _) in zip(range(40), DATA.feed(11, 0), strict=False):
        full, narrow = (
            head(m.net[:-1](images).detach()) for head, m in zip(heads, backbones.models, strict=True)
        )
        soft = -(full.detach().softmax(1) * narrow.log_softmax(1)).sum(1).mean()
        sgd.zero_grad()
        (F.cross_entropy(full, labels) + (soft + F.cross_entropy(narrow, labels)) / 2).backward()
        sgd.step()
        schedule.step()
    for head, model in zip(heads, backbones.models, strict=True):
        torch.testing.assert_close(model.net[-1].state_dict(), head.state_dict(), atol=1e-4, rtol=1e-3)


def test_cached_features_are_shuffled_whole_and_resume_in_place():
    cached = Cached(Encoded(DATA, Backbones([jobs.classifier()])), jobs.COUNTS, Replica(), 30)
    feed = cached.feed(22, 0)
    batches = [next(feed).inputs for _ in range(7)]
    assert len(torch.cat(batches[:4]).unique(dim=0)) == 88 and not torch.equal(batches[0], batches[4])
    assert torch.equal(next(cached.feed(22, 0, start=6)).inputs, batches[6])


def test_a_backbone_whose_statistics_move_stops_the_probe_after_one_epoch():
    (task, course), steps = probe(), []
    task.backbones.models[1].net[4].train()
    with pytest.raises(HyperpruneError, match=r"4\.running_mean changed"):
        jobs.engine(record=lambda _, step: steps.append(step)).fit(
            task, Encoded(DATA, task.backbones), course
        )
    assert not steps
