"""Arrays as they are, on the GPU, where their bytes become floats."""

import json

import numpy as np
import pytest

from hyperprune.runtimes.onnx_file import session

NET = """
from torch import nn
def build(num_classes):
    stem = [nn.Conv{axes}d(5, 16, 3), nn.BatchNorm{axes}d(16), nn.ReLU(), nn.AdaptiveAvgPool{axes}d(1)]
    return nn.Sequential(*stem, nn.Flatten(), nn.Linear(16, num_classes))
"""
CONFIG = """
data: {{source: set.npz, {data}}}
model: {{name: "net.py:build"}}
pretrain: {{epochs: 2}}
search: {{steps: 4, recalibrate: 2}}
retrain: {{epochs: 2}}
engine: {{device: cuda}}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "data"),
    [((5, 32), np.float32, "cache_mb: 0"), ((5, 8, 8), np.uint16, "augment: [crop, flip]")],
    ids=["signals", "bands"],
)
def test_the_file_gives_the_score_on_the_raw_rows(ranks, tmp_path, shape, dtype, data):
    x, y = np.random.default_rng(0).uniform(0, 30000, (128, *shape)).astype(dtype), np.arange(128) % 2
    x[y == 1, 0] *= 2
    np.savez(tmp_path / "set.npz", x_train=x[:96], y_train=y[:96], x_test=x[96:], y_test=y[96:])
    (tmp_path / "net.py").write_text(NET.format(axes=len(shape) - 1))
    (tmp_path / "gpu.yaml").write_text(CONFIG.format(data=data))
    run, resumed = ranks.chain(tmp_path / "gpu.yaml", True)
    (row,) = json.loads((run / "seed0/hypernet-macs50/evaluate/metrics.json").read_text())["rows"]
    runtime = session(run / "seed0/hypernet-macs50/retrain/model.onnx")
    guesses = runtime.run(None, {"input": x[96:].astype(np.float32)})[0].argmax(1)
    assert row["score"] == pytest.approx(100 * (guesses == y[96:]).mean())
    assert "seed0/hypernet-macs50/retrain" in resumed
