import csv
import json
import os
import re

import numpy as np
import pytest

from hyperprune.report import heatmaps
from hyperprune.report.choice import choose
from hyperprune.report.federated_table import as_text
from hyperprune.report.page import render
from hyperprune.report.remarks import remarks
from hyperprune.report.results import read_results
from hyperprune.report.summary import write_summary
from hyperprune.report.tradeoffs import against_cost
from hyperprune.stages.report import main
from tracking.federated_folders import NAMES, change_rows, federated_run
from tracking.folders import finish_all, plan_run


def shades(axes):
    return axes.collections[0].get_array()


def test_the_stage_adds_the_clients_to_summary_and_page(run, dead_server):
    os.environ["MLFLOW_TRACKING_URI"] = f"postgresql://{dead_server}/db"
    federated_run(run, own_budgets={1: 0.25})
    assert main([str(run)]) == 0

    rows = json.loads((run / "summary.json").read_text())["rows"]
    with (run / "summary.csv").open() as file:
        sheet = list(csv.DictReader(file))
    usual = ["network", "method", "budget", "seed", "member", "top1", "top5", "val_top1", "examples", "macs"]
    usual += ["params", "latency_ms", "model", "run_id", "dense_latency_ms", "speedup"]
    usual += ["metric", "score", "val_score", "precision", "size_bytes", "onnx"]
    added = ["client", "member_budget", "mean_client_top1", "worst_client_top1", "pooled_client_top1"]
    added += ["val_mean_client_top1", "bytes_sent", "communication_seconds"]
    assert all(list(row) == [*usual, *added] for row in rows + sheet)
    assert [row["client"] for row in rows] == [None, *NAMES] * 2
    assert [row["client"] for row in sheet[1:5]] == ["'=cmd()", *NAMES[1:]]
    assert rows[5].items() >= {"member": None, "top1": 88, "mean_client_top1": 91, "macs": 1.6e6}.items()
    own = {"member": "device1", "budget": "macs=50%", "member_budget": "macs=25%", "top1": 90, "macs": 5e5}
    own |= {"metric": "top1", "score": 90}
    assert rows[7].items() >= own.items()

    page = (run / "report.html").read_text()
    assert "<script" not in page
    assert '<th scope="row">&lt;script&gt;x' in page
    assert '90.00 <span class="aside">500K (macs=25%)' in page
    assert "<summary>Each client" in page
    assert page.partition('id="clients"')[2].partition("</section>")[0].count("<img ") == 3
    assert (run / "report" / "retrain-worst-client.png").exists()
    assert "Pooled" in (run / "report" / "table.txt").read_text()


def test_the_table_has_a_line_for_each_variant(run):
    plan = federated_run(run, budgets=("macs=50%", "macs=25%"), seeds=(0, 1), own_budgets={0: 0.25})
    lines = as_text(read_results(run, plan), None).splitlines()
    assert max(map(len, lines)) <= 120
    assert ["|".join(re.split(" {2,}", line)) for line in lines[3:7]] == [
        "dense|93.50 ± 0.71|90.50|94.00|2M|50K|2.00|90.50|2M|1.23 GB|12.5 s",
        "hypernet macs=50%|91.50 ± 0.71|88.50|92.00|500K-1M|12.5K-25K|0.500-1.00|88.50|1.6M|1.23 GB|12.5 s",
        "hypernet macs=25%|90.50 ± 0.71|87.50|91.00|500K|12.5K|0.500|87.50|1.6M|1.23 GB|12.5 s",
        "",
    ]


def test_a_member_that_is_no_client_keeps_its_own_line(run):
    plan = federated_run(run)
    member = {"member": "width0.5", "top1": 70.0, "macs": 400_000, "examples": 360, "model": "narrow"}
    change_rows(run, plan.variants[1], lambda rows: rows.append(member))
    results = read_results(run, plan)
    assert [len(entry.devices) for entry in results.entries] == [4, 4, 0]
    line = as_text(results, None).splitlines()[5].split()
    assert line[2:7] == ["width0.5", "-", "-", "-", "400K"]
    assert "70.00" in line


