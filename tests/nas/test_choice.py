from types import SimpleNamespace

import pytest
import torch

from hyperprune.config.nas import OneShotConfig
from hyperprune.nas.methods import Problem, oneshot
from hyperprune.objectives.classification import Classification
from nas import jobs
from toys import statistics_of


def test_oneshot_takes_the_path_that_finds_the_rare_class_and_reports_plain_top1():
    labels, asked = torch.tensor([0] * 97 + [1] * 3), []
    blind, alert = torch.eye(2)[labels * 0], torch.eye(2)[[0] * 90 + [1] * 10]

    def scripted(choice, batches):
        asked.append(choice)
        logits = [blind * torch.nan, blind, alert, blind][len(asked) - 1]
        return statistics_of(logits, labels)

    limit, supernet = (
        jobs.limit("mobile", "macs=100%"),
        SimpleNamespace(score=scripted, objective=Classification()),
    )
    found = oneshot(Problem(limit, None, jobs.engine(), list, supernet), OneShotConfig(queries=4))
    assert found.best(limit) == asked[2]
    assert [top1 for _, top1 in found.candidates] == pytest.approx([0, 97, 93, 97])
