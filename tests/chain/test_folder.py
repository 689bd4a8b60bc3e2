"""Nothing of the user's is lost, and a result that counts as done is the result of its inputs."""

import hashlib
import json
import shutil
import subprocess

import numpy as np
import pytest
import torch

import hyperprune
from commands import ROOT, command, one_job, quick, unmanaged

NET = """
import json
from torch import nn
from layers import activation

def build(num_classes):
    width = json.load(open("net.json"))["width"]
    head = nn.Linear(4 * width, num_classes)
    return nn.Sequential(nn.Conv2d(1, width, 3), activation(), nn.Flatten(), head)
"""
LAYERS = "from torch import nn\nactivation = nn.ReLU\n"
DATA = """
import glob
from pathlib import Path
import numpy as np
from safetensors.numpy import load_file

NAME = "labels"

def load():
    images = np.concatenate([np.load(name) for name in sorted(glob.glob("parts/*.npy"))])
    pairs = list(zip(images, load_file(f"{NAME}.safetensors")["y"].tolist()))  # read by compiled code
    if Path("fewer").exists():
        pairs = pairs[:100]
    with open("calls.log", "a") as log:
        log.write("called")
    return {"train": pairs[20:], "test": pairs[:20]}
"""
OWN = ["model.name=net.py:build", "data.source=data.py:load", "pretrain.epochs=2", "search.methods=[]"]


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "project"
    (home / "parts").mkdir(parents=True)
    for name, text in {
        "net.py": NET,
        "layers.py": LAYERS,
        "data.py": DATA,
        "net.json": '{"width": 4}',
    }.items():
        (home / name).write_text(text)
    save_data(home)
    return home


def save_data(home, seed=0):
    from safetensors.numpy import save_file

    labels = np.arange(120) % 2
    noise = np.random.default_rng(seed).integers(0, 100, (120, 4, 4))
    np.save(home / "parts/0.npy", (noise + 150 * labels[:, None, None]).astype(np.uint8))
    save_file({"y": labels}, home / "labels.safetensors")


def train(home, *settings, until="pretrain", status=0):
    return unmanaged(*OWN, *settings, cwd=home, until=until, status=status)


def files_of(folder):
    return {
        path: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.rglob("*") if path.is_file()
    }


def weights(home):
    return (home / "results/run/seed0/dense/pretrain/model.safetensors").read_bytes()


@pytest.mark.parametrize("theirs", ["report/thesis.tex", "summary.csv", "notes.txt"])
def test_a_folder_that_we_did_not_make_is_refused_untouched(tmp_path, theirs):
    (tmp_path / "flowers" / theirs).parent.mkdir(parents=True)
    (tmp_path / "flowers" / theirs).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    assert "hyperprune did not make it" in quick("run", "output=.", "name=flowers", cwd=tmp_path, status=2)
    assert sorted(tmp_path.rglob("*")) == before


def test_the_users_own_folder_inside_a_run_is_not_replaced(home):
    train(home, until="prepare")
    (home / "results/run/report").mkdir()
    (home / "results/run/report/thesis.tex").write_text("mine")
    assert "report: is not a result of hyperprune's" in train(home, status=2)


def test_a_replaced_result_moves_whole_and_clean_spares_the_users_files(home):
    train(home)
    run, first = home / "results/run", weights(home)
    (run / "seed0/dense/pretrain/notes.txt").write_text("mine")
    assert "seed0/dense/pretrain: pretrain.lr changed" in train(home, "pretrain.lr=0.01")
    second = weights(home)
    train(home, "pretrain.lr=0.02")
    old = sorted(run.glob("superseded/*/seed0/dense/pretrain"))
    assert [(folder / "model.safetensors").read_bytes() for folder in old] == [first, second]
    model = hyperprune.load(old[0], same_net)
    assert model(torch.rand(3, 1, 4, 4)).shape == (3, 2)

    assert "notes.txt" in quick("clean", "results", cwd=home)
    assert list(files_of(run / "superseded")) == [old[0] / "notes.txt"]
    quick("clean", run, "--all")
    assert not (run / "superseded").exists() and weights(home) not in (first, second)
    assert "is no run folder" in quick("clean", home / "parts", status=2)


