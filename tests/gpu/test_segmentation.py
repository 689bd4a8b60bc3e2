"""Segmentation on the GPU, where masks move with their pictures and are counted."""

import json

import pytest

from hyperprune.data import Data
from hyperprune.runtimes.onnx_file import session
from segmentation.segmenters import OWN, masked, miou

CONFIG = """
task: segmentation
data: {source: set}
model: {name: "net.py:build"}
pretrain: {epochs: 4}
search: {steps: 4, recalibrate: 2}
retrain: {epochs: 2}
engine: {device: cuda}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", ["", "federated: {clients: 2, partition: iid, retrain: adaptive}"], ids=["pooled", "federated"]
)
def test_the_file_gives_the_score(ranks, tmp_path, more):
    masked(tmp_path / "set", count=16)
    (tmp_path / "net.py").write_text(OWN)
    (tmp_path / "gpu.yaml").write_text(CONFIG + more)
    run, resumed = ranks.chain(tmp_path / "gpu.yaml", True)
    row = json.loads((run / "seed0/hypernet-macs50/evaluate/metrics.json").read_text())["rows"][0]
    images, masks, _ = next(Data(run / "prepare/data").batches("test", 100))
    runtime = session(run / "seed0/hypernet-macs50/retrain/model.onnx")
    guesses = runtime.run(None, {"input": images.contiguous().numpy()})[0].argmax(1)
    assert row["score"] == pytest.approx(miou(guesses, masks.numpy()), abs=0.1)
    assert "seed0/hypernet-macs50/retrain" in resumed
