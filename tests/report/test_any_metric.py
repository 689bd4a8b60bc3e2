"""The report of rows that have no top-1, but an error in the labels' own units."""

import json
import os

import pytest

from hyperprune.report.results import read_results
from hyperprune.report.tradeoffs import against_cost
from hyperprune.stages.report import main
from hyperprune.tracking.sources import figures_of
from tracking.federated_folders import change_rows, federated_run, rows_in
from tracking.folders import finish_all, plan_run

ERROR = {"name": "rmse", "key": "rmse", "label": "RMSE", "higher_is_better": False, "percent": False}
BUDGETS = ("macs=75%", "macs=50%", "macs=25%")


def as_errors(rows):
    """Each point of accuracy that is lacking becomes an error of 0.001."""
    for row in rows:
        for name in [name for name in row if "top" in name]:
            accuracy = row.pop(name)
            row |= {} if name == "top5" else {name.replace("top1", "rmse"): (100 - accuracy) / 1000}
        row |= {"metrics": [ERROR], "metric": "rmse", "score": row["rmse"], "val_score": row["val_rmse"]}


@pytest.mark.parametrize("federated", [False, True])
def test_a_metric_where_lower_is_better_is_shown_and_chosen_by(run, dead_server, federated):
    os.environ["MLFLOW_TRACKING_URI"] = f"postgresql://{dead_server}/db"
    options = {"budgets": BUDGETS, "tolerance": 0.0025}
    plan = federated_run(run, **options) if federated else finish_all(run, plan_run(run, **options))
    for variant in plan.variants:
        change_rows(run, variant, as_errors)
    assert main([str(run)]) == 0

    summary = json.loads((run / "summary.json").read_text())
    assert (summary["choice"]["budget"], summary["choice"]["metric"]) == ("macs=50%", "rmse")
    assert (
        summary["rows"][0].items()
        >= {"metric": "rmse", "score": 0.01, "rmse": 0.01, "val_score": 0.009}.items()
    )
    table, page = (run / "report/table.txt").read_text(), (run / "report.html").read_text()
    assert "RMSE" in table and "0.01000" in table and "within 0.0025 of dense" in page
    assert "Down and to the left" in page and (run / "report/accuracy-macs.png").exists()
    assert not any(word in text.lower() for word in ("top-", "top1") for text in (table, str(summary)))
    assert "Top-" not in page and "top-1" not in page
    axes = against_cost(read_results(run, plan), "macs", None)
    assert axes.get_ylabel().endswith("est RMSE")
    assert list(axes.lines[0].get_ydata()) == [0.007 if federated else 0.01]
    assert ("device1/rmse" in figures_of(rows_in(run, plan.variants[0]))) == federated
