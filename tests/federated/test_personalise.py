"""Label-prior correction and local fine-tuning."""

import json
import math
import shutil
import signal
import statistics
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune
from commands import in_two_processes, unmanaged
from hyperprune.data import Data
from hyperprune.errors import Interrupted
from hyperprune.models.offsets import add_to_logits
from hyperprune.objectives.devices import TrainAlone
from hyperprune.objectives.priors import log_ratios, losses, strength_of
from hyperprune.plan.jobs import Plan
from hyperprune.protocols import Batch, Replica
from hyperprune.runtimes.onnx_file import session, to_onnx
from hyperprune.stages.channels.personalise import personalise
from hyperprune.stages.context import Context
from hyperprune.store.folder import save_model
from toys import convnet, seeded

from .jobs import classifier


def test_a_prior_is_smoothed_towards_that_of_all_clients():
    ratios = log_ratios([[90, 10, 0, 0], [0, 100, 200, 0]], [0.25, 0.75])
    common = [90 / 400, 110 / 400, 200 / 400]
    wanted = [
        math.log((count + 3 * share) / 103 / share) for count, share in zip((90, 10, 0), common, strict=True)
    ]
    assert ratios[0, :3].tolist() == pytest.approx(wanted, abs=1e-6)
    assert ratios.isfinite().all()  # for a class that nobody has, too


@pytest.mark.parametrize("concentration", [30, 300])
def test_the_smoothing_is_that_of_the_dirichlet_behind_the_clients(concentration):
    random = np.random.default_rng(0)
    counts = [random.multinomial(200, mix) for mix in random.dirichlet([concentration / 5] * 5, 400)]
    best = np.log((np.array(counts) * 5 + concentration) / (200 + concentration))
    assert np.abs(log_ratios(np.array(counts).tolist(), [1 / 400] * 400).numpy() - best).mean() < 0.03


def test_clients_of_one_mix_get_next_to_no_correction():
    counts = np.random.default_rng(0).multinomial(30, [0.1] * 10, 50).tolist()
    assert log_ratios(counts, [1 / 50] * 50).abs().mean() < 0.05
    assert not log_ratios(counts[:1], [1]).any()


@pytest.mark.parametrize(("absorbed", "confidence"), [(0, 1), (1, 1), (0.6, 1), (1, 0.5), (0.5, 2)])
def test_only_what_a_network_has_not_absorbed_is_added(absorbed, confidence):
    generator, ratios = torch.Generator().manual_seed(0), torch.tensor([1.0, 0, -2])
    labels = torch.multinomial(ratios.exp(), 20_000, True, generator=generator)
    likelihoods = F.one_hot(labels) + torch.randn(20_000, 3, generator=generator)  # the log ones, exactly
    batches = [Batch.of(confidence * (likelihoods + absorbed * ratios), labels)]
    strength = strength_of([losses(lambda logits: logits, batches, ratios)])
    assert strength == pytest.approx(confidence * (1 - absorbed), abs=0.11)


class Scaled(nn.Sequential):
    def forward(self, x):
        return {"logits": 2 * super().forward(x)}


def without_bias(num_classes=4):
    net = convnet(num_classes, widths=(12, 4))  # the last norm's bias has the right length, and is no use
    net[-1].bias = None
    return net


@pytest.mark.parametrize(
    ("build", "folded"),
    [
        (lambda num_classes=4: convnet(), True),
        (without_bias, False),
        (lambda num_classes=4: Scaled(*convnet()), False),
    ],
)
def test_offsets_reach_the_saved_model_and_the_onnx_file(tmp_path, build, folded):
    model, offsets = classifier(seeded(build)).eval(), torch.tensor([1.0, -3, 0, 0.5])
    images = model.example(3)
    wanted = (model(images) + offsets).detach()
    add_to_logits(model, offsets)
    save_model(model, tmp_path)
    assert (not model.card.cuts) == folded
    torch.testing.assert_close(hyperprune.load(tmp_path, build)(images), wanted)
    shipped = session(to_onnx(model, images)).run(None, {"input": images.numpy()})[0]
    np.testing.assert_allclose(shipped, wanted, atol=1e-5)


CONFIG = """
extends: demo_federated
data: {limit: 300, image_size: 8}
model: {name: tinynet}
federated: {clients: 3, alpha: 0.2}
pretrain: {epochs: 3}
search: {methods: [nested], recalibrate: 2}
retrain: {epochs: 1}
"""
DEVICES = ("device0", "device1", "device2")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("personal")
    (folder / "own.yaml").write_text(CONFIG)
    unmanaged("own.yaml", cwd=folder, until="evaluate")
    return folder / "results/own"


