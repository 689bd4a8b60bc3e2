import json

import numpy as np
import pytest

from commands import unmanaged
from hyperprune.tracking.sharing import without_paths
from hyperprune.tracking.store import artifacts_of, sqlite_path, sqlite_uri
from tracking.fixtures import models, runs

NET = """
from torch import nn

def build(num_classes):
    layers = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, num_classes))
"""


@pytest.mark.parametrize(
    ("value", "shared"),
    [
        ("/home/ada/my data/flowers/", "flowers"),
        ("/home/ada/net.py:build", "net.py:build"),
        ("/home/ada", "~"),
        ("hf:/home/ada/vit", "hf:vit"),
        ("sqlite:////home/ada/mlflow.db", "sqlite:mlflow.db"),
        ({"ensemble": ({"folder": "/a/b", "weight": 2},)}, {"ensemble": [{"folder": "b", "weight": 2}]}),
    ],
)
def test_a_path_is_cut_to_its_last_name(value, shared, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    assert without_paths(value) == shared


@pytest.mark.parametrize(
    "value", ["timm:org/resnet18", "https://host/a", "seed0/dense", "macs=50%", "", None]
)
def test_other_values_stay(value):
    assert without_paths(value) == value


def test_a_real_run_shares_no_path_and_shows_the_summarys_figures(tmp_path, uri):
    home = tmp_path / "ada-lovelace"
    (home / "results").mkdir(parents=True)
    uri = sqlite_uri(sqlite_path(uri).rename(home / "results/mlflow.db"))
    (home / "net.py").write_text(NET)
    labels = np.arange(120) % 2
    noise = np.random.default_rng(0).integers(0, 50, (120, 8, 8))
    x = (noise + 200 * labels[:, None, None]).astype("uint8")
    np.savez(home / "shades.npz", x_train=x[20:], y_train=labels[20:], x_test=x[:20], y_test=labels[:20])
    settings = ["name=demo", "model.name=net.py:build", "data.source=shades.npz"]
    settings += ["pretrain.epochs=3", "pretrain.batch_size=16", "retrain.epochs=1"]
    unmanaged(*settings, "search.methods=[magnitude]", "search.budgets=[macs=60%]", cwd=home)

    found = {run.info.run_id: run.data for run in runs(uri)}
    assert len(found) == 8
    assert home.name not in str([(data.params, data.tags) for data in found.values()])
    logged = models(uri)
    assert len(logged) == 2
    assert home.name not in str([(model.params, model.tags) for model in logged.values()])
    (best,) = [model for model in logged.values() if model.tags.get("recommended")]
    shipped = artifacts_of(home / "results", best.model_id) / "model.onnx"
    assert shipped.read_bytes() == (home / "results/demo/best/model.onnx").read_bytes()
    shared = [path for path in (home / "results/mlflow-artifacts").rglob("*") if path.is_file()]
    assert {"config.yaml", "MLmodel", "model.onnx", "structure.json"} <= {path.name for path in shared}
    assert not [path for path in shared if home.name.encode() in path.read_bytes()]
    for row in json.loads((home / "results/demo/summary.json").read_text())["rows"]:
        data = found[row.pop("run_id")]
        figures = {name: value for name, value in row.items() if type(value) in (int, float)}
        assert figures.items() <= (data.metrics | {"seed": 0}).items()
        assert (data.params["model.name"], data.params["data.source"]) == ("net.py:build", "shades.npz")
