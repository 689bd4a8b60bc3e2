"""The user's own parts in the chain: the manual's example, edits, a kill, and faults."""

import json
import re
import shutil
import signal

import pytest

from commands import ENVIRONMENT, ROOT, one_job, unmanaged
from hyperprune.cli.run import config_from
from hyperprune.config.load import load_config
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan
from hyperprune.plan.jobs import Plan
from hyperprune.tracking.settings import used_settings

MANUAL = (ROOT / "docs/your-parts.md").read_text(encoding="utf-8")
SMALL = """
data: {source: digits, limit: 128}
model: {name: net.py:build}
pretrain: {epochs: 2}
search: {methods: [magnitude], recalibrate: 2, score_batches: 2, compensate: false}
retrain: {epochs: 1}
engine: {checkpoint_seconds: 0, device: cpu, precision: fp32}
latency: {runtime: pytorch}
"""
NET = """
from torch import nn

def build(num_classes):
    return nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 12, 3), nn.ReLU(),
        nn.Flatten(), nn.Dropout(0.1), nn.Linear(192, num_classes),
    )
"""
MINE = """
import os, random, signal
import numpy as np
import torch
from helper import POWER

class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=0.003):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                if str(state["count"]) == os.environ.get("KILL_AT"):
                    os.kill(os.getpid(), signal.SIGKILL)
                mean = state.setdefault("mean", torch.zeros_like(weight))
                weight -= group["lr"] * mean.lerp(weight.grad, 0.1).sign()
                mean.lerp_(weight.grad, 0.01)

def noise(images, labels):
    return images * random.uniform(0.8, 1) + 0.1 * np.random.rand() * torch.rand_like(images), labels

def brier(outputs, targets):
    return (outputs.softmax(1) - torch.nn.functional.one_hot(targets, 10)).abs().pow(POWER).sum(1).mean()
"""
PRETRAIN, VARIANT = "seed0/dense/pretrain", "seed0/magnitude-macs50"


@pytest.fixture
def home(tmp_path):
    for name, text in {"small.yaml": SMALL, "net.py": NET, "mine.py": MINE, "helper.py": "POWER = 2"}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def keys(home, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)

        return {
            folder: job.key for folder, job in make_plan(config_from(["small.yaml", *words])).jobs.items()
        }


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_manuals_example_runs_and_names_no_folder(home):
    for kind, name in (("python", "mine.py"), ("yaml", "example.yaml")):
        (home / name).write_text(re.search(f"```{kind}\n(.*?)```", MANUAL, re.S)[1])
    printed = unmanaged("small.yaml", "example.yaml", cwd=home, until="export")
    run = home / "results/example"
    one_job(run, "seed0/mine_py_l1-macs50/retrain")
    found = [json.loads(path.read_text())["kept"] for path in run.glob("*/*/search/structure.json")]
    assert len(set(map(json.dumps, found))) == 4 and "its own" not in printed

    plan = Plan.load(run)
    assert [each.method for each in plan.variants[1:3]] == ["mine.py:l1", "mine.py:saliency"]
    used = used_settings(run, plan, plan.variants[1])
    assert used["retrain.loss"] == "mine.py:focal" and "mine.py:noise" in used["data.augment"]
    assert not [path for path in run.glob("seed0/*/*/*.*") if bytes(home) in path.read_bytes()]


def test_a_killed_job_resumes_bit_for_bit(home, monkeypatch):
    words = [
        "small.yaml",
        "pretrain.optimizer=mine.py:Lion",
        "data.augment=[crop,mine.py:noise,vflip,cutmix]",
    ]
    words += ["pretrain.ema=0.9", "pretrain.epochs=3", "pretrain.keep=last"]
    unmanaged(*words, "name=whole", cwd=home, until="pretrain")
    with monkeypatch.context() as patch:
        patch.setitem(ENVIRONMENT, "KILL_AT", "7")
        unmanaged(*words, "name=killed", cwd=home, until="pretrain", status=-signal.SIGKILL)
    assert "resumed at step 6" in unmanaged(*words, "name=killed", cwd=home, until="pretrain")
    whole, killed = (home / "results" / name / PRETRAIN / "model.safetensors" for name in ("whole", "killed"))
    assert whole.read_bytes() == killed.read_bytes()


