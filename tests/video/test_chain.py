"""Video through the whole chain. The slow tests use Snakemake and torchrun."""

import csv
import json
import re
from collections import OrderedDict
from dataclasses import replace

import av
import numpy as np
import onnxruntime
import pytest
import torch
from sklearn import metrics
from torch import nn

import hyperprune
from commands import command, rows_of, unmanaged
from hyperprune.config.load import load_config
from hyperprune.config.text import read_override
from hyperprune.config.training import TrainConfig
from hyperprune.config.video import ViewsConfig
from hyperprune.data.video import VideoData
from hyperprune.engine.optimisers import for_weights
from hyperprune.errors import InputError
from hyperprune.models.zoo import build_network
from hyperprune.objectives.classification import Classification
from hyperprune.objectives.videos import Verdicts, combined
from hyperprune.protocols import Replica
from hyperprune.store.folder import save_model

CONFIG = """
data: {source: my clips, image_size: 16, augment: [], validation: 0.2}
model: {name: resnet20}
video: {model: tsm, segments: 3, dropout: 0, clips: 2, crops: 3}
pretrain: {epochs: 6, batch_size: 8, lr: 0.02}
search: {steps: 20, recalibrate: 2}
retrain: {epochs: 2, batch_size: 8}
launch: {threads: 1}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Videos that grow brighter or darker."""
    folder, random = tmp_path_factory.mktemp("video"), np.random.default_rng(0)
    for split, count in (("train", 25), ("test", 6)):
        for name, sign in (("=dawn", 1), ("dusk", -1)):
            (place := folder / "my clips" / split / name).mkdir(parents=True)
            for number in range(count):
                with av.open(place / f"{number}.mp4", "w") as file:
                    stream = file.add_stream("mpeg4", rate=10, width=32, height=24)
                    stream.thread_count = 2  # or else the pixels would depend on the number of cores
                    for level in (random.integers(20, 80) + 18 * np.arange(9))[::sign]:
                        pixels = (level + random.integers(0, 20, (24, 32, 3))).astype(np.uint8)
                        file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                    file.mux(stream.encode())
    (folder / "small.yaml").write_text(CONFIG)
    unmanaged("small.yaml", cwd=folder)
    return folder


