"""Detectors on the GPU."""

import json

import pytest

from detection.boxed import FILE

CONFIG = """
task: detection
data: {{source: shapes, limit: 32}}
model: {model}
pretrain: {{epochs: 2}}
search: {{steps: 4, recalibrate: 2, levers: [width, resolution]}}
retrain: {{epochs: 2}}
engine: {{device: cuda}}
"""
MODELS = {
    "fcos": {"backbone": "timm:test_resnet"},
    "retinanet": {"name": f"{FILE}:retinanet"},
    "ssd": {"name": f"{FILE}:ssd"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_anchors_labels_and_the_teacher_are_on_the_device(ranks, tmp_path, name):
    (tmp_path / "gpu.yaml").write_text(CONFIG.format(model=json.dumps(MODELS[name])))
    run, resumed = ranks.chain(tmp_path / "gpu.yaml", True)
    (row,) = json.loads((run / "seed0/hypernet-macs50/evaluate/metrics.json").read_text())["rows"]
    assert row["metric"] == "map" and "seed0/hypernet-macs50/retrain" in resumed
