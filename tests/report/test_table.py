import math

import pytest

from hyperprune.plan.jobs import Plan
from hyperprune.report.choice import choose
from hyperprune.report.page import render
from hyperprune.report.remarks import remarks
from hyperprune.report.results import Entry, read_results
from hyperprune.report.table import as_text
from hyperprune.report.tradeoffs import against_cost
from tracking.folders import finish, finish_all, plan_run

BUDGETS = ("macs=75%", "macs=50%", "macs=25%")  # one, two and three points below dense


def results_of(run, changed=None, **options):
    """`changed` gives other figures for the variants of a budget or a method."""
    plan = finish_all(run, plan_run(run, **options))
    for variant in plan.variants:
        if figures := (changed or {}).get(variant.budget) or (changed or {}).get(variant.method):
            finish(run, plan, variant, plan.jobs[variant.jobs[-1]], **figures)
    return read_results(run, plan)


def test_the_table_has_the_mean_and_sample_deviation_over_seeds(run):
    results = results_of(run, seeds=(0, 1, 5))
    assert as_text(results, None).splitlines() == [
        "Variant                 Top-1 %   Val top-1 %       MACs      Params   Latency ms  Speed-up",
        "-------------------------------------------------------------------------------------------",
        "dense              92.00 ± 2.65  93.00 ± 2.65  2M (100%)  50K (100%)  2.00 ± 0.00     1.00x",
        "hypernet macs=50%  90.00 ± 2.65  91.00 ± 2.65   1M (50%)   25K (50%)  1.00 ± 0.00     2.00x",
        "",
        "Top-1 on 360 test examples; mean ± standard deviation over 3 seeds. "
        "Speed-up is against dense, timed alongside.",
    ]
    assert results.entries[1].kept["layers.1.conv"] == [16, 15, 15]


def test_goals_give_files_a_curve_and_word_of_a_miss(run):
    plan = plan_run(run, budgets=("speedup=2x", "speedup=4x"), seeds=(0, 1))
    for variant in plan.variants:
        ms = {None: 2, "speedup=2x": 1.04, "speedup=4x": 0.5 + 0.1 * variant.seed}[variant.budget]
        file = {"precision": "int8", "size_bytes": 51_200, "onnx": "a.onnx"} if variant.budget else {}
        for folder in variant.jobs:
            finish(run, plan, variant, plan.jobs[folder], latency_ms=ms, **file)
    results = read_results(run, plan)
    lines = as_text(results, choice := choose(results, 9)).splitlines()
    assert lines[2].endswith("202 B fp32") and lines[3].endswith("51.2 kB int8")
    assert max(map(len, lines)) <= 120
    assert [text for text in remarks(results) if "misses" in text] == [
        "hypernet speedup=4x misses its goal with seed 1: it measures 3.33x."
    ]
    assert (choice.resource, choice.entry.budget) == ("latency", "speedup=4x")
    points = [line for line in against_cost(results, "macs", None).lines if line.get_marker() == "o"]
    assert [x for line in points for x in line.get_xdata()] == [e.mean("macs") for e in results.entries[1:]]


def test_a_long_or_unprintable_label_keeps_the_table_in_shape(run):
    results = results_of(run, methods=("\x1b[2J\n" + "long" * 50,), budgets=BUDGETS, seeds=(0, 1))
    lines = as_text(results, choose(results, 1)).splitlines()
    assert max(map(len, lines)) <= 120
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


def test_it_takes_the_closest_and_says_so_when_none_qualifies(run):
    choice = choose(results_of(run, budgets=BUDGETS), 0.5)
    assert (choice.entry.budget, choice.qualifies) == ("macs=75%", False)
    assert choice.reason == (
        "No pruned network is within 0.5 points of dense on the validation split. "
        "The closest is hypernet macs=75%: 90.00% against 91.00%."
    )


def test_without_a_validation_split_the_mildest_cut_is_taken(run):
    plan = finish_all(run, plan_run(run, budgets=BUDGETS), val_top1=None)
    choice = choose(read_results(run, plan), 50)
    assert (choice.entry.budget, choice.qualifies) == ("macs=75%", False)
    assert "no validation split" in choice.reason


def test_one_budget_gets_a_recommendation_and_no_pruning_gets_none(run):
    choice = choose(results_of(run), 2)
    assert choice.qualifies and choice.reason == (
        "hypernet macs=50% is within 2 points of dense on the validation split: 89.00% against 91.00%."
    )
    assert choose(results_of(run, methods=()), 2) is None


def test_the_seed_is_the_best_on_validation_of_those_that_met_the_goal(run):
    plan = plan_run(run, budgets=("speedup=2x",), seeds=(0, 1, 2))
    for variant in plan.variants:
        figures = (
            {"top1": 90.0 - variant.seed, "latency_ms": (1, 1, 1.2)[variant.seed]} if variant.budget else {}
        )
        for folder in variant.jobs:
            finish(run, plan, variant, plan.jobs[folder], **figures)
    assert choose(read_results(run, plan), 9).row["seed"] == 1


