"""The reports of segmenters and detectors: each class's score, lost classes, and the drawn predictions."""

import base64
import io
import json
import re
import shutil
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from commands import ROOT, command, unmanaged
from hyperprune.objectives.detection import BOX_MAP
from hyperprune.objectives.segmentation import MIOU
from hyperprune.plan.jobs import Plan
from hyperprune.report.choice import choose
from hyperprune.report.colours import as_hex, colour_of
from hyperprune.report.page import render
from hyperprune.report.recommendation import recommend
from hyperprune.report.results import read_results
from hyperprune.report.summary import write_summary
from hyperprune.report.table import as_text
from hyperprune.stages.accuracy import accuracy, standing
from hyperprune.store.samples import Sample, read_samples, save_samples
from tracking.fixtures import runs
from tracking.folders import CLASSES, finish, plan_run

METRICS = {"segmentation": MIOU, "detection": BOX_MAP}
NAME = '"><script>x</script>.png'


def _sample(task, k):
    """The truth is class 1, and the network answers `k`."""
    if task == "segmentation":
        parts = [np.full((6, 8), each, np.uint8) for each in (1, k)]
    else:
        parts = [np.array([[0.25, 0.5, 0.75, 1, each, last]]) for each, last in ((1, 0), (k, 0.75))]
    return Sample(NAME, Image.new("RGB", (8, 6)), *parts)


def _report(run, task, rare, count=500):
    """`rare` is the first class's validation score at each of two budgets. All others are 30."""
    plan, metric = plan_run(run, budgets=("macs=50%", "macs=25%"), tolerance=50), METRICS[task]
    plan.config["task"] = task
    for number, (variant, own) in enumerate(zip(plan.variants, (30, *rare), strict=True)):
        scores = {}
        for split, each in (("test", [30, 90 - number, 80]), ("val", [own, 90, 80])):
            scores[split] = dict.fromkeys((each.key for each in metric.beside), 95.0)
            scores[split] |= {
                metric.key: sum(each) / 3,
                "examples": 9,
                "constant_score": 0,
                "standard_error": 1,
            }
            scores[split] |= {f"class_score/{k}": value for k, value in enumerate(each)}
            scores[split] |= {f"class_examples/{k}": value for k, value in enumerate((count, 12345, 900))}
        row = accuracy(metric, scores, scores) | standing(metric, scores, CLASSES)
        for job in variant.jobs:
            finish(run, plan, variant, plan.jobs[job], **row)
        save_samples(run / variant.jobs[-1], [_sample(task, number)], np.array([[6, 8]]), CLASSES)
    results = read_results(run, plan)
    choice = choose(results, 50)
    return results, choice, render(plan.config, results, choice, [])


@pytest.mark.parametrize(("task", "word"), [("segmentation", "IoU"), ("detection", "AP")])
def test_a_class_that_is_lost_on_validation_is_named_and_decides(run, task, word):
    results, choice, page = _report(run, task, (14, 2))
    assert choice.entry.budget == "macs=50%" and choice.qualifies
    told = " ".join((as_text(results, choice) + recommend(results, choice).as_text()).split())
    assert "macs=25% has all but given up <b>cat</b> on validation" in told
    assert f"macs=50% loses half or more of the validation {word} of <b>cat</b> (30.0 to 14.0)" in told
    assert f"Hardest hit validation {word} of <b>cat</b>, from 30.0 to 14.0" in told
    assert f"{word} of each class" in page and page.count("<td class=lost>") == 2
    assert re.search(r"=1\+1</th>\s*<td>12,345</td>\s*<td>90.0</td>\s*<td>89.0 <[^>]*>−1.0", page)
    assert not re.search("top-1|commonest|confusion|test examples|<b>cat|<script", page, re.IGNORECASE)

    write_summary(run, results, choice, {}, "")
    row = json.loads((run / "summary.json").read_text())["rows"][2]
    assert row["class_scores"]["=1+1"] == 88 and row["val_class_scores"]["<b>cat</b>"] == 2
    headings = (run / "summary.csv").read_text().splitlines()[0].split(",")
    assert all(row[each.key] == 95 and each.key in headings for each in METRICS[task].beside)


