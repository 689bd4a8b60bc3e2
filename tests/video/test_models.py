"""Whole video networks: what they compute, their pruning, their files, weights and training rules."""

from dataclasses import asdict, replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.optical_flow import Raft_Small_Weights
from torchvision.models.resnet import BasicBlock

import hyperprune
from hyperprune.config.video import NetworkConfig
from hyperprune.errors import InputError
from hyperprune.models.model import Card, Model
from hyperprune.models.video import build_video, flow_weights, normalisation, video_weights
from hyperprune.models.video.shift import TemporalShift
from hyperprune.models.zoo import build_network, pretrained_config
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.store.folder import save_model
from hyperprune.structure.compensation import compensate
from hyperprune.structure.recalibration import recalibrate

OPTIONS = {"channels": 3, "norm": "batch"}


def own(num_classes=5):
    down = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    blocks = BasicBlock(8, 8), BasicBlock(8, 8), BasicBlock(8, 16, 2, down), BasicBlock(16, 16)
    end = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, num_classes)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Sequential(*blocks), *end)


def video(name=own, model="tsm", side=16, segments=3, classes=5, **settings):
    torch.manual_seed(0)
    kind = settings.pop("input", "bandpass" if model.startswith("busy") else "rgb")
    config = NetworkConfig(segments, kind, model=model, **settings)
    shape = [segments * config.snippet, 2 if kind == "flow" else 3, side, side]
    backbone = name if callable(name) else partial(build_network, name, classes, OPTIONS)
    options = OPTIONS | {"video": asdict(config), "shape": shape}
    mean, std = normalisation(kind) or ([0.5] * 3, [0.25] * 3)
    card = Card("own.py:own" if callable(name) else name, options, ["a"] * classes, shape, mean, std, {})
    return Model(build_video(backbone, classes, config, shape), card)