@pytest.mark.parametrize(("int8_ms", "method"), [(1.5, "hypernet"), (0.9, "int8")])
def test_int8_alone_competes_only_if_it_meets_a_goal(run, int8_ms, method):
    results = results_of(run, {"macs=25%": {"latency_ms": 1.9}}, budgets=("speedup=2x", "macs=25%"))
    dense = results.dense.rows[0]
    dense["val_examples"] = 81
    results.entries.append(Entry("int8", None, None, [dense | {"latency_ms": int8_ms}]))
    choice = choose(results, 1)
    assert (choice.entry.method, choice.qualifies) == (method, method == "int8")
    advice = "is worth 1.2 points. INT8 alone is within the tolerance, at 1.33x."
    assert choice.reason.endswith(advice) != choice.qualifies


def test_speed_up_is_the_ratio_of_the_latencies_that_are_shown(run):
    """Release 0.1 timed the dense network anew for each row."""
    plan = finish_all(run, plan_run(run, seeds=(0, 1)))
    for variant, ms in zip(plan.variants, (0.208, 0.127, 0.4, 0.073), strict=True):
        finish(run, plan, variant, plan.jobs[variant.jobs[-1]], latency_ms=ms, dense_latency_ms=0.138)
    results = read_results(run, plan)
    assert [row["speedup"] for _, row in results.rows] == [1, 0.208 / 0.127, 1, 0.4 / 0.073]
    dense, pruned = (line.split() for line in as_text(results, None).splitlines()[2:4])
    assert (float(dense[-4]), float(pruned[-4]), pruned[-1]) == (0.304, 0.1, "3.04x")


def test_any_latency_budget_makes_time_the_cost(run):
    results = results_of(run, {"macs=25%": {"latency_ms": 1.5}}, budgets=("macs=25%", "latency=50%"))
    assert choose(results, 5).entry.budget == "latency=50%"


@pytest.mark.parametrize("resource", ["macs", "params", "latency"])
def test_a_network_that_is_slower_than_dense_never_qualifies(run, resource):
    budgets = mild, hard = f"{resource}=75%", f"{resource}=50%"
    assert choose(results_of(run, {hard: {"latency_ms": 2.2}}, budgets=budgets), 5).entry.budget == mild
    choice = choose(results_of(run, {mild: {"latency_ms": 2.5}}, budgets=budgets), 5)
    assert (choice.entry.budget, choice.qualifies) == (hard, False)
    assert f"The fastest is hypernet {hard}, at 0.91x" in choice.reason


def test_of_those_that_cost_about_the_same_the_faster_is_chosen(run):
    changed = {"macs=75%": {"macs": 1_500_000}, "slow": {"macs": 990_000, "latency_ms": 1.8}}
    results = results_of(run, changed, methods=("slow", "quick"), budgets=BUDGETS[:2])
    assert choose(results, 5).entry.label == "quick macs=50%"


def test_a_guessing_network_is_named_and_never_chosen(run):
    guesses = {"beats_guessing": False, "val_beats_guessing": False}
    results = results_of(run, {"macs=25%": guesses}, budgets=BUDGETS)
    assert choose(results, 50).entry.budget == "macs=50%"
    assert remarks(results) == [
        "No better than always guessing the commonest class, on the validation and test splits: "
        "hypernet macs=25%."
    ]
    assert not choose(results_of(run, {"hypernet": guesses}, budgets=BUDGETS), 50).qualifies


def test_a_network_that_gives_up_a_rare_class_is_named_and_never_chosen(run):
    def found(**hits):
        even = {"metric": "mean_class", "mean_class_top1": 80, "val_mean_class_top1": 80}
        budgets = dict(zip(hits, (None, "macs=75%", "macs=50%", "macs=25%"), strict=True))
        changed = {budgets[k]: even | {"val_class_hits": {"sound": 500, "crack": n}} for k, n in hits.items()}
        return results_of(run, changed, budgets=BUDGETS)

    results = found(dense=9, mild=9, half=6, deep=2)
    assert choose(results, 1).entry.budget == "macs=50%"
    assert remarks(results) == [
        "hypernet macs=25% has all but given up crack on validation, so it does not qualify."
    ]
    assert not choose(found(dense=9, mild=0, half=0, deep=0), 1).qualifies


def test_unequal_classes_are_judged_shown_and_plotted_by_mean_class_accuracy(run):
    changed = {
        budget: {"metric": "mean_class", "mean_class_top1": score - 1, "val_mean_class_top1": score}
        for budget, score in {None: 80, "macs=75%": 79, "macs=50%": 60, "macs=25%": 55}.items()
    }
    changed[None]["untested_classes"] = ["<b>dog</b>"]
    results = results_of(run, changed, budgets=BUDGETS)
    choice = choose(results, 5)
    assert (choice.entry.budget, choice.metric) == ("macs=75%", "mean_class_top1")
    text = as_text(results, choice)
    assert "Top-1 %  Mean class %  Val mean class %" in text
    assert text.splitlines()[2].split()[:4] == ["dense", "90.00", "79.00", "80.00"]
    assert list(against_cost(results, "macs", None).lines[0].get_ydata()) == [79]
    assert "no example of class &lt;b&gt;dog" in render(Plan.load(run).config, results, None, [])
