"""Sweeps that really run."""

import csv
import json

import pytest

from commands import command, results_of, unmanaged
from tracking.fixtures import runs

SMALL = ["data.limit=96", "pretrain.epochs=1", "retrain.epochs=1", "search.steps=2", "search.recalibrate=1"]
SMALL += ["search.budgets=macs=50%", "search.compensate=false", "engine.device=cpu"]
NET = """
from torch import nn
from sizes import WIDTH

def build(num_classes, width=WIDTH):
    layers = [nn.Conv2d(1, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes))

def wide(num_classes):
    return build(num_classes, 4 * WIDTH)
"""


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


@pytest.mark.slow
def test_three_rates_share_the_pretraining_and_the_searches_and_a_fourth_runs_only_its_branch(tmp_path):
    def sweep(rates):
        words = ["demo", *SMALL, "model.name=convnet", f"sweep.retrain.lr={rates}"]
        return command("hyperprune", "run", *words, "--cores", 1, cwd=tmp_path)

    def ran():
        return {str(log.relative_to(run)): log.stat().st_mtime_ns for log in run.glob("seed0/*/logs/*.log")}

    run, printed = tmp_path / "results/demo", sweep("[0.001,0.003,0.01]")
    stages = [log.rpartition("/")[2].partition("-")[0] for log in ran()]
    assert [stages.count(each) for each in ("pretrain", "search", "export", "retrain")] == [1, 2, 2, 6]
    assert printed.count(" retrain.lr=0.003 ") >= 2 and "The run will take about" in printed

    logs, files = ran(), results_of(run)
    sweep("[0.03,0.01,0.003,0.001]")
    new = {log.rpartition("-")[0] for log, _ in ran().items() - logs.items()}
    assert new == {
        f"seed0/{method}-macs50+retrain.lr-0.03/logs/{stage}"
        for method in ("hypernet", "magnitude")
        for stage in ("retrain", "evaluate")
    }
    assert {path.name for path, _ in files.items() - results_of(run).items()} == {
        "summary.json",
        "summary.csv",
    }

    rows = summary_of(run)["rows"]
    rates = [{"retrain.lr": rate} for rate in (0.03, 0.01, 0.003, 0.001)]
    assert [row["settings"] for row in rows] == [{}, *rates, *rates]
    records = [json.loads((run / row["model"] / "stage.json").read_text()) for row in rows[1:]]
    assert [{"retrain.lr": each["settings"]["train"]["lr"]} for each in records] == [*rates, *rates]
    uri = f"sqlite:///{tmp_path}/results/mlflow.db"
    every = {each.info.run_id: each for each in runs(uri, "tags.superseded = 'false'")}
    for row in rows[1:]:
        assert every[row["run_id"]].data.params["retrain.lr"] == str(row["settings"]["retrain.lr"])
    kinds = [each.data.tags["kind"] for each in every.values()]
    assert [kinds.count(kind) for kind in ("variant", "pretrain", "search", "retrain")] == [9, 1, 2, 8]


@pytest.mark.slow
def test_each_of_two_models_is_pruned_taught_and_timed_against_its_own_dense_network(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "sizes.py").write_text("WIDTH = 8")
    words = ["demo", *SMALL, "search.methods=magnitude", "sweep.model.name=[net.py:build,net.py:wide]"]
    run = tmp_path / "results/demo"
    unmanaged(*words, cwd=tmp_path)
    rows = {(row["method"], row["settings"]["model.name"]): row for row in summary_of(run)["rows"]}
    assert len(rows) == 4 and rows["dense", "net.py:wide"]["macs"] > 8 * rows["dense", "net.py:build"]["macs"]
    for name in ("net.py:build", "net.py:wide"):
        dense, pruned = rows["dense", name], rows["magnitude", name]
        assert 0.3 < pruned["macs"] / dense["macs"] <= 0.5 and dense["speedup"] == 1
        assert pruned["speedup"] == dense["latency_ms"] / pruned["latency_ms"]
        assert (
            json.loads((run / pruned["model"] / "stage.json").read_text())["inputs"]["dense"]
            == dense["model"]
        )
    with (run / "summary.csv").open(encoding="utf-8-sig") as sheet:
        assert next(csv.DictReader(sheet))["settings"] == "model.name=net.py:build"

    files = results_of(run)
    assert "redone" not in unmanaged(*words, cwd=tmp_path) and results_of(run) == files
    # Another `prepare`, for a budget, finds the record of the code under which the networks were trained.
    grown = unmanaged(*words, "sweep.search.budgets=[macs=50%,macs=70%]", cwd=tmp_path, until="pretrain")
    assert "dense" not in grown and results_of(run) == files
    (tmp_path / "sizes.py").write_text("WIDTH = 12")
    assert "sizes.py changed" in unmanaged(*words, cwd=tmp_path, until="prepare")


@pytest.mark.slow
def test_a_combination_that_prepare_refuses_is_named_before_any_training(tmp_path):
    words = ["demo", *SMALL, "model.name=convnet", "sweep.search.budgets=[macs=50%,macs=0.001%]"]
    printed = command("hyperprune", "run", *words, "--cores", 1, cwd=tmp_path, status=2)
    assert "error: sweep, with search.budgets=[macs=0.001%]: search.budgets[0]: " in printed
    assert not list(tmp_path.glob("results/demo/seed0/*"))