def calibrated(model):
    """Without the zeros and tiny weights that would hide a mistake."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            nn.init.uniform_(module.weight, 0.5, 1), nn.init.normal_(module.bias, 0.2, 0.2)
    nn.init.normal_(model.net.head.weight, std=0.3)
    recalibrate(model, [model.example(4)], model)
    return model.place(torch.device("cpu")).eval()


def shifts(net):
    return [path.removesuffix(".shift") for path, m in net.named_modules() if isinstance(m, TemporalShift)]


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "tsn", "input": "difference"},
        {"input": "flow"},
        {"input": "tvl1"},
        {"name": "resnet20"},
        {"model": "busy", "partial_bn": True},
        {"model": "busy_quiet"},
        {"model": "busy_quiet", "laterals": "both"},
        {"name": "torchvision:mc3_18", "model": "3d"},
        *(
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in (
                {"input": "raft", "model": "tsn", "segments": 1},
                {"name": "resnet20", "model": "busy_quiet"},
                {"name": "timm:resnet10t", "model": "busy_quiet", "side": 48},
                {"name": "torchvision:mobilenet_v2", "model": "busy_quiet", "side": 64},
                {"name": "torchvision:r3d_18", "model": "3d"},
                {"name": "torchvision:r2plus1d_18", "model": "3d"},
                {"name": "torchvision:s3d", "model": "3d", "side": 32, "segments": 8},
            )
        ),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_it_is_cut_saved_and_exported(settings, tmp_path):
    model = calibrated(video(**settings))
    clips = model.normalise(model.example())
    space = hyperprune.trace(model.net, clips)
    structure = space.sample(0.5)
    assert space.verify(structure, clips) < 1e-4
    assert space.cost(structure).macs < space.cost().macs
    assert not any(group.name.startswith("inputs") for group in space.groups)
    assert not [whole for whole in space.whole if "trial" in whole.reason or "understood" in whole.reason]

    small = Model(space.extract(structure), replace(model.card, cuts=[space.cut(structure).to_json()]))
    save_model(small, tmp_path)
    loaded = hyperprune.load(tmp_path, build=None if "name" in settings else own)
    torch.testing.assert_close(loaded(model.example()), small(model.example()), atol=1e-3, rtol=1e-3)
    to_onnx(loaded, model.example())  # checked against PyTorch on batches of 1 and 3
    loaded.train()(model.example()).sum().backward()
    assert all(p.grad is not None for p in loaded.parameters() if p.requires_grad)


@pytest.mark.parametrize(("laterals", "streams"), [("alternating", 2), ("both", 4)])
def test_laterals_without_convolutions_tie_the_pathways(laterals, streams):
    model = video(model="busy_quiet", laterals=laterals)
    groups = hyperprune.trace(model.net, model.example()).groups
    assert len(groups) == 8 + streams - (laterals == "both")  # the shared head ties the last stage anyway


@torch.no_grad()
def test_busy_quiet_equals_a_plain_rewrite():
    net, clips = calibrated(video(model="busy_quiet")).net, torch.randn(2, 9, 3, 16, 16)
    resize = partial(F.interpolate, mode="bilinear")
    busy = net.busy[:3](net.inputs(clips.view(6, 3, 3, 16, 16)))
    quiet = net.quiet[:3](resize(clips[:, ::3].flatten(0, 1), 10))
    for i, lateral in enumerate(net.laterals):
        busy, quiet = net.busy[3][i](busy), net.quiet[3][i](quiet)
        if i % 2:
            busy = busy + lateral.to_busy.bn(resize(lateral.to_busy.bandpass(quiet), busy.shape[-1]))
        else:
            quiet = quiet + lateral.to_quiet.bn(resize(busy, quiet.shape[-1]))
    logits = net.head(busy.mean((2, 3))) + net.head(quiet.mean((2, 3)))
    torch.testing.assert_close(net(clips), logits.view(2, 3, 5).mean(1) / 2, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("model", "blind"), [("tsn", True), ("tsm", False), ("busy_quiet", False)])
def test_only_a_shift_sees_the_order(model, blind):
    model = calibrated(video(model=model))
    assert torch.allclose(model(model.example()), model(model.example().flip(1)), atol=1e-5) == blind


@pytest.mark.parametrize(("laterals", "millions"), [("alternating", 47.7), ("both", 88.2)])
def test_busy_quiet_resnet50_has_the_references_size(laterals, millions):
    with torch.device("meta"):
        model = video("resnet50", "busy_quiet", 256, 8, 174, laterals=laterals)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions


def test_which_convolutions_shift():
    assert shifts(video().net) == [f"backbone.3.{i}.conv1" for i in range(4)]
    mobile = video("torchvision:mobilenet_v2", side=32).net
    skips = [
        i for i, block in enumerate(mobile.backbone.features) if getattr(block, "use_res_connect", False)
    ]
    assert shifts(mobile) == [f"backbone.features.{i}.conv.0.0" for i in skips]
    with torch.device("meta"):
        deep = video("torchvision:resnet101").net
    regnet = video("torchvision:regnet_y_400mf").net  # its skip runs first, and its gate is no branch
    stages = enumerate((3, 4, 23, 3), 1)
    assert shifts(deep) == [f"backbone.layer{s}.{i}.conv1" for s, n in stages for i in range(0, n, 2)]
    assert len(shifts(regnet)) == 16 and all(path.endswith("f.a.0") for path in shifts(regnet))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "convnet"}, "nothing would shift"),
        ({"segments": 1}, "video.segments: tsm shifts between"),
        ({"name": lambda: own().append(nn.LogSoftmax(1))}, "last linear layer"),
        ({"name": "torchvision:alexnet", "model": "tsn"}, "fails on 3×16×16"),
    ],
)
def test_unsuitable_backbones_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        video(**settings)


def test_a_backbone_that_needs_the_plain_layout_gets_it():
    class Viewing(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    model = video(lambda: nn.Sequential(nn.Conv2d(3, 4, 8, 8), Viewing(), nn.Linear(16, 5)), "tsn")
    assert model.place(torch.device("cpu"))(model.example()).shape == (2, 5)


def test_compensation_sees_shifted_inputs():
    model = calibrated(video())
    clips = model.normalise(model.example(16))
    space = hyperprune.trace(model.net, clips)
    structure = space.sample(0.75)
    plain, compensated = space.extract(structure), space.extract(structure)
    compensate(model.net, compensated, space.cut(structure), [clips], model.net)
    assert F.mse_loss(compensated(clips), model.net(clips)) < F.mse_loss(plain(clips), model.net(clips)) / 2


def test_partial_bn_stays_frozen_through_training_and_recalibration():
    model = video(model="busy_quiet", partial_bn=True).eval().train()
    model(model.example())
    recalibrate(model, [model.example()], model)
    for path, norm in model.net.named_modules():
        if isinstance(norm, nn.BatchNorm2d):
            free = path in ("busy.1", "quiet.1") or path.startswith("laterals")
            assert norm.training == norm.bias.requires_grad == bool(norm.running_mean.any()) == free


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"backbone.0.weight": (1, 1), "backbone.0.bias": (2, 0), "backbone.1.bias": (1, 0)}),
        ({}, {"backbone.3.0.conv1.weight": (1, 1), "head.weight": (5, 1), "head.bias": (10, 0)}),
        ({"input": "flow"}, {"backbone.0.weight": (5, 1), "backbone.0.bias": (10, 0)}),
        ({"fc_lr5": False}, {"head.weight": (1, 1), "head.bias": (2, 0)}),
        ({"model": "busy_quiet"}, {"busy.0.weight": (5, 1), "quiet.0.bias": (10, 0), "head.weight": (5, 0)}),
        (
            {"model": "busy_quiet"},
            {"inputs.space.weight": (5, 1), "laterals.1.to_busy.bandpass.time.weight": (1, 1)},
        ),
    ],
)
def test_rate_factors(settings, expected):
    net = video(**settings).net
    assert {name: net.rate_factors()[net.get_parameter(name)] for name in expected} == expected


def test_image_weights_fill_both_pathways_and_are_inflated():
    image, net = own().state_dict(), video(model="busy_quiet").net
    found = video_weights(image, net, "file").weights
    assert found.keys() == {key for key in net.state_dict() if key.startswith(("busy.", "quiet."))}
    assert all(torch.equal(tensor, image[key.partition(".")[2]]) for key, tensor in found.items())
    found = video_weights(image, video(input="flow").net, "file").weights
    torch.testing.assert_close(
        found["backbone.0.weight"], image["0.weight"].mean(1, True).expand(8, 10, 3, 3)
    )
    assert torch.equal(found["backbone.0.bias"], image["0.bias"])


def checkpoint(shifted=("conv1",), classes=5, head="new_fc", channels=3):
    """As TSM's code saves it. Without dropout, that leaves the head in the backbone."""
    saved = own()[:-1].state_dict() | {"0.weight": torch.randn(8, channels, 3, 3)}
    for name in shifted:
        saved = {key.replace(f"{name}.", f"{name}.net."): tensor for key, tensor in saved.items()}
    saved = {f"base_model.{key}": tensor for key, tensor in saved.items()}
    saved |= {f"{head}.weight": torch.full((classes, 16), 2.0), f"{head}.bias": torch.ones(classes)}
    return {f"state_dict.module.{key}": tensor for key, tensor in saved.items()}


