"""A trained model and pictures without labels: agreement, and imitation of any outputs."""

import csv
import json
import runpy

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits

import hyperprune
from commands import command, quick, rows_of, unmanaged
from hyperprune.config.data import Columns
from hyperprune.config.load import load_config
from hyperprune.datasets.table import list_table
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan

MODELS = """
from pathlib import Path

import torch
from torch import nn

def unit(a, b, stride=1):
    return nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())

def classifier(num_classes):
    return nn.Sequential(unit(1, 16), unit(16, 32, 2), nn.Flatten(), nn.Linear(32 * 16, num_classes))

def loading():
    net = classifier(10)
    net.load_state_dict(torch.load(Path(__file__).with_name("plain.pt")))
    return net

class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.near, self.far = nn.Sequential(unit(1, 16), unit(16, 24)), unit(24, 32, 2)
        self.heads = nn.ModuleList([nn.Conv2d(24, 3, 1), nn.Conv2d(32, 3, 1)])

    def forward(self, x):
        near = self.near(x)
        maps = [head(each) for head, each in zip(self.heads, (near, self.far(near)))]
        if self.training:
            return maps[::-1]
        scores = torch.cat([each.flatten(2) for each in maps], 2).sigmoid()
        scores[:, :2] = 2 * scores[:, :2] ** 2
        return {"scores": scores, "maps": maps}

class Selecting(Detector):
    def forward(self, x):
        return self.heads[0](self.near(x)).flatten(0, 1)
"""
DIGITS = load_digits()
PIXELS = (DIGITS.images[:400] * 15).astype(np.uint8)
IMAGES, LABELS = torch.tensor(PIXELS)[:, None] / 255, torch.tensor(DIGITS.target[:400])
QUICK = ["data.source=pictures", "search.steps=20", "retrain.epochs=3", "search.recalibrate=4"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "mine.py").write_text(MODELS)
    (home / "pictures").mkdir()
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(home / "pictures" / f"{index}.png")
    mine = runpy.run_path(home / "mine.py")
    torch.manual_seed(0)
    for name, inputs in (("plain", IMAGES), ("bytes", 255 * IMAGES)):
        net = mine["classifier"](10)
        optimiser = torch.optim.Adam(net.parameters(), 0.005)
        for _ in range(60):
            optimiser.zero_grad()
            F.cross_entropy(net(inputs[:200]), LABELS[:200]).backward()
            optimiser.step()
        torch.save(net.state_dict(), home / f"{name}.pt")
    detector = mine["Detector"]()
    for _ in range(40):
        detector(IMAGES[:64])
    torch.save(detector.state_dict(), home / "detector.pt")
    return home


def given(home, function, weights, *arguments):
    net = runpy.run_path(home / "mine.py")[function](*arguments)
    net.load_state_dict(torch.load(home / weights))
    return net.eval().requires_grad_(False)


def held_out(run, variant):
    """The rows of predictions.csv, and their pictures."""
    with (run / "seed0" / variant / "evaluate" / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    return rows, IMAGES[[int(row["picture"].removesuffix(".png")) for row in rows]]


def shipped(run, row, images):
    session = onnxruntime.InferenceSession(run / row["onnx"])
    outputs = session.run(None, {"input": images.numpy()})
    return {port.name: x for port, x in zip(session.get_outputs(), outputs, strict=True)}


def test_a_plain_folder_is_scored_by_agreement_with_the_given_network(home):
    words = ["name=agree", "model.name=mine.py:classifier", "model.weights=plain.pt", *QUICK]
    printed = unmanaged(*words, cwd=home)
    run, dense = home / "results/agree", given(home, "classifier", "plain.pt", 10)
    rows = rows_of(run)
    assert "pictures without labels" in printed and "its 10 classes" in printed
    assert {row["metric"] for row in rows.values()} == {"agreement"} and rows["dense"]["score"] == 100
    sheet, images = held_out(run, "hypernet-macs50")
    theirs = dense(images).numpy()
    np.testing.assert_allclose(shipped(run, rows["dense"], images)["logits"], theirs, atol=1e-3)
    ours = shipped(run, rows["hypernet"], images)["logits"].argmax(1)
    assert rows["hypernet"]["score"] == pytest.approx(100 * (ours == theirs.argmax(1)).mean())
    assert rows["hypernet"]["score"] > 80 and rows["hypernet"]["macs"] <= rows["dense"]["macs"] / 2
    assert [int(row["dense"]) for row in sheet] == theirs.argmax(1).tolist()
    assert [int(row["prediction"]) for row in sheet] == ours.tolist()
    assert "may have been trained on" not in printed and "top-1" not in printed.lower()
    assert quick("predict", run / "best", "pictures/0.png", cwd=home).split("\t")[1] == "0"


def fidelity(ours, theirs):
    errors = [((a - b) ** 2).sum() / (b**2).sum() for a, b in zip(ours, theirs, strict=True)]
    return 100 * (1 - np.mean(errors))


def check_imitation(home, run, variant):
    rows, (sheet, images) = rows_of(run), held_out(run, variant)
    returned = given(home, "Detector", "detector.pt")(images)
    theirs = [x.numpy() for x in (returned["scores"], *returned["maps"])]
    ours = shipped(run, rows["hypernet"], images)
    assert list(ours) == ["scores", "maps_0", "maps_1"] and rows["hypernet"]["metric"] == "fidelity"
    assert rows["dense"]["score"] == pytest.approx(100)
    assert 80 < rows["hypernet"]["score"] == pytest.approx(fidelity(ours.values(), theirs), abs=0.01)
    own = fidelity([x[3] for x in ours.values()], [x[3] for x in theirs])
    assert float(sheet[3]["fidelity"]) == pytest.approx(own, abs=0.01)
    return images, ours


def test_any_outputs_are_imitated_and_shipped_as_they_are(home):
    words = ["name=imitate", "task=imitation", "model.name=mine.py:Detector", "model.weights=detector.pt"]
    unmanaged(*words, *QUICK, cwd=home)
    run = home / "results/imitate"
    images, ours = check_imitation(home, run, "hypernet-macs50")
    loaded = hyperprune.load(run / "best", build=runpy.run_path(home / "mine.py")["Detector"])
    np.testing.assert_allclose(loaded(images)["maps"][1].detach(), ours["maps_1"], atol=1e-4)
    assert json.loads((run / "best/model.json").read_text())["format"] > 1
    quick("predict", run / "best", "pictures/7.png", "--output", "out", cwd=home)
    with np.load(home / "out/7.png.npz") as saved:
        np.testing.assert_allclose(saved["scores"], loaded(IMAGES[7:8])["scores"][0].detach(), atol=1e-4)


@pytest.mark.slow
def test_imitation_meets_a_goal_in_two_processes(home):
    words = ["name=two", "task=imitation", "model.name=mine.py:Detector", "model.weights=detector.pt", *QUICK]
    more = ["search.budgets=size=30kB", "launch.processes=2", "--cores", "2"]
    command("hyperprune", "run", *words, *more, cwd=home)
    (variant,) = (path.name for path in (home / "results/two/seed0").glob("hypernet*"))
    check_imitation(home, home / "results/two", variant)


def test_a_function_that_loads_its_weights_tells_the_classes(home):
    words = ["name=loading", "model.name=mine.py:loading", "search.methods=[]", *QUICK]
    assert "its 10 classes" in unmanaged(*words, cwd=home, until="prepare")


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("model.name=mine.py:classifier model.weights=bytes.pt", "Set data.mean=[0] data.std=[0.00392157]"),
        ("model.name=mine.py:Detector task=imitation", "loads no trained weights"),
        ("model.name=mine.py:Detector model.weights=detector.pt", "set task=imitation"),
        ("model.name=mine.py:Selecting model.weights=detector.pt task=imitation", "a row for each picture"),
    ],
)
def test_what_cannot_teach_is_refused_before_training(home, words, told):
    assert told in unmanaged("name=refused", *words.split(), *QUICK, cwd=home, status=2)


