"""Signals, many-band images and volumes, from an npz to the files that are shipped."""

import csv
import json
import runpy

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, r2_score

import hyperprune
from commands import quick, rows_of, unmanaged
from hyperprune.report.recommendation import Recommendation
from hyperprune.runtimes.onnx_file import session

NETS = """
from torch import nn

def convolving(axes, channels, num_classes):
    conv, norm, pool = (getattr(nn, f"{name}{axes}d") for name in ("Conv", "BatchNorm", "AdaptiveAvgPool"))
    stem = [conv(channels, 16, 5, 2, 2), norm(16), nn.ReLU(), conv(16, 32, 3, padding=1), norm(32), nn.ReLU()]
    return nn.Sequential(*stem, pool(1), nn.Flatten(), nn.Linear(32, num_classes))

def signals(num_classes): return convolving(1, 2, num_classes)
def plain(num_classes): return nn.Sequential(*(x for x in signals(num_classes) if not hasattr(x, 'eps')))
def bands(num_classes): return convolving(2, 13, num_classes)
def volumes(num_classes): return convolving(3, 1, num_classes)
def features(num_classes): return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, num_classes))
"""
SHORT = ["engine.device=cpu", "search.methods=magnitude", "search.recalibrate=2", "retrain.epochs=1"]
SIGNALS = ["data.source=signals.npz", "model.name=nets.py:signals", *SHORT]


def save(path, x, y):
    half = len(x) // 2
    np.savez(path, x_train=x[:half], y_train=y[:half], x_test=x[half:], y_test=y[half:])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Waves of three pitches in so much noise that some are mistaken, with values in the thousands."""
    home, random, y = tmp_path_factory.mktemp("arrays"), np.random.default_rng(0), np.arange(480) % 3
    waves = np.sin((0.4 + 0.5 * y[:, None, None]) * np.arange(48) + random.uniform(0, 7, (480, 2, 1)))
    save(home / "signals.npz", np.float32(1000 * random.normal(waves, 1.2) - 300), y)
    (home / "nets.py").write_text(NETS)
    return home


@pytest.fixture(scope="module")
def run(home):
    goal = ["search.budgets=size=8kB", "search.levers=[width,resolution,int8]"]
    printed = unmanaged(*SIGNALS, "pretrain.epochs=5", *goal, cwd=home)
    assert "gets them as they are, as float32 of N×2×48" in printed and "AdamW" not in printed
    return home / "results/run"


def received(folder, build, x):
    """What the user's network is given."""
    model, seen = hyperprune.load(folder, build), []
    model.net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.from_numpy(x))
    return seen[0].numpy()


def test_each_file_gives_its_score_on_the_raw_rows(home, run):
    data, rows = np.load(home / "signals.npz"), rows_of(run)
    assert 60 < rows["dense"]["score"] < 100 and rows["int8"]["precision"] == "int8"
    for row in rows.values():
        logits = session(run / row["onnx"]).run(None, {"input": data["x_test"]})[0]
        assert 100 * (logits.argmax(1) == data["y_test"]).mean() == pytest.approx(row["score"], abs=0.01)
    build = runpy.run_path(home / "nets.py")["signals"]
    np.testing.assert_array_equal(received(run / "best", build, data["x_test"]), data["x_test"])


def test_training_gives_the_model_the_arrays_own_rows(home):
    """Only the examples of `prepare`'s trials are made up, and those come in other numbers."""
    (home / "spy.py").write_text(
        f"{NETS}\nimport torch\ndef note(_, inputs):\n"
        "    if len(inputs[0]) == 27:\n"
        f"        with open({str(home / 'seen')!r}, 'ab') as file: file.write(inputs[0].numpy().tobytes())\n"
        "def build(num_classes):\n"
        "    net = signals(num_classes)\n    net.register_forward_pre_hook(note)\n    return net"
    )
    settings = ["name=spy", "model.name=spy.py:build", "pretrain.epochs=1", "pretrain.batch_size=27"]
    unmanaged(*SIGNALS, *settings, "latency.runtime=pytorch", "data.cache_mb=0", cwd=home, until="pretrain")
    seen = {row.tobytes() for row in np.fromfile(home / "seen", np.float32).reshape(-1, 2, 48)}
    assert len(seen) > 150 and seen <= {row.tobytes() for row in np.load(home / "signals.npz")["x_train"]}


