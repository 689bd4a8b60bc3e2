"""Goals through the chain, checked from the shipped files alone."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

import hyperprune
from commands import one_job, quick, unmanaged

SETTINGS = [
    *("name=goals", "data.source=digits.npz", "model.name=convnet", "engine.device=cpu"),
    *("pretrain.epochs=3", "retrain.epochs=1", "search.methods=magnitude", "search.recalibrate=2"),
    *("search.budgets=[size=100kB,size=300kB]", "search.levers=[width,int8]"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home, digits = tmp_path_factory.mktemp("goals"), load_digits()
    images, labels = (digits.images * 255 / 16).astype(np.uint8), digits.target
    parts = {"train": slice(500), "val": slice(500, 600), "test": slice(600, 900)}
    arrays = {f"x_{name}": images[part] for name, part in parts.items()}
    np.savez(home / "digits.npz", **arrays, **{f"y_{name}": labels[part] for name, part in parts.items()})
    unmanaged(*SETTINGS, cwd=home)
    return home / "results/goals"


def rows_of(run):
    rows = json.loads((run / "summary.json").read_text())["rows"]
    return {row["budget"] or row["method"]: row for row in rows}


def logits_of(file, images):
    session = onnxruntime.InferenceSession(file)
    return np.concatenate([session.run(None, {"input": x[None, None] / np.float32(255)})[0] for x in images])


def test_each_row_has_the_score_and_size_of_its_file(run):
    data, rows = np.load(run.parent.parent / "digits.npz"), rows_of(run)
    assert [row["precision"] for row in rows.values()] == ["fp32", "int8", "int8", "int8"]
    for row in rows.values():
        for split, key in (("test", "score"), ("val", "val_score")):
            right = logits_of(run / row["onnx"], data[f"x_{split}"]).argmax(1) == data[f"y_{split}"]
            assert row[key] == pytest.approx(100 * right.mean())
        assert row["size_bytes"] == len((run / row["onnx"]).read_bytes())
        assert row["speedup"] == pytest.approx(rows["dense"]["latency_ms"] / row["latency_ms"])
    assert rows["size=100kB"]["size_bytes"] <= 100_000 < rows["int8"]["size_bytes"]
    assert rows["size=100kB"]["levers"] == ["width", "int8"]


def test_the_quantised_folder_opens_with_its_float_file(run):
    folder, images = (
        run / rows_of(run)["size=100kB"]["model"],
        np.load(run.parent.parent / "digits.npz")["x_test"],
    )
    with torch.no_grad():
        expected = hyperprune.load(folder)(torch.from_numpy(images[:, None]) / 255)
    np.testing.assert_allclose(logits_of(folder / "model.onnx", images), expected, atol=1e-3)


def test_what_int8_alone_meets_is_not_retrained(run):
    rows = rows_of(run)
    assert rows["size=300kB"]["levers"] == ["int8"]
    dense, shipped = (hyperprune.load(run / rows[name]["model"]) for name in ("dense", "size=300kB"))
    torch.testing.assert_close(shipped.state_dict(), dense.state_dict(), rtol=0, atol=0)


def test_a_file_over_its_size_goal_is_not_published(run, tmp_path):
    copy, folder = shutil.copytree(run, tmp_path / "copy"), "seed0/magnitude-size100kB"
    shutil.rmtree(copy / folder / "quantise")
    shutil.copy(copy / "seed0/dense/pretrain/model.onnx", copy / folder / "retrain")
    assert "over size=100kB" in one_job(copy, f"{folder}/quantise", status=1)
    assert not (copy / folder / "quantise").exists()


def test_predict_runs_the_file_to_ship_unless_another_is_named(run, tmp_path):
    image, folder = np.load(run.parent.parent / "digits.npz")["x_test"][:1], run / "seed0/int8/quantise"
    Image.fromarray(image[0]).save(tmp_path / "a.png")
    for target, file in ((folder, "model.int8.onnx"), (folder / "model.onnx", "model.onnx")):
        printed, logits = quick("predict", target, tmp_path / "a.png"), logits_of(folder / file, image)[0]
        assert f"{logits.argmax()}\t{torch.tensor(logits).softmax(0).max():.3f}" in printed
        assert ("model.int8.onnx" in printed) == (target == folder)
