"""The ONNX file's opset, and weights that do not fit in it."""

import json

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import hyperprune
from commands import rows_of, unmanaged
from hyperprune.errors import HyperpruneError
from hyperprune.runtimes import onnx_file
from hyperprune.runtimes.quantisation import Quantisation, quantise
from hyperprune.store import onnx_data
from hyperprune.store.onnx_data import size_of, write_onnx

SMALL_FILES = """
from hyperprune.models.zoo import build_network
from hyperprune.store import onnx_data

def build(num_classes):
    onnx_data.LIMIT = 10_000
    return build_network("convnet", num_classes, {"channels": 1, "norm": "batch"})
"""
EXPORTERS = [onnx_file._by_tracing, onnx_file._by_export]


def network(width=64):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(32, width), nn.GELU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)
    )


def agrees(file, model, x):
    (found,) = onnxruntime.InferenceSession(file).run(None, {"input": x.numpy()})
    with torch.no_grad():
        return torch.allclose(torch.from_numpy(found), model(x), atol=1e-4)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_opset_is_the_manuals(exporter):
    model = onnx.load_from_string(exporter(network().eval(), torch.rand(2, 32)))
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 20)]


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_large_weights_lie_beside_the_graph(exporter, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_data, "LIMIT", 10_000)
    model, x = network().eval(), torch.rand(2, 32)
    exported = exporter(model, x)
    write_onnx(exported, tmp_path)
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes.keys() == {"model.onnx", "model.onnx.data"} and sizes["model.onnx"] < 10_000
    assert size_of(exported) == size_of(tmp_path / "model.onnx") == sum(sizes.values())
    with pytest.raises(HyperpruneError, match="over 2 GB"):
        quantise(exported, None, Quantisation())
    del exported
    assert agrees(tmp_path / "model.onnx", model, x)


def test_exporting_again_leaves_no_old_weights(tmp_path, monkeypatch):
    x = torch.rand(16, 32)
    monkeypatch.chdir(tmp_path)
    result = hyperprune.prune(network(), [(x, torch.arange(16) % 3)], budget="macs=50%", method="magnitude")
    with monkeypatch.context() as patch:
        patch.setattr(onnx_data, "LIMIT", 1_000)
        result.export(".")
        result.export(".")
    assert (tmp_path / "model.onnx.data").exists()
    result.export(tmp_path)
    assert not (tmp_path / "model.onnx.data").exists()
    assert agrees(tmp_path / "model.onnx", result.model.eval(), x)


@pytest.mark.slow
def test_a_chain_ships_both_files(tmp_path):
    settings = [
        "demo",
        "data.limit=64",
        "model.name=small_files.py:build",
        "pretrain.epochs=1",
        "retrain.epochs=1",
    ]
    settings += ["search.methods=[magnitude]", "search.budgets=[macs=50%]"]
    (tmp_path / "small_files.py").write_text(SMALL_FILES)
    unmanaged(*settings, cwd=tmp_path)
    run = tmp_path / "results/demo"
    row = rows_of(run)["magnitude"]
    folder = (run / row["onnx"]).parent
    assert row["size_bytes"] == sum(path.stat().st_size for path in folder.glob("model.onnx*"))
    assert row["size_bytes"] > 4 * row["params"] * 0.9 > (folder / "model.onnx").stat().st_size
    assert json.loads((folder.parent / "evaluate/profile.json").read_text())["layers"]
    assert (run / "best/model.onnx.data").exists()


@pytest.mark.slow
def test_a_network_of_over_two_gigabytes(tmp_path):
    model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(9))).eval()
    x = torch.rand(2, 8192)
    write_onnx(onnx_file.to_onnx(model, x), tmp_path)
    assert (tmp_path / "model.onnx.data").stat().st_size > 2**31
    assert agrees(tmp_path / "model.onnx", model, x)
