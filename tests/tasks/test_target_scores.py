"""mAP, R², their standard errors and the teacher's distances, against independent answers."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, r2_score
from torch import nn
from torch.distributions import Bernoulli, kl_divergence

from hyperprune.engine.scores import measure, scored
from hyperprune.models.heads import class_axes
from hyperprune.models.model import Card, Model
from hyperprune.models.units import folded, with_units
from hyperprune.objectives.multilabel import Multilabel, binary_distillation
from hyperprune.objectives.regression import Regression
from hyperprune.protocols import Batch


def _scores(objective, outputs, labels):
    """As three processes would, of which one has no example."""
    batches = Batch.of(torch.as_tensor(outputs), torch.as_tensor(labels)).split(5)
    parts = [measure(objective, lambda x: x, own) for own in (batches[::2], [], batches[1::2])]
    return scored(objective, parts)


def _tags(random, count=300):
    labels = (random.random((count, 3)) < (0.5, 0.2, 0.1)).astype(np.uint8)
    return (2 * labels + random.normal(size=labels.shape)).round(1).astype(np.float32), labels  # with ties


def _numbers(random, count=300):
    labels = random.normal((1e6, 0), (10, 1e-4), (count, 2))
    return (labels + random.normal(0, (5, 3e-5), labels.shape)).astype(np.float32), labels


@pytest.mark.parametrize(
    ("objective", "draw", "score"),
    [(Multilabel(), _tags, average_precision_score), (Regression([1e6, 0], [10, 1e-4]), _numbers, r2_score)],
)
def test_scores_are_scikit_learns_and_their_intervals_hold(objective, draw, score):
    random, metric = np.random.default_rng(0), objective.metric
    outputs, labels = draw(random, 20_000)
    truth = 100 * score(labels, outputs.astype(float))
    assert metric.value(_scores(objective, outputs, labels)) == pytest.approx(truth, abs=1e-9)
    found = [_scores(objective, *draw(random)) for _ in range(200)]
    spread = np.std([metric.value(each) for each in found])
    assert np.mean([each["standard_error"] for each in found]) == pytest.approx(spread, rel=0.15)
    assert 0.9 <= np.mean([low < truth < high for low, high in map(metric.interval, found)]) < 1
    constant = _scores(objective, np.broadcast_to(labels.mean(0), labels.shape).astype(np.float32), labels)
    assert metric.value(constant) == pytest.approx(metric.guess(constant), abs=0.01)


def test_columns_without_a_positive_or_a_spread():
    outputs, labels = _tags(np.random.default_rng(0))
    labels[:, 1] = 0
    wanted = average_precision_score(labels[:, ::2], outputs[:, ::2])
    assert _scores(Multilabel(), outputs, labels)["map"] == pytest.approx(100 * wanted)
    objective = Regression([0] * 3, [1] * 3)
    assert _scores(objective, outputs, labels)["r2"] == pytest.approx(
        100 * r2_score(labels, outputs.astype(float))
    )
    outputs[0, 0] = np.nan
    assert not any(
        each.metric.is_finite(_scores(each, outputs, labels)) for each in (objective, Multilabel())
    )


def test_binary_distillation_is_the_divergence_of_bernoullis():
    ours, theirs = 5 * torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0))
    wanted = kl_divergence(Bernoulli(logits=theirs / 2), Bernoulli(logits=ours / 2)).sum(1).mean() * 4
    torch.testing.assert_close(binary_distillation(ours, theirs, 2), wanted)


class _Times(nn.Module):
    def forward(self, x):
        return 1000 * x


@pytest.mark.parametrize(
    ("end", "mean"), [(nn.Identity, [300, -2]), (nn.ReLU, [0, 0]), (nn.Sigmoid, None), (_Times, None)]
)
def test_a_given_head_answers_as_before_whatever_it_ends_in(end, mean):
    def build(count):
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(4, count), end())

    model = Model(build(2), Card("x", {}, ["a", "b"], [1, 2, 2], [0.0], [1.0], {}, task="regression"))
    wanted, units = model(model.example(8)), {"mean": [300.0, -2.0], "std": [50.0, 0.1]}
    weights = {key: value.clone() for key, value in model.net.state_dict().items()}
    card, _ = with_units(model, weights, lambda: class_axes(build, 2), units, None)
    assert (card.units and card.units["mean"]) == mean
    model = Model(model.net, card)
    for each in (model, folded(model)):
        torch.testing.assert_close(each(model.example(8)), wanted, atol=1e-3, rtol=0)