def top1(file, source):
    images, labels, _ = next(source.batches("test", 1000))
    logits = onnxruntime.InferenceSession(file).run(None, {"input": images.contiguous().numpy()})[0]
    return 100 * float((logits.argmax(1) == labels.numpy()).mean())


def weights(folder):
    return [(folder / name / "model.safetensors").read_bytes() for name in DEVICES]


@pytest.mark.parametrize(("variant", "before"), [("dense", "pretrain"), ("nested-macs50", "retrain")])
def test_each_devices_own_file_gives_its_scores(run, variant, before):
    data, folder = Data(run / "prepare/data"), run / "seed0" / variant
    shared, *devices = json.loads((folder / "evaluate/metrics.json").read_text())["rows"]
    assert len(set(weights(folder / "personalise"))) == 3  # though their cuts are the same
    for client, row in enumerate(devices):
        file, own = folder / "personalise" / row["member"] / "model.onnx", data.client(client)
        assert run / row["onnx"] == file
        assert (row["top1"], row["whole_top1"], row["unpersonalised_top1"]) == pytest.approx(
            (top1(file, own), top1(file, data), top1(folder / before / row["member"] / "model.onnx", own))
        )
    assert shared["mean_whole_top1"] == pytest.approx(statistics.fmean(row["whole_top1"] for row in devices))
    assert shared["mean_client_top1"] > shared["mean_unpersonalised_top1"]


def test_the_prior_alone_moves_only_the_logits_and_needs_no_new_training(run, tmp_path):
    shutil.copytree(run.parent.parent, tmp_path, dirs_exist_ok=True)
    printed = unmanaged("own.yaml", "federated.personalise.epochs=0", cwd=tmp_path, until="personalise")
    assert "pretrain:" not in printed and "/retrain:" not in printed
    strength = float(printed.partition("at strength ")[2].split()[0])
    data, dense = Data(run / "prepare/data"), tmp_path / "results/own/seed0/dense"
    clients = data.info.clients
    ratios = log_ratios([c.labels for c in clients], [c.counts["train"] / 300 for c in clients])
    before, after = (hyperprune.load(dense / stage / "device1") for stage in ("pretrain", "personalise"))
    images = before.example(1)
    assert strength > 0
    torch.testing.assert_close((after(images) - before(images))[0], strength * ratios[1], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_fine_tune_that_harms_is_undone(run, tmp_path):
    shutil.copytree(run.parent.parent, tmp_path, dirs_exist_ok=True)
    harmful = "federated.personalise={prior: false, lr: 0.5}"
    assert "fine-tuning is undone" in unmanaged("own.yaml", harmful, cwd=tmp_path, until="personalise")
    dense = tmp_path / "results/own/seed0/dense"
    assert weights(dense / "personalise") == weights(dense / "pretrain")


@pytest.mark.slow
def test_without_validation_devices_are_fine_tuned_only_when_asked(run, tmp_path):
    settings = (run.parent.parent / "own.yaml", "data.validation=0", "search.methods=[]")
    printed = unmanaged(*settings, cwd=tmp_path, until="evaluate")
    assert "at strength" in printed and "fine-tuning" not in printed
    assert "fine-tuning is" in unmanaged(
        *settings, "federated.personalise.epochs=1", cwd=tmp_path, until="personalise"
    )


@pytest.mark.slow
def test_two_processes_give_the_same_devices_and_scores(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "own")
    for name in ("seed0/dense/personalise", "seed0/dense/evaluate"):
        shutil.rmtree(copy / name)
        with chdir(copy):
            in_two_processes("-m", "hyperprune.stages", name, "2", tmp_path / "log")
    assert weights(copy / "seed0/dense/personalise") == weights(run / "seed0/dense/personalise")
    ours, theirs = (json.loads((each / name / "metrics.json").read_text())["rows"] for each in (run, copy))
    for key in ("top1", "val_top1", "whole_top1", "unpersonalised_top1"):
        assert [row[key] for row in ours[1:]] == [row[key] for row in theirs[1:]]


def test_a_job_that_is_stopped_goes_on_to_the_same_weights(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(run, tmp_path / "own"))
    plan, step, taken = Plan.load(Path()), TrainAlone.step, []
    job = plan.jobs["seed0/dense/personalise"]
    steps = [max(1, client.counts["train"] // 32) for client in Data(run / "prepare/data").info.clients]

    def stopping(*arguments):
        taken.append(step(*arguments))
        if len(taken) == steps[0] + 1:  # the second client's first
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(TrainAlone, "step", stopping)
    with pytest.raises(Interrupted):
        personalise(Context(plan, job, Replica(), None), job.settings)
    personalise(Context(plan, job, Replica(), None), job.settings)
    assert len(taken) == sum(steps)
    assert weights(job.staged) == weights(run / job.folder)
