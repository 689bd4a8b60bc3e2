"""The files of detectors and segmenters: what they return, what they are timed on, and their INT8 form."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune
from commands import quick, unmanaged
from hyperprune.cli.subject import subject
from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import HyperpruneError, InputError
from hyperprune.models.detection.one_stage import OneStage, Pyramid
from hyperprune.models.detection.points import Points
from hyperprune.models.detection.raw import Raw, Selection, Sizes
from hyperprune.models.model import Card, Model
from hyperprune.protocols import Batch
from hyperprune.runtimes import measure, onnx_file, quantiser, rewrites
from hyperprune.runtimes.boxes import Found, disagreement, require_same
from hyperprune.runtimes.breakdown import breakdown
from hyperprune.runtimes.graphs import integer_operators
from hyperprune.runtimes.judges import judge_for
from hyperprune.runtimes.measure import bench_for, telling_inputs, timed_call
from hyperprune.runtimes.onnx_file import forward_in, session, to_onnx
from hyperprune.runtimes.quantisation import Quantisation, quantise, tune
from hyperprune.runtimes.quantiser import Quantiser
from hyperprune.runtimes.table import Table
from hyperprune.structure.calls import Call
from toys import seeded

BRIGHTNESS = torch.tensor([0.0, 1.0, 0.8, 0.9]).view(4, 1, 1, 1)
PICTURES = BRIGHTNESS * torch.rand(4, 3, 22, 30, generator=torch.Generator().manual_seed(0))
FEEDS = [{"input": PICTURES.numpy()}]


class Detector(nn.Module):
    """One head on two levels. It finds nothing in the dark."""

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList([nn.Conv2d(3, 16, 4, 4, bias=False), nn.Conv2d(16, 16, 2, 2, bias=False)])
        self.head = nn.Conv2d(16, 7, 3, padding=1)
        nn.init.normal_(self.head.weight, 0.1, 0.4)
        self.head.bias.data = torch.tensor([-2.0, -2, 1, 1, 1, 1, 1])
        self.coding = Points(Selection(0.4, 0.6), strides=(4, 8))

    def forward(self, x):
        maps = [fine := self.levels[0](x).relu(), self.levels[1](fine).relu()]
        rows = torch.cat([self.head(each).flatten(2) for each in maps], 2).transpose(1, 2)
        pyramid = Pyramid.of(Sizes.of(self, x), maps, [1, 1])
        return OneStage(rows[..., :2], rows[..., 2:6].relu(), rows[..., 6:], pyramid, self.coding)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.deeper = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 2, 1)
        self.up, self.head = nn.Conv2d(32, 16, 3, padding=1), nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, x):
        skip = self.down(x).relu()
        joined = torch.cat([F.interpolate(self.deeper(skip).relu(), skip.shape[2:]), skip], 1)
        logits = self.head(F.interpolate(self.up(joined).relu(), scale_factor=1.5))
        return F.interpolate(logits, x.shape[2:], mode="bilinear")


def model_of(net, task):
    card = Card("toy", {}, ["a", "b", "c"][: 2 + (task == "segmentation")], [3, 22, 30], [0] * 3, [1] * 3, {})
    return Model(seeded(net), replace(card, task=task)).eval()


@pytest.fixture(scope="module")
def detector():
    model = model_of(Detector, "detection")
    return model, to_onnx(model, PICTURES)  # traced on the dark picture


def found(*rows):
    rows = np.array(rows, np.float32).reshape(-1, 6)
    return Found(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64))


def test_a_file_traced_on_nothing_finds_what_pytorch_finds(detector):
    model, file = detector
    runtime = session(file)
    assert [(port.name, port.shape) for port in runtime.get_inputs()] == [("input", [1, 3, 22, 30])]
    ports = [(port.name, len(port.shape)) for port in runtime.get_outputs()]
    assert ports == [("boxes", 2), ("scores", 1), ("labels", 1)]
    ours, theirs = forward_in(runtime)(PICTURES), model(PICTURES).detections()
    torch.testing.assert_close(tuple(ours), tuple(theirs), atol=1e-3, rtol=0)
    counts = [len(each.scores) for each in ours.pictures()]
    assert counts[0] == 0 and min(counts[1:]) > 3 and len({*counts}) > 2


def test_a_users_detector_that_takes_a_list_is_run_as_any_other_file():
    class Listed(nn.Module):
        def forward(self, pictures):
            return [{"boxes": x[0, :, :4] + 1, "scores": x[1, :, 0], "labels": x[2, :, 0]} for x in pictures]

    file = onnx_file.call_to_onnx(Listed(), Call([[PICTURES[1]]]), free_batch=False)
    assert [port.name for port in session(file).get_outputs()] == ["boxes", "scores", "labels"]
    assert onnx_file.runner(file, {"input": PICTURES[1].numpy()}, LatencyConfig())()[0].shape == (22, 4)


def test_a_file_that_froze_what_it_found_is_refused(monkeypatch):
    model, honest = model_of(Detector, "detection"), Selection.best

    def frozen(self, scores):
        return tuple(x[: len(x.tolist())] for x in honest(self, scores))

    monkeypatch.setattr(Selection, "best", frozen)
    monkeypatch.setattr(onnx_file, "_by_export", onnx_file._by_tracing)  # the other one is slow to fail
    with pytest.raises(HyperpruneError, match="0% of the boxes are the same"):
        to_onnx(model, PICTURES)


def test_boxes_are_compared_in_any_order_and_either_of_a_tie_may_stay():
    a, b, c = (0, 0, 9, 9, 0.9, 0), (20, 0, 29, 9, 0.5, 1), (40, 0, 49, 9, 0.5, 1)
    require_same([found(a, b), found()], [found(b, a), found()], 50)
    require_same([found(a, b, c)], [found(a, c, (21, 0, 30, 9, 0.5, 1))], 50)
    for wrong in ((1, 0, 9, 9, 0.9, 0), (0, 0, 9, 9, 0.8, 0), (0, 0, 9, 9, 0.9, 1)):
        with pytest.raises(ValueError, match="only 50%"):
            require_same([found(a, b)], [found(wrong, b)], 50)


def test_the_disagreement_of_boxes_follows_their_overlap_and_hardly_the_doubtful():
    a, b, doubtful = (0, 0, 9, 9, 0.9, 0), (20, 0, 29, 9, 0.9, 1), (40, 0, 49, 9, 0.21, 1)
    assert disagreement([found(a, b), found()], [found(b, a), found()]) == 0
    assert disagreement([found(a, b, doubtful)], [found(a, b)]) == 0
    assert disagreement([found(a, (20, 0, 29, 4, 0.9, 1))], [found(a, b)]) == pytest.approx(0.25, abs=0.01)
    assert disagreement([found()], [found(a, b)]) > 0.98


@pytest.mark.parametrize("runtime", ["onnxruntime", "pytorch"])
def test_a_detector_is_timed_with_suppression_on_each_real_picture(detector, runtime):
    model, file = detector
    pictures = telling_inputs(model, lambda: [Batch(PICTURES.repeat_interleave(2, 0), None, 8)])
    timed = timed_call(model, pictures, LatencyConfig(runtime, batch_size=2), file)
    results = [call() for call in timed.calls]
    batches = [each.pictures() if runtime == "pytorch" else each for each in results]
    expected = [[len(each.scores)] * 2 for each in model(PICTURES).detections().pictures()]
    assert [[len(each.scores) for each in batch] for batch in batches] == expected


@pytest.mark.parametrize(
    ("runtime", "int8", "whole"), [("onnxruntime", Quantisation(), 10**4), ("pytorch", None, 40)]
)
def test_a_cut_that_finds_nothing_pays_for_the_dense_ones_boxes(detector, monkeypatch, runtime, int8, whole):
    def by_boxes(timed, *_):
        network, decoding, dense = ([call() for call in each.calls] for each in timed)
        assert len(network) == len(dense) == 4
        return [10, sum(each[1].size if int8 else each[1].numel() for each in decoding), whole]

    monkeypatch.setattr(measure, "interleaved", by_boxes)
    model, blind = detector[0], Detector()
    nn.init.zeros_(blind.head.weight)
    boxes = (model(PICTURES).detections().labels >= 0).sum()
    times = bench_for(model, LatencyConfig(runtime), PICTURES).beside_dense(blind, 0, int8)
    assert times == [10 + (1.5 * boxes if int8 else boxes + 2), whole]


def test_the_boxes_of_an_untrained_detector_put_no_goal_out_of_reach(detector, monkeypatch):
    monkeypatch.setattr(measure, "interleaved", lambda timed, *_: [each() for each in timed])
    bench = bench_for(detector[0], LatencyConfig("pytorch"), PICTURES, trained=False)
    cut, dense = bench.beside_dense(Detector(), 0)
    assert isinstance(cut, Raw) and isinstance(dense, Raw)


def test_a_detector_is_tuned_by_its_boxes_and_a_shared_head_is_one_layer(detector):
    file = detector[1]
    assert Quantiser(file, None).layers == ("levels.0", "levels.1", "head")
    assert integer_operators(quantise(file, FEEDS, Quantisation()))["QLinearConv"] == 4
    assert integer_operators(quantise(file, FEEDS, Quantisation(("head",))))["QLinearConv"] == 2
    judge = judge_for(session(file), [{"input": x[None]} for x in PICTURES.numpy()])
    dim = [{"input": PICTURES.numpy() / 3}]  # ranges that clip
    good, bad = (judge.error(session(quantise(file, feeds, Quantisation()))) for feeds in (FEEDS, dim))
    assert judge.error(session(file)) == 0 < good < 0.1 and bad > 0.35
    tuned = tune(file, FEEDS * 2, LatencyConfig(batch_size=2), Quantisation())
    onnx.checker.check_model(tuned.file, full_check=True)


def test_no_two_pictures_share_a_score_in_int8(detector, monkeypatch):
    pictures = torch.cat([PICTURES[:1], *(PICTURES[1:2].roll(8 * i, 3) for i in range(3))])

    def scores():
        runtime = session(quantise(detector[1], FEEDS, Quantisation()))
        return [each.scores for each in forward_in(runtime)(pictures).pictures()]

    def shared(scores):
        return sum(len(each.unique()) for each in scores) - len(torch.cat(scores).unique())

    untied = scores()
    monkeypatch.setattr(rewrites, "break_ties", lambda _: None)
    tied = scores()
    assert shared(untied) == 0 < shared(tied)
    torch.testing.assert_close(untied, tied, atol=1e-4, rtol=0)


@pytest.mark.parametrize("int8", [False, True])
def test_decoding_has_its_own_share_of_the_time(detector, tmp_path, int8):
    (plain := tmp_path / "model.onnx").write_bytes(detector[1])
    (small := tmp_path / "model.int8.onnx").write_bytes(quantise(detector[1], FEEDS, Quantisation()))
    shares = breakdown(small if int8 else plain, plain, PICTURES[1:].numpy(), LatencyConfig(batch_size=2))
    assert list(shares["layers"]) == ["(input)", "levels.0", "levels.1", "head", "(decoding)"]
    assert shares["layers"]["(decoding)"] > shares["operators"]["NonMaxSuppression"] > 0


def test_a_shared_head_is_in_the_table_once_for_each_level(detector):
    model = detector[0]
    space = hyperprune.trace(model.net, PICTURES[:2])
    assert [layer.output_shape[2:] for layer in space.layers if layer.path == "head"] == [(5, 7), (2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "fcos"])
def test_a_table_that_is_made_by_name_serves_a_run(name, tmp_path):
    task, classes = {"unet": ("segmentation", 4), "fcos": ("detection", 3)}[name]
    named = name, "--backbone", "timm:test_resnet", "--input", "3x48x64", "--classes", classes
    assert "in INT8" in quick("profile", *named, cwd=tmp_path)
    settings = f"task={task}", "data.source=shapes", "model.backbone=timm:test_resnet", "pretrain.epochs=1"
    goals = "search.budgets=[speedup=2x,size=300kB]", "latency.table=latency.json"
    unmanaged("name=run", *settings, *goals, cwd=tmp_path, until="pretrain")
    folder = tmp_path / "results/run/seed0/dense/pretrain"
    assert Table.load(tmp_path / "results/run/prepare/latency.json") == Table.load(tmp_path / "latency.json")
    assert quick("inspect", folder) == quick("inspect", *named)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (("resnet20", None, None, "detection", None), "--task: resnet20 is for classification"),
        (("resnet20", None, None, None, "timm:resnet18"), "--backbone: is only for unet and fcos"),
        (("fcos", ["3x8"], None, None, "timm:test_resnet"), "--input: detection takes one picture"),
    ],
)
def test_inspect_refuses_what_does_not_apply(arguments, problem):
    with pytest.raises(InputError, match=problem):
        subject(*arguments)


def test_a_segmenter_stays_in_integers_up_to_its_last_resize(monkeypatch):
    model = model_of(Segmenter, "segmentation")
    dense = to_onnx(model, PICTURES)
    assert session(dense).get_outputs()[0].name == "logits"
    graph = onnx.load_from_string(file := quantise(dense, FEEDS, Quantisation())).graph
    onnx.checker.check_model(file, full_check=True)
    assert [node.output for node in graph.node if node.op_type == "Resize"] == [["logits"]]
    assert integer_operators(file) == {"QLinearConcat": 1, "QLinearConv": 4}
    assert [tensor.dims for tensor in graph.initializer].count([16, 16, 3, 3]) == 2  # the head's too
    logits = forward_in(session(file))(PICTURES)
    torch.testing.assert_close(logits, model(PICTURES), atol=0.01, rtol=0)

    monkeypatch.setattr(quantiser, "gather_pixels", lambda *_: None)
    monkeypatch.setattr(rewrites, "widen_heads", lambda _: None)
    assert torch.equal(forward_in(session(quantise(dense, FEEDS, Quantisation())))(PICTURES), logits)


def test_a_segmenter_is_judged_on_every_column_and_by_what_changes_a_probability():
    class Runtime:
        def __init__(self, logits):
            self.run = lambda *_: [logits]

        def get_inputs(self):
            return []

        def get_outputs(self):
            return [type("Port", (), {"name": "logits", "shape": ["batch", 5, 200, 240]})]

    logits = np.random.default_rng(0).normal(size=(1, 5, 200, 240))
    judge, striped = judge_for(Runtime(logits), [{}]), logits.copy()
    striped[..., 1::3] = 0
    assert judge.error(Runtime(logits + logits[:, :1])) == pytest.approx(0, abs=1e-6)
    assert judge.error(Runtime(striped)) == pytest.approx(3**-0.5, rel=0.05)
