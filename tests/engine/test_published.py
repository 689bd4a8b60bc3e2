"""No family publishes a network that is not finite, or worse than the one that it was given."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hyperprune
from commands import unmanaged

DIGITS = ["data.source=digits", "data.limit=400", "model.name=convnet", "engine.precision=fp32"]
PRUNE = ["search.methods=[magnitude]", "search.budgets=macs=80%", "search.recalibrate=4"]
RUIN = ["retrain.epochs=1", "retrain.optimizer=sgd", "retrain.lr=30"]
RUIN_FIRST = [setting.replace("retrain", "pretrain") for setting in RUIN]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    unmanaged(*DIGITS, "pretrain.epochs=5", "pretrain.lr=0.05", cwd=folder, until="pretrain")
    return folder / "results/run/seed0/dense/pretrain"


def given(trained):
    return [*DIGITS, f"model.weights={trained}", "pretrain.epochs=0"]


def same_weights(one, other):
    one, other = (load_file(folder / "model.safetensors") for folder in (one, other))
    return all(torch.equal(one[name], other[name]) for name in one if name.endswith(("weight", "bias")))


@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        (PRUNE, "magnitude-*"),
        ([*PRUNE, "retrain.keep=last", "data.validation=0", "search.compensate=false"], "magnitude-*"),
        (["slimmable.widths=[0.5]", "pretrain.epochs=2", "search.methods=[]"], "slimmable"),
        pytest.param([*PRUNE, "federated.clients=2", "federated.retrain=device"], "magnitude-*", marks=slow),
        pytest.param(
            [
                *PRUNE,
                "search.methods=[logits]",
                "search.steps=5",
                "federated={clients: 2, retrain: adaptive}",
            ],
            "logits-*",
            marks=slow,
        ),
    ],
)
def test_a_retraining_that_collapses_hands_on_the_exported_network(tmp_path, trained, settings, variant):
    printed = unmanaged(*given(trained), *RUIN, *settings, cwd=tmp_path, until="retrain")
    (folder,) = (tmp_path / "results/run/seed0").glob(variant)
    assert "never improved" in printed and "retrain.lr" in printed
    for file in (folder / "export").rglob("model.safetensors"):
        assert same_weights(file.parent, folder / "retrain" / file.parent.relative_to(folder / "export"))


@pytest.mark.parametrize(
    "settings",
    [
        [],
        pytest.param(["slimmable.widths=[0.5]"], marks=slow),
        pytest.param(["pretrain.task=simclr", "pretrain.batch_size=32"], marks=slow),
    ],
)
def test_a_pretraining_that_collapses_hands_on_the_given_weights(tmp_path, trained, settings):
    words = [*given(trained), *RUIN_FIRST, "search.methods=[]", *settings]
    printed = unmanaged(*words, cwd=tmp_path, until="pretrain")
    assert "never improved" in printed and "pretrain.lr" in printed
    folders = (trained, tmp_path / "results/run/seed0/dense/pretrain")
    assert torch.equal(*(next(hyperprune.load(folder).parameters()) for folder in folders))


def test_a_probe_that_learns_nothing_leaves_the_given_head(tmp_path, trained):
    settings = ["search.methods=[]", "retrain.mode=probe", "retrain.epochs=1", "retrain.lr=1e-9"]
    printed = unmanaged(*given(trained), *settings, cwd=tmp_path, until="retrain")
    assert "the probe never improved" in printed
    assert same_weights(trained, tmp_path / "results/run/seed0/dense/retrain")


@slow
def test_a_cotraining_that_collapses_is_not_exported(tmp_path, trained):
    search = ["search.methods=[cotrain]", "search.steps=4", "search.epochs=2", "search.start_epoch=0"]
    words = [*given(trained), *PRUNE, *search, *RUIN_FIRST[1:]]
    assert "co-training made the weights worse" in unmanaged(*words, cwd=tmp_path, until="export")


def test_weights_that_only_fail_in_eval_mode_are_not_published(tmp_path):
    words = [*DIGITS, "search.methods=[]", "pretrain.epochs=1", "model.name=net.py:build"]
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        logits = super().forward(x)\n"
        "        return logits if self.training else logits * (1 - self[1].num_batches_tracked).sqrt()\n"
        "def build(num_classes):\n"
        "    return Net(nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, num_classes))\n"
    )
    printed = unmanaged(*words, cwd=tmp_path, until="pretrain", status=1)
    assert "NaN or infinite" in printed and "pretrain.lr" in printed
    assert not (tmp_path / "results/run/seed0/dense/pretrain").exists()


def test_a_diverged_search_names_settings_that_exist(tmp_path, trained):
    words = [*given(trained), "search.steps=6", "search.lr=1e30"]
    printed = unmanaged(*words, cwd=tmp_path, until="search", status=1)
    assert "search.lr" in printed and "clip" not in printed


def test_with_few_defects_the_epoch_is_chosen_by_mean_class_accuracy(tmp_path):
    random = np.random.default_rng(0)
    labels, images = np.arange(600) % 33 == 0, random.integers(0, 200, (600, 8, 8), dtype=np.uint8)
    images[labels, 2:6, 2:6] += 50
    np.savez(
        tmp_path / "parts.npz",
        x_train=images,
        y_train=labels * 1,
        x_test=images[:40] // 2,
        y_test=labels[:40] * 1,
    )
    words = ["data.source=parts.npz", "model.name=convnet", "data.validation=0.3", "pretrain.epochs=4"]
    printed = unmanaged(*words, "search.methods=[]", cwd=tmp_path, until="pretrain")
    curve = [
        float(line.split("val/mean_class_top1 ")[1].split()[0])
        for line in printed.splitlines()
        if "val/" in line
    ]
    said = float(printed.split("with mean class accuracy ")[1].split()[0])
    assert len(curve) == 4 and said == pytest.approx(max(curve), abs=0.06)
