"""Latency budgets in a space. Clocks are scripted, or their readings are compared with no other."""

import itertools
import json

import numpy as np
import pytest
import torch

from commands import rows_of, unmanaged
from hyperprune.config.budget import Budget
from hyperprune.errors import HyperpruneError
from hyperprune.nas.costs import Price
from hyperprune.nas.latency import fitted
from hyperprune.nas.limits import Limit
from nas import jobs

SMALL = ["demo_oneshot", "data.limit=300", "model.space={stage_depths: [1, 1]}", "search.ranked_paths=0"]
SMALL += ["pretrain.epochs=1", "retrain.epochs=0", "search.methods=oneshot", "search.queries=9"]


def limit(ms):
    table = np.array([[0.0, 1, 2]] * 4)
    return Limit.of_budget(Price(jobs.limit("mobile").space, 1, table), Budget.parse(f"latency={ms}ms"), "")


def test_a_choice_that_the_table_flatters_gives_way_to_one_that_is_measured_to_fit():
    logits, within = torch.tensor([[0.0, 1.5, 2]] * 4), limit(7.5)
    assert within.of(within.choose(logits)) == 7
    choice, ms = within.met(lambda each: each.choose(logits), lambda choice: 1.4 * within.of(choice))
    assert (within.of(choice), ms) == (5, 7)
    with pytest.raises(HyperpruneError, match="even the fastest network takes 8 ms"):
        within.met(lambda each: each.choose(logits), lambda choice: 7 + within.of(choice))


def test_whole_networks_correct_the_times_of_operations_alone():
    space, random = limit(9).space, np.random.default_rng(0)
    true = Price(space, 3, random.uniform(1, 2, (4, 3)) * [0, 1, 3])
    alone = Price(space, 0, true.table * random.uniform(1, 2.5, (4, 3)))
    every = list(itertools.product(range(3), repeat=4))
    price = fitted(alone, {every[i]: true.of(every[i]) for i in (0, 80, *random.permutation(81)[:10])})
    assert list(map(price.of, every)) == pytest.approx(list(map(true.of, every)), rel=0.06)


@pytest.mark.slow
def test_a_table_is_measured_here_and_then_serves_for_another_machine(tmp_path):
    unmanaged(*SMALL, "search.budgets=latency=100%", "name=device", cwd=tmp_path, until="search")
    table = json.loads((tmp_path / "results/device/prepare/latency.json").read_text())
    assert table["operations"] == ["skip", "mb3_k3", "mb6_k5"] and np.shape(table["ms"]) == (2, 3)

    # A device on which the cheapest block in MACs is the slowest, and that is far quicker than this machine.
    table |= {"constant_ms": 1e-4, "ms": [[9e-4, 1e-4, 2e-4], [9e-4, 9e-4, 1e-4]]}
    (tmp_path / "device.json").write_text(json.dumps(table))
    given = [*SMALL, "latency.table=device.json", "search.budgets=latency=0.35us"]
    unmanaged(*given, cwd=tmp_path)
    run = tmp_path / "results/demo_oneshot"
    found = json.loads(next(run.glob("*/*/search/structure.json")).read_text())
    assert found["genotype"] == {"layers": ["mb3_k3", "mb6_k5"]} and found["latency"] == pytest.approx(3e-4)
    assert rows_of(run)["oneshot"]["macs"] == found["macs"]

    for more, message in {
        "search.budgets=latency=0.2us": "latency=0.2us is out of reach",
        "latency.batch_size=4": "was measured with the batch_size 1",
        "model.space.head=64": "was measured with the space",
    }.items():
        assert message in unmanaged(*given, more, cwd=tmp_path, until="prepare", status=2)