def test_the_choice_and_the_plot_follow_the_devices_not_the_shared_network(run):
    plan = federated_run(run, budgets=("macs=75%", "macs=50%", "macs=25%"), own_budgets={0: 0.1})
    misleading = {"macs": 1, "val_top1": 100.0, "top1": 100.0}
    change_rows(run, plan.variants[1], lambda rows: rows[0].update(misleading))
    change_rows(run, plan.variants[3], lambda rows: rows[0].update(val_top1=100.0, mean_client_top1=99.0))
    results = read_results(run, plan)
    choice = choose(results, 2)
    assert choice.entry.budget == "macs=50%"
    assert choice.reason.endswith("in mean client accuracy: 92.00% against 94.00%.")
    points = [line for line in against_cost(results, "macs", None).lines if line.get_marker() == "o"]
    found = sorted(point for line in points for point in line.get_xydata().tolist())
    assert found == [[425_000, 99], [800_000, 91], [1_175_000, 92]]


def test_the_heat_maps_hold_each_clients_figures_and_the_final_widths(run):
    results = read_results(run, federated_run(run, seeds=(0, 1), own_budgets={2: 0.25}))
    mixes = np.array([client.labels for client in results.clients])
    np.testing.assert_allclose(shades(heatmaps.label_mix(results)), mixes.T / 12)
    accuracy = [[90.5, 92.5, 94.5, 96.5], [88.5, 90.5, 92.5, 94.5]]
    assert shades(heatmaps.client_accuracy(results)).tolist() == accuracy
    widths = shades(heatmaps.device_widths(results, results.entries[1]))
    assert widths[:, 0].tolist() == [100 * 13 / 16, 50, 50, 25, 50]  # the search left 8 and 7 of 16


def test_a_client_without_test_examples_is_a_dash(run):
    plan = federated_run(run, methods=())
    change_rows(run, plan.variants[0], lambda rows: rows[1].update(top1=None, examples=0))
    results = read_results(run, plan)
    assert [text.get_text() for text in heatmaps.client_accuracy(results).texts][:2] == ["-", "92.0"]
    assert '<td>- <span class="aside">2M' in render(plan.config, results, None, [])


def test_many_clients_and_classes_stay_compact(run):
    plan = federated_run(run, names=[f"site {index}" for index in range(120)], classes=1000, groups=60)
    results = read_results(run, plan)
    for axes in (heatmaps.label_mix(results), heatmaps.device_widths(results, results.entries[1])):
        assert axes.figure.get_figheight() < 9
        assert len(axes.get_xticks()) <= 50
        assert len(axes.get_yticks()) <= 40
    assert len(as_text(results, None).splitlines()) < 10
    page = render(plan.config, results, None, [])
    assert "<details>\n<summary>Each client" in page
    assert "site 119" in page


@pytest.mark.parametrize("setting", [{}, {"federated": None}])
def test_a_pooled_page_says_nothing_of_clients(run, setting):
    plan = finish_all(run, plan_run(run))
    config = {name: value for name, value in plan.config.items() if name != "federated"} | setting
    page = render(config, read_results(run, plan), None, [])
    assert "federated" not in page
    assert "Clients" not in page


def test_a_goal_is_missed_only_by_a_device_that_this_machine_speaks_for(run):
    plan = federated_run(run)

    def change(rows):
        for row in rows[1:]:
            row.update(member_budget="speedup=2x", latency_ms=1.0)
        rows[2].update(latency_ms=1.6)
        rows[3].update(latency_ms=1.6, predicted_ms=9.0, predicted_speedup=2.1)

    change_rows(run, plan.variants[1], change)
    missed = [remark for remark in remarks(read_results(run, plan)) if "misses" in remark]
    assert missed == [f"hypernet macs=50% misses its goal: {NAMES[1]} measures 1.25x."]


def test_the_whole_split_and_predictions_stand_beside_what_was_measured(run):
    plan = federated_run(run)

    def change(rows):
        rows[0].update(mean_whole_top1=81.5)
        for gain, row in enumerate(rows[1:], 2):
            row.update(whole_top1=81.5, predicted_ms=12 / gain, predicted_speedup=gain, predicted_on="Pi")

    change_rows(run, plan.variants[1], change)
    results = read_results(run, plan)
    write_summary(run, results, None, {}, "")
    device = json.loads((run / "summary.json").read_text())["rows"][6]
    assert device.items() >= {"whole_top1": 81.5, "predicted_ms": 6, "latency_ms": 1}.items()
    lines = as_text(results, None).splitlines()
    cells = dict(zip(*(re.split(" {2,}", lines[i]) for i in (1, 4)), strict=True))
    assert (cells["Whole"], cells["Predicted"]) == ("81.50", "2.00-5.00x")
    assert max(map(len, lines)) <= 120
    assert "predicted 6.00 ms, 2.00x" in render(plan.config, results, None, [])