@pytest.mark.parametrize(
    ("saved", "settings", "said"),
    [
        ({}, {}, None),
        ({"head": "base_model.7"}, {}, None),
        ({"shifted": ()}, {"model": "tsn"}, None),
        ({"channels": 10}, {"input": "flow"}, None),
        ({"classes": 7}, {}, "has another size"),
        ({}, {"model": "tsn"}, "had temporal shifts"),
        ({"shifted": ()}, {}, "had no temporal shifts"),
        ({"shifted": ("conv1", "conv2")}, {}, "shifted other layers"),
        ({}, {"input": "flow"}, "read 3 channels"),
        ({}, {"model": "busy_quiet"}, "no band-passed frames"),
    ],
)
def test_a_checkpoints_head_is_kept_for_the_network_that_it_was_trained_in(saved, settings, said, caplog):
    net = video(**settings).net
    with caplog.at_level("INFO", "hyperprune"):
        found = video_weights(checkpoint(**saved), net, "file").weights
    assert "dropped" not in caplog.text
    if said:
        assert "head.weight" not in found and said in caplog.text and "replaced" in caplog.text
        forced = video_weights(checkpoint(**saved), net, "file", any_head=True).weights
        assert ("head.weight" in forced) == ("classes" not in saved)
    else:
        assert found.keys() == net.state_dict().keys()
        assert found["head.weight"].eq(2).all() and found["head.bias"].eq(1).all()


def test_each_set_of_a_checkpoint_has_its_own_head_and_needs_its_whole_backbone():
    net, saved = video().net, checkpoint()
    saved |= {key.replace("state_dict", "ema"): 3 * tensor for key, tensor in saved.items()}
    assert video_weights(saved, net, "file", key="ema").weights["head.weight"].eq(6).all()
    del saved["ema.module.base_model.3.1.conv1.net.weight"]
    with pytest.raises(InputError, match=r"3\.1\.conv1\.weight: missing"):
        video_weights(saved, net, "file", key="ema")


def test_our_own_weights_keep_a_head_of_the_same_size():
    net = video(model="busy_quiet").net
    saved = net.state_dict()
    found = video_weights(saved, net, "folder").weights
    assert found.keys() == saved.keys() and all(found[key].equal(saved[key]) for key in saved)
    found = video_weights(saved, video(model="busy_quiet", classes=4).net, "folder").weights
    assert saved.keys() - found.keys() == {"head.weight", "head.bias"}


def test_three_d_weights():
    name = "torchvision:s3d"
    net = video(name, "3d", 32, 8).net
    found = video_weights(build_network(name, 400, {}).state_dict(), net, "pretrained").weights
    assert net.state_dict().keys() - found.keys() == {"head.weight", "head.bias"}
    saved = build_network(name, 5, {}).state_dict()
    assert (
        video_weights(saved, net, "file")
        .weights["head.weight"]
        .equal(saved["classifier.1.weight"].flatten(1))
    )
    assert pretrained_config("torchvision:r3d_18").size == (112, 112)


def test_raft_needs_trained_weights(tmp_path, monkeypatch):
    net, file = video(input="raft").net, tmp_path / "raft.pth"
    torch.save(net.inputs.raft.state_dict(), file)
    assert flow_weights(net, str(file)).keys() == {k for k in net.state_dict() if k.startswith("inputs.")}
    torch.save(own().state_dict(), file)
    with pytest.raises(InputError, match="raft_small"):
        flow_weights(net, str(file))

    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(Raft_Small_Weights, "get_state_dict", offline)
    with pytest.raises(InputError, match="needs trained weights"):
        flow_weights(net, None)