def test_the_pruned_networks_onnx_file_reproduces_its_row_from_six_views(folder):
    run = folder / "results/small"
    rows, data = rows_of(run), VideoData(run / "prepare/data", Replica())
    row = rows["hypernet"]
    assert 0.48 < row["macs"] / rows["dense"]["macs"] <= 0.5
    session, hits = onnxruntime.InferenceSession(run / row["model"] / "model.onnx"), []
    for _, label, views in data.views("test", data.info.preprocess, ViewsConfig(2, 3)):
        assert views.shape == (6, 3, 3, 16, 16)
        hits.append(session.run(None, {"input": views.contiguous().numpy()})[0].mean(0).argmax() == label)
    assert 80 < 100 * np.mean(hits) == pytest.approx(row["top1"]) == row["mean_class_top1"]

    with (run / "seed0/hypernet-macs50/evaluate/predictions.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert [line["label"] == line["prediction"] for line in lines] == hits and lines[0]["label"] == "'=dawn"
    assert "mean class accuracy" in (run / "report.html").read_text()


def resolved(job):
    events = map(json.loads, (job / "events.jsonl").read_text().splitlines())
    return {key: value for event in events for key, value in event.get("values", {}).items()}


def test_the_search_and_retraining_follow_the_dense_networks_features(folder):
    search, retrain = (
        resolved(folder / "results/small/seed0/hypernet-macs50" / job) for job in ("search", "retrain")
    )
    assert search["resolved.search.objective"] == "features" and retrain["resolved.distill.features"] == 50
    assert all(any(key.endswith("feature_error") for key in values) for values in (search, retrain))


class Shifted(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, frames):
        x, fold = frames.unflatten(0, (-1, 3)), frames.shape[1] // 8
        y = torch.zeros_like(x)
        y[:, :-1, :fold], y[:, 1:, fold : 2 * fold] = x[:, 1:, :fold], x[:, :-1, fold : 2 * fold]
        y[:, :, 2 * fold :] = x[:, :, 2 * fold :]
        return self.net(y.flatten(0, 1))


@pytest.fixture(scope="module")
def plain_tsm(folder):
    """Whether a plain implementation gets each test video right. Its checkpoints are written too."""
    dense = hyperprune.load(folder / "results/small/seed0/dense/pretrain")
    base = build_network("resnet20", 2, {"channels": 3, "norm": "batch"})
    base.set_submodule(dense.net.roles.head, nn.Identity())
    base.load_state_dict(dense.net.backbone.state_dict())
    for block in [each for each in base.modules() if hasattr(each, "conv2")]:
        block.conv1 = Shifted(block.conv1)
    tsm = nn.Sequential(OrderedDict(base_model=base, new_fc=dense.net.head)).eval()
    saved = {f"module.{key}": tensor for key, tensor in tsm.state_dict().items()}
    torch.save({"epoch": 6, "state_dict": saved}, folder / "tsm.pth.tar")
    for key in ("module.new_fc.weight", "module.new_fc.bias"):
        saved[key] = torch.cat([saved[key].flip(0), saved[key][:1] + 1])
    torch.save({"state_dict": saved}, folder / "three.pth.tar")
    data = VideoData(folder / "results/small/prepare/data")
    return [
        bool(tsm(dense.normalise(views).flatten(0, 1)).mean(0).argmax() == label)
        for _, label, views in data.views("test", data.info.preprocess, ViewsConfig(2, 3))
    ]


SCORED = ["small.yaml", "name=given", "pretrain.epochs=0", "search.methods=[]", "latency.runtime=pytorch"]


@pytest.mark.parametrize(
    "given",
    [["model.weights=tsm.pth.tar"], ["model.weights=three.pth.tar", 'model.classes=[dusk,"=dawn",noon]']],
)
def test_a_tsm_checkpoint_scores_what_a_plain_implementation_does(folder, plain_tsm, given):
    unmanaged(*SCORED, *given, cwd=folder, until="evaluate")
    with (folder / "results/given/seed0/dense/evaluate/predictions.csv").open() as file:
        assert [line["label"] == line["prediction"] for line in csv.DictReader(file)] == plain_tsm
    assert np.mean(plain_tsm) > 0.8


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (["model.weights=tsm.pth.tar", "video.model=tsn"], "Set video.model=tsm"),
        pytest.param(["model.weights=tsm.pth.tar", "model.head=new"], "give no head", marks=pytest.mark.slow),
        (["model.weights=three.pth.tar"], "has another size, so it is replaced"),
    ],
)
def test_a_head_that_is_not_the_networks_is_not_scored(folder, plain_tsm, given, said):
    assert said in unmanaged(*SCORED, *given, cwd=folder, until="prepare", status=2)


@pytest.mark.slow
def test_the_trials_of_a_goal_run_on_two_pathways(folder):
    goal = ["name=goal", "video.model=busy_quiet", "search.budgets=[macs=40%]", "search.levers=[width,depth]"]
    unmanaged("small.yaml", *goal, cwd=folder)
    rows = rows_of(folder / "results/goal")
    assert rows["hypernet"]["macs"] <= 0.4 * rows["dense"]["macs"] and rows["hypernet"]["top1"] > 80
    assert resolved(folder / "results/goal/seed0/hypernet-macs40/retrain")["resolved.distill.features"] == 50


@pytest.mark.parametrize(
    ("recipe", "partial"), [("ucf101_tsm", True), ("kinetics_tsm", False), ("something_busy_quiet", False)]
)
def test_partial_batchnorm_is_on_where_it_was_published(recipe, partial):
    assert load_config([recipe], [read_override("data.source=moving_shapes")]).video.partial_bn == partial


def test_predict_labels_video_files(folder):
    model = f"results/small/{rows_of(folder / 'results/small')['dense']['model']}"
    output = command(
        "hyperprune", "predict", model, "my clips/test/dusk", "my clips/test/=dawn/0.mp4", cwd=folder
    )
    assert [line.split("\t")[1] for line in output.splitlines()] == ["dusk"] * 6 + ["=dawn"]


