import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from hyperprune.engine.federation import over_clients
from hyperprune.engine.scores import scored
from hyperprune.objectives.accuracy import MEAN_CLASS, TOP1, class_counts
from hyperprune.objectives.classification import Classification
from toys import statistics_of


def pooled(parts):
    return scored(Classification(), parts)


def answering(answers, labels):
    return pooled([statistics_of(torch.eye(2)[answers], torch.tensor(labels))])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_logit_that_is_not_finite_is_a_miss(bad):
    logits = torch.tensor([[bad, bad], [bad, 0], [1, bad], [1, 0]])
    scores = pooled([statistics_of(logits, torch.zeros(4, dtype=torch.long))])
    assert (scores["top1"], scores["top5"], scores["mean_class_top1"], scores["nonfinite"]) == (
        25,
        25,
        25,
        75,
    )


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_parts_with_different_classes_or_none_add_up():
    torch.manual_seed(0)
    logits, labels = torch.randn(60, 4), torch.tensor([0] * 40 + [1] * 15 + [3] * 5)
    parts = [statistics_of(*part) for part in zip(logits.split(25), labels.split(25), strict=True)]
    clients = over_clients(Classification(), parts)
    for scores in (pooled([*parts, statistics_of(logits[:0], labels[:0])]), clients):
        assert scores["top1"] == pytest.approx(100 * accuracy_score(labels, logits.argmax(1)))
        expected = 100 * balanced_accuracy_score(labels, logits.argmax(1))
        assert scores["mean_class_top1"] == pytest.approx(expected)
        assert scores["commonest_share"] == pytest.approx(100 * 40 / 60)
        assert class_counts(scores) == {0: 40, 1: 15, 3: 5}


@pytest.mark.parametrize(("rare", "chosen_by"), [(3, "mean_class"), (12, "top1")])
def test_a_network_that_finds_the_rare_class_beats_one_with_a_higher_top1_that_does_not(rare, chosen_by):
    labels = [0] * (100 - rare) + [1] * rare
    blind, alert = answering([0] * 100, labels), answering([0] * 80 + [1] * 20, labels)
    wary = answering([0] * 70 + [1] * 30, labels)
    assert (
        TOP1.on(blind).name == chosen_by and not TOP1.beats_guessing(blind) and blind["top1"] > wary["top1"]
    )
    assert TOP1.merit(alert) > TOP1.merit(wary) > TOP1.merit(blind)


@pytest.mark.parametrize("hits", [0, 7, 30])
def test_the_interval_of_top1_is_wilsons(hits):
    expected = binomtest(hits, 30).proportion_ci(method="wilson")
    interval = TOP1.interval({"top1": 100 * hits / 30, "examples": 30})
    assert interval == pytest.approx((100 * expected.low, 100 * expected.high), abs=1e-9)


def test_the_interval_of_mean_class_accuracy_covers_the_truth_about_as_often_as_it_says():
    random, sizes, truth = np.random.default_rng(0), (400, 30, 12), (0.98, 0.8, 0.6)
    covered = []
    for _ in range(2000):
        scores = {f"class_examples/{k}": n for k, n in enumerate(sizes)}
        scores |= {f"class_hits/{k}": hits for k, hits in enumerate(random.binomial(sizes, truth))}
        low, high = MEAN_CLASS.interval(scores)
        covered.append(low <= 100 * np.mean(truth) <= high)
    assert 0.93 < np.mean(covered) < 0.97
