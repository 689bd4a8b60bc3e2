"""INT8 files: what they compute, and which kernels they run. Their speed is left to made-up clocks."""

import logging
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyperprune
from hyperprune.config.schema import LatencyConfig
from hyperprune.errors import HyperpruneError
from hyperprune.models.model import Card, Model
from hyperprune.models.zoo import build_network
from hyperprune.pruning.result import Shipping
from hyperprune.runtimes import tuning
from hyperprune.runtimes.graphs import integer_operators
from hyperprune.runtimes.measure import Bench
from hyperprune.runtimes.onnx_file import _by_export, call_to_onnx, feed_of, session, to_onnx
from hyperprune.runtimes.quantisation import Quantisation, Quantised, quantise, tune
from hyperprune.runtimes.quantiser import Quantiser
from hyperprune.runtimes.ranges import Histogram
from hyperprune.runtimes.tuning import Tuner
from hyperprune.runtimes.weights import rounded
from hyperprune.structure.calls import Call
from hyperprune.structure.resolution import resizing
from toys import Blobs, convnet, seeded

IMAGES = torch.rand(48, 3, 16, 16, generator=torch.Generator().manual_seed(0))
FEEDS = [{"input": batch.numpy()} for batch in IMAGES.split(20)]
LATENCY = LatencyConfig()


def error(file, model, call=None):
    """Against PyTorch, on the whole batch at once."""
    call = call or Call([IMAGES])
    with torch.no_grad():
        expected = call.on(model)
    found = session(file).run(None, feed_of(model, call))[0]
    expected = (expected[0] if isinstance(expected, tuple) else expected).numpy()
    return np.sqrt(np.mean((found - expected) ** 2)) / expected.std()


def resnet(size=None):
    net = seeded(build_network, "resnet20", 10, {"channels": 3, "norm": "batch"}).eval()
    net = resizing(net, IMAGES[:2], size).apply(net) if size else net
    card = Card("resnet20", {}, list("0123456789"), [3, 16, 16], [0.5, 0.4, 0.3], [0.2, 0.3, 0.25], {})
    return Model(net, card).eval()


@pytest.fixture
def clock(monkeypatch):
    """A file's speed-up is `clock.speedup` of how it was made."""

    def speedups(_, *hows):
        return [speedups.speedup(how) for how in hows]

    speedups.speedup = lambda how: 2 - 0.1 * len(how.float_layers)
    monkeypatch.setattr(tuning.Tuner, "speedups", speedups)
    return speedups


