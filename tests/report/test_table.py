import math

import pytest

from hyperprune.report.choice import choose
from hyperprune.report.results import read_results
from hyperprune.report.table import as_text
from tracking.folders import finish, finish_all, plan_run

BUDGETS = ("macs=75%", "macs=50%", "macs=25%")  # one, two and three points below dense


def results_of(run, changed=None, **options):
    """`changed` gives other figures for the variants of a budget."""
    plan = finish_all(run, plan_run(run, **options))
    for variant in plan.variants:
        if figures := (changed or {}).get(variant.budget):
            finish(run, plan, variant, plan.jobs[variant.jobs[-1]], **figures)
    return read_results(run, plan)


def test_the_table_has_the_mean_and_sample_deviation_over_seeds(run):
    results = results_of(run, {"macs=50%": {"dense_latency_ms": 3.0}}, seeds=(0, 1, 5))
    assert as_text(results, None).splitlines() == [
        "Variant                 Top-1 %   Val top-1 %       MACs      Params   Latency ms  Speed-up",
        "-------------------------------------------------------------------------------------------",
        "dense              92.00 ± 2.65  93.00 ± 2.65  2M (100%)  50K (100%)  2.00 ± 0.00     1.00x",
        "hypernet macs=50%  90.00 ± 2.65  91.00 ± 2.65   1M (50%)   25K (50%)  1.00 ± 0.00     3.00x",
        "",
        "Top-1 on 360 test examples; mean ± standard deviation over 3 seeds. "
        "Speed-up is against dense, timed",
        "alongside.",
    ]
    assert results.entries[1].kept["layers.1.conv"] == [16, 15, 15]


def test_a_long_or_unprintable_label_keeps_the_table_in_shape(run):
    results = results_of(run, methods=("\x1b[2J\n" + "long" * 50,), budgets=BUDGETS, seeds=(0, 1))
    lines = as_text(results, choose(results, 1)).splitlines()
    assert max(map(len, lines)) <= 110
    assert all(line.isprintable() for line in lines)
    assert "long macs=75% *" in lines[3]


def test_a_missing_figure_is_a_dash(run):
    results = results_of(run, {None: {"val_top1": None, "latency_ms": math.nan}}, methods=())
    cells = as_text(results, None).splitlines()[2].split()
    assert cells == ["dense", "90.00", "-", "2M", "(100%)", "50K", "(100%)", "-", "-"]


@pytest.mark.parametrize(("tolerance", "budget"), [(1, "macs=75%"), (2.9, "macs=50%"), (3, "macs=25%")])
def test_the_cheapest_within_the_tolerance_is_chosen(run, tolerance, budget):
    assert choose(results_of(run, budgets=BUDGETS), tolerance).entry.budget == budget


def test_the_test_split_has_no_say(run):
    results = results_of(run, {"macs=25%": {"top1": 99.0}, "macs=50%": {"top1": 1.0}}, budgets=BUDGETS)
    assert choose(results, 2).entry.budget == "macs=50%"


@pytest.mark.parametrize(
    ("other", "resource", "budget"), [("params", "params", "params=75%"), ("macs", "macs", "macs=50%")]
)
def test_cost_is_what_the_budgets_name_and_macs_if_they_differ(run, other, resource, budget):
    results = results_of(run, {"params=75%": {"params": 10}}, budgets=("params=75%", f"{other}=50%"))
    choice = choose(results, 5)
    assert (choice.resource, choice.entry.budget) == (resource, budget)


def test_it_says_when_none_qualifies(run):
    choice = choose(results_of(run, budgets=BUDGETS), 0.5)
    assert choice.entry is None
    assert choice.reason == (
        "No variant is within 0.5 points of dense on the validation split. "
        "The closest is hypernet macs=75%: 90.00% against 91.00%."
    )


def test_without_a_validation_split_nothing_is_chosen(run):
    plan = finish_all(run, plan_run(run, budgets=BUDGETS), val_top1=None)
    choice = choose(read_results(run, plan), 50)
    assert choice.entry is None
    assert "no validation split" in choice.reason


def test_one_budget_leaves_nothing_to_choose(run):
    assert choose(results_of(run, methods=("a", "b")), 50) is None