@pytest.mark.slow
def test_a_network_without_norm_layers_learns_from_large_values(home):
    given = ["name=plain", "model.name=nets.py:plain", "pretrain.epochs=30", "latency.runtime=pytorch"]
    assert "with data.mean=[-" in unmanaged(*SIGNALS, *given, cwd=home, until="pretrain")
    build = runpy.run_path(home / "nets.py")["plain"]
    model = hyperprune.load(home / "results/plain/seed0/dense/pretrain", build)
    data = np.load(home / "signals.npz")
    assert (model(torch.from_numpy(data["x_test"])).argmax(1).numpy() == data["y_test"]).mean() > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_signals_may_have_tags_or_numbers(home, task):
    x = np.load(home / "signals.npz")["x_train"]
    save(home / f"{task}.npz", x, x.mean(2) if task == "regression" else x.mean(2) > -300)
    given = [f"name={task}", f"task={task}", f"data.source={task}.npz", "pretrain.epochs=8"]
    unmanaged(*SIGNALS, *given, cwd=home)
    data, row = np.load(home / f"{task}.npz"), rows_of(home / "results" / task)["magnitude"]
    outputs = session(home / "results" / task / row["onnx"]).run(None, {"input": data["x_test"]})[0]
    score = r2_score if task == "regression" else average_precision_score
    assert 100 * score(data["y_test"], outputs) == pytest.approx(row["score"], abs=0.05)


def test_predict_takes_npy_files(home, run):
    x, folder = np.load(home / "signals.npz")["x_test"], run / rows_of(run)["dense"]["model"]
    (home / "new").mkdir()
    for name, array in {"a": x[0], "b": x[1:9].astype(float), "c": x[0].T, "d": x[0] * np.nan}.items():
        np.save(home / "new" / name, array)
    lines = quick("predict", folder, "new", cwd=home, status=2).splitlines()
    with next(run.glob("seed0/dense/evaluate/predictions.csv")).open() as file:
        expected = list(csv.DictReader(file))[:9]
    answers = dict(line.split("\t")[:2] for line in lines if "\t" in line)
    assert list(answers) == ["new/a.npy", *(f"new/b.npy[{i}]" for i in range(8))]
    assert list(answers.values()) == [row["prediction"] for row in expected]
    assert expected[1]["example"].endswith("x_test[1]")
    errors = "\n".join(line for line in lines if line.startswith("error"))
    assert "c.npy: holds float32 of shape (48, 2)" in errors and "d.npy[0, 0]: is nan" in errors


def test_what_is_said_of_the_file_is_true(run):
    advice = Recommendation.of_run(run)
    assert "np.zeros((1, 2, 48), np.float32)  # arrays, in the training data's own units" in advice.python
    assert json.loads((run / "best/model.json").read_text())["format"] == 4


def test_a_trained_model_is_pruned_without_labels(home, run):
    np.savez(home / "bare.npz", x_train=np.load(home / "signals.npz")["x_test"])
    given = ["data.source=bare.npz", f"model.weights={run}/seed0/dense/pretrain", "data.labelled=false"]
    printed = unmanaged(*SIGNALS, *given, "name=bare", "latency.runtime=pytorch", cwd=home, until="search")
    assert "as float32 of N×2×48" in printed and "agreement with the dense network, on its 3" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "mean"),
    [
        ("bands", (13, 8, 8), np.uint16, [*range(1000, 14000, 1000)]),
        ("volumes", (1, 6, 8, 8), np.int16, [-200]),
        ("features", (6,), np.float64, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_other_shapes_are_normalised_inside_if_asked(home, name, shape, dtype, mean):
    x = np.random.default_rng(0).uniform(0, 30000, (80, *shape)).astype(dtype)
    save(home / f"{name}.npz", x, np.arange(80) % 2)
    given = [f"name={name}", f"data.source={name}.npz", f"model.name=nets.py:{name}", "pretrain.epochs=1"]
    unmanaged(*SHORT, *given, f"data.mean={mean}", "data.std=[8192]", cwd=home)
    run, x = home / "results" / name, x[40:].astype(np.float32)
    row, build = rows_of(run)["magnitude"], runpy.run_path(home / "nets.py")[name]
    expected = (x - np.float32(mean).reshape(-1, *[1] * (len(shape) - 1))) / 8192
    np.testing.assert_array_equal(received(run / row["model"], build, x), expected)
    logits = hyperprune.load(run / row["model"], build)(torch.from_numpy(x)).detach()
    np.testing.assert_allclose(session(run / row["onnx"]).run(None, {"input": x})[0], logits, atol=1e-4)


@pytest.mark.parametrize("setting", ["pretrain.task=simclr", "retrain.cutout=0.5"])
def test_what_needs_pictures_is_refused(home, setting):
    printed = unmanaged(*SIGNALS, "name=refused", setting, cwd=home, until="prepare", status=2)
    assert f"{setting.partition('=')[0]}: is for pictures" in printed
