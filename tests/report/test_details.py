"""Where the time goes, what each lever did, the classes that lost, and points that stay visible."""

import csv
import json
import math
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from commands import command, unmanaged
from hyperprune.config.schema import LatencyConfig
from hyperprune.models.model import Card, Model
from hyperprune.report import heatmaps
from hyperprune.report.choice import choose
from hyperprune.report.classes import losses
from hyperprune.report.results import read_results
from hyperprune.report.settings import by_section
from hyperprune.report.time_spent import by_operator, by_part
from hyperprune.report.tradeoffs import against_latency
from hyperprune.runtimes.breakdown import breakdown
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.runtimes.quantisation import Quantisation, quantise
from hyperprune.stages.attribution import save_profile
from tracking.folders import finish_all, plan_run


class Lopsided(nn.Module):
    """One layer has nearly all the multiplications."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1)
        self.body = nn.Sequential(
            nn.Conv2d(8, 128, 1), nn.ReLU(), nn.Conv2d(128, 128, 7, padding=3), nn.ReLU()
        )
        self.mix, self.head = nn.Linear(128, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.mix(self.body(self.stem(x).relu()).flatten(2).transpose(1, 2)).mean(1))


@pytest.mark.parametrize("how", [None, Quantisation(dynamic=True), Quantisation(float_layers=("body.2",))])
def test_time_is_credited_to_the_users_modules_in_any_file(tmp_path, how):
    example, plain, shipped = torch.rand(2, 3, 24, 24), tmp_path / "model.onnx", tmp_path / "model.int8.onnx"
    plain.write_bytes(to_onnx(Lopsided(), example, checked=False))
    if how:
        shipped.write_bytes(quantise(plain.read_bytes(), None, how))
    profile = breakdown(shipped if how else plain, plain, example.numpy(), LatencyConfig())
    layers = profile["layers"]
    assert list(layers) == ["(input)", "stem", "body.0", "body.2", "mix", "head"]
    assert max(layers, key=layers.get) == "body.2" and layers["mix"] > 0
    assert by_operator([profile])[0].name == "Convolutions"


def test_a_file_that_cannot_be_profiled_is_no_failure(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"no graph")
    model = Model(Lopsided(), Card("lopsided", {}, [], [3, 8, 8], [0] * 3, [1] * 3, {}))
    save_profile(model.example(), tmp_path, LatencyConfig(), 1.0, tmp_path)
    assert not (tmp_path / "profile.json").exists()


def test_a_deep_network_is_a_few_parts_that_lose_no_time():
    blocks = {f"trunk.blocks.{i}.{layer}": 1.0 for i in range(40) for layer in ("a", "b")}
    before = {"layers": {"stem": 2.0, **blocks, "head": 1.0}}
    after = {"layers": {"stem": 2.0, "trunk.blocks.39.a": 0.5, "head": 1.0}}
    bars = by_part([before, after])
    assert len(bars) == 16 and (bars[0].name, bars[-1].name) == ("stem", "head")
    assert bars[1].name.startswith("trunk.blocks.0 to trunk.blocks.") and bars[-2].times[1] == 0.5
    assert np.sum([bar.times for bar in bars], 0).tolist() == [83, 3.5]


def test_classes_are_ranked_by_the_accuracy_that_they_lost():
    before = Counter({(0, 0): 90, (0, 1): 10, (1, 1): 10, (2, 2): 5, (2, 0): 5})
    after = Counter({(0, 0): 80, (0, 1): 12, (0, 2): 8, (1, 1): 7, (1, 0): 3, (2, 2): 6, (2, 0): 4})
    found = [(each.name, each.examples, each.points, each.taken_for) for each in losses("abc", after, before)]
    assert found == [("b", 10, 30, "a"), ("a", 100, 10, "c")]
    assert [each.name for each in losses("abc", after, None)] == ["c", "b", "a"]


def test_a_thousand_classes_are_drawn_by_the_most_confused(run):
    results = read_results(run, finish_all(run, plan_run(run)))
    results.classes = [f"class{k}" for k in range(1000)]
    results.dense.confusions[0] = Counter({(k, k): 5 for k in range(1000)} | {(700, 900): 5})
    names = [text.get_text() for text in heatmaps.confusion(results, results.dense).get_yticklabels()]
    assert len(names) == 20 and names[-2:] == ["class700", "class900"]


def test_equal_points_and_their_labels_all_show(run):
    results = read_results(run, finish_all(run, plan_run(run, methods=("one", "two", "three"))))
    axes = against_latency(results, choose(results, 5), narrow=True)
    equal = [line for line in axes.lines if line.get_marker() in "osD" and line.get_zorder() == 3]
    assert [line.get_xydata().tolist() for line in equal] == [[[1, 88]]] * 3
    assert len({line.get_markersize() for line in equal}) == 3
    assert [line.get_markerfacecolor() for line in equal[1:]] == ["none"] * 2
    axes.figure.draw_without_rendering()
    boxes = [text.get_bbox_patch().get_window_extent() for text in axes.texts]
    assert len(boxes) == 4 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_settings_that_differ_say_whose_they_are():
    used = [("a", {"retrain.lr": 0.1, "retrain.epochs": 3}), ("b", {"retrain.lr": 0.2, "retrain.epochs": 3})]
    shown = {name: [*map(str, cells)] for name, cells in by_section(used)["retrain"].items()}
    assert shown == {"lr": ["0.1 a", "0.2 b"], "epochs": ["3"]}


@pytest.mark.slow
def test_the_levers_speed_ups_multiply_to_the_rows(tmp_path):
    settings = ("name=run", "data.limit=128", "pretrain.epochs=1", "retrain.epochs=0", "search.recalibrate=1")
    search = ("search.methods=magnitude", "search.budgets=macs=8%", "search.levers=[width,depth]")
    unmanaged(*settings, *search, cwd=tmp_path, until="evaluate")
    (file,) = tmp_path.glob("results/run/seed0/magnitude*/evaluate/metrics.json")
    (row,) = json.loads(file.read_text())["rows"]
    assert list(row["lever_speedups"]) == ["depth", "width"]
    assert math.prod(row["lever_speedups"].values()) == pytest.approx(row["speedup"])


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("federated.clients=3", "federated.partition=iid")])
def test_two_processes_name_each_test_pictures_own_file(tmp_path, more):
    noise = np.random.default_rng(0)
    for split, count in (("train", 60), ("test", 150)):
        for name, level in (("=dark", 0), ("light", 150)):
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for i in range(count):
                odd = split == "test" and i % 7 == 0  # it looks like the other class
                pixels = noise.integers(0, 100, (8, 8), dtype=np.uint8) + (150 - level if odd else level)
                Image.fromarray(pixels).save(folder / f"{'odd' * odd}{i}.png")
    settings = ("name=run", "data.source=photos", "model.name=convnet", "search.methods=[]", *more)
    unmanaged(*settings, cwd=tmp_path, until="personalise")
    two = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "hyperprune.stages")
    command("torch.distributed.run", *two, "seed0/dense/evaluate", 2, "log", cwd=tmp_path / "results/run")
    with (tmp_path / "results/run/seed0/dense/evaluate/predictions.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert len({line["picture"] for line in lines}) == 300
    for line in lines:
        assert (tmp_path / "photos" / line["picture"]).parent.name == line["label"].lstrip("'")
        assert (line["label"] != line["prediction"]) == ("odd" in line["picture"])
    assert {line["label"] for line in lines} == {"'=dark", "light"}
