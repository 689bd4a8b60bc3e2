"""The figures and the recommendation, through the chain."""

import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import confusion_matrix, recall_score

import hyperprune
from commands import unmanaged
from hyperprune.plan.jobs import Plan
from hyperprune.report.choice import choose
from hyperprune.report.results import read_results
from hyperprune.report.table import as_text
from hyperprune.tracking.connection import connect
from hyperprune.tracking.settings import used_settings

MODEL = """
from torch import nn

def build(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, num_classes))

class Overflows(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (x.flatten(1).sum(1, keepdim=True) / 4).exp().clamp_min(1e20) / 1e20

def overflows(num_classes):
    return Overflows(*build(num_classes))
"""
COMMON = ("data.source=data.npz", "data.mean=[0.25]", "data.std=[0.1]", "data.augment=[]", "retrain.epochs=0")
PRUNED = ("search.methods=magnitude", "search.budgets=[macs=80%,macs=50%]", "report.tolerance=100")


def pictures(labels, signal, seed):
    """Noise, in which a class makes its own row brighter."""
    images = np.random.default_rng(seed).integers(0, 128, (len(labels), 8, 8), dtype=np.uint8)
    images[np.arange(len(labels)), labels] += signal
    return images, labels


def write(folder, **splits):
    (folder / "net.py").write_text(MODEL)
    arrays = {
        f"{axis}_{name}": each for name, pair in splits.items() for axis, each in zip("xy", pair, strict=True)
    }
    np.savez(folder / "data.npz", **arrays)


def network(classes):
    exec(MODEL, names := {})
    return names["build"](classes)


def results_in(run):
    return read_results(run, Plan.load(run))


@pytest.fixture(scope="module")
def defects(tmp_path_factory):
    """A run on one common class and two rare ones, of which the test split lacks one."""
    folder = tmp_path_factory.mktemp("defects")
    sizes = {"train": (300, 25, 25), "val": (60, 5, 5), "test": (100, 7, 0)}
    splits = {name: pictures(np.repeat(range(3), each), 45, each[0]) for name, each in sizes.items()}
    write(folder, **splits)
    unmanaged(*COMMON, *PRUNED, "name=run", "model.name=net.py:build", "pretrain.epochs=8", cwd=folder)
    run = folder / "results/run"
    return run, json.loads((run / "summary.json").read_text()), splits["test"]


def test_every_place_gives_the_same_latency_and_speed_up(defects):
    run, summary, _ = defects
    rows, store = summary["rows"], connect(summary["tracking_uri"])
    lines = (run / "report/table.txt").read_text().splitlines()[2:5]
    with (run / "summary.csv").open() as file:
        sheet = list(csv.DictReader(file))
    for row, line, cells in zip(rows, lines, sheet, strict=True):
        assert row["dense_latency_ms"] == rows[0]["latency_ms"]
        assert row["speedup"] == rows[0]["latency_ms"] / row["latency_ms"]
        mirrored = store.get_run(row["run_id"]).data.metrics
        for name in ("latency_ms", "speedup", "mean_class_top1"):
            assert row[name] == float(cells[name]) == mirrored[name]
        latency, speedup = line.split()[-2:]
        assert (float(latency), speedup) == (
            pytest.approx(row["latency_ms"], rel=0.01),
            f"{row['speedup']:.2f}x",
        )


def test_rare_classes_count_and_untested_ones_are_named(defects):
    run, summary, (images, labels) = defects
    for row in summary["rows"]:
        guesses = hyperprune.load(run / row["model"], network)(torch.tensor(images[:, None] / 255).float())
        expected = recall_score(labels, guesses.argmax(1), labels=[0, 1], average="macro")
        assert row["mean_class_top1"] == pytest.approx(100 * expected)
        mirrored = connect(summary["tracking_uri"]).get_run(row["run_id"]).data.metrics
        assert row["metric"] == "mean_class" and row["score"] == row["mean_class_top1"] == mirrored["score"]
        assert row["val_score"] == row["val_mean_class_top1"]
    assert (summary["choice"]["metric"], summary["untested_classes"]) == ("mean_class_top1", ["2"])
    for name in ("report/table.txt", "report.html"):
        assert "The test split has no example of class 2," in (run / name).read_text()


def test_each_test_picture_has_its_prediction_and_the_matrix_counts_them(defects):
    run, summary, (images, labels) = defects
    for row, entry in zip(summary["rows"], results_in(run).entries, strict=True):
        model = hyperprune.load(run / row["model"], network)
        guesses = model(torch.tensor(images[:, None] / 255).float()).argmax(1).tolist()
        with (run / row["model"]).with_name("evaluate").joinpath("predictions.csv").open() as file:
            assert list(csv.reader(file))[1:] == [
                [f"data.npz: x_test[{i}]", str(labels[i]), str(guess)] for i, guess in enumerate(guesses)
            ]
        counts = [[entry.confusions[0][a, b] for b in range(3)] for a in range(3)]
        assert counts == confusion_matrix(labels, guesses, labels=range(3)).tolist()