def planned(home, **values):
    data = {"source": str(home / "pictures")} | values.pop("data", {})
    model = {"weights": str(home / "plain.pt")} | values.pop("model", {})
    return make_plan(load_config([], [{"data": data, "model": model, **values}]))


def test_the_dense_network_is_not_trained_on_itself(home):
    assert planned(home).jobs["seed0/dense/pretrain"].settings.train.epochs == 0
    assert planned(home, data={"source": "digits"}).jobs["seed0/dense/pretrain"].settings.train.epochs == 10


@pytest.mark.parametrize(
    ("values", "told"),
    [
        ({"task": "imitation", "model": {"weights": None}}, "Set model.weights"),
        ({"task": "imitation", "federated": {"clients": 2}}, "a federated run"),
        ({"data": {"labelled": False}, "retrain": {"mode": "probe"}}, "retrain.mode=probe"),
        ({"retrain": {"label_smoothing": 0.1}}, "retrain.label_smoothing: needs labels"),
        ({"data": {"labelled": True}}, "no class folder"),
    ],
)
def test_what_needs_labels_is_refused_by_name(home, values, told):
    with pytest.raises(InputError, match=told):
        planned(home, **values)


def test_split_folders_are_kept_and_other_folders_ignored_on_request(home, tmp_path):
    for index, pixels in enumerate(PIXELS[:60]):
        folder = tmp_path / ("train/2024", "train/2025", "test")[index % 3]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    words = ["name=years", "model.name=mine.py:loading", f"data.source={tmp_path}", "search.methods=[]"]
    printed = unmanaged(*words, "data.labelled=false", cwd=home, until="prepare")
    counts = json.loads((home / "results/years/prepare/data/data.json").read_text())["counts"]
    assert (counts["train"] + counts["val"], counts["test"]) == (40, 20) and "2024/, 2025/ too" in printed


@pytest.mark.parametrize(
    ("text", "splits"),
    [
        ("path\n0.png\n1.png\n0.png\n", {"train": ["0.png", "1.png"]}),
        ("0.png\n1.png\n", {"train": ["0.png", "1.png"]}),
        ("path,label\n0.png,\n1.png,train\n2.png,test\n", {"train": ["0.png", "1.png", "2.png"]}),
        ("file,split\n0.png,train\n1.png,test\n", {"train": ["0.png"], "test": ["1.png"]}),
    ],
)
def test_a_table_needs_only_its_paths(tmp_path, text, splits):
    for index in range(3):
        (tmp_path / f"{index}.png").touch()
    (table := tmp_path / "list.csv").write_text(text)
    listed = list_table(table, columns=Columns(labelled=False)).splits
    assert {name: list(each.paths) for name, each in listed.items()} == {
        name: [str(tmp_path / file) for file in files] for name, files in splits.items()
    }
    table.write_text(text.replace("1.png", "7.png"))
    with pytest.raises(InputError, match=r"no file '7\.png'"):
        list_table(table, columns=Columns(labelled=False))