@pytest.mark.parametrize("size", [None, (12, 12)])
def test_a_new_resnet_runs_in_integers_from_stem_to_head(size, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    model, handlers = resnet(size), list(logging.root.handlers)
    file = quantise(dense := to_onnx(model, IMAGES), FEEDS, Quantisation())
    expected = {"QGemm": 1, "QLinearAdd": 9, "QLinearConv": 19, "QLinearGlobalAveragePool": 1}
    assert integer_operators(file) == expected
    assert error(file, model) < 0.05 and len(file) < 0.3 * len(dense)
    assert [port.name for port in session(file).get_outputs()] == ["logits"]
    onnx.checker.check_model(file, full_check=True)
    assert file == quantise(dense, FEEDS, Quantisation())
    assert not list(tmp_path.iterdir()) and not caplog.records and logging.root.handlers == handlers


def test_no_product_saturates_on_this_processor():
    layer = nn.Conv2d(16, 16, 1, bias=False)
    nn.init.ones_(layer.weight)
    x = torch.ones(2, 16, 4, 4)  # the largest activations meet the largest weights
    file = quantise(to_onnx(layer, x), [{"input": x.numpy()}], Quantisation())
    assert session(file).run(None, {"input": x.numpy()})[0] == pytest.approx(16, rel=0.01)


def test_a_float_layer_stays_float_in_a_cut_and_resized_network():
    model, how = resnet(), Quantisation(float_layers=("layer2.1.conv1", "conv1"))
    space = hyperprune.trace(model.net, IMAGES[:2], depth=True)
    kept = space.sample(0.5).kept | {group.name: () for group in space.groups[-2:]}
    net = space.extract(type(space.full())(kept))
    net = resizing(model.net, IMAGES[:2], (12, 12)).apply(net)
    for file in (to_onnx(Model(net, model.card), IMAGES), call_to_onnx(net, Call([IMAGES]))):
        assert integer_operators(quantise(file, FEEDS, how))["QLinearConv"] == 19 - 4 - 2


@pytest.mark.slow
def test_both_exporters_name_the_layers_alike():
    model = nn.Sequential(nn.Sequential(seeded(convnet, norm=False)), nn.ReLU()).eval()
    files = to_onnx(model, IMAGES), _by_export(model, IMAGES[:2])
    assert [Quantiser(file, None).layers for file in files] == [("0.0.0", "0.0.3", "0.0.9")] * 2


class Clamps(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Conv2d(inputs, 8, 3, padding=1) for inputs in (3, 8, 8, 16))

    def forward(self, x):
        x = F.relu6(self.a(20 * x))
        y = F.pad(F.silu(self.b(x)), (1, 1, 1, 1), value=2.0)[..., 2:, 2:]
        x = torch.cat([self.c(y).clamp(0.25, 1), F.max_pool2d(x, 3, 1, 1)], 1)
        return F.hardswish(self.d(F.interpolate(x, scale_factor=2))).mean((2, 3), keepdim=True)


def test_clamps_gates_and_padding_keep_their_meaning():
    model = seeded(Clamps).eval()
    file = quantise(to_onnx(model, IMAGES), FEEDS, Quantisation())
    assert integer_operators(file)["QLinearConv"] == 4 and error(file, model) < 0.02


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(200, 32), nn.Linear(32, 4)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, tokens, weights, scale=1.0):
        x = self.block(self.words(tokens)) * weights[..., None]
        return self.head(x.mean(1)) * scale, x


def text_call(length=6):
    return Call([torch.randint(200, (24, length))], {"weights": torch.rand(24, length), "scale": 2.0})


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_a_transformer_of_several_inputs_and_outputs(dynamic):
    model, call = seeded(Text).eval(), text_call()
    dense, how = call_to_onnx(model, call), Quantisation(dynamic=dynamic)
    file, packed = (
        quantise(dense, [feed_of(model, call)], each) for each in (how, replace(how, packed=True))
    )
    kernels = integer_operators(file)
    assert sum(kernels.values()) == 5 and ("DynamicQuantizeMatMul" in kernels) == dynamic
    assert max(error(each, model, call) for each in (file, packed)) < 0.05
    assert len(packed) < len(file) - 2.5 * model.words.weight.numel()
    bench = Bench(model, call, LATENCY)
    assert len(file) <= bench.size(model, how) <= 1.02 * len(file)
    assert all(ms > 0 for ms in bench.beside_dense(model, 0.01, how))


def test_the_size_of_a_new_network_holds_for_it_trained():
    model = resnet()
    bench = Bench(model, IMAGES, LATENCY)
    sizes = {how: bench.size(model, how) for how in (None, Quantisation())}
    model.train()(IMAGES)
    dense = to_onnx(model.eval(), IMAGES)
    for how, size in sizes.items():
        assert size - 128 <= len(quantise(dense, FEEDS, how) if how else dense) <= size


@pytest.fixture(scope="module")
def fragile():
    """One channel between its layers 3 and 6 is a thousand times the others, which INT8 then loses."""
    model = seeded(convnet, widths=(16, 16, 16, 16), norm=False).eval()
    with torch.no_grad():
        for layer in model[::3][:4]:
            nn.init.kaiming_normal_(layer.weight)
        model[3].bias[0], model[6].weight[:, 0] = 1000, 0
    return model, to_onnx(model, IMAGES)


