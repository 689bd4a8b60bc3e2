"""The user's parts in every family of runs, and with two processes."""

import json

import pytest
import torch
from safetensors.torch import load_file

from commands import in_two_processes, one_job, rows_of, unmanaged

pytestmark = pytest.mark.slow
MINE = """
import os
import torch

def called(name):
    with open(os.path.join(os.path.dirname(__file__), "..", "calls"), "a") as file:
        print(name, file=file)

class Noisy(torch.optim.SGD):
    def step(self):
        called("optimizer")
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data += 1e-3 * torch.randn_like(weight)
        super().step()

def loss(outputs, targets):
    called("loss")
    return torch.nn.functional.cross_entropy(outputs, targets)

def noise(images):
    called("augment")
    return images + 0.01 * torch.randn_like(images)

def l1(group, batches):
    assert len(batches[0][0]) in (8, 32)
    return group.weights.abs().mean(1)
"""
OWN = [
    "data.augment=[code/mine.py:noise,mixup,cutmix,vflip]",
    "latency.runtime=pytorch",
    "search.recalibrate=1",
]
OWN += [
    f"{section}.{value}"
    for section in ("pretrain", "retrain")
    for value in ("epochs=1", "loss=code/mine.py:loss")
]
OPTIMISERS = [
    "pretrain.optimizer=code/mine.py:Noisy",
    "retrain.optimizer=code/mine.py:Noisy",
    "retrain.ema=0.9",
]
SCORED = ["search.score_batches=1", "search.compensate=false", "search.budgets=[macs=50%]"]
FAMILIES = {
    "federated": ["demo_federated", "data.limit=200", "search.methods=[taylor]", *SCORED],
    "video": [
        "demo_video",
        "data.limit=32",
        "data.validation=0.02",
        "search.methods=[code/mine.py:l1]",
        "pretrain.ema=0.9",
        *SCORED,
        *OPTIMISERS,
    ],
    "slimmable": [
        "model.name=convnet",
        "data.limit=64",
        "slimmable.widths=[1,0.5]",
        "search.methods=[]",
        "pretrain.ema=0.9",
        *OPTIMISERS,
    ],
    "darts": [
        "demo_darts",
        "data.limit=128",
        "pretrain.batch_size=32",
        "search.start_epoch=0",
        "model.space.width=4",
        "search.supernet_width=2",
        "search.budgets=[macs=100%]",
        *OPTIMISERS,
    ],
}


@pytest.fixture
def home(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text(MINE)
    return tmp_path


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_with_them(home, family):
    words = [*FAMILIES[family], *OWN, "name=run"]
    unmanaged(*words, cwd=home, until="export")
    (home / "calls").unlink()
    assert "retrain" in unmanaged(*words, cwd=home, until="retrain")
    assert set((home / "calls").read_text().split()) == {"loss", "augment"} | (
        {"optimizer"} if family != "federated" else set()
    )


def test_two_processes_run_them_and_score_as_one_does(home, monkeypatch):
    words = [
        "model.name=convnet",
        "data.limit=64",
        *OWN,
        *OPTIMISERS,
        *SCORED,
        "pretrain.epochs=0",
        "engine.precision=fp32",
    ]
    words += ["search.methods=[taylor,code/mine.py:l1]"]
    unmanaged(*words, "name=one", cwd=home, until="search")
    unmanaged(*words, "name=two", "launch.processes=2", cwd=home, until="pretrain")
    monkeypatch.chdir(home / "results/two")

    def in_two(job):
        in_two_processes("-m", "hyperprune.stages", f"seed0/{job}", "2", str(home / "log"))

    in_two("taylor-macs50/search")
    in_two("mine_py_l1-macs50/search")
    one_job(home / "results/two", "seed0/taylor-macs50/export")
    in_two("taylor-macs50/retrain")
    assert (home / "results/two/seed0/taylor-macs50/retrain/model.safetensors").exists()
    for variant in ("taylor", "mine_py_l1"):
        files = (
            home / f"results/{name}/seed0/{variant}-macs50/search/scores.safetensors"
            for name in ("one", "two")
        )
        torch.testing.assert_close(*map(load_file, files), rtol=1e-3, atol=1e-7)


def test_a_given_structure_is_shipped_with_its_levers(home):
    content = {"kept": {}, "input_size": [6, 6], "precision": "int8"}
    (home / "mine.json").write_text(json.dumps(content))
    words = ["model.name=convnet", "data.limit=64", "pretrain.epochs=1", "retrain.epochs=1"]
    unmanaged(*words, "search.methods=[given]", "search.structure=mine.json", cwd=home)
    rows = rows_of(home / "results/run")
    assert rows["given"]["precision"] == "int8" and rows["given"]["macs"] < rows["dense"]["macs"]