def test_an_edit_redoes_just_the_jobs_that_use_it(home, tmp_path_factory):

    words = ["pretrain.optimizer=mine.py:Lion", "retrain.loss=mine.py:brier"]
    unmanaged("small.yaml", *words, cwd=home, until="retrain")
    before, retrained = keys(home, *words), home / "results/small" / VARIANT / "retrain/model.safetensors"

    def redone():
        return {folder for folder, key in keys(home, *words).items() if key != before[folder]}

    moved = shutil.copytree(home, tmp_path_factory.mktemp("elsewhere") / "moved")
    assert keys(moved, *words) == before
    edit(home / "mine.py", "def noise", "def unused():\n    pass\n\ndef noise")
    assert not redone()
    edit(home / "mine.py", ".sum(1).mean()", ".sum(1).mean() * 50")
    assert redone() == {"prepare", f"{VARIANT}/retrain", f"{VARIANT}/evaluate", "report"}

    weights = retrained.read_bytes()  # a job of the run that is under way keeps the code that it started with
    one_job(home / "results/small", f"{VARIANT}/retrain")
    assert retrained.read_bytes() == weights
    printed = unmanaged("small.yaml", *words, cwd=home, until="retrain")
    assert "mine.py:brier, or a file that it uses, changed" in printed and PRETRAIN not in printed
    assert retrained.read_bytes() != weights

    before = keys(home, *words)
    assert before == {folder: job.key for folder, job in Plan.load(home / "results/small").jobs.items()}
    (home / "helper.py").write_text("POWER = 3")
    assert PRETRAIN in redone()


FAULTS = [
    ("retrain.optimizer=bad.py:f", "def f(params, rho): pass", "bad.py:f needs 'rho'"),
    ("retrain.optimizer=bad.py:f", "def f(params): return torch.optim.LBFGS(params)", "closure"),
    ("retrain.loss=bad.py:f", "def f(outputs, targets): return outputs.sum(1)", "returns shape [8]"),
    ("retrain.loss=bad.py:f", "def f(outputs, targets): return outputs.log().mean()", "returns NaN"),
    ("retrain.loss=mine.py:brier data.augment=[mixup]", "", "whose mixing gives a row of floats"),
    ("data.augment=[bad.py:f]", "def f(images): return images[..., 1:]", "returns shape [8, 1, 8, 7]"),
    ("data.augment=[bad.py:f]", "def f(images): return 1 / 0", "bad.py, line 2: ZeroDivisionError"),
    ("search.methods=[bad.py:f]", "def f(group): return [1, 2]", "which has 8 units"),
]


@pytest.mark.parametrize(
    "words, code, message",
    [FAULTS[-1], *(pytest.param(*each, marks=pytest.mark.slow) for each in FAULTS[:-1])],
)
def test_a_fault_is_named_before_the_first_epoch(home, words, code, message):
    (home / "bad.py").write_text(f"import torch\n{code}")
    printed = unmanaged("small.yaml", *words.split(), cwd=home, status=2)
    assert message in printed and words.partition("=")[0] in printed
    assert not (home / "results/small/seed0").exists()


@pytest.mark.parametrize(
    "recipe, settings, message",
    [
        ("demo", {"retrain": {"loss": "gone.py:f"}}, "retrain.loss: .*gone.py does not exist"),
        ("demo", {"retrain": {"loss": "focal"}}, "FILE.py:function"),
        (
            "demo_federated",
            {"pretrain": {"optimizer": "mine.py:Lion"}},
            "mine.py:Lion is not offered with a fed",
        ),
        ("demo_federated", {"retrain": {"ema": 0.9}}, "retrain.ema: 0.9 is not offered with a fed"),
        ("demo_darts", {"pretrain": {"ema": 0.9}}, "the training of a supernet"),
        ("demo_darts", {"search": {"methods": ["mine.py:f"]}}, "mine.py:f prunes channels"),
        ("demo_slimmable", {"data": {"augment": ["mixup"]}}, "mixup is not offered with contrastive"),
    ],
)
def test_what_a_run_cannot_take_is_refused(home, monkeypatch, recipe, settings, message):
    monkeypatch.chdir(home)
    with pytest.raises(InputError, match=message):
        load_config([recipe], [settings])


@pytest.mark.slow
def test_a_given_structure_makes_the_same_network_and_can_be_edited(home):
    unmanaged("small.yaml", "name=first", cwd=home, until="export")
    found = home / "results/first" / VARIANT
    by_hand = {"kept": {"0": [1, 4, 6], "3": [0, 11]}}
    (home / "hand.json").write_text(json.dumps(by_hand))
    methods = "search.methods=[given,{name: given, label: hand, structure: hand.json}]"
    unmanaged("small.yaml", methods, f"search.structure={found}", cwd=home, until="export")
    run = home / "results/small"
    assert (run / "seed0/given/export/model.safetensors").read_bytes() == (
        found / "export/model.safetensors"
    ).read_bytes()
    assert [each.budget for each in Plan.load(run).variants] == [None] * 3
    made = json.loads((run / "seed0/hand/search/structure.json").read_text())
    assert made["macs"] == 36 * 9 * 3 + 16 * 9 * 3 * 2 + 16 * 2 * 10

    (home / "hand.json").write_text(json.dumps({"kept": by_hand["kept"] | {"0": [8]}}))
    printed = unmanaged("small.yaml", methods, f"search.structure={found}", cwd=home, status=2)
    assert "hand.json: The structure keeps unit 8 of '0', which has 8" in printed
