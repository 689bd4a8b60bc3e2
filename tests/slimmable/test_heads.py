"""A trained probe's checkpoint is scored with its own head, as a plain implementation scores it."""

import json

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

import hyperprune
from commands import unmanaged
from hyperprune.data import Data

WIDTHS = (1, 0.75, 0.25)
NET = """
from collections import OrderedDict
from torch import nn

def build(num_classes):
    layers = dict(conv1=nn.Conv2d(3, 16, 3, bias=False), bn1=nn.BatchNorm2d(16), relu1=nn.ReLU())
    layers |= dict(conv2=nn.Conv2d(16, 64, 6, bias=False), bn2=nn.BatchNorm2d(64), relu2=nn.ReLU())
    return nn.Sequential(OrderedDict(layers, flat=nn.Flatten(), fc=nn.Linear(64, num_classes)))
"""
RUN = [
    "data={source: digits, limit: 300, mean: [0], std: [1]}",
    "model.name=net.py:build",
    "search.methods=[]",
]
RUN += ["pretrain.epochs=0", "retrain.epochs=0", "model.weights=probe.pth.tar", "latency.runtime=pytorch"]
SLIM = f"slimmable.widths={list(WIDTHS)}"


def features(state, index, images):
    x = images.expand(-1, 3, -1, -1)
    for layer in "12":
        norm = [
            state[f"bn{layer}.bn.{index}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        ]
        x = F.batch_norm(
            F.conv2d(x, state[f"conv{layer}.weight"][: len(norm[0]), : x.shape[1]]), *norm
        ).relu()
    return x.flatten(1)


def logits(state, index, images):
    x, head = features(state, index, images), f"fc.linears.{index}" if "fc.weight" not in state else "fc"
    return F.linear(x, state[f"{head}.weight"][:, : x.shape[1]], state[f"{head}.bias"])


@pytest.fixture(scope="module")
def probed():
    """A random backbone with a trained head for each width, under SlimCLR's names."""
    torch.manual_seed(0)
    state, digits = (
        {"conv1.weight": torch.randn(16, 3, 3, 3) / 5, "conv2.weight": torch.randn(64, 16, 6, 6) / 9},
        load_digits(),
    )
    for index, width in enumerate(WIDTHS):
        for name, size in (("bn1", 16), ("bn2", 64)):
            for key, tensor in nn.BatchNorm2d(int(size * width)).state_dict().items():
                state[f"{name}.bn.{index}.{key}"] = tensor + torch.rand(tensor.shape).to(tensor) / 4
        x = features(state, index, torch.tensor(digits.images[:400]).float()[:, None] / 16)
        fitted = LogisticRegression(tol=0.01).fit(x, digits.target[:400])
        state[f"fc.linears.{index}.weight"] = torch.tensor(fitted.coef_).float()
        state[f"fc.linears.{index}.bias"] = torch.tensor(fitted.intercept_).float()
    return state


def run(folder, state, *settings, until="retrain", status=0):
    (folder / "net.py").write_text(NET)
    torch.save(
        {"epoch": 9, "state_dict": {f"module.{k}": v for k, v in state.items()}}, folder / "probe.pth.tar"
    )
    return unmanaged(*RUN, *settings, cwd=folder, until=until, status=status)


def opened(folder, path):
    exec(NET, scope := {})
    return hyperprune.load(folder / "results/run/seed0" / path, build=scope["build"])


def examples(folder):
    return next(Data(folder / "results/run/prepare/data").batches("test", 1000))[:2]


def test_each_width_scores_what_its_own_head_does(tmp_path, probed):
    run(tmp_path, probed, SLIM, "retrain.mode=probe", "pretrain.task=mocov2", until="evaluate")
    images, labels = examples(tmp_path)
    rows = json.loads((tmp_path / "results/run/seed0/slimmable/evaluate/metrics.json").read_text())["rows"]
    for index, (width, row) in enumerate(zip(WIDTHS, rows[1:], strict=True)):
        expected = logits(probed, index, images)
        found = opened(tmp_path, f"slimmable/retrain/width{width}")(images)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        assert 50 < row["top1"] == pytest.approx(100 * (expected.argmax(1) == labels).double().mean().item())


@pytest.mark.slow
def test_the_heads_of_all_widths_are_matched_to_the_classes_by_name(tmp_path, probed):
    reversed_heads = {
        key: tensor.flip(0) if key.startswith("fc") else tensor for key, tensor in probed.items()
    }
    run(tmp_path, reversed_heads, SLIM, "model.classes=[9,8,7,6,5,4,3,2,1,0]", until="export")
    images, _ = examples(tmp_path)
    found = opened(tmp_path, "slimmable/export/width0.25")(images)
    torch.testing.assert_close(found, logits(probed, 2, images), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_heads_for_other_classes_give_way_to_a_solved_one_for_each_width(tmp_path, probed):
    run(tmp_path, {k: t[:7] if k.startswith("fc") else t for k, t in probed.items()}, SLIM, until="export")
    images, labels = examples(tmp_path)
    found = opened(tmp_path, "slimmable/export/width0.25")(images)
    assert (found.argmax(1) == labels).double().mean() > 0.5


@pytest.mark.slow
def test_one_matrix_serves_all_widths_by_its_first_columns(tmp_path, probed):
    state = {
        key.replace("linears.0.", ""): t for key, t in probed.items() if "linears" not in key or ".0." in key
    }
    run(tmp_path, state, SLIM)
    images, _ = examples(tmp_path)
    for index, width in enumerate(WIDTHS):
        found = opened(tmp_path, f"slimmable/retrain/width{width}")(images)
        torch.testing.assert_close(found, logits(state, index, images), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("saved_by", ["moco", "slimclr"])
def test_without_widths_the_full_network_keeps_its_head(tmp_path, probed, saved_by):
    plain = {
        k.replace("linears.0.", "").replace("bn.0.", ""): t
        for k, t in probed.items()
        if k.count(".") < 2 or ".0." in k
    }
    run(tmp_path, plain if saved_by == "moco" else probed, until="pretrain")
    images, _ = examples(tmp_path)
    found = opened(tmp_path, "dense/pretrain")(images)
    torch.testing.assert_close(found, logits(probed, 0, images), atol=1e-4, rtol=1e-4)
