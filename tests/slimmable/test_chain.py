"""Slimmable pretraining and probes through the whole chain. The slow tests use Snakemake and torchrun."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import hyperprune
from commands import command, rows_of, unmanaged
from disturbing import events_in
from hyperprune.config.load import load_config
from hyperprune.config.text import read_override
from hyperprune.data import Data
from hyperprune.errors import InputError
from hyperprune.plan.families import make_plan

CONFIG = """
extends: demo_slimmable
slimmable: {widths: [0.5]}
pretrain: {epochs: 6, save_every: 3}
retrain: {epochs: 5, save_every: 5}
"""
PRETRAINED = "results/small/seed0/dense/pretrain"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slimmable")
    (folder / "small.yaml").write_text(CONFIG)
    unmanaged("small.yaml", cwd=folder)
    return folder


def members(run):
    rows = json.loads((run / "summary.json").read_text())["rows"]
    return {row["member"]: row for row in rows if row["method"] == "slimmable"}


def test_each_width_is_a_model_folder_on_the_pretrained_backbone(folder):
    run = folder / "results/small"
    rows, (images, labels, _) = members(run), next(Data(run / "prepare/data").batches("test", 1000))
    assert (
        list(rows) == [None, "width1", "width0.5"] and rows["width0.5"]["macs"] < 0.3 * rows["width1"]["macs"]
    )
    pretrained = hyperprune.load(folder / PRETRAINED).net.features.conv3.weight
    for row in rows.values():
        model = hyperprune.load(run / row["model"])
        with FlopCounterMode(display=False) as counter:
            logits = model(images).detach()
        assert counter.get_total_flops() == 2 * row["macs"] * len(images) and row["top5"] > row["top1"]
        assert 80 < 100 * (logits.argmax(1) == labels).double().mean().item() == pytest.approx(row["top1"])
        session = onnxruntime.InferenceSession(run / row["model"] / "model.onnx")
        np.testing.assert_allclose(
            session.run(None, {"input": images.contiguous().numpy()})[0], logits, atol=1e-3
        )
        weight = model.net.features.conv3.weight
        assert torch.equal(weight, pretrained[: len(weight), : weight.shape[1]])


def test_a_kept_epoch_is_what_the_job_would_have_ended_with(folder):
    pretrained = folder / PRETRAINED
    assert sorted(path.name for path in pretrained.glob("checkpoints/*")) == ["epoch3", "epoch6"]
    for name in ("model.safetensors", "widths.safetensors"):
        assert (pretrained / "checkpoints/epoch6" / name).read_bytes() == (pretrained / name).read_bytes()
    run = folder / "results/small"
    probed, (images, labels, _) = (
        run / "seed0/slimmable/retrain",
        next(Data(run / "prepare/data").batches("val", 1000)),
    )
    *_, last = (event["values"] for event in events_in(probed) if "val/top1" in event.get("values", ()))
    logits = hyperprune.load(probed / "checkpoints/epoch5/width0.5")(images)
    assert F.cross_entropy(logits, labels).item() == pytest.approx(last["val/width0.5/loss"], rel=1e-3)


def test_a_probed_folder_brings_the_head_of_each_width(folder):
    probed = folder / "results/small/seed0/slimmable/retrain"
    given = ["name=probed", f"model.weights={probed}", "pretrain.epochs=0", "retrain.epochs=0"]
    unmanaged("small.yaml", *given, cwd=folder, until="retrain")
    for name in ("width1", "width0.5"):
        again = hyperprune.load(folder / "results/probed/seed0/slimmable/retrain" / name)
        torch.testing.assert_close(
            again.state_dict(), hyperprune.load(probed / name).state_dict(), atol=0, rtol=0
        )


def test_a_width_that_the_weights_never_had_is_refused(folder):
    given = ["name=again", f"model.weights={PRETRAINED}", "pretrain.epochs=0", "slimmable.widths=0.3"]
    assert "not trained at width 0.3" in command(
        "hyperprune", "run", "small.yaml", *given, cwd=folder, status=2
    )


@pytest.mark.slow
def test_a_moco_checkpoint_is_probed_and_pruned_and_a_strangers_is_refused(folder):
    model = hyperprune.load(folder / PRETRAINED)
    state = {
        f"module.encoder_q.{k}": v for k, v in model.net.state_dict().items() if not k.startswith("linear")
    }
    torch.save(
        {"state_dict": state | {"module.encoder_q.fc.0.weight": torch.ones(9, 96)}}, folder / "moco.pth"
    )
    torch.save({"state_dict": {"module.encoder_q.stem.weight": torch.ones(3)}}, folder / "other.pth")
    given = [
        "model.name=convnet",
        "pretrain.epochs=0",
        "retrain.mode=probe",
        "probe.solver=closed_form",
        "search.steps=60",
    ]
    command("hyperprune", "run", *given, "model.weights=other.pth", cwd=folder, status=2)
    command("hyperprune", "run", *given, "model.weights=moco.pth", cwd=folder)
    rows = rows_of(folder / "results/run")
    assert rows["dense"]["top1"] > 90 and rows["hypernet"]["top1"] > 85
    probed = hyperprune.load(folder / "results/run" / rows["dense"]["model"])
    torch.testing.assert_close(
        probed.net.features.state_dict(), model.net.features.state_dict(), atol=0, rtol=0
    )

    # Without a probe too, weights that lack a head get one.
    command("hyperprune", "run", *given[:2], "model.weights=moco.pth", "search.methods=[]", cwd=folder)
    assert rows_of(folder / "results/run")["dense"]["top1"] > 90


@pytest.mark.slow
def test_a_folder_without_labels_gives_backbones_without_scores(folder):
    (folder / "flat").mkdir()
    for i, image in enumerate(np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)):
        Image.fromarray(image).save(folder / "flat" / f"{i}.png")
    given = [
        "name=flat",
        "data.source=flat",
        "pretrain.task=mocov2",
        "pretrain.epochs=2",
        "launch.processes=2",
    ]
    command("hyperprune", "run", "small.yaml", *given, cwd=folder)
    rows = members(folder / "results/flat")
    assert [row["top1"] for row in rows.values()] == [None] * 3 and rows["width0.5"]["macs"] < rows["width1"][
        "macs"
    ]


def config(*overrides):
    return load_config(["demo_slimmable"], map(read_override, overrides))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slimmable.widths=[1,0]", "slimmable.widths: 0.0 is out of range"),
        ("slimmable.widths=1.5", "slimmable.widths: 1.5 is out of range"),
        ("federated.clients=3", "cannot be combined with a federated run"),
        ("pretrain.accumulate=2", "adds no negatives"),
        ("probe={solver: closed_form, head: slimmable}", "has no closed form"),
        ("retrain.cutout=0.5", "does not apply to slimmable widths or to a probe"),
        ("retrain.epochs=0", "the probe learns nothing"),
    ],
)
def test_bad_settings_are_named(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        config(override)


@pytest.mark.parametrize(
    ("recipe", "pretraining", "probing"),
    [
        ("imagenet_slimmable", ("mocov2", "sgd", 0.2, 1e-4, 200, 10), (60, 0, 100, "step")),
        ("imagenet_slimmable_mocov3", ("mocov3", "lars", 1.2, 1e-6, 300, 10), (0.4, 0, 90, "cosine")),
        ("imagenet_slimmable_simclr", ("simclr", "lars", 2.4, 1e-6, 100, 10), (0.4, 1e-6, 90, "cosine")),
    ],
)
def test_the_long_recipes_have_the_published_settings(recipe, pretraining, probing):
    loaded = load_config([recipe], [read_override("data.source=digits")])
    first, then, probe = loaded.pretrain, loaded.retrain, loaded.probe
    assert (
        first.task,
        first.optimizer,
        first.lr,
        first.weight_decay,
        first.epochs,
        first.warmup_epochs,
    ) == pretraining
    assert (probe.base_lr * then.batch_size / 256, then.weight_decay, then.epochs, then.schedule) == probing
    assert then.decay_biases and not (probe.standardise or then.nesterov or then.warmup_epochs or then.lr)


@pytest.mark.parametrize(
    "override", ["probe.head=slimmable", "retrain.mode=finetune", "search.methods=hypernet"]
)
def test_what_follows_pretraining_does_not_repeat_it(override):
    before, after = (make_plan(each).jobs["seed0/dense/pretrain"] for each in (config(), config(override)))
    assert before.key == after.key
