"""The summary, the recommendation and MLflow's runs of a sweep, on figures that a test can predict."""

import csv
import json

import pytest

from hyperprune.cli.run import config_from
from hyperprune.plan.families import make_plan
from hyperprune.report.choice import choose
from hyperprune.report.page import render
from hyperprune.report.results import read_results
from hyperprune.report.summary import write_summary
from hyperprune.report.table import WIDTH, as_text
from hyperprune.tracking.delivery import deliver
from tracking.fixtures import runs
from tracking.folders import finish, finish_all

MODELS = "sweep.model.name=[resnet56,convnet]"


def finished(run, *words, figures=()):
    """`figures` has the validation score, the millions of MACs and the latency of each row."""
    plan = make_plan(config_from([f"output={run.parent}", f"name={run.name}", *words]))
    plan.save(run)
    finish_all(run, plan)
    for variant, (score, macs, ms) in zip(plan.variants, figures, strict=False):
        own = {"val_top1": score, "top1": 190 - score, "macs": macs * 10**6, "latency_ms": ms}
        finish(run, plan, variant, plan.jobs[variant.jobs[-1]], **own)
    return plan, read_results(run, plan)


def test_seeds_are_pooled_within_a_combination_and_validation_chooses_among_equal_networks(run):
    figures = [(95, 2, 2.0), (94.2, 1, 0.9), (94.9, 1, 1.0), (94.5, 1, 0.95)]
    _, results = finished(run, "seeds=0,1", "sweep.retrain.lr=[0.1,0.2,0.3]", figures=figures * 2)
    assert [len(entry.rows) for entry in results.entries] == [2, 2, 2, 2]
    write_summary(run, results, choose(results, 1), {}, "")
    summary = json.loads((run / "summary.json").read_text())
    assert summary["best"]["settings"] == summary["choice"]["settings"] == {"retrain.lr": 0.2}
    with (run / "summary.csv").open(encoding="utf-8-sig") as sheet:
        assert [row["settings"] for row in csv.DictReader(sheet)][:2] == ["", "retrain.lr=0.1"]


def test_costs_and_speed_ups_are_against_the_rows_own_dense_network(run):
    _, results = finished(run, MODELS, figures=[(95, 8, 8), (80, 2, 3), (94, 4, 4), (80, 1, 1)])
    assert [row["speedup"] for _, row in results.rows] == [1, 1, 2, 3]
    assert as_text(results, None).count("(50%)") == 4 and len(results.by_model()) == 1


@pytest.mark.parametrize(
    ("scores", "label", "qualifies"),
    [
        ((95, 80, 94.5, 80), "hypernet macs=50% model.name=resnet56", True),
        ((95, 94.6, 94.5, 94.1), "hypernet macs=50% model.name=convnet", True),
        ((95, 94.6, 94.5, 93.7), "dense model.name=convnet", True),
        ((95, 80, 90, 80), "hypernet macs=50% model.name=resnet56", False),
    ],
)
def test_the_best_dense_network_sets_the_bar(run, scores, label, qualifies):
    _, results = finished(run, MODELS, figures=zip(scores, (8, 2, 4, 1), (8, 2, 4, 1), strict=True))
    choice = choose(results, 1)
    assert (choice.entry.label, choice.qualifies) == (label, qualifies)
    assert "the best dense network (model.name=resnet56)" in choice.reason
    assert ("convnet is within the tolerance of its own" in choice.reason) != qualifies


def test_long_and_hostile_values_are_shown_whole_and_as_text(run):
    words = ['sweep.search.exclude=["<script>x</script>",a]', "sweep.retrain.label_smoothing=[0.1,0.2]"]
    plan, results = finished(run, *words, "sweep.search.guide_every=[epoch,step]")
    text = as_text(results, None)
    assert "search.exclude=[<script>x</script>] retrain.label_smoothing=0.2" in text
    assert max(map(len, text.splitlines())) <= WIDTH
    assert "Sweeping search.guide_every makes no difference" in text
    page = render(plan.config, results, choose(results, 1), [])
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_mlflow_has_a_run_for_each_combination_and_one_for_a_shared_stage(run, uri):
    plan, _ = finished(run, "sweep.retrain.lr=[0.001,0.003]")
    assert not deliver(run, plan, uri).problem
    found = {each.info.run_name: each.data.params for each in runs(uri, "tags.kind = 'variant'")}
    assert {name: params.get("retrain.lr") for name, params in found.items()} == {
        "dense seed0": None,
        "hypernet macs=50% retrain.lr=0.001 seed0": "0.001",
        "hypernet macs=50% retrain.lr=0.003 seed0": "0.003",
    }
    assert len(runs(uri, "tags.kind = 'search'")) == 1
