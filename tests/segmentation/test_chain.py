"""From a folder to an ONNX file, whose mIoU is worked out again in NumPy."""

import json
import re
from contextlib import chdir

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from commands import ROOT, command, rows_of, unmanaged
from hyperprune.data import Data
from segmentation.segmenters import OWN, masked, miou

(CODE,) = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/segmentation.md").read_text(encoding="utf-8"), re.S
)
COMMON = ["name=streets", "task=segmentation", "data.source=streets", "search.recalibrate=2"]
TWO = ["launch.processes=2", "launch.threads=2", "--cores", 2]
DEEP = """
class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)

def deep(num_classes):
    net = build(num_classes)
    wider = nn.Conv2d(16, 32, 3, 1, 1), nn.BatchNorm2d(32), nn.ReLU()
    net.body.append(Block(*wider, nn.Conv2d(32, 16, 3, 1, 1)))
    return net
"""
SMALL = [
    "model.name=net.py:deep",
    "pretrain.epochs=12",
    "pretrain.lr=0.02",
    "retrain.epochs=4",
    "search.steps=6",
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "net.py").write_text(OWN + DEEP)
    for path in masked(tmp_path / "streets", count=24).glob("*/masks/*"):
        mask = np.array(Image.open(path))
        mask[:, :3] = 255
        Image.fromarray(mask).save(path)
    return tmp_path


def served_miou(folder, row):
    """By the manual's code."""
    with chdir(folder):
        exec(CODE.replace("/best", f"/{row['onnx'].rpartition('/')[0]}"), served := {})
    paths = sorted((folder / "streets/test/images").iterdir())
    masks = [np.array(Image.open(path.parent.with_name("masks") / path.name)) for path in paths]
    return miou(np.stack([served["segment"](path) for path in paths]), np.stack(masks))


def test_the_served_file_has_the_summarys_score(folder):
    unmanaged(
        *COMMON, *SMALL, "search.budgets=[macs=25%]", "search.levers=[width,depth,resolution]", cwd=folder
    )
    rows = rows_of(folder / "results/streets")
    assert rows["hypernet"]["macs"] <= rows["dense"]["macs"] / 4
    for row in rows.values():
        assert 60 < row["score"] == pytest.approx(served_miou(folder, row), abs=0.01)


@pytest.mark.slow
def test_two_processes_count_each_picture_once(folder):
    (folder / "streets/test/images/5.png").unlink(), (folder / "streets/test/masks/5.png").unlink()
    command("hyperprune", "run", *COMMON, *SMALL, *TWO, cwd=folder)
    for row in rows_of(folder / "results/streets").values():
        assert 60 < row["score"] == pytest.approx(served_miou(folder, row), abs=0.01) and row["examples"] == 5


@pytest.mark.slow
def test_a_goal_is_met_by_the_file_of_deeplab(folder):
    model = "model.name=torchvision:deeplabv3_mobilenet_v3_large"
    short = ["pretrain.epochs=2", "retrain.epochs=1", "search.methods=[magnitude]"]
    unmanaged(*COMMON, model, *short, "search.budgets=[size=3MB]", cwd=folder)
    row = rows_of(folder / "results/streets")["magnitude"]
    assert (folder / "results/streets" / row["onnx"]).stat().st_size <= 3_000_000
    assert row["score"] == pytest.approx(served_miou(folder, row), abs=0.3)


@pytest.mark.slow
def test_each_hospital_gets_a_network_of_its_own(folder):
    federated = {"clients": 3, "partition": "dirichlet", "retrain": "device"}
    federated["device_budgets"] = {"device1": "macs=30%"}
    (folder / "hospitals.yaml").write_text(json.dumps({"federated": federated}))
    short = ["data.source=shapes", "data.limit=96", "pretrain.epochs=8", "retrain.epochs=3"]
    command("hyperprune", "run", "hospitals.yaml", *COMMON, *SMALL, *short, *TWO, cwd=folder)
    run = folder / "results/streets"
    data, rows = Data(run / "prepare/data"), json.loads((run / "summary.json").read_text())["rows"]
    devices = [row for row in rows if row["method"] == "hypernet" and row["member"]]
    assert devices[1]["macs"] <= 0.3 * rows[0]["macs"] < devices[0]["macs"]
    for client, row in enumerate(devices):
        images, masks, _ = next(data.client(client).batches("test", 1000))
        logits = onnxruntime.InferenceSession(run / row["onnx"]).run(
            None, {"input": images.contiguous().numpy()}
        )
        assert "personalise" in row["onnx"]
        assert 60 < row["score"] == pytest.approx(miou(logits[0].argmax(1), masks.numpy()), abs=0.01)
