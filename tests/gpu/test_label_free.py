"""Runs that imitate their dense network, on the GPU."""

import json

import pytest
import torch

from hyperprune.models.zoo import build_network

CONFIG = """
task: {task}
data: {{source: digits, limit: 96, labelled: false}}
model: {{name: convnet, weights: dense.pt}}
search: {{steps: 4, recalibrate: 2}}
retrain: {{epochs: 2}}
engine: {{device: cuda}}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("task", "metric"), [("classification", "agreement"), ("imitation", "fidelity")])
def test_the_teacher_is_on_the_device(ranks, tmp_path, task, metric):
    torch.manual_seed(0)
    net = build_network("convnet", 10, {"channels": 1, "norm": "batch"})
    torch.save(net.state_dict(), tmp_path / "dense.pt")
    (tmp_path / "gpu.yaml").write_text(CONFIG.format(task=task))
    run, resumed = ranks.chain(tmp_path / "gpu.yaml", True)
    (row,) = json.loads((run / "seed0/dense/evaluate/metrics.json").read_text())["rows"]
    assert (row["metric"], round(row["score"])) == (
        metric,
        100,
    ) and "seed0/hypernet-macs50/retrain" in resumed