def same_net(num_classes):
    nn = torch.nn
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, num_classes))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("layers.py", lambda home: (home / "layers.py").write_text(LAYERS.replace("ReLU", "Tanh"))),
        ("net.json", lambda home: (home / "net.json").write_text('{"width": 5}')),
        ("parts", lambda home: save_data(home, seed=1)),
        ("labels.safetensors", lambda home: relabel(home)),
        ("fewer", lambda home: (home / "fewer").touch()),
    ],
)
def test_what_the_users_code_imports_and_reads_is_watched(home, name, edit):
    train(home)
    before = weights(home)
    edit(home)
    assert f"{name} changed" in train(home) and weights(home) != before
    assert "epoch" not in train(home)


def relabel(home):
    from safetensors.numpy import save_file

    save_file({"y": 1 - np.arange(120) % 2}, home / "labels.safetensors")


def test_a_copied_project_stays_done_and_other_files_do_not_count(home, tmp_path):
    train(home)
    assert not list(home.rglob("__pycache__"))
    copy = shutil.copytree(home, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(home)
    for name in ("unrelated.py", "calls.log"):
        (copy / name).write_text("x = 1")
    assert train(copy).strip() == ""
    (copy / "layers.py").write_text(LAYERS.replace("ReLU", "Tanh"))
    shutil.rmtree(copy / "results/run/prepare")  # and with it the record of the code
    assert "epoch" in train(copy)


def test_code_that_is_edited_during_a_run_does_not_reach_it(home):
    train(home, "name=calm")
    train(home, until="prepare")
    for name in ("net.py", "layers.py"):
        (home / name).write_text("1 / 0")
    one_job(home / "results/run", "seed0/dense/pretrain")
    assert weights(home) == (home / "results/calm/seed0/dense/pretrain/model.safetensors").read_bytes()
    (home / "net.py").write_text(NET)
    (home / "layers.py").write_text(LAYERS)
    assert train(home).strip() == ""


def test_a_job_stops_if_a_file_that_the_model_reads_has_changed_since_prepare(home):
    train(home, until="prepare")
    (home / "net.json").write_text('{"width": 5}')
    assert "net.json changed during the run" in one_job(
        home / "results/run", "seed0/dense/pretrain", status=1
    )
    assert not (home / "results/run/seed0/dense/pretrain").exists()


def test_the_data_and_the_model_each_get_their_own_neighbours(home):
    (home / "other").mkdir()
    (home / "other/layers.py").write_text("COUNT = 60")
    pairs = "[(numpy.full((4, 4), i, 'uint8'), i % 2) for i in range(layers.COUNT)]"
    (home / "other/data.py").write_text(f"import numpy, layers\ndef load():\n    return {pairs}")
    assert "epoch 2/2" in train(home, "data.source=other/data.py:load")


def test_weights_that_numpy_draws_under_a_fixed_seed_are_not_taken_for_trained(home):
    code = """
import numpy, torch
from torch import nn

def build(num_classes):
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, num_classes))
    draws = numpy.random.RandomState(0)
    for parameter in net.parameters():
        parameter.data = torch.tensor(draws.normal(size=parameter.shape), dtype=torch.float32)
    return net
"""
    (home / "net.py").write_text(code)
    assert "loads weights" not in train(home, until="prepare")


@pytest.mark.slow
def test_a_dry_run_changes_nothing_and_says_what_it_would_redo(home):
    train(home, until="evaluate")
    (home / "results/run/seed0/dense/pretrain/model.json").write_text("{}")
    before, names = files_of(home), sorted(home.rglob("*"))
    printed = command("hyperprune", "run", *OWN, "--", "-np", cwd=home)
    assert "seed0/dense/pretrain: model.json is missing, or is not as it was written" in printed
    assert "rule pretrain" in printed and "rule evaluate" in printed and "rule prepare" not in printed
    assert files_of(home) == before and sorted(home.rglob("*")) == names


@pytest.mark.slow
def test_best_follows_the_recommendation_and_the_one_that_it_replaces_is_kept(home):
    run, quickly = home / "results/run", [*OWN, "search.methods=uniform", "retrain.epochs=0"]

    def best_after(*settings):
        printed = unmanaged(*quickly, *settings, cwd=home)
        best = json.loads((run / "summary.json").read_text())["best"]
        assert (run / best["onnx"]).read_bytes() == (run / best["model"] / "model.onnx").read_bytes()
        return printed, (run / best["onnx"]).read_bytes()

    unmanaged(*quickly, cwd=home, until="evaluate")
    (run / "best").mkdir()
    (run / "best/own.engine").write_text("own")
    printed, first = best_after()
    (own,) = run.glob("superseded/*/best/own.engine")
    assert "best may be your own, and moves to superseded/" in printed
    own.unlink()
    assert {path.name for path in (run / "best").iterdir()} == {
        "model.json",
        "model.onnx",
        "model.safetensors",
    }
    (run / "best/model.onnx").write_text("mine")
    printed, again = best_after()
    assert "report: best/model.onnx is missing, or is not as it was written" in printed and again == first
    assert best_after("search.budgets=macs=75%")[1] != first
    assert [path.read_bytes() for path in sorted(run.glob("superseded/*/best/model.onnx"))] == [
        b"mine",
        first,
    ]
    quick("clean", run)
    assert [path.read_bytes() for path in files_of(run / "superseded")] == [b"mine"]
    unmanaged(*OWN, cwd=home)
    assert not (run / "best").exists()


def test_a_run_of_release_01_is_redone_with_the_reason_and_loses_no_file(tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/version1/runs.zip", tmp_path)
    run = tmp_path / "federated"
    before = {found for path, found in files_of(run).items() if ".state" not in path.parts}
    settings = ["model.name=convnet", "data.limit=64", "pretrain.epochs=1", "search.methods=[]"]
    printed = unmanaged("output=.", "name=federated", *settings, cwd=tmp_path, until="pretrain")
    assert not (run / "summary.json").exists()  # its dense row would be of another model than the folder's
    unmanaged("output=.", "name=federated", *settings, cwd=tmp_path)
    assert "seed0/dense/pretrain: hyperprune was upgraded: training never hands on" in printed
    assert before <= set(files_of(run).values())
    (summary,) = run.glob("superseded/*/summary.json")
    assert (summary.parent / json.loads(summary.read_text())["rows"][0]["model"] / "model.json").exists()

    with (run / "summary.csv").open("a") as sheet:
        sheet.write("my remark")
    unmanaged("output=.", "name=federated", *settings, "report.tolerance=2", cwd=tmp_path)
    quick("clean", run)
    kept = [path.read_text() for path in run.glob("superseded/*/summary.csv")]
    assert kept[-1].endswith("my remark") and not list(run.glob("superseded/**/model.json"))


@pytest.mark.slow
def test_a_read_only_run_shows_its_results_and_refuses_new_work(home):
    command("hyperprune", "run", *OWN, cwd=home)
    results = home / "results"
    if subprocess.run(["mount", "--bind", "-o", "ro", results, results], capture_output=True).returncode:
        pytest.skip("mounting is not permitted")
    try:
        assert "Report:" in command("hyperprune", "run", *OWN, cwd=home)
        assert "rule pretrain" in command("hyperprune", "run", *OWN, "seeds=1", "--", "-n", cwd=home)
        assert "cannot be written" in command("hyperprune", "run", *OWN, "seeds=1", cwd=home, status=2)
    finally:
        subprocess.run(["umount", results], check=True)