def test_the_parts_of_a_latency_add_up_to_it(defects):
    run, *_ = defects
    for entry in results_in(run).entries:
        profile = entry.profiles[0]
        assert list(profile["layers"]) == ["(input)", "1", "3"]
        for by in ("layers", "operators"):
            assert sum(profile[by].values()) == pytest.approx(entry.mean("latency_ms"))
    assert "By kind of operator" in (run / "report.html").read_text()


def test_the_settings_are_those_that_were_read_with_the_values_used(defects):
    run, *_ = defects
    plan = Plan.load(run)
    dense, pruned = (used_settings(run, plan, variant) for variant in plan.variants[:2])
    expected = {"pretrain.batch_size": 32, "pretrain.optimizer": "sgd", "pretrain.lr": 0.1 * 32 / 128}
    expected |= {"data.source": "data.npz", "data.image_size": 8, "data.channels": 1, "data.augment": []}
    assert dense.items() >= expected.items() and pruned.items() >= dense.items()
    assert dense["engine.precision"] in ("fp32", "bf16", "fp16") and None not in pruned.values()
    assert {key.partition(".")[0] for key in dense} == {
        "data",
        "model",
        "pretrain",
        "engine",
        "launch",
        "latency",
    }
    assert [key for key in pruned if key.startswith("retrain")] == ["retrain.epochs"]
    assert not {"search.steps", "pretrain.milestones", "data.validation", "model.norm"} & pruned.keys()
    assert "null" not in (run / "report.html").read_text().partition('id="settings"')[2]


def test_the_page_holds_no_absolute_path(defects):
    run, *_ = defects
    page = (run / "report.html").read_text()
    assert "net.py:build on data.npz" in page
    assert run.parents[1].name not in page


def test_a_network_that_finds_no_defect_is_said_to_guess(tmp_path):
    labels = np.repeat([0, 1], (194, 6))
    write(
        tmp_path, **{split: pictures(labels, 0, seed) for seed, split in enumerate(("train", "val", "test"))}
    )
    settings = ("name=run", "model.name=net.py:build", "pretrain.epochs=3", "pretrain.keep=last")
    unmanaged(*COMMON, *PRUNED, *settings, "data.balance=false", cwd=tmp_path, until="evaluate")
    results = results_in(tmp_path / "results/run")
    assert [(row["top1"], row["mean_class_top1"]) for _, row in results.rows] == [(97, 50)] * 3
    assert not choose(results, 100).qualifies
    assert "No better than always guessing" in as_text(results, None)


@pytest.mark.slow
def test_weights_that_saw_the_validation_split_are_not_vouched_for(tmp_path):
    (images, labels), test = (pictures(np.arange(400) % 2, 12, seed) for seed in (0, 1))
    write(tmp_path, train=(images, labels), test=test)
    torch.manual_seed(0)
    net, inputs = network(2), torch.tensor(images / 255 - 0.25).float() / 0.1
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(60):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(net(inputs), torch.tensor(labels)).backward()
        optimiser.step()
    save_file(net.state_dict(), tmp_path / "all.safetensors")

    def run(name, *settings):
        unmanaged(
            *COMMON, f"name={name}", "model.name=net.py:build", *settings, cwd=tmp_path, until="evaluate"
        )
        return results_in(tmp_path / "results" / name)

    given = (*PRUNED, "model.weights=all.safetensors", "pretrain.epochs=0")
    results = run("seen", *given)
    assert results.dense.mean("val_top1") == 100 > results.dense.mean("top1") + 20
    choice = choose(results, 100)
    assert not choice.qualifies and "unseen validation data" in choice.reason
    assert "unseen" not in choose(run("seen", *given, "report.unseen_validation=true"), 100).reason

    # The data's own validation split: one that they saw, and one that they did not.
    alone = ("search.methods=[]", *given[-2:])
    write(tmp_path, train=(images[:300], labels[:300]), val=(images[300:], labels[300:]), test=test)
    assert run("own", *alone).seen == ["val"]
    write(tmp_path, train=(images, labels), val=pictures(np.arange(100) % 2, 12, 2), test=test)
    assert not run("honest", *alone).seen
    easy = {
        split: pictures(np.arange(100) % 2, 120, seed) for seed, split in enumerate(("train", "val", "test"))
    }
    write(tmp_path, **easy)
    results = run("easy", *alone)
    assert results.dense.mean("val_top1") == 100 and not results.seen
    write(tmp_path, train=(images, labels), test=test)

    # Weights from a run of ours have learnt the training split by heart, but not the validation split.
    assert not run("first", "search.methods=[]", "pretrain.epochs=40", "pretrain.keep=last").seen
    earlier = "model.weights=results/first/seed0/dense/pretrain"
    assert not run("second", "search.methods=[]", earlier, "pretrain.epochs=0").seen


def test_outputs_that_overflow_on_a_test_picture_are_refused(tmp_path):
    train, test = (pictures(np.arange(60) % 2, 40, seed) for seed in (0, 1))
    test[0][0] = 255
    write(tmp_path, train=train, test=test)
    settings = ("name=run", "model.name=net.py:overflows", "pretrain.epochs=1", "search.methods=[]")
    printed = unmanaged(*COMMON, *settings, cwd=tmp_path, until="evaluate", status=1)
    assert "NaN or infinite for 1.67% of the test split" in printed
    assert not (tmp_path / "results/run/seed0/dense/evaluate").exists()
