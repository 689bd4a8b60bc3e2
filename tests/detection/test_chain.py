"""From a folder to an ONNX file, whose mAP is worked out again by pycocotools."""

import re
from contextlib import chdir

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import hyperprune
from commands import ROOT, command, rows_of, unmanaged
from detection import one_stage
from detection.boxed import boxed, trained

(CODE,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/detection.md").read_text(encoding="utf-8"), re.S)
COMMON = ["name=cells", "task=detection", "data.source=cells", "search.recalibrate=2", "search.steps=6"]
SMALL = ["model.name=nets.py:fcos", "pretrain.epochs=20", "pretrain.lr=0.006", "retrain.epochs=6"]
LOSS = """
def boxes_first(outputs, labels):
    parts = outputs.loss(labels)
    return parts["loss"] + parts["box_loss"]
"""


@pytest.fixture
def folder(tmp_path):
    return boxed(tmp_path / "cells").parent


def served(folder, row):
    """mAP and AP50, by the manual's code."""
    with chdir(folder):
        exec(CODE.replace("/best", f"/{row['onnx'].rpartition('/')[0]}"), code := {})
    truth = COCO(folder / "cells/test/_annotations.coco.json")
    found = [
        {
            "image_id": i,
            "category_id": truth.getCatIds([name])[0],
            "score": score,
            "bbox": [a, b, c - a, d - b],
        }
        for i, image in truth.imgs.items()
        for name, score, (a, b, c, d) in code["detect"](folder / "cells/test" / image["file_name"], 0)
    ]
    coco = COCOeval(truth, truth.loadRes(found), "bbox")
    coco.evaluate(), coco.accumulate(), coco.summarize()
    return pytest.approx(list(100 * coco.stats[:2]), abs=0.05)


def test_the_served_file_has_the_summarys_score(folder):
    short = ["pretrain.epochs=14", "pretrain.validate_every=7", "retrain.epochs=2"]
    unmanaged(*COMMON, *SMALL, *short, "search.methods=[magnitude]", cwd=folder)
    rows = rows_of(folder / "results/cells")
    assert rows["magnitude"]["macs"] <= rows["dense"]["macs"] / 2
    for row in rows.values():
        assert row["ap50"] > 50 and [row["score"], row["ap50"]] == served(folder, row)


@pytest.mark.slow
def test_two_processes_count_each_picture_once(folder):
    launch = ["launch.processes=2", "launch.threads=2", "--cores", 2]
    command("hyperprune", "run", *COMMON, *SMALL, *launch, cwd=folder)
    for row in rows_of(folder / "results/cells").values():
        assert row["examples"] == 11 and row["ap50"] > 50
        assert [row["score"], row["ap50"]] == served(folder, row)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "floor"), [("retinanet", 30), ("ssd", 50)])
def test_a_trained_file_is_pruned_and_then_teaches_another_kind(folder, name, floor):
    """The tiny RetinaNet has no norms, and torchvision trains it to an AP50 of only about 50."""
    torch.manual_seed(0)
    net = trained(getattr(one_stage, name)(4), [1, 2, 3], 600, lr=0.001)
    torch.save(net.state_dict(), folder / "weights.pt")
    given = [
        f"model.name=nets.py:{name}",
        "model.weights=weights.pt",
        "pretrain.epochs=0",
        "retrain.epochs=6",
    ]
    unmanaged(
        *COMMON, *given, "search.budgets=[macs=50%]", "search.levers=[width,resolution,int8]", cwd=folder
    )
    for row in (rows := rows_of(folder / "results/cells")).values():
        assert row["ap50"] > floor and [row["score"], row["ap50"]] == served(folder, row)
    pruned = folder / "results/cells" / rows["hypernet"]["model"]
    net = hyperprune.load(pruned, getattr(one_stage, name)).net
    assert type(net) is type(getattr(one_stage, name)(3))

    (folder / "mine.py").write_text(LOSS)
    taught = [
        f"retrain.distill.teacher={pruned}",
        "retrain.distill.alpha=1",
        "pretrain.loss=mine.py:boxes_first",
    ]
    unmanaged(*COMMON, *SMALL, *taught, "name=taught", "search.methods=[magnitude]", cwd=folder)
    assert rows_of(folder / "results/taught")["magnitude"]["ap50"] > floor