def test_a_class_of_too_few_boxes_decides_nothing(run):
    assert _report(run, "detection", (30, 0), count=3)[1].entry.budget == "macs=25%"


def test_truth_dense_and_the_recommended_network_stand_side_by_side(run):
    page = _report(run / "masks", "segmentation", (30, 30))[2]
    masks = re.findall(r'<h3>([^<]*)</h3>\s*<img class="over"[^>]*base64,([^"]*)', page)
    shown = [(title, Image.open(io.BytesIO(base64.b64decode(png))).convert("RGBA")) for title, png in masks]
    expected = [("Truth", 1), ("dense", 0), ("hypernet macs=25%", 2)]
    assert [(title, each.getpixel((0, 0))[:3]) for title, each in shown] == [
        (title, colour_of(k)) for title, k in expected
    ]
    assert f'{as_hex(2)}"></span>dog' in page
    page = _report(run / "boxes", "detection", (30, 30))[2]
    boxes = re.findall(r'<rect x="25.0" y="50.0" width="50.0" height="50.0" stroke="(#\w+)"', page)
    assert boxes == [as_hex(k) for _, k in expected] and "<title>dog 0.75</title>" in page


def test_a_pruned_network_is_drawn_even_if_another_is_recommended(run):
    results, choice, _ = _report(run, "detection", (20, 30))
    choice.entry.method, choice.entry.budget = "int8", None
    page = render(Plan.load(run).config, results, choice, [])
    assert re.findall(r"<h3>([^<]*)</h3>\s*<svg", page) == ["Truth", "dense", "int8", "hypernet macs=50%"]


def test_colours_stay_apart():
    assert len({colour_of(k) for k in range(255)}) == 255
    assert min(np.abs(np.subtract(a, b)).sum() for a, b in combinations(map(colour_of, range(21)), 2)) > 60


@pytest.mark.parametrize("task", METRICS)
def test_the_stored_samples_of_format_1_open(task):
    (sample,), classes = read_samples(ROOT / "tests/formats/version1" / f"{task}-evaluation")
    assert classes == CLASSES and sample.picture.size == (8, 6)
    np.testing.assert_array_equal(sample.prediction, _sample(task, 2).prediction)


def _tiny(task, *more):
    model = ("model.backbone=timm:test_resnet", "pretrain.epochs=1", "search.methods=[]")
    return "name=demo", f"task={task}", "data.source=shapes", "data.limit=32", *model, *more


@pytest.mark.slow
def test_a_federated_run_passes_on_no_picture_or_mask(tmp_path):
    unmanaged(*_tiny("segmentation", "federated.clients=2", "federated.partition=iid"), cwd=tmp_path)
    page = (tmp_path / "results/demo/report.html").read_text(encoding="utf-8")
    assert "IoU of each class" in page and "<figure" not in page and "By class" not in page
    assert not [*tmp_path.rglob("samples*"), *tmp_path.rglob("*.jpg")]
    (variant,) = runs(f"sqlite:///{tmp_path}/results/mlflow.db", "tags.kind = 'variant'")
    assert {"miou", "pixel_accuracy"} <= variant.data.metrics.keys()


@pytest.mark.slow
def test_two_processes_keep_the_same_files_as_one(tmp_path):
    unmanaged(*_tiny("segmentation", "data.image_size=[72,96]"), cwd=tmp_path, until="evaluate")
    folder = tmp_path / "results/demo/seed0/dense/evaluate"

    def kept():
        return {
            path.name: path.read_bytes() for path in (folder / "predictions.csv", *folder.glob("samples/*"))
        }

    alone = kept()
    shutil.rmtree(folder)
    two = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "hyperprune.stages")
    command("torch.distributed.run", *two, "seed0/dense/evaluate", 2, "log", cwd=tmp_path / "results/demo")
    assert len(alone) == 20 and kept() == alone
