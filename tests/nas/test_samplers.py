import csv
import statistics

import numpy as np
import pytest

from hyperprune.nas.samplers import SAMPLERS, Evolution, NaturalGradient
from hyperprune.nas.supernet import fair_choices
from nas import jobs
from nas.test_spaces import TABLE

# Mean best accuracy after 50, 100 and 200 queries, over 1,000 seeds, and what 100 seeds may fall short by.
REFERENCE = {
    ("evolution", None): (93.03, 93.11, 93.13),
    ("sng", None): (93.01, 93.10, 93.12),
    ("evolution", 52_830_464): (92.15, 92.28, 92.30),
    ("sng", 52_830_464): (92.22, 92.29, 92.30),
}
SLACK = (0.06, 0.03, 0.01)


def best_after(name, accuracies):
    curves = []
    for seed in range(100):
        sampler, left = SAMPLERS[name]([3] * 8, seed), dict(accuracies)
        for _ in range(200):
            choice = sampler.propose(left.__contains__)
            sampler.record(choice, left.pop(choice))
        curves.append([max(score for _, score in sampler.records[:count]) for count in (50, 100, 200)])
    return np.array([statistics.fmean(column) for column in zip(*curves, strict=True)])


@pytest.mark.slow
@pytest.mark.skipif(not TABLE.exists(), reason="needs the NAS-Bench-Macro table")
@pytest.mark.parametrize("ceiling", [None, 52_830_464])
def test_the_samplers_beat_random_search_on_nas_bench_macro(ceiling):
    rows = [
        row for row in csv.DictReader(TABLE.read_text().splitlines()) if int(row["flops"]) <= (ceiling or 1e9)
    ]
    accuracies = {tuple(map(int, row["arch"])): float(row["accuracy"]) for row in rows}
    found = {name: best_after(name, accuracies) for name in SAMPLERS}
    print(ceiling, {name: means.round(3).tolist() for name, means in found.items()})
    for name in ("evolution", "sng"):
        assert (found[name] > found["random"]).all()
        assert (found[name] >= np.array(REFERENCE[name, ceiling]) - SLACK).all()


def test_the_natural_gradient_takes_the_worked_step():
    sampler = NaturalGradient([3] * 8, 0)
    for path, accuracy in (
        ("00000000", 45.363),
        ("02012100", 89.197),
        ("22212220", 93.127),
        ("22222222", 92.953),
    ):
        sampler.record(tuple(map(int, path)), accuracy)
    assert sampler.theta[0] == pytest.approx([0.179, 0.333, 0.488], abs=5e-4)
    drawn = np.bincount([sampler.suggest()[0] for _ in range(3000)]) / 3000
    assert drawn == pytest.approx(sampler.theta[0], abs=0.03)


def test_equal_scores_teach_nothing():
    sampler = NaturalGradient([1, 3, 4], 0)
    for _ in range(8):
        sampler.record(sampler.suggest(), 50.0)
    assert [theta.tolist() for theta in sampler.theta] == [[1], [1 / 3] * 3, [1 / 4] * 4]


def test_evolution_mutates_one_slot_of_a_good_recent_record():
    sampler = Evolution([1, *[50] * 5], 0)
    for i in range(30):
        sampler.record((0, *[i] * 5), -i)  # the oldest ten are the best, and have died
    for _ in range(100):
        child = sampler.suggest()
        parent = statistics.mode(child[1:])
        assert child[0] == 0 and child[1:].count(parent) == 4 and 10 <= parent <= 20


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_restored_sampler_goes_on_alike_and_an_exhausted_one_stops(name):
    first, second = SAMPLERS[name]([3, 4, 5], 0), SAMPLERS[name]([3, 4, 5], 1)
    for _ in range(23):
        first.record(choice := first.suggest(), sum(choice))
    second.load_state_dict(first.state_dict())
    assert [first.suggest() for _ in range(9)] == [second.suggest() for _ in range(9)]
    assert first.propose(lambda _: False) is None


@pytest.mark.parametrize("name", jobs.TINY)
def test_fair_paths_use_every_option_equally(name):
    space = jobs.limit(name).space
    choices = fair_choices(space, np.random.default_rng(0))
    assert len(choices) == max(space.slots) and all(map(space.valid, choices))
    for column, count in zip(zip(*choices, strict=True), space.slots, strict=True):
        assert np.ptp(np.bincount(column, minlength=count)) <= (len(choices) % count > 0)
