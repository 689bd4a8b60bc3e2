import base64
import csv
import json
import os
import re
import subprocess
import sys

import pytest
from PIL import Image

from hyperprune.report.plots import draw_plots
from hyperprune.report.results import read_results
from hyperprune.stages.report import main
from hyperprune.tracking.connection import connect
from tracking.fixtures import browse, runs
from tracking.folders import finish_all, plan_run

ODD = ("=1+1", "_<script>alert(1)</script> $\\x^$ 剪")


@pytest.fixture
def no_store(dead_server):
    os.environ["MLFLOW_TRACKING_URI"] = f"postgresql://ada:s3cret@{dead_server}/db"


def test_the_stage_writes_summary_page_and_plots_and_mirrors_them(run, uri, capfd):
    plan = finish_all(run, plan_run(run, budgets=("macs=75%", "macs=50%"), tolerance=2))
    (log := run / plan.jobs["report"].log).parent.mkdir(exist_ok=True)
    assert main([str(run)]) == 0
    assert capfd.readouterr() == ("", "")
    assert re.fullmatch(r"ran on cpu; peak memory [\d,]+ MB\n", log.read_text())

    summary = json.loads((run / "summary.json").read_text())
    (mirrored,) = runs(uri, "params.budget = 'macs=50%'")
    assert (summary["format"], summary["tracking_uri"], len(summary["rows"])) == (1, uri, 3)
    assert summary["rows"][0].items() >= {"method": "dense", "budget": None}.items()
    assert summary["rows"][2] == {
        **{"metric": "top1", "score": 88, "val_score": 89},
        **{"network": "tiny", "method": "hypernet", "budget": "macs=50%", "seed": 0, "member": None},
        **{"top1": 88, "top5": 99, "val_top1": 89, "examples": 360, "macs": 1_000_000, "params": 25_000},
        **{"latency_ms": 1, "dense_latency_ms": 2, "speedup": 2, "model": "seed0/method0-macs50/retrain"},
        **{"precision": "fp32", "onnx": (file := "seed0/method0-macs50/retrain/model.onnx")},
        "size_bytes": len((run / file).read_bytes()),
        "run_id": mirrored.info.run_id,
    }
    assert summary["choice"].items() >= {"method": "hypernet", "budget": "macs=50%", "tolerance": 2}.items()
    with (run / "summary.csv").open() as file:
        assert list(csv.DictReader(file)) == [
            {name: "" if value is None else str(value) for name, value in row.items()}
            for row in summary["rows"]
        ]
    assert "hypernet macs=50% *" in (run / "report" / "table.txt").read_text()

    page, plots = (run / "report.html").read_text(), sorted((run / "report").glob("*.png"))
    assert len(plots) == 11
    assert all(base64.b64encode(plot.read_bytes()).decode() in page for plot in plots)
    assert 'hypernet macs=50% <span class="badge">recommended' in page
    links = [
        link for link in re.findall('(?:src|srcset|href)="([^"]*)', page) if not link.startswith("data:")
    ]
    assert links == ["best/model.onnx"] and summary["best"]["onnx"] == links[0]
    assert (run / links[0]).read_bytes() == (run / summary["rows"][2]["onnx"]).read_bytes()
    assert re.findall('<section id="(.*?)"', page)[:3] == ["recommendation", "latency", "results"]
    assert 'class="made"' in page and "hyperprune predict best" in page
    assert re.findall('<th scope="col">(.*?)<', page)[:3] == ["Variant", "Top-1 %", "Speed-up"]
    uploaded = connect(uri).list_artifacts(mirrored.info.run_id, "plots")
    assert sorted(file.path for file in uploaded) == [
        f"plots/{plot.name}" for plot in plots if "narrow" not in plot.name
    ]
    assert (run / plan.jobs["report"].stamp).exists()


def test_odd_text_stays_text_and_a_dead_store_is_only_a_warning(tmp_path, no_store):
    run = tmp_path / "<i>run"
    finish_all(run, plan_run(run, methods=ODD))
    code = (
        "import sys; from hyperprune.stages.report import main;"
        "print(main(sys.argv[1:]), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, run], capture_output=True, text=True)
    assert done.stdout == "0 False\n"
    assert done.stderr.startswith("warning: MLflow at postgresql://127.0.0.1:")
    assert len(done.stderr.splitlines()) == 2
    assert "s3cret" not in done.stderr
    assert not [path for path in run.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]

    rows = json.loads((run / "summary.json").read_text())["rows"]
    assert [(row["method"], row["run_id"]) for row in rows] == [(name, None) for name in ("dense", *ODD)]
    with (run / "summary.csv").open() as file:
        assert [row["method"] for row in csv.DictReader(file)] == ["dense", "'=1+1", ODD[1]]
    page = (run / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert "<h1>&lt;i&gt;run</h1>" in page
    assert 'class="caution"' in page and "Check it before you ship" in page and 'class="made"' not in page


def test_a_dense_network_that_was_only_evaluated_has_no_empty_sections(run, no_store):
    finish_all(run, plan_run(run, methods=(), epochs=0), val_top1=None)
    assert main([str(run)]) == 0
    assert re.findall('<section id="(.*)"', (run / "report.html").read_text()) == [
        "latency",
        "results",
        "settings",
    ]
    assert json.loads((run / "summary.json").read_text())["choice"] is None


def test_an_unfinished_run_is_an_error_without_a_traceback(run, capsys):
    plan_run(run)
    assert main([str(run)]) == 2
    message = f"error: {run}/seed0/dense/evaluate: is not finished. Run the workflow to its end first.\n"
    assert capsys.readouterr().err == message
    assert not (run / "summary.json").exists()


def test_the_width_plot_grows_with_the_variants(run, tmp_path):
    budgets = [f"macs={share}%" for share in range(30, 80, 10)]
    plan = finish_all(run, plan_run(run, methods="abcdefghij", budgets=budgets, epochs=0), groups=200)
    plots = draw_plots(read_results(run, plan), None, tmp_path)
    (widths,) = [plot.path for plot in plots if plot.section == "widths"]
    with Image.open(widths) as picture:
        assert picture.height > 50 * 30


@pytest.mark.slow
def test_chromium_shows_the_page_without_complaint(run, no_store, tmp_path):
    finish_all(run, plan_run(run, methods=ODD, seeds=(0, 1)))
    assert main([str(run)]) == 0
    shown = browse(
        (run / "report.html").as_uri(),
        tmp_path / "profile",
        f"--screenshot={tmp_path}/page.png",
        "--window-size=1200,1400",
    )
    assert "CONSOLE" not in shown.stderr
    assert shown.stdout.count("<img ") == 10
    assert "<script" not in shown.stdout
    with Image.open(tmp_path / "page.png") as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(2**24)}
    assert (0xE0, 0x7B, 0x00) in colours  # the second method's, which only a plot has