def test_tuning_keeps_in_float_just_the_layers_that_lose_too_much(fragile, clock, tmp_path):
    model, dense = fragile
    assert error(quantise(dense, FEEDS, Quantisation()), model) > 0.2
    tuned = tune(dense, FEEDS, LATENCY)
    assert tuned.how.float_layers == ("3", "6") and tuned.operators["QLinearConv"] == 2
    assert error(tuned.file, model) == pytest.approx(tuned.error, rel=0.3) and tuned.error < 0.05
    tuned.save(tmp_path / "quantisation.json")
    assert Quantised.load(tmp_path / "quantisation.json") == replace(tuned, file=b"")


def test_a_goal_limits_the_layers_in_float(fragile, clock):
    model, dense = fragile
    assert len(Tuner(dense, FEEDS, LATENCY).accurate(Quantisation(), 1.85, None).float_layers) == 1
    with pytest.raises(HyperpruneError, match="would ruin"):  # it needs two
        tune(dense, FEEDS, LATENCY, Quantisation(), speedup=1.85)
    small = tune(dense, FEEDS, LATENCY, size=(size := len(dense) // 2))
    assert (
        small.how.float_layers == ("3", "6") and len(small.file) <= size and error(small.file, model) < 0.05
    )


def test_tuning_keeps_in_float_what_is_no_quicker_in_integers(clock):
    dense = to_onnx(seeded(convnet).eval(), IMAGES)
    clock.speedup = lambda how: {("0",): 1.5, (): 1.2}.get(how.float_layers, 1.1)
    assert tune(dense, FEEDS, LATENCY).how.float_layers == ("0",)
    clock.speedup = lambda how: 0.7
    assert tune(dense, FEEDS, LATENCY).speedup == 0.7


def test_a_file_that_cannot_be_quantised_is_refused():
    with pytest.raises(HyperpruneError, match="cannot be quantised"):
        tune(b"no graph", FEEDS, LATENCY)


def test_a_histogram_gives_the_percentiles():
    values, histogram = np.random.default_rng(0).normal(1, 3, 200_000).astype(np.float32), Histogram()
    for part in np.split(values, 4):
        histogram.add(part)
    assert histogram.range(99.9) == pytest.approx(np.percentile(values, [0.1, 99.9]), rel=0.04)
    assert histogram.range(100) == (values.min(), values.max())


def test_kernels_are_rounded_better_than_to_the_nearest_for_smooth_pictures():
    steps = 10 * torch.randn(32, 3, 3, 3, generator=torch.Generator().manual_seed(0))
    smooth = F.interpolate(IMAGES, scale_factor=4, mode="bilinear")
    ours, nearest = (
        F.conv2d(smooth, weight - steps).square().mean().sqrt()
        for weight in (torch.from_numpy(rounded(steps.numpy(), 64)), steps.round())
    )
    assert ours < 0.6 * nearest


def test_export_calibrates_for_the_present_weights_and_leaves_nothing_stale(clock, tmp_path):
    blobs = Blobs()
    plain = hyperprune.prune(seeded(convnet), [(blobs.images, blobs.labels)], "macs=60%", "uniform")
    goal = Shipping(Quantisation(), [Call([blobs.images])])
    result, int8 = replace(plain, _shipping=goal), tmp_path / "model.int8.onnx"
    result.export(tmp_path)
    with torch.no_grad():
        result.model.eval()[0].weight *= 30
    result.export(tmp_path)
    assert error(int8.read_bytes(), result.model, Call([blobs.images])) < 0.05
    with pytest.raises(hyperprune.InputError, match="only `export`"):
        result.save(tmp_path)
    with pytest.raises(HyperpruneError, match="Nothing was written"):
        replace(plain, _shipping=replace(goal, size=1000)).export(tmp_path / "small")
    assert not (tmp_path / "small").exists()
    result.export(larger := tmp_path / "larger", IMAGES)
    assert onnxruntime.InferenceSession(larger / int8.name).get_inputs()[0].shape[1:] == [3, 16, 16]
    plain.export(tmp_path)
    assert not int8.exists()
    int8.write_bytes(b"the user's own")
    with pytest.raises(hyperprune.InputError, match="no longer match"):
        result.export(tmp_path)