def test_each_weight_gets_the_rate_and_decay_of_its_role(folder):
    model = hyperprune.load(folder / "results/small/seed0/hypernet-macs50/retrain").train()
    groups = for_weights(model, TrainConfig(lr=0.5, weight_decay=0.25).resolved(100), 1).core.param_groups
    found = {(group["lr"], group["weight_decay"]): {p.ndim for p in group["params"]} for group in groups}
    assert found == {(0.5, 0.25): {4}, (0.5, 0): {1}, (2.5, 0.25): {2}, (5, 0): {1}}


@pytest.mark.slow
def test_an_ensemble_is_evaluated_by_two_processes(folder):
    parts = rows_of(folder / "results/small").values()
    ensemble = ",".join(f"results/small/{row['model']}" for row in parts)
    only = ["name=both", "pretrain.epochs=0", "search.methods=[]", "launch.processes=2"]
    command("hyperprune", "run", "small.yaml", *only, f"video.ensemble=[{ensemble}]", cwd=folder)
    row = rows_of(folder / "results/both")["ensemble"]
    assert row["top1"] > 80 and (row["macs"], row["examples"]) == (sum(part["macs"] for part in parts), 12)


@pytest.mark.slow
def test_a_folder_with_its_classes_in_another_order_is_read_by_name(folder):
    rows = rows_of(folder / "results/small")
    model = hyperprune.load(folder / "results/small" / rows["dense"]["model"])
    for parameter in model.net.head.parameters():
        parameter.data = parameter.data.flip(0)
    model.card = replace(model.card, classes=model.card.classes[::-1])
    save_model(model, folder / "turned")
    only = ["name=turned", "pretrain.epochs=0", "search.methods=[]", "latency.runtime=pytorch"]
    unmanaged(
        "small.yaml", *only, "model.weights=turned", "video.ensemble=[turned]", cwd=folder, until="evaluate"
    )
    for variant in ("dense", "ensemble"):
        with (folder / f"results/turned/seed0/{variant}/evaluate/predictions.csv").open() as file:
            hits = [line["label"] == line["prediction"] for line in csv.DictReader(file)]
        assert 80 < 100 * np.mean(hits) == pytest.approx(rows["dense"]["top1"])


def test_a_folder_is_scored_only_in_its_own_network(folder):
    other = ["name=other", "pretrain.epochs=0", "model.weights=results/small/seed0/dense/pretrain"]
    printed = unmanaged("small.yaml", *other, "video.model=tsn", cwd=folder, until="prepare", status=2)
    assert "it was trained with video.model=tsm" in printed


def test_verdicts_agree_with_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    a, b = (Verdicts(torch.randn(60, 7, generator=generator), torch.arange(60) ** 2 % 6) for _ in range(2))
    both = combined([a, b], [1, 3], softmax=True)
    torch.testing.assert_close(both.scores, a.scores.softmax(1) / 4 + 3 * b.scores.softmax(1) / 4)
    labels, guesses = both.labels, both.scores.argmax(1)
    figures = both.figures(Classification())
    assert {k: figures[k] for k in ("top1", "top5", "mean_class_top1", "examples")} == pytest.approx(
        {
            "top1": 100 * metrics.accuracy_score(labels, guesses),
            "top5": 100 * metrics.top_k_accuracy_score(labels, both.scores, k=5, labels=range(7)),
            "mean_class_top1": 100
            * metrics.recall_score(labels, guesses, labels=labels.unique(), average="macro"),
            "examples": 60,
        }
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["video.partial_bn=true"], "video.partial_bn: would freeze"),
        (["video.model=busy", "video.input=flow"], "always `bandpass`"),
        (["model.name=torchvision:s3d"], "needs a 2-D backbone"),
        (["video.crops=4"], "Use 1, 3, 5 or 10"),
        (["video.ensemble=[gone]"], "is no model folder"),
        (["federated.clients=2"], "for images only"),
        (["video=null"], "video: is missing"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(["demo_video"], map(read_override, overrides))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "sees_order"), [("tsm", True), ("busy_quiet", True), ("tsn", False)])
def test_only_networks_that_see_order_tell_generated_clips_from_their_reversals(tmp_path, model, sees_order):
    methods = "search.methods=" + ("hypernet" if model == "tsm" else "[]")
    command("hyperprune", "run", "demo_video", f"video.model={model}", methods, cwd=tmp_path)
    for row in rows_of(tmp_path / "results/demo_video").values():
        assert row["top1"] > 90 if sees_order else row["top1"] < 60
